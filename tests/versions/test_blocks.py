"""A run is moved from inside a half-finished map, a parallel block or a nested strategy."""

import uuid

import pytest
from pydantic import Field

from perdure import END, RunBlocked
from perdure_strategies.graph.compiler import compile_strategy
from perdure_workflows.versions import offline_check
from tests.versions.building import Cents, Order, each, own, shared, to_cents
from tests.versions.driving import finished, moved, parked, refusal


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


class Ticketed(Order):
    ticket: str = Field(default_factory=lambda: uuid.uuid4().hex)


async def test_branches_that_could_not_be_joined_once_converted_block_the_move(harness, world):
    run = await parked(harness, world.graph(1, both(world, "pay!", "ask?")))
    new = world.graph(2, both(world, "pay!", "ask?"), state=Ticketed)
    assert "would come to differ in 'ticket'" in await refusal(harness, new)
    new.migration(from_version=1)(lambda old: {**old, "ticket": "none"})
    await moved(harness, new)
    assert await finished(run) == {"amount": 5, "big": False, "trail": ["pay"], "ticket": "none"}


async def test_branches_that_were_in_conflict_before_do_not_block_the_move(harness, world):
    def rivals(graph):
        graph.node(name="low")(lambda state: setattr(state, "amount", 1))
        graph.node(name="high")(lambda state: setattr(state, "amount", 9))
        return graph.parallel("both", "low", "high", world.add(graph, "ask?"))

    await parked(harness, world.graph(1, rivals))
    await moved(harness, world.graph(2, rivals, "note"))


def nested(world, version, wrappers, block):
    """A graph of one block, inside subgraphs that are given by name, outermost first."""
    for name, wrap in reversed(wrappers.items()):
        block = wrap(name, world.graph(version, block, name=name))
    return world.graph(version, block)


def take_inner(old, inner):
    return inner or old


@pytest.mark.parametrize(
    "was, now, nodes",
    [
        pytest.param({}, {"a": own}, {"both": "a/both"}, id="in"),
        pytest.param({"a": own}, {}, {"a/both": "both"}, id="out"),
        pytest.param({"a": own}, {"b": own}, {"a/both": "b/both"}, id="across"),
        pytest.param({"a": shared}, {"a": own}, {}, id="its subgraph gains a state"),
        pytest.param({"a": own}, {"a": shared}, {}, id="its subgraph loses its state"),
        pytest.param({"a": shared}, {"b": own, "a": shared}, {"a": "b/a"}, id="with its subgraph"),
        pytest.param({"a": own, "b": own}, {"a": own}, {"a/b": "a"}, id="two subgraphs merge"),
    ],
)
async def test_a_half_finished_parallel_block_cannot_move_to_another_state(
    harness, world, was, now, nodes
):
    def graph(version, wrappers):
        return nested(world, version, wrappers, both(world, "pay!", "ask?"))

    old, new = graph(1, was), graph(2, now)
    new.migration(from_version=1, nodes=nodes)(take_inner)
    if "a" in now:
        compile_strategy(new).graphs["/".join(now)].migration(from_version=1)(take_inner)
    run = await parked(harness, old)
    reason = await refusal(harness, new)
    assert "the work of its branches could not be joined. Keep the block on its state" in reason
    offline = offline_check.check([compile_strategy(new)], [compile_strategy(old).manifest])
    foreseen = [f for f in offline.findings if "could not be joined" in f.reason]
    assert [(f.level, f.at) for f in foreseen] == [
        ("blocks", ["/".join([*was, "both", branch]) for branch in ("pay", "ask")])
    ]

    harness.deploy(new)
    await run.approve()
    assert (await run.wait()).reason == reason
    harness.deploy(old)
    await harness.advance()
    assert (await run.result())["trail"] == world.did == ["pay"]


@pytest.mark.parametrize(
    "was, now, nodes",
    [
        pytest.param({}, {"a": shared}, {"both": "a/both"}, id="in"),
        pytest.param({"a": shared}, {}, {"a/both": "both"}, id="out"),
        pytest.param({"a": own}, {"b": own}, {"a": "b"}, id="its subgraph is renamed"),
        pytest.param({"a": own}, {"b": own, "a": own}, {"a": "b/a"}, id="with its subgraph"),
    ],
)
async def test_a_half_finished_parallel_block_moves_if_it_keeps_its_state(
    harness, world, was, now, nodes
):
    run = await parked(harness, nested(world, 1, was, both(world, "pay!", "ask?")))
    new = nested(world, 2, now, both(world, "pay!", "ask?"))
    new.migration(from_version=1, nodes=nodes)
    await moved(harness, new)
    assert (await finished(run))["trail"] == world.did == ["pay"]


@pytest.mark.parametrize("inwards", [True, False])
@pytest.mark.parametrize(
    "kind, trail", [(each, ["pay note"] * 3), (own, ["pay", "note"]), (shared, ["pay", "note"])]
)
async def test_a_half_finished_map_or_subgraph_moves_to_another_state_with_its_work(
    harness, world, kind, trail, inwards
):
    block = kind("work", world.graph(1, "pay!", "ask?", "note", name="work"))
    was, now = ({}, {"a": own}) if inwards else ({"a": own}, {})
    run = await parked(harness, nested(world, 1, was, block))
    if kind is each:
        await run.approve()
        await run.wait()
    new = nested(world, 2, now, block)
    nodes = {"work": "a/work"} if inwards else {"a/work": "work"}
    new.migration(from_version=1, nodes=nodes)(take_inner)
    await moved(harness, new)
    assert (await finished(run))["trail"] == trail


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
