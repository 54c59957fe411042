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

from perdure.adapters.openai_agents.parameters import Parameters
from perdure.adapters.options import Declared
from perdure_protocol.errors import PermanentError


@dataclass
class Way:
    """A handoff, and the agent that it leads to."""

    handoff: Handoff[Any, Any]
    target: Agent[Any]
    has_callback: bool = False
    callback: Any = None
    input_type: TypeAdapter[Any] | None = None


class Roster:
    def __init__(self, first: Agent[Any], problems: list[str]) -> None:
        self.agents: dict[str, Agent[Any]] = {}
        """By name, beginning with the first."""
        self.ways: dict[str, dict[str, Way]] = {}
        """By the name of the agent that hands off, and then by the name that its model calls."""
        self.tools: dict[str, FunctionTool] = {}
        """By node."""
        self.owners: dict[str, Agent[Any]] = {}
        """By a tool's node."""
        self._problems = problems
        self._visit(first)
        self._name_tools()
        self.has_servers = any(agent.mcp_servers for agent in self.agents.values())
        self._as_defined = {name: _parts(agent) for name, agent in self.agents.items()}

    def check_unchanged(self, agent: Agent[Any]) -> None:
        """What an agent gains later has no node, and nothing has judged whether it is safe."""
        if not _parts(agent).keys() <= self._as_defined[agent.name].keys():
            raise PermanentError(
                f"Agent '{agent.name}' got a tool, a handoff or an MCP server after "
                "from_openai_agents. Add it before, and use is_enabled= to hold it back."
            )

    def node_of(self, agent: str, tool: str) -> str | None:
        own = (node for node, owner in self.owners.items() if owner.name == agent)
        return next((node for node in own if self.tools[node].name == tool), None)

    @property
    def tool_names(self) -> list[str]:
        """Each name by which `effects=` and `read_only=` may know a tool."""
        return [*dict.fromkeys([*self.tools, *(tool.name for tool in self.tools.values())])]

    @property
    def handoff_names(self) -> list[str]:
        return sorted({name for ways in self.ways.values() for name in ways})

    @property
    def output_type(self) -> Any:
        kinds = [output_type_of(self.agents[name]) for name in sorted(self.agents)]
        kinds += [str] if any(map(may_stop_with_text, self.agents.values())) else []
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
                yield Way(each, target, has_callback, captured.get("on_handoff"), next(types, None))
            else:
                self._problems.append(
                    f"handoff '{each.tool_name}' picks its agent as it runs, so that agent's tools "
                    "are not known. Use one handoff(agent) for each, with is_enabled="
                )

    def _name_tools(self) -> None:
        """Among several agents, a node has its agent's name. So no deploy can pass it on to
        another agent's tool, with the calls and the undos that live runs have there."""
        for agent in self.agents.values():
            prefix = re.sub(r"\W+", "_", agent.name.lower()).strip("_")
            for tool in (tool for tool in agent.tools if isinstance(tool, FunctionTool)):
                node = f"{prefix}.{tool.name}" if len(self.agents) > 1 else tool.name
                if self.tools.get(node, tool) is not tool or tool.name in self.handoff_names:
                    self._problems.append(f"two tools or handoffs are named '{node}'. Rename one")
                elif self.owners.get(node, agent) is not agent:
                    self._problems.append(f"two agents' names both give '{node}'. Rename one")
                self.tools[node], self.owners[node] = tool, agent

    def spell_out(self, declared: Declared) -> None:
        """Lets a tool's own name stand for each of its nodes that is not named in full."""
        named = {*declared.effects, *declared.read_only}
        for name in sorted(named - self.tools.keys()):
            nodes = [n for n, tool in self.tools.items() if tool.name == name and n not in named]
            if len({id(self.tools[node]) for node in nodes}) > 1:
                self._problems.append(
                    f"agents have different tools named '{name}'. Say which: {', '.join(nodes)}"
                )
            if name in declared.effects:
                declared.effects |= dict.fromkeys(nodes, declared.effects[name])
            else:
                declared.read_only += nodes


def output_type_of(agent: Agent[Any]) -> Any:
    if isinstance(agent.output_type, AgentOutputSchemaBase):
        return getattr(agent.output_type, "output_type", Any)
    return agent.output_type or str


def may_stop_with_text(agent: Agent[Any]) -> bool:
    """Whether a tool's result may be its answer, though that is not of its `output_type`."""
    behavior, kind = agent.tool_use_behavior, output_type_of(agent)
    if behavior == "run_llm_again" or callable(behavior):
        return False
    tools = (tool for tool in agent.tools if isinstance(tool, FunctionTool))
    ending = (tool for tool in tools if stops_at(agent, tool))
    return bool(agent.mcp_servers) or any(Parameters(tool).returns != kind for tool in ending)


def stops_at(agent: Agent[Any], tool: FunctionTool) -> bool:
    behavior = agent.tool_use_behavior
    return not isinstance(behavior, dict) or tool.name in behavior["stop_at_tool_names"]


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
