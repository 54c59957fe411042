"""A run is moved from inside a half-finished map, a parallel block or a nested strategy."""

import pytest

from perdure import END, RunBlocked
from tests.versions.building import (
    Cents,
    each,
    finished,
    moved,
    own,
    parked,
    refusal,
    shared,
    to_cents,
)


@pytest.fixture
async def halfway(harness, world):
    """One item has finished, one is at its approval, and one has not started."""
    body = world.graph(1, "ask?", "pay!", name="item")
    run = await parked(harness, world.graph(1, each("all", body)))
    await run.approve()
    assert (await run.wait()).at == ["all[1]/ask"]
    return run


async def test_finished_open_and_unstarted_items_are_all_converted(harness, world, halfway):
    body = world.graph(2, "review?", "pay!", state=Cents, name="item", show=["cents"])
    body.migration(from_version=1, nodes={"ask": "review"})(to_cents)

    def totals(graph):
        return graph.map(
            "all",
            body,
            over=lambda state: [],
            into=lambda state, items: state.trail.extend(str(item.cents) for item in items),
        )

    await moved(harness, world.graph(1, totals))
    assert (await finished(halfway))["trail"] == ["100", "200", "300"]
    assert len(set(world.keys)) == len(world.did) == 3


async def test_every_item_of_a_map_catches_up_even_one_that_had_finished(harness, world, halfway):
    body = world.graph(2, "fraud", "ask?", "pay!", name="item")
    assert "'all/fraud' now comes before" in await refusal(
        harness, world.graph(1, each("all", body))
    )
    body.migration(from_version=1, catch_up=["fraud"])
    await moved(harness, world.graph(1, each("all", body)))
    assert (await finished(halfway))["trail"] == ["pay fraud", "fraud pay", "fraud pay"]


async def test_a_finished_item_whose_catch_up_turns_away_from_its_effect_blocks(
    harness, world, halfway
):
    body = world.graph(2, "fraud", "ask?", "pay!", name="item")
    body.edge("fraud", END, when=lambda state: state.amount == 1)
    body.migration(from_version=1, catch_up=["fraud"])
    await moved(harness, world.graph(1, each("all", body)))
    with pytest.raises(RunBlocked, match="leaves behind the effect of all/pay"):
        await halfway.result()


async def test_no_position_moves_out_of_a_half_finished_map(harness, world, halfway):
    new = world.graph(2, each("all", world.graph(1, "pay!", name="item")), "ask?")
    new.migration(from_version=1, nodes={"all/ask": "ask"})
    assert "into or out of a map or parallel block" in await refusal(harness, new)


async def test_an_effect_that_items_have_done_is_not_done_again_after_the_map(
    harness, world, halfway
):
    new = world.graph(2, each("all", world.graph(1, "ask?", name="item")), "pay!")
    new.migration(from_version=1, nodes={"all/pay": "pay"})
    assert "would do it again as 'pay'" in await refusal(harness, new)


def both(world, *branches):
    return lambda graph: graph.parallel("both", *(world.add(graph, step) for step in branches))


async def test_branches_are_renamed_reordered_and_added_while_one_waits(harness, world):
    run = await parked(harness, world.graph(1, both(world, "pay!", "ask?")))
    new = world.graph(2, both(world, "extra", "review?", "send!"), state=Cents)
    nodes = {"both/pay": "both/send", "both/ask": "both/review"}
    new.migration(from_version=1, nodes=nodes)(to_cents)
    await moved(harness, new)
    assert await finished(run) == {"cents": 500, "big": False, "trail": ["extra", "pay"]}
    assert world.did == ["pay", "extra"]


async def test_the_work_of_a_removed_branch_is_dropped_only_by_declaration(harness, world):
    run = await parked(harness, world.graph(1, both(world, "lookup", "ask?")))
    new = world.graph(2, both(world, "ask?"))
    assert "the work of branch 'both/lookup' would be lost" in await refusal(harness, new)
    new.migration(from_version=1, nodes={"both/lookup": None})
    await moved(harness, new)
    assert (await finished(run))["trail"] == []


async def test_an_outer_and_a_nested_strategy_each_migrate_their_own_part(harness, world):
    old = world.graph(4, "ask?", "pay!", name="inner")
    run = await parked(harness, world.graph(1, own("sub", old)))
    inner = world.graph(6, "review?", "pay!", state=Cents, name="inner")
    inner.migration(from_version=3)(lambda old: 1 / 0)
    inner.migration(from_version=4, nodes={"ask": "approve"})(to_cents)
    inner.migration(from_version=5, nodes={"approve": "review"})
    outer = world.graph(2, own("part", inner))
    outer.migration(from_version=1, nodes={"sub": "part"})
    await moved(harness, outer)
    assert (await run.wait()).at == ["part/review"]
    assert (await finished(run))["trail"] == ["pay"]


async def test_a_new_node_in_a_subgraph_that_the_run_has_left_needs_a_ruling(harness, world):
    def outer(version, *inside):
        return world.graph(version, shared("sub", world.graph(1, *inside, name="sub")), "ask?")

    run = await parked(harness, outer(1, "lookup"))
    new = outer(2, "lookup", "fraud")
    assert "or all of 'sub' under catch_up" in await refusal(harness, new)
    new.migration(from_version=1, catch_up=["sub"])
    await moved(harness, new)
    assert (await finished(run))["trail"] == ["lookup", "lookup", "fraud"]


async def test_no_run_moves_backward_in_a_nested_strategy(harness, world):
    def outer(version):
        return world.graph(1, own("sub", world.graph(version, "ask?", "pay!", name="inner")))

    run = await parked(harness, outer(2))
    assert "on version 2 of 'inner', and no run moves backward" in await refusal(harness, outer(1))
    harness.deploy(outer(1))
    await run.approve()
    for _ in range(8):  # An old worker gets the first few tries of a rolling deploy.
        await harness._move()
    harness.deploy(outer(2))
    assert (await run.result())["trail"] == ["pay"]
    assert "blocked" not in [entry.kind for entry in await run.log()]
