"""Builds the strategy of a Pydantic AI agent.

START -> model -> END
          ^  |
          |  v
         tools      a map over the calls that may run together

`model` also leads to itself, when the framework has the model try again. `tools` does so while
calls of the same reply wait for their turn.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Unpack

from pydantic_ai import Agent
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import UsageLimits

from perdure.adapters.calls import OTHER, AdaptedTool, calls_graph
from perdure.adapters.options import Declared, Effects, StrategyOptions
from perdure.adapters.pydantic_ai import outputs, refusals
from perdure.adapters.pydantic_ai.deps import can_be_json
from perdure.adapters.pydantic_ai.inventory import Inventory
from perdure.adapters.pydantic_ai.model_step import ModelStep
from perdure.adapters.pydantic_ai.runs import Runner
from perdure.adapters.pydantic_ai.state import AgentState, close_calls, open_calls, state_class
from perdure.adapters.pydantic_ai.tool_step import ToolStep
from perdure_protocol.errors import DefinitionError
from perdure_protocol.manifest import END, START
from perdure_strategies.agents.agent import DEFAULT_CONCURRENCY
from perdure_strategies.graph.nodes import Map
from perdure_strategies.strategy import Strategy


def from_pydantic_ai(
    name: str,
    agent: Agent[Any, Any],
    *,
    effects: Effects = (),
    read_only: Collection[str] = (),
    deps: object = None,
    stream: bool = False,
    model: Model | str | None = None,
    model_settings: ModelSettings | None = None,
    usage_limits: UsageLimits | None = None,
    **options: Unpack[StrategyOptions],
) -> Strategy[AgentState, Any]:
    """The agent as a strategy, whose input is `{"prompt": ...}`. The agent is not changed.

    Args:
        effects: Options for tools that act, by name. A tool is an effect even if it is not here.
        read_only: The tools and output functions that are safe to repeat.
        deps: The agent's deps for every run. They may instead come from a lifespan, or as data in
            each run's input.
        stream: Whether to emit the model's text as it is written.
        model: As for `agent.run`, and so are `model_settings` and `usage_limits`.
    """
    if not isinstance(agent, Agent):
        kind = type(agent).__name__
        raise DefinitionError(name, [f"it takes a pydantic_ai.Agent, not a {kind}. Unwrap it"])
    declared, inventory = Declared(effects, read_only), Inventory(agent)
    declared.check_options(options)
    not_tools = refusals.check(agent, inventory, declared)
    if model is None and agent.model is None and agent.root_capability.get_model() is None:
        declared.problems.append("its agent has no model. Give one as model=")

    runner = Runner(
        agent=agent,
        deps=deps,
        model=model,
        model_settings=model_settings,
        usage_limits=usage_limits,
    )
    names = {*inventory.tools, *declared.effects, *declared.read_only} - not_tools
    in_input = deps is None and can_be_json(agent.deps_type)
    writes = "deps" if in_input else None
    calls = calls_graph(
        [replace(_adapted(tool, runner, inventory, declared), writes=writes) for tool in names],
        AdaptedTool(OTHER, ToolStep(runner, None, {}, None).run, asks=True),
        declared,
        other_acts=True,  # A hook, a wrapper or a `prepare` may offer a tool under any name.
    )
    declared.raise_problems(name)

    state = state_class(outputs.union(agent.output_type), agent.deps_type if in_input else None)
    strategy: Strategy[AgentState, Any] = Strategy(name, state, **options)
    strategy.node(name="model", metered=True)(ModelStep(runner, inventory, stream).take)
    tools = strategy.map(
        "tools", calls, over=open_calls, into=close_calls, concurrency=DEFAULT_CONCURRENCY
    )
    assert isinstance(tools, Map)
    tools.of_calls = True

    strategy.edge(START, "model")
    strategy.edge("model", END, when=lambda state: state.progress.finished)
    for source in ("model", "tools"):
        strategy.edge(source, "tools", when=lambda state: state.progress.next_calls())
        strategy.edge(source, "model")
    return strategy


def _adapted(name: str, runner: Runner, inventory: Inventory, declared: Declared) -> AdaptedTool:
    known = inventory.tools.get(name)
    tool = AdaptedTool(name, ToolStep(runner, name, declared.of_tool(name), known).run, asks=True)
    if known is not None:
        tool.approval = "always" if known.requires_approval else "never"
        tool.parameters, tool.arguments = known.parameters, known.arguments
    return tool
