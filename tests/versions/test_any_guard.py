"""Wherever a guard is put, a run that it lets pass goes its own way, and one behind it meets it."""

import pytest

from perdure import END, START, PermanentError, Strategy
from tests.versions.building import Order
from tests.versions.walks import Walk

SEEDS = [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 300))]


def strategy(walk, version):
    def node(name):
        def run(state):
            if version == 1 and len(state.trail) == walk.stop:
                raise PermanentError("It waits for the next version.")
            state.trail.append(name)

        return run

    graph = Strategy("order", Order, version=version)
    for name in [*walk.edges, "last", *["guard"] * (version - 1)]:
        graph.node(name=name)(node(name))
    for name in walk.edges:
        *routes, (default, _) = walk.targets(name, version).items()
        for to, step in routes:
            graph.edge(name, to, when=lambda state, step=step: walk.next(state.trail) == step)
        graph.edge(name, default)
    graph.edge(START, "n0")
    graph.edge("last", END)
    if version == 2:
        graph.edge("guard", walk.guarded[1])
        graph.migration(from_version=1, catch_up=["guard"])
    return graph


@pytest.mark.parametrize("seed", SEEDS)
async def test_it_leads_no_run_astray_and_misses_none(harness, seed):
    walk = Walk.drawn(seed)
    run = await harness.start(strategy(walk, 1), {})
    assert (await run.wait()).status == "blocked"
    harness.deploy(new := strategy(walk, 2))
    assert [each.outcome for each in (await harness.migrate(new)).runs] == ["moved"]
    await run.resume()
    walk.check((await harness.run(run.id).result())["trail"])
