"""Puts the gate right around a tool's function, inside every wrapper, hook and timeout."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic_ai import ApprovalRequired, ModelRetry, RunContext
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset, ToolsetTool, WrapperToolset
from pydantic_ai.toolsets.function import FunctionToolsetTool

from perdure.adapters.gate import Gate
from perdure.adapters.options import EffectOptions
from perdure.adapters.pydantic_ai import stored
from perdure_protocol.records import Json


class Guard:
    """Watches one attempt at one call."""

    def __init__(self, effect: EffectOptions | None) -> None:
        self.gate = Gate(effect, harmless=(ModelRetry, ApprovalRequired))
        self.has_returned = False
        self.result: Json = None
        """What an effect's own function returned."""
        self._not_done = tuple((effect or {}).get("not_done", ()))
        self._reached = False

    def around(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _Whole(toolset.visit_and_replace(self._leaf), self)

    def _leaf(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        if not isinstance(toolset, DynamicToolset):
            return _Leaf(toolset, self)

        async def build(ctx: RunContext[Any]) -> AbstractToolset[Any] | None:
            built = toolset.toolset_func(ctx)
            built = await built if inspect.isawaitable(built) else built
            return None if built is None else built.visit_and_replace(self._leaf)

        return DynamicToolset(build, per_run_step=toolset.per_run_step, id=toolset.id)

    async def call(self, function: Callable[..., Awaitable[Any]], *given: Any, mcp: bool) -> Any:
        self._reached = True
        self.gate.begin()
        try:
            result = await function(*given)
        except BaseException as error:
            self._raised(error, mcp=mcp)
            raise
        self._returned(result)
        return result

    @contextmanager
    def unless_reached(self) -> Iterator[None]:
        """If the call ends in a wrapper, that may have done the tool's work itself."""
        try:
            yield
        except BaseException as error:
            if not self._reached:
                self.gate.begin()
                self._raised(error, mcp=False)
            raise

    def returned_unless_reached(self, result: object) -> None:
        if not self._reached:
            self.gate.begin()
            self._returned(result)

    def _returned(self, result: object) -> None:
        self.gate.returned()
        self.has_returned = True
        self.result = stored.dump_result(result) if self.gate.is_effect else None

    def _raised(self, error: BaseException, *, mcp: bool) -> None:
        """A ModelRetry says "not done" only if whoever raised it could know that."""
        if self.gate.is_effect and isinstance(error, ModelRetry):
            # An MCP toolset turns whatever its server raises into a ModelRetry.
            cause = error if mcp else _being_handled(error)
            if cause and not any(isinstance(each, self._not_done) for each in (error, cause)):
                raise self.gate.stop(cause) from error
        self.gate.raised(error)


@dataclass
class _Leaf(WrapperToolset[Any]):
    guard: Guard

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if isinstance(tool, FunctionToolsetTool):
            guarded = partial(self.guard.call, tool.call_func, mcp=False)
            return await super().call_tool(name, tool_args, ctx, replace(tool, call_func=guarded))
        # That module needs an extra, and so cannot be imported here.
        mcp = any(cls.__module__ == "pydantic_ai.mcp" for cls in type(self.wrapped).__mro__)
        return await self.guard.call(super().call_tool, name, tool_args, ctx, tool, mcp=mcp)


@dataclass
class _Whole(WrapperToolset[Any]):
    guard: Guard

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        with self.guard.unless_reached():
            result = await super().call_tool(name, tool_args, ctx, tool)
        self.guard.returned_unless_reached(result)
        return result


def _being_handled(error: BaseException | None) -> BaseException | None:
    """The exception from which a ModelRetry was made, also by `from None`."""
    seen = set()
    while isinstance(error, ModelRetry) and id(error) not in seen:
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return error
