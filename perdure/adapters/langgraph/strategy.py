"""Defines `from_langgraph`."""

from collections.abc import Collection, Iterator
from typing import Any, Unpack

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.graph import StateGraph
from langgraph.graph.state import CompiledStateGraph

from perdure.adapters.langgraph.mirror import GraphStrategy, Mirror
from perdure.adapters.langgraph.one_node import Compiled
from perdure.adapters.langgraph.reading_code import is_async_only
from perdure.adapters.langgraph.runner import Setting
from perdure.adapters.options import Declared, Effects, StrategyOptions
from perdure_protocol.errors import DefinitionError

_DEFAULT_STEPS = 1_000
_OF_A_CHECKPOINT = ("checkpoint_id", "checkpoint_ns")


def from_langgraph(
    name: str,
    graph: Compiled,
    *,
    effects: Effects = (),
    read_only: Collection[str] = (),
    context: Any = None,
    config: RunnableConfig | None = None,
    stream: bool = False,
    asynchronous: bool | None = None,
    **options: Unpack[StrategyOptions],
) -> GraphStrategy:
    """Runs a compiled `StateGraph`, or an agent from `create_agent`, as a strategy.

    Args:
        effects: The nodes that act on the world, or a dict from a node or a tool to its options.
            Any other node is plain, and may run twice.
        read_only: The tools that are safe to repeat. Any other is an effect.
        context: For `runtime.context`. By default, what the strategy's lifespan yields.
        config: As for `invoke`. Unless it has a `thread_id`, that is the run's id.
        stream: Whether to emit the models' text, and what the nodes give their stream writer.
        asynchronous: Whether to run as `ainvoke` does. By default, if any part is only async.
    """
    if not isinstance(graph, CompiledStateGraph):
        mend = (
            "Call .compile() on it"
            if isinstance(graph, StateGraph)
            else "The functional API and a hand-built Pregel are not supported: use a StateGraph"
        )
        problem = f"it takes a compiled StateGraph, and got a {type(graph).__name__}. {mend}"
        raise DefinitionError(name, [problem])
    declared = Declared(effects, read_only)
    declared.check_options(options)
    declared.raise_problems(name)
    config = merge_configs(graph.config, config)
    given = config.get("configurable", {})
    config["configurable"] = {key: given[key] for key in given if key not in _OF_A_CHECKPOINT}
    setting = Setting(
        config=config,
        context=context,
        store=graph.store,
        declared=declared,
        asynchronous=any(_async_parts(graph)) if asynchronous is None else asynchronous,
        stream=stream,
        max_steps=options.get("max_steps") or config.get("recursion_limit") or _DEFAULT_STEPS,
    )
    mirror = Mirror(name, graph, setting, dict(options))
    # A name under read_only may be that of a tool which a node calls by itself.
    declared.refuse_unknown(declared.effects, sorted(mirror.names), "node or tool of the graph")
    declared.raise_problems(name)
    return mirror.strategy


def _async_parts(graph: Compiled) -> Iterator[bool]:
    for spec in graph.builder.nodes.values():
        if isinstance(spec.runnable, CompiledStateGraph):
            yield from _async_parts(spec.runnable)
        else:
            yield is_async_only(spec.runnable) or spec.timeout is not None
    for routers in graph.builder.branches.values():
        yield from (is_async_only(router.path) for router in routers.values())
