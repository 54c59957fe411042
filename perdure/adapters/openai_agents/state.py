"""Defines what a run stores.

None of the SDK's classes is in it. The conversation is a list of items as the Responses API writes
them, which is how the SDK itself takes input for every model.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, Literal, Required, TypeAlias, get_args, get_origin

import agents
from pydantic import BaseModel, Field, create_model
from typing_extensions import get_type_hints, is_typeddict

from perdure.adapters.calls import AdaptedCall

Item: TypeAlias = dict[str, Any]


class Progress(BaseModel):
    """What the SDK's runner would hold in its local variables."""

    __perdure__ = "OpenAIAgentsProgress"

    format: Literal[1] = 1
    shapes: list[list[str]] = []
    """Each type of item that the run holds, followed by its keys, if the SDK then knew it."""
    turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    given: int = 0
    """How many of the items are input. The agents wrote the rest."""
    reply_at: int = 0
    """Where among the items the last reply begins."""
    calls: list[AdaptedCall] = []
    """Those of the last reply. One has ended once it has `native`, which the model is to read."""
    served: list[str] = []
    """The ids of those that are for an MCP server."""
    one_by_one: bool = False
    """The calls share a context, so each must see what the one before it changed."""
    seen: dict[str, str] = {}
    """A digest of each call so far, by its id."""
    used_tools: bool = False
    """The current agent has called a tool, so its `tool_choice` no longer holds."""
    others_used_tools: list[str] = []
    finished: bool = False

    def model_post_init(self, context: object) -> None:
        # Unlike a validator, this runs on every load, so `check` refuses and does not just warn.
        for kind, *keys in self.shapes:
            if not _is_known(kind, keys):
                raise ValueError(
                    f"openai-agents {agents.__version__} cannot read its items of type '{kind}'. "
                    "Let the run finish on the earlier release"
                )

    @property
    def due(self) -> list[AdaptedCall]:
        """The calls to run next. A handoff waits for all the others."""
        left = [call for call in self.calls if call.native is None]
        tools = [call for call in left if not call.hands_off]
        return (tools[:1] if self.one_by_one else tools) or left

    @property
    def handoff(self) -> AdaptedCall | None:
        return next((call for call in self.calls if call.hands_off), None)


class AgentRun(BaseModel):
    """`state_class` gives `context`, `agent` and `output` the types of one strategy."""

    prompt: str | list[Item]
    history: list[Item] = []
    """The items of an earlier run, which go before the prompt."""
    context: Any = None
    agent: Any = None
    """The name of the agent whose turn it is, and in the end of the one that answered."""
    output: Any = None
    items: list[Item] = []
    """The conversation, as the next request would send it."""
    progress: Progress = Progress()

    def add(self, items: Iterable[Item]) -> None:
        shapes = self.progress.shapes
        for item in items:
            self.items.append(item)
            kind, keys = str(item.get("type", "message")), sorted(item)
            if [kind, *keys] not in shapes and _is_known(kind, keys):
                shapes.append([kind, *keys])


def state_class(names: list[str], output: Any, context: tuple[Any, Any]) -> type[AgentRun]:
    """`names` begins with the first agent. A run whose agent is not among them does not load."""
    agent: Any = Literal.__getitem__(tuple(sorted(names)))
    return create_model(
        "AgentRun",
        __base__=AgentRun,
        context=context,
        agent=(agent, Field(default=names[0])),
        output=(output, None),
    )


def _is_known(kind: str, keys: list[str]) -> bool:
    return any(kind in kinds and required <= {*keys} for kinds, required in _item_types())


@cache
def _item_types() -> list[tuple[tuple[str, ...], set[str]]]:
    """For each class of item that the installed SDK takes: its `type`, and its required keys."""
    found = []
    for option in _options(agents.TResponseInputItem):
        hints = get_type_hints(option, include_extras=True)
        required = {key for key, hint in hints.items() if get_origin(hint) is Required}
        kind = hints.get("type")
        found.append((get_args(get_args(kind)[0] if "type" in required else kind), required))
    return found


def _options(union: Any) -> Iterator[Any]:
    if is_typeddict(union):
        yield union
    for part in get_args(union):
        yield from _options(part)
