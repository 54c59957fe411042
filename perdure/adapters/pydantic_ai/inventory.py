"""Finds the tools that an agent is known to have before it runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_ai import Agent, Tool
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    FunctionToolset,
    PrefixedToolset,
    RenamedToolset,
    WrapperToolset,
)

from perdure.adapters.calls import AdaptedCall
from perdure_protocol.errors import InvalidValue
from perdure_strategies.agents.parameters import Arguments
from perdure_strategies.agents.signature import Signature
from perdure_strategies.state.model import StateModel


@dataclass
class KnownTool:
    function: Callable[..., Any]
    requires_approval: bool
    parameters: list[str]
    defaults: dict[str, Any]
    """Those of its JSON Schema, which count only if it has no `arguments`."""
    arguments: StateModel[Any] | None
    lone: str | None
    """The name of its one parameter, if the arguments are that parameter's fields."""

    @classmethod
    def of(cls, tool: Tool[Any]) -> "KnownTool":
        schema = tool.function_schema
        properties = schema.json_schema.get("properties", {})
        # The fields of a lone model are not filled in, since the tool can see which were given.
        about = {} if schema.single_arg_name else properties
        defaults = {n: a["default"] for n, a in about.items() if _has_default(a)}
        arguments = _arguments(tool, list(properties))
        lone = schema.single_arg_name
        return cls(tool.function, tool.requires_approval, [*properties], defaults, arguments, lone)


class Inventory:
    def __init__(self, agent: Agent[Any, Any]) -> None:
        self.unlisted: list[AbstractToolset[Any]] = []
        """The toolsets that name their tools only in a run, such as an MCP server."""
        self.tools = {
            name: KnownTool.of(tool) for each in agent.toolsets for name, tool in self._walk(each)
        }

    def call_of(self, tool: str, arguments: dict[str, Any]) -> AdaptedCall:
        """With its defaults, so that an approver sees the values that the tool will get."""
        if (known := self.tools.get(tool)) is None:
            return AdaptedCall.of(tool, arguments, "")
        is_wrapped = [*arguments] == [known.lone] and known.lone not in known.parameters
        if is_wrapped and isinstance(inner := arguments[known.lone or ""], dict):
            arguments = inner
        call = AdaptedCall.of(tool, arguments, "").fill(known.arguments)
        if call.filled is None:
            call.arguments |= {k: v for k, v in known.defaults.items() if k not in arguments}
        return call

    def _walk(self, toolset: AbstractToolset[Any]) -> Iterator[tuple[str, Tool[Any]]]:
        """Each tool, under the name that the model calls it by."""
        match toolset:
            case FunctionToolset():
                yield from toolset.tools.items()
            case CombinedToolset():
                for each in toolset.toolsets:
                    yield from self._walk(each)
            case PrefixedToolset():
                yield from ((f"{toolset.prefix}_{n}", t) for n, t in self._walk(toolset.wrapped))
            case RenamedToolset():
                new = {old: name for name, old in toolset.name_map.items()}
                yield from ((new.get(n, n), t) for n, t in self._walk(toolset.wrapped))
            case WrapperToolset():
                yield from self._walk(toolset.wrapped)
            case _:
                self.unlisted.append(toolset)


def _has_default(about: object) -> bool:
    """None is left out, since a parameter's type need not admit it."""
    return isinstance(about, dict) and about.get("default") is not None


def _arguments(tool: Tool[Any], names: list[str]) -> StateModel[Any] | None:
    """The types of a tool's arguments. None if its signature does not give them one for one."""
    try:
        signature = Signature(tool.function, AdaptedCall)
        if tool.takes_ctx and not signature.context:
            del signature.others[next(iter(signature.others))]
        lone = signature.hints.get(tool.function_schema.single_arg_name or "")
        if isinstance(lone, type) and issubclass(lone, BaseModel):
            return StateModel(lone)
        if isinstance(lone, type) and is_dataclass(lone):
            return StateModel(RootModel[lone])  # type: ignore[valid-type]
        arguments = Arguments(signature)
    except InvalidValue:
        return None
    return arguments.model if arguments.names == names else None
