"""Finds the agents, tools and handoffs that a run can reach, and names a node for each call."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

from agents import Agent, AgentOutputSchemaBase, FunctionTool, Handoff, handoff
from pydantic import TypeAdapter

from perdure_protocol.errors import PermanentError


@dataclass
class Way:
    """A handoff, and the agent that it leads to."""

    handoff: Handoff[Any, Any]
    target: Agent[Any]
    has_callback: bool = False
    input_type: TypeAdapter[Any] | None = None


class Roster:
    def __init__(self, first: Agent[Any], problems: list[str]) -> None:
        self.agents: dict[str, Agent[Any]] = {}
        """By name, beginning with the first."""
        self.ways: dict[str, dict[str, Way]] = {}
        """By the name of the agent that hands off, and then by the name that its model calls."""
        self.tools: dict[str, FunctionTool] = {}
        """By node."""
        self._problems = problems
        self._visit(first)
        self._name_tools(first)
        self.has_servers = any(agent.mcp_servers for agent in self.agents.values())
        self._as_defined = {name: _parts(agent) for name, agent in self.agents.items()}

    def check_unchanged(self, agent: Agent[Any]) -> None:
        """What an agent gains later has no node, and nothing has judged whether it is safe."""
        if not _parts(agent).keys() <= self._as_defined[agent.name].keys():
            raise PermanentError(
                f"Agent '{agent.name}' got a tool, a handoff or an MCP server after "
                "from_openai_agents. Add it before, and use is_enabled= to hold it back."
            )

    def node_of(self, tool: FunctionTool) -> str | None:
        return next((node for node, each in self.tools.items() if each is tool), None)

    @property
    def handoff_names(self) -> list[str]:
        return sorted({name for ways in self.ways.values() for name in ways})

    @property
    def output_type(self) -> Any:
        kinds = [output_type_of(self.agents[name]) for name in sorted(self.agents)]
        return Any if Any in kinds else reduce(or_, kinds) | None

    def _visit(self, agent: Agent[Any]) -> None:
        if agent.name in self.agents:
            if self.agents[agent.name] is not agent:
                self._problems.append(
                    f"two agents are named '{agent.name}', and a run knows its agent by name. "
                    "Rename one"
                )
            return
        self.agents[agent.name] = agent
        self.ways[agent.name] = {way.handoff.tool_name: way for way in self._ways_from(agent)}
        for way in self.ways[agent.name].values():
            self._visit(way.target)

    def _ways_from(self, agent: Agent[Any]) -> Iterator[Way]:
        for each in agent.handoffs:
            if isinstance(each, Agent):
                yield Way(handoff(each), each)
                continue
            # A Handoff gives only its agent's name, and calling it would run its `on_handoff`.
            captured = dict(_captured(each.on_invoke_handoff))
            targets = (value for value in captured.values() if isinstance(value, Agent))
            if target := next((one for one in targets if one.name == each.agent_name), None):
                types = (value for value in captured.values() if isinstance(value, TypeAdapter))
                has_callback = captured.get("on_handoff", True) is not None
                yield Way(each, target, has_callback, next(types, None))
            else:
                self._problems.append(
                    f"handoff '{each.tool_name}' picks its agent as it runs, so that agent's tools "
                    "are not known. Use one handoff(agent) for each, with is_enabled="
                )

    def _name_tools(self, first: Agent[Any]) -> None:
        owned = [
            (agent, tool)
            for agent in self.agents.values()
            for tool in agent.tools
            if isinstance(tool, FunctionTool)
        ]
        # Sorted, so that the order of the handoffs has no say in a name.
        owned.sort(key=lambda pair: (pair[0] is not first, pair[0].name))
        for agent, tool in owned:
            if self.node_of(tool):
                continue
            is_shared = any(each.name == tool.name and each is not tool for _, each in owned)
            prefix = re.sub(r"\W+", "_", agent.name.lower()).strip("_")
            node = f"{prefix}.{tool.name}" if is_shared and agent is not first else tool.name
            if node in self.tools or node in self.handoff_names:
                self._problems.append(f"two tools or handoffs are named '{node}'. Rename one")
            self.tools[node] = tool


def output_type_of(agent: Agent[Any]) -> Any:
    if isinstance(agent.output_type, AgentOutputSchemaBase):
        return getattr(agent.output_type, "output_type", Any)
    return agent.output_type or str


def _parts(agent: Agent[Any]) -> dict[int, object]:
    return {id(part): part for part in (*agent.tools, *agent.handoffs, *agent.mcp_servers)}


def _captured(function: Any) -> Iterator[tuple[str, object]]:
    """The variables that a function, or those that a partial binds, takes from around it."""
    if isinstance(function, partial):
        for part in filter(callable, (function.func, *function.args)):
            yield from _captured(part)
    elif inspect.isfunction(function):
        with suppress(ValueError):  # One of them has no value yet.
            found = inspect.getclosurevars(function)
            yield from {**found.globals, **found.nonlocals}.items()
