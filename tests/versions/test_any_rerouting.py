"""Whoever lists what `check` names under catch_up is warned before a run can pay wrongly."""

from functools import partial

import pytest

from perdure import START, PermanentError, Strategy
from tests.versions.building import Order
from tests.versions.reroutings import reroutings
from tests.versions.test_any_guard import SEEDS


def strategy(drawn, paid, edges, version):
    def node(name):
        def run(state):
            if version == 1 and name == drawn.stop:
                raise PermanentError("It waits for the next version.")
            paid.extend([name] * drawn.pays(name))

        return run

    graph = Strategy(drawn.name, Order, version=version)
    for name, (taken, *others) in edges.items():
        (graph.effect if drawn.pays(name) else graph.node)(name=name)(node(name))
        for other in others:
            graph.edge(name, other, when=lambda state: False)
        graph.edge(name, taken)
    graph.edge(START, "first")
    return graph


@pytest.mark.parametrize("seed", SEEDS)
async def test_it_pays_on_no_route_that_it_would_not_take(harness, seed):
    for drawn in reroutings(seed):
        build = partial(strategy, drawn, paid := [])
        run = await harness.start(build(drawn.old, 1), {})
        assert (await run.wait()).status == "blocked"
        if new := await drawn.follow_advice(harness, build):
            break
    harness.deploy(new)
    await harness.migrate(new)
    await run.resume()
    drawn.check(await run.wait(), paid)
