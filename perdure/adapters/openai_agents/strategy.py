"""Builds a `Strategy` from an agent of the OpenAI Agents SDK.

START -> model -> END         `tools` is a map over a reply's calls, handoffs among them. It goes
          ^  |     ^          round again while calls are left. `answer` is there only if an agent
          |  v     |          has a `tool_use_behavior`, and may also lead back to `model`.
         tools -> answer

All agents share these nodes. The state says whose turn it is.
"""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain
from typing import Any, Literal, Unpack

from agents import Agent, FunctionTool, HostedMCPTool, RunConfig, RunHooks
from pydantic import PydanticUserError

from perdure.adapters import delegation
from perdure.adapters.calls import OTHER, AdaptedTool, calls_graph
from perdure.adapters.openai_agents import calls, refusals
from perdure.adapters.openai_agents.context import Contexts
from perdure.adapters.openai_agents.handoffs import HandoffNode
from perdure.adapters.openai_agents.parameters import Parameters
from perdure.adapters.openai_agents.roster import Roster
from perdure.adapters.openai_agents.runtime import Runtime
from perdure.adapters.openai_agents.state import AgentRun, state_class
from perdure.adapters.openai_agents.tools import ToolNode
from perdure.adapters.openai_agents.turns import Turns, stops_at_tools
from perdure.adapters.options import Declared, Effects, StrategyOptions
from perdure_protocol.errors import DefinitionError
from perdure_protocol.manifest import END, START
from perdure_strategies.agents.agent import DEFAULT_CONCURRENCY
from perdure_strategies.graph.nodes import Map
from perdure_strategies.strategy import Strategy


def from_openai_agents(
    name: str,
    agent: Agent[Any],
    *,
    effects: Effects = (),
    read_only: Collection[str] = (),
    context: object = None,
    run_config: RunConfig | None = None,
    hooks: RunHooks[Any] | None = None,
    max_turns: int | None = 10,
    stream: bool = False,
    **options: Unpack[StrategyOptions],
) -> Strategy[Any, Any]:
    """Runs the agent, and those that it hands off to, with an activity for each request and call.

    A run's input is `{"prompt": ...}`. Its final state has `output`, `items` and `agent`.

    Args:
        effects: The tools that need options of `tool.effect`, with those options.
        read_only: The tools that are safe to repeat. Every other tool is an effect.
        context: A class, of which each run has its own in its state; or an object that all runs
            share. By default it is what the strategy's lifespan yields.
        run_config: As for `Runner.run`. So are `hooks` and `max_turns`.
        stream: Whether to emit the model's text as it is written.
    """
    if not isinstance(agent, Agent):
        raise DefinitionError(name, [f"it needs an agents.Agent, not a {type(agent).__name__}"])
    declared = Declared(effects, read_only)
    roster = Roster(agent, declared.problems)
    runtime = Runtime(roster, Contexts(context), run_config, hooks or RunHooks(), max_turns, stream)
    roster.spell_out(declared)
    inner = refusals.inner_tools(roster, declared)
    declared.problems += delegation.problems(inner, declared.read_only)
    not_served = [*roster.tool_names, *_hosted_servers(roster), *chain(*inner.values())]
    _check(runtime, declared, options, not_served)
    state = _state(runtime, declared)
    servers = roster.has_servers
    other = ToolNode(runtime, None, {} if servers else None)
    body = calls_graph(
        list(_tools(runtime, declared, not_served)),
        AdaptedTool(OTHER, other.run, "per_call" if servers else "never"),
        declared,
        other_acts=servers,
    )
    declared.raise_problems(name)

    strategy: Strategy[Any, Any] = Strategy(name, state, **options)
    turns = Turns(runtime)
    limit = run_config and run_config.tool_execution
    strategy.node(name="model", metered=True)(turns.model)
    tools = strategy.map(
        "tools",
        body,
        over=partial(calls.due, roster),
        into=partial(calls.gather, roster),
        concurrency=(limit and limit.max_function_tool_concurrency) or DEFAULT_CONCURRENCY,
    )
    assert isinstance(tools, Map)
    tools.of_calls = True
    strategy.edge(START, "model")
    strategy.edge("model", END, when=_is_finished)
    strategy.edge("model", "tools", when=_has_calls)
    strategy.edge("model", "model")
    strategy.edge("tools", "tools", when=_has_calls)
    if any(map(stops_at_tools, roster.agents.values())):
        strategy.node(name="answer", metered=_is_guarded(runtime))(turns.answer)
        strategy.edge("tools", "answer", when=turns.may_answer)
        strategy.edge("answer", END, when=_is_finished)
        strategy.edge("answer", "model")
    strategy.edge("tools", "model")
    return strategy


def _is_finished(state: AgentRun) -> bool:
    return state.progress.finished


def _has_calls(state: AgentRun) -> bool:
    return bool(state.progress.due)


def _is_guarded(runtime: Runtime) -> bool:
    """Whether `answer` may reach a model, as guardrails often do. A replay then leaves it be."""
    ending = [agent for agent in runtime.roster.agents.values() if stops_at_tools(agent)]
    shared = runtime.run_config and runtime.run_config.output_guardrails
    return bool(shared) or any(agent.output_guardrails or agent.mcp_servers for agent in ending)


def _check(runtime: Runtime, declared: Declared, options: Any, not_served: list[str]) -> None:
    roster, config, turns = runtime.roster, runtime.run_config, runtime.max_turns
    elsewhere = [name for name in options if name in refusals.KEPT_ELSEWHERE]
    declared.problems += map(refusals.of_option, elsewhere)
    declared.check_options({name: None for name in options if name not in elsewhere})
    if isinstance(config, RunConfig):
        declared.problems += refusals.of_config(config)
    elif config is not None:
        declared.problems.append("run_config= must be an agents.RunConfig")
    if turns is not None and not (isinstance(turns, int) and turns >= 1):
        declared.problems.append("max_turns must be 1 or more, or None")
    declared.problems += refusals.of_agents(roster, declared)
    what = "function tool or handoff of its agents"
    declared.refuse_unknown(declared.effects, [*roster.tool_names, *roster.handoff_names], what)
    if not roster.has_servers:  # A server names its tools only once it is connected.
        declared.refuse_unknown(declared.read_only, [*not_served, *roster.handoff_names], what)


def _hosted_servers(roster: Roster) -> list[str]:
    tools = (tool for agent in roster.agents.values() for tool in agent.tools)
    return [tool.tool_config["server_label"] for tool in tools if isinstance(tool, HostedMCPTool)]


def _state(runtime: Runtime, declared: Declared) -> type[AgentRun]:
    roster = runtime.roster
    try:
        return state_class(list(roster.agents), roster.output_type, runtime.contexts.field())
    except PydanticUserError:
        declared.problems.append(
            "the class under context=, or an output_type, cannot be JSON. Give a context that "
            "holds clients as an object, or yield it from the strategy's lifespan"
        )
        return AgentRun


def _tools(runtime: Runtime, declared: Declared, not_served: list[str]) -> Iterator[AdaptedTool]:
    roster = runtime.roster
    for name, tool in roster.tools.items():
        run, parameters = ToolNode(runtime, name, declared.of_tool(name)).run, Parameters(tool)
        arguments = runtime.arguments.get(name)
        yield AdaptedTool(name, run, _approval(tool), False, parameters.names, arguments, "context")
    for name in roster.handoff_names:
        ways = [ways[name] for ways in roster.ways.values() if name in ways]
        if not any(way.has_callback for way in ways) and name not in declared.effects:
            declared.read_only.append(name)
        names = [key for way in ways for key in way.handoff.input_json_schema.get("properties", ())]
        run = HandoffNode(runtime, name, declared.of_tool(name)).run
        yield AdaptedTool(name, run, parameters=sorted({*names}), writes="context")
    known = {*not_served, *roster.handoff_names}
    for name in {*declared.read_only} - known:  # The tools of MCP servers.
        yield AdaptedTool(name, ToolNode(runtime, name, None).run, "per_call")


def _approval(tool: FunctionTool) -> Literal["never", "always", "per_call"]:
    if callable(tool.needs_approval):
        return "per_call"
    return "always" if tool.needs_approval else "never"
