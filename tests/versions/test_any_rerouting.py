"""Whoever lists what `check` names under catch_up is warned before a run can pay wrongly."""

import pytest

from perdure import START, PermanentError, Strategy
from tests.versions.building import Order
from tests.versions.reroutings import Rerouting
from tests.versions.test_any_guard import SEEDS


@pytest.mark.parametrize("seed", SEEDS)
async def test_it_pays_on_no_route_that_it_would_not_take(harness, seed):
    drawn, paid = Rerouting.drawn(seed), []

    def build(edges, version):
        def node(name):
            def run(state):
                if version == 1 and name == drawn.stop:
                    raise PermanentError("It waits for the next version.")
                paid.extend([name] * drawn.pays(name))

            return run

        graph = Strategy("order", Order, version=version)
        for name, (taken, *others) in edges.items():
            (graph.effect if drawn.pays(name) else graph.node)(name=name)(node(name))
            for other in others:
                graph.edge(name, other, when=lambda state: False)
            graph.edge(name, taken)
        graph.edge(START, "first")
        return graph

    run = await harness.start(build(drawn.old, 1), {})
    assert (await run.wait()).status == "blocked"
    if new := await drawn.follow_advice(harness, build):
        harness.deploy(new)
        await harness.migrate(new)
        await run.resume()
        await run.wait()
        drawn.check(paid)
