"""Whoever lists what `check` names under catch_up is refused before a run can pay wrongly."""

from functools import partial

import pytest
from langgraph.graph import END, START, StateGraph
from langgraph.types import interrupt

import perdure
from perdure.adapters import from_langgraph
from tests.adapters.langgraph_graphs.support import Log, asked
from tests.versions.reroutings import reroutings
from tests.versions.test_any_guard import SEEDS


def strategy(drawn, paid, edges, version):
    def node(name):
        def run(state):
            if name == drawn.stop:
                interrupt(name)
            paid.extend([name] * drawn.pays(name))

        return run

    builder = StateGraph(Log).add_edge(START, "first")
    for name, targets in edges.items():
        builder.add_node(name, node(name))
        routes = [END if to == perdure.END else to for to in targets]
        if len(routes) == 1:
            builder.add_edge(name, *routes)
        else:
            builder.add_conditional_edges(name, lambda state, to=routes[0]: to, routes)
    effects = {name: {"asks_first": True} for name in filter(drawn.pays, edges)}
    return from_langgraph(drawn.name, builder.compile(), version=version, effects=effects)


@pytest.mark.parametrize("seed", SEEDS)
async def test_it_pays_on_no_route_that_it_would_not_take(harness, seed):
    for drawn in reroutings(seed):
        build = partial(strategy, drawn, paid := [])
        await asked(run := await harness.start(build(drawn.old, 1), {}))
        if new := await drawn.follow_advice(harness, build):
            break
    harness.deploy(new)
    await harness.migrate(new)
    while (status := await run.wait()).status == "waiting":
        await run.approve(request=status.approvals[0].id, answer=True)
    drawn.check(status, paid)
