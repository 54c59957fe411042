"""Finds what an agent has that cannot be kept safe. Each problem names its cause and its mend."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from itertools import combinations
from typing import Any

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls
from pydantic_ai.native_tools import MCPServerTool
from pydantic_ai.output import PendingModelResponse
from pydantic_ai.toolsets import ExternalToolset

from perdure.adapters import delegation
from perdure.adapters.options import Declared
from perdure.adapters.pydantic_ai import outputs
from perdure.adapters.pydantic_ai.inventory import Inventory

_REPEATS = "in the `model` node, which may run again after a crash"


def check(agent: Agent[Any, Any], inventory: Inventory, declared: Declared) -> set[str]:
    """Adds the problems to `declared`. Returns the names under read_only= that need no node."""
    functions = outputs.functions(agent.output_type)
    servers = [
        t.id for t in agent.root_capability.get_native_tools() if isinstance(t, MCPServerTool)
    ]
    repeated = {name: each.function for name, each in inventory.tools.items()}
    repeated = {n: f for n, f in (repeated | functions).items() if n in declared.read_only}
    inner = {name: _inner_tools(function) for name, function in repeated.items()}

    declared.problems += [
        *_of_capabilities(agent),
        *_of_deferrals(agent, inventory),
        *_of_lookalikes(outputs.types(agent.output_type)),
        *(
            f"output function '{name}' runs {_REPEATS}. If that is safe, list it under "
            "read_only=. If it acts, make it a tool"
            for name in functions
            if name not in declared.read_only
        ),
        *(
            f"the model's provider calls MCP server '{name}' {_REPEATS}. If that is safe, list it "
            "under read_only=. If it acts, connect to it with an MCPToolset"
            for name in servers
            if name not in declared.read_only
        ),
        *delegation.problems(inner, declared.read_only),
    ]
    others = {*functions, *servers, *(tool for tools in inner.values() for tool in tools)}
    if not inventory.unlisted:
        declared.refuse_unknown(declared.effects, inventory.tools, "tool of the agent")
        declared.refuse_unknown(
            declared.read_only, [*inventory.tools, *sorted(others)], "tool of the agent"
        )
    return others - inventory.tools.keys()


def _of_capabilities(agent: Agent[Any, Any]) -> Iterator[str]:
    found: list[AbstractCapability[Any]] = []
    agent.root_capability.apply(found.append)
    for each in found:
        name = type(each).__name__
        if isinstance(each, HandleDeferredToolCalls):
            yield f"its {name} would never be asked, since each approval is a request. Remove it"
        elif any(c.__module__.startswith("pydantic_ai.durable_exec") for c in type(each).__mro__):
            yield f"its {name} is for another durable engine. Remove it"


def _of_deferrals(agent: Agent[Any, Any], inventory: Inventory) -> Iterator[str]:
    for toolset in inventory.unlisted:
        if isinstance(toolset, ExternalToolset):
            names = ", ".join(f"'{tool.name}'" for tool in toolset.tool_defs)
            yield f"its ExternalToolset has no function for a worker to run as {names}. Give it one"
    if PendingModelResponse in outputs.types(agent.output_type):
        yield "PendingModelResponse would end the run with no answer. Take it out of output_type"


def _of_lookalikes(types: list[Any]) -> Iterator[str]:
    classes = (kind for kind in dict.fromkeys(types) if isinstance(kind, type))
    with_fields = [kind for kind in classes if issubclass(kind, BaseModel) or is_dataclass(kind)]
    for first, second in combinations(with_fields, 2):
        if _fields(first) == _fields(second):
            yield (
                f"outputs {first.__name__} and {second.__name__} have the same fields, so JSON "
                "cannot tell them apart. Give one a field such as `kind: Literal[...]`"
            )


def _fields(kind: Any) -> dict[str, object]:
    if issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    return {field.name: field.type for field in fields(kind)}


def _inner_tools(function: Callable[..., Any]) -> list[str]:
    """The tools of the agents that a function names, and of the agents that those tools name."""
    names, waiting, seen = [], [function], list[object]()
    while waiting:
        for agent in delegation.agents_named_by(waiting.pop(), Agent):
            if not any(agent is each for each in seen):
                seen.append(agent)
                inventory, functions = Inventory(agent), outputs.functions(agent.output_type)
                names += [*inventory.tools, *functions]
                names += [toolset.id or toolset.label for toolset in inventory.unlisted]
                waiting += [*(tool.function for tool in inventory.tools.values())]
                waiting += functions.values()
    return names
