"""Finds the tools that an agent is known to have before it runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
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
    arguments: StateModel[Any] | None

    @classmethod
    def of(cls, tool: Tool[Any]) -> "KnownTool":
        schema = tool.function_schema
        properties = schema.json_schema.get("properties", {})
        # The fields of a lone model are not filled in, since the tool can see which were given.
        about = {} if schema.single_arg_name else properties
        defaults = {n: a["default"] for n, a in about.items() if _has_default(a)}
        arguments = _arguments(tool, list(properties))
        return cls(tool.function, tool.requires_approval, list(properties), defaults, arguments)


class Inventory:
    def __init__(self, agent: Agent[Any, Any]) -> None:
        self.unlisted: list[AbstractToolset[Any]] = []
        """The toolsets that name their tools only in a run, such as an MCP server."""
        self.tools = {
            name: KnownTool.of(tool) for each in agent.toolsets for name, tool in self._walk(each)
        }

    def with_defaults(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """So that an approver sees the values that the tool will get."""
        defaults = self.tools[tool].defaults if tool in self.tools else {}
        return arguments | {
            name: value for name, value in defaults.items() if name not in arguments
        }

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
        arguments = Arguments(signature)
    except InvalidValue:
        return None
    return arguments.model if arguments.names == names else None
