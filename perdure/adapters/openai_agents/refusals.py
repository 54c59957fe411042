"""Says what in a definition cannot be kept safe, and how to mend it."""

from collections.abc import Iterator
from typing import Any

import agents
from agents import Agent, FunctionTool, Handoff, HostedMCPTool, RunConfig, ToolOriginType
from agents.sandbox import SandboxAgent
from agents.tool import get_function_tool_origin

from perdure.adapters.delegation import agents_named_by
from perdure.adapters.openai_agents.roster import Roster, output_type_of
from perdure.adapters.options import Declared

KEPT_ELSEWHERE = ("session", "conversation_id", "previous_response_id", "auto_previous_response_id")
"""The options of `Runner.run` that keep the conversation outside the run."""

_SAFE_TO_REPEAT = (
    agents.WebSearchTool,
    agents.FileSearchTool,
    agents.CodeInterpreterTool,
    agents.ImageGenerationTool,
)
_SETTINGS = {
    "sandbox": "A sandbox would not outlive its worker",
    "input_queue": "What is queued would not outlive its worker",
    "run_handoff_input_guardrails": "Check the input in the handoff's input_filter",
    "input_guardrail_input_format": "Guardrails get the input as it was given",
}


def is_agent(tool: FunctionTool) -> bool:
    origin = get_function_tool_origin(tool)
    return origin is not None and origin.type is ToolOriginType.AGENT_AS_TOOL


def of_option(name: str) -> str:
    return (
        f"{name}= keeps the conversation where a retry would add to it twice, and a rollback "
        "could not shorten it. Start the next run with this one's `items` as its `history`"
    )


def of_config(config: RunConfig) -> Iterator[str]:
    for setting, mend in _SETTINGS.items():
        if getattr(config, setting, None):
            yield f"run_config cannot set {setting}. {mend}"
    if config.tool_execution and config.tool_execution.pre_approval_tool_input_guardrails:
        yield (
            "run_config cannot set pre_approval_tool_input_guardrails. Leave it out: they still "
            "run after the approval"
        )


def of_agents(roster: Roster, declared: Declared) -> Iterator[str]:
    for name, agent in roster.agents.items():
        if isinstance(agent, SandboxAgent):
            yield f"'{name}' is a SandboxAgent, whose sandbox would not outlive its worker"
        for server in agent.mcp_servers:
            if getattr(server, "max_retry_attempts", 0):
                yield (
                    f"MCP server '{server.name}' has max_retry_attempts, so it could repeat a call "
                    "that went through. Set that to 0"
                )
        yield from _of_other_tools(agent, declared)
    yield from _of_outputs(roster)
    for node, tool in roster.tools.items():
        if is_agent(tool) and node not in declared.read_only:
            yield (
                f"tool '{node}' is an agent, whose own calls could not be kept from repeating. "
                "If it only reads, list it under read_only=. If it acts, hand off to it"
            )
        if tool.defer_loading or tool.qualified_name != tool.name or tool.allowed_callers:
            yield (
                f"tool '{node}' has a namespace, defer_loading or allowed_callers. Give it as a "
                "plain function tool"
            )


def inner_tools(roster: Roster, declared: Declared) -> dict[str, list[str]]:
    """For each read-only tool or handoff, whatever may act in the agents that it runs."""
    ways = [(name, way) for ways in roster.ways.values() for name, way in ways.items()]
    inner = {node: _agents_of(tool) for node, tool in roster.tools.items()}
    for name, way in (pair for pair in ways if pair[1].callback):
        inner[name] = [*inner.get(name, ()), *agents_named_by(way.callback, Agent)]
    found = {n: [*_acts_of(each, {})] for n, each in inner.items() if n in declared.read_only}
    for node, tool in roster.tools.items():
        if is_agent(tool) and not inner[node]:
            declared.problems.append(f"the agent of tool '{node}' cannot be found. Hand off to it")
    return found


def _agents_of(tool: FunctionTool) -> list[Agent[Any]]:
    # `as_tool` declares only its agent's name, but the tool holds the agent.
    held = [value for value in vars(tool).values() if isinstance(value, Agent)]
    return held or agents_named_by(getattr(tool, "__wrapped__", tool.on_invoke_tool), Agent)


def _acts_of(found: list[Agent[Any]], seen: dict[int, object]) -> Iterator[str]:
    for first in found:
        roster = Roster(first, problems := list[str]())
        for agent in (agent for agent in roster.agents.values() if id(agent) not in seen):
            seen[id(agent)] = agent
            yield from (server.name for server in agent.mcp_servers)
            ways = roster.ways[agent.name]
            unknown = (h.tool_name for h in agent.handoffs if isinstance(h, Handoff) and problems)
            yield from (*unknown, *(name for name, way in ways.items() if way.has_callback))
            for tool in (tool for tool in agent.tools if not isinstance(tool, _SAFE_TO_REPEAT)):
                hosted = tool.tool_config if isinstance(tool, HostedMCPTool) else None
                yield hosted["server_label"] if hosted else tool.name
                if isinstance(tool, FunctionTool):
                    yield from _acts_of(_agents_of(tool), seen)


def _of_outputs(roster: Roster) -> Iterator[str]:
    by_fields: dict[frozenset[str], Any] = {}
    for kind in map(output_type_of, roster.agents.values()):
        fields = getattr(kind, "model_fields", None) or getattr(kind, "__dataclass_fields__", ())
        if fields and (twin := by_fields.setdefault(frozenset(fields), kind)) != kind:
            yield (
                f"the output types {twin.__name__} and {kind.__name__} have the same fields, so a "
                "stored output could be either. Give one of them a field of its own"
            )


def _of_other_tools(agent: Agent[Any], declared: Declared) -> Iterator[str]:
    for tool in agent.tools:
        if isinstance(tool, HostedMCPTool):
            label = tool.tool_config["server_label"]
            if (
                label not in declared.read_only
                or tool.tool_config.get("require_approval") != "never"
            ):
                yield (
                    f"HostedMCPTool '{label}' acts inside a model request, which may be repeated. "
                    "Give the server under mcp_servers=. If it only reads, list its label under "
                    "read_only=, and set require_approval to 'never'"
                )
        elif not isinstance(tool, (FunctionTool, *_SAFE_TO_REPEAT)):
            yield (
                f"agent '{agent.name}' has a {type(tool).__name__}, whose calls cannot run as "
                "effects. Give it a function tool that does the same"
            )
