"""Sees each model request and each tool call of one attempt, through LangChain's callbacks."""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.tools import ToolException
from langgraph.errors import GraphInterrupt, ParentCommand
from pydantic import ValidationError

from perdure.adapters.gate import Gate
from perdure.adapters.options import Declared, EffectOptions
from perdure_protocol.errors import PermanentError
from perdure_protocol.records import Json
from perdure_protocol.usage import Usage
from perdure_strategies.context import Context, Offline, world_of
from perdure_strategies.graph.questions import Asking

INTERRUPTS_ITS_EFFECT = (
    "calls interrupt(), so it runs again from its top once it has its answer, and would repeat "
    "whatever it did before. If it asks before it acts, give it the option asks_first=True. "
    "Otherwise ask in a node of its own"
)


class Watcher(BaseCallbackHandler):
    """With `before_the_tool`, the gate is around a tool's call. Otherwise `around` puts it around
    the node, and the tools that the node calls by itself are a part of that."""

    raise_error = True
    run_inline = True
    ignore_chain = True

    def __init__(
        self,
        ctx: Context[Any],
        effect: EffectOptions | None,
        declared: Declared,
        *,
        trusted: bool = False,
        before_the_tool: Callable[[str, Json], None] | None = None,
    ) -> None:
        """A `trusted` node may call any tool. `before_the_tool` gets its name and arguments."""
        self.gate, self._ctx, self._effect = Gate(effect), ctx, effect or {}
        self._declared, self._trusted, self._before_the_tool = declared, trusted, before_the_tool
        self._read_only = declared.read_only
        self._tools: dict[UUID, str] = {}
        """The calls that have begun and not ended."""
        self._gated: UUID | None = None
        self.returned: Any = None
        """What the gated tool returned, before any middleware saw it."""
        self._lock = threading.Lock()

    @contextmanager
    def around(self) -> Iterator[None]:
        self.gate.begin()
        try:
            yield
        except BaseException as error:
            self._raised(error)
            raise
        self.gate.returned()

    def _raised(self, error: BaseException) -> None:
        if isinstance(error, ParentCommand):  # It is how a graph inside the node returns.
            self.gate.returned()
        elif not isinstance(error, GraphInterrupt):
            self.gate.raised(error)
        elif self.gate.is_effect and not self._effect.get("asks_first"):
            raise self.gate.stop(PermanentError(f"it {INTERRUPTS_ITS_EFFECT}")) from error
        else:
            self.gate.returned(acted=False)

    # Tools

    def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, inputs: Json = None, **_: Any
    ) -> None:
        name = serialized["name"]
        if not (self.gate.is_effect or self._trusted or name in self._read_only):
            raise self.gate.stop(
                PermanentError(
                    f"it is plain, so it may run twice, and it calls the tool '{name}', which did "
                    "not run. List the node under effects=, or the tool under read_only="
                )
            )
        with self._lock:
            if self._before_the_tool and not self._tools:
                try:
                    self._before_the_tool(name, inputs)
                except (PermanentError, Asking) as error:
                    raise self.gate.stop(error) from None
                self.gate.begin()
                self._gated = run_id
            elif self._declared.effects.get(name, {}).get("approval"):
                unasked = f"it calls the tool '{name}' by itself, which needs an approval"
                raise self.gate.stop(PermanentError(f"{unasked}, and did not run"))
            self._tools[run_id] = name

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        self._tools.pop(run_id, None)
        if run_id == self._gated:
            self.returned = copy(output)
            failed = getattr(output, "status", None) == "error"
            harmless = issubclass(ToolException, tuple(self._effect.get("not_done", ())))
            self.gate.returned(acted=not (failed and harmless))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        name = self._tools.pop(run_id, None)
        if run_id == self._gated:
            if _never_began(error):
                self.gate.returned(acted=False)
            else:
                self._raised(error)
        elif self.gate.is_effect and name not in self._read_only:
            # Whatever called it could catch the error, and call it again.
            harmless = (GraphInterrupt, ParentCommand, *self._effect.get("not_done", ()))
            if isinstance(error, Exception) and not (
                isinstance(error, harmless) or _never_began(error)
            ):
                raise self.gate.stop(RuntimeError(f"its tool '{name}' raised {error!r}")) from error

    # Models

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        if world_of(self._ctx).offline:
            raise self.gate.stop(Offline("It asks a model, so it was not run."))
        self._spend(Usage(requests=1))

    def on_llm_start(self, *_: Any, **__: Any) -> None:
        self.on_chat_model_start()

    def on_llm_end(self, response: LLMResult, **_: Any) -> None:
        for first in (each[0] for each in response.generations if each):
            used = getattr(getattr(first, "message", None), "usage_metadata", None) or {}
            read, written = (used.get(f"{way}_token_details", {}) for way in ("input", "output"))
            self._spend(
                Usage(
                    input_tokens=used.get("input_tokens", 0),
                    output_tokens=used.get("output_tokens", 0),
                    cached_tokens=read.get("cache_read") or 0,
                    cache_write_tokens=read.get("cache_creation") or 0,
                    reasoning_tokens=written.get("reasoning") or 0,
                )
            )

    def _spend(self, usage: Usage) -> None:
        with self._lock:
            self._ctx.spend(usage)


def _never_began(error: BaseException) -> bool:
    """Whether LangChain refused the arguments. The same error can come out of the tool's body."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    of_libraries = all(name.startswith(("langchain_core.", "pydantic")) for name in modules)
    return isinstance(error, ValidationError) and of_libraries
