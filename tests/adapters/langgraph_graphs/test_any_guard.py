"""Wherever a guard is put, a run that it lets pass goes its own way, and one behind it meets it."""

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from perdure.adapters import from_langgraph
from tests.adapters.langgraph_graphs.support import Log, asked
from tests.adapters.langgraph_graphs.versions import finish
from tests.versions.test_any_guard import SEEDS
from tests.versions.walks import Walk, without_guard


def strategy(walk, version):
    def node(name):
        def run(state):
            if name != "guard" and len(without_guard(state["log"])) == walk.stop:
                interrupt(name)
            return {"log": [name]}

        return run

    builder = StateGraph(Log).add_edge(START, "n0")
    for name in [*walk.edges, "last", *["guard"] * (version - 1)]:
        builder.add_node(name, node(name))
    for name in walk.edges:
        if len(targets := walk.targets(name, version)) == 1:
            builder.add_edge(name, *targets)
        else:
            paths = {step: to for to, step in targets.items()}
            builder.add_conditional_edges(name, lambda state: walk.next(state["log"]), paths)
    if version == 2:
        builder.add_edge("guard", walk.guarded[1])
    effects = {name: {"asks_first": True} for name in walk.edges}
    return from_langgraph("walk", builder.compile(), version=version, effects=effects)


@pytest.mark.parametrize("seed", SEEDS)
async def test_it_leads_no_run_astray_and_misses_none(harness, deploy, seed):
    walk = Walk.drawn(seed)
    await asked(run := await harness.start(strategy(walk, 1), {}))
    (new := strategy(walk, 2)).migration(from_version=1, catch_up=["guard"])
    await deploy(new)
    walk.check(await finish(run))
