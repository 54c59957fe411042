"""Nodes are split, merged, inserted, removed and moved under a run."""

from datetime import timedelta

import pytest

from perdure import END, START, DefinitionError, RunBlocked, Strategy
from perdure_strategies.graph.compiler import compile_strategy
from tests.versions.building import BIG, Order, built, own, shared
from tests.versions.driving import finished, moved, parked, refusal


@pytest.mark.parametrize("big, asks", [(True, "director"), (False, "clerk")])
async def test_a_mapping_may_depend_on_the_state(harness, world, big, asks):
    run = await parked(harness, world.graph(1, "ask?", "pay!"), {"big": big})
    new = world.graph(2, "clerk?", "pay!")
    new.edge(START, world.add(new, "director?"), when=lambda state: state.big)
    new.edge("director", "pay")
    new.migration(from_version=1, nodes={"ask": lambda old: "director" if old["big"] else "clerk"})
    await moved(harness, new)
    assert (await run.status()).at == [asks]
    assert (await finished(run))["trail"] == ["pay"]


async def test_the_second_half_of_a_split_node_needs_a_ruling(harness, world):
    run = await parked(harness, world.graph(1, "prepare", "ask?"))
    unruled, ruled = (world.graph(2, "fetch", "price", "ask?") for _ in range(2))
    unruled.migration(from_version=1, nodes={"prepare": "fetch"})
    assert "'price' now comes before its position" in await refusal(harness, unruled)
    ruled.migration(from_version=1, nodes={"prepare": "fetch"}, skip=["price"])
    await moved(harness, ruled)
    assert (await finished(run))["trail"] == ["prepare"]
    assert any("skips price" in entry.summary for entry in await run.log())


async def test_merged_nodes_count_as_passed(harness, world):
    run = await parked(harness, world.graph(1, "fetch", "price", "ask?", "pay!"))
    new = world.graph(2, "prepare", "ask?", "pay!")
    new.migration(from_version=1, nodes={"fetch": "prepare", "price": "prepare"})
    await moved(harness, new)
    assert (await finished(run))["trail"] == ["fetch", "price", "pay"]


async def test_a_node_that_the_run_went_round_needs_a_ruling_once_it_is_on_every_way(
    harness, world
):
    old = world.graph(1, "ask?", "pay!")
    old.edge(START, world.add(old, "fraud"), when=lambda state: state.big)
    old.edge("fraud", "ask")
    run = await parked(harness, old)
    new = world.graph(2, "fraud", "ask?", "pay!")
    assert "'fraud' now comes before" in await refusal(harness, new)
    new.migration(from_version=1, catch_up=["fraud"])
    await moved(harness, new)
    assert (await finished(run))["trail"] == ["fraud", "pay"]


async def test_a_node_of_another_kind_under_the_same_name_must_be_meant(harness, world):
    run = await parked(harness, world.graph(1, "ask?", "pay!"))
    unrelated = world.graph(2, "ask", "send!")
    unrelated.migration(from_version=1, nodes={"pay": lambda old: "send"})
    assert "kind changed from approval to node" in await refusal(harness, unrelated)
    meant = world.graph(2, "ask", "pay!")
    meant.migration(from_version=1, nodes={"ask": "ask"})
    await moved(harness, meant)
    assert (await run.result())["trail"] == ["ask", "pay"]


@pytest.mark.parametrize("steps", [("ask?", "pay!"), ("ask?", "wrapped")])
async def test_an_effect_that_is_done_never_comes_to_lie_ahead(harness, world, steps):
    await parked(harness, world.graph(1, "pay!", "ask?"))
    wrapped = shared("sub", world.graph(1, "pay!", name="sub"))
    new = world.graph(2, *(wrapped if step == "wrapped" else step for step in steps))
    assert "effect 'pay' is done, and the new graph would do it again" in await refusal(
        harness, new
    )


async def test_a_catch_up_that_would_abandon_an_effect_blocks_for_a_person(harness, world):
    run = await parked(harness, world.graph(1, "pay!!", "ask?"), {"big": True})
    new = world.graph(2, "fraud", "pay!!", "ask?")
    new.edge("fraud", END, when=lambda state: state.big)
    new.migration(from_version=1, catch_up=["fraud"])
    [checked] = (await harness.check(new)).runs
    assert (checked.verdict, checked.reason) == ("migrates", "catches up on fraud")
    await moved(harness, new)
    with pytest.raises(RunBlocked, match="leaves behind the effect of pay"):
        await run.result()
    await run.cancel(undo=True)
    assert (await run.wait()).status == "canceled"
    assert world.undone == [("pay", {"amount": 5})]


async def test_a_catch_up_that_is_still_open_goes_through_the_next_migration(harness, world):
    run = await parked(harness, world.graph(1, "ask?", "pay!"))
    second = world.graph(2, "legal?", "ask?", "pay!")
    second.migration(from_version=1, catch_up=["legal"])
    await moved(harness, second)
    await run.wait()
    third = world.graph(3, "counsel?", "fraud", "ask?", "pay!")
    third.migration(from_version=2, nodes={"legal": "counsel"}, catch_up=["fraud"])
    await moved(harness, third)
    assert ((await run.wait()).at, world.did) == (["counsel"], [])
    assert (await finished(run))["trail"] == ["fraud", "pay"]


@pytest.mark.parametrize("block", [shared, own])
async def test_a_run_moves_into_a_subgraph_whose_output_then_counts(harness, world, block):
    run = await parked(harness, world.graph(1, "lookup", "ask?", "pay!"))
    [asked] = (await run.status()).approvals
    new = world.graph(2, "lookup", block("sub", world.graph(1, "ask?", "pay!", name="sub")))
    new.migration(from_version=1, nodes={"ask": "sub/ask", "pay": "sub/pay"})
    await moved(harness, new)
    assert [(a.id, a.node) for a in (await run.status()).approvals] == [(asked.id, "sub/ask")]
    assert (await finished(run))["trail"] == ["lookup", "pay"]


async def test_a_run_leaves_a_subgraph_only_if_a_converter_takes_its_state(harness, world):
    body = world.graph(1, "lookup", "ask?", name="sub")
    run = await parked(harness, world.graph(1, own("sub", body), "pay!"))
    new = world.graph(2, "lookup", "ask?", "pay!")
    migration = new.migration(from_version=1, nodes={"sub/lookup": "lookup", "sub/ask": "ask"})
    assert "leaves 'sub', whose state would be lost" in await refusal(harness, new)
    migration(lambda old, inner: inner or old)
    await moved(harness, new)
    assert (await finished(run))["trail"] == ["lookup", "pay"]


async def test_a_converter_gets_no_state_of_a_subgraph_that_the_run_stays_in(harness, world):
    body = world.graph(1, "ask?", name="sub")
    await parked(harness, world.graph(1, own("sub", body)))
    new, given = world.graph(2, own("sub", body)), []
    new.migration(from_version=1)(lambda old, inner: given.append(inner) or old)
    await moved(harness, new)
    assert set(given) == {None}


async def test_a_run_in_a_loop_keeps_its_count_and_gets_fresh_keys(harness, world):
    def looped(version, pay):
        graph = world.graph(version, f"{pay}!", "ask?")
        graph.edge("ask", pay, when=lambda state: len(state.trail) < 4)
        return graph

    run = await parked(harness, looped(1, "pay"))
    await run.approve()
    await run.wait()
    new = looped(2, "send")
    new.migration(from_version=1, nodes={"pay": "send"})
    await moved(harness, new)
    assert (await finished(run))["trail"] == ["pay", "pay", "send", "send"]
    assert len(set(world.keys)) == 4


async def test_a_sleep_keeps_its_deadline(harness, world):
    def sleeping(version, name, days):
        return world.graph(version, lambda g: g.sleep(name, timedelta(days=days)), "pay!")

    run = await harness.start(sleeping(1, "nap", 3), {})
    await harness.advance(timedelta(days=2))
    new = sleeping(2, "rest", 30)
    new.migration(from_version=1, nodes={"nap": "rest"})
    await moved(harness, new)
    await harness.advance(timedelta(hours=23))
    assert (await run.status()).at == ["rest"]
    await harness.advance(timedelta(hours=2))
    assert (await run.status()).status == "completed"


async def test_a_retry_keeps_its_backoff_its_key_and_its_count(harness, world):
    world.failing = {"fetch", "load"}
    run = await harness.start(world.graph(1, "fetch"), {})
    await harness.advance(30)
    new = world.graph(2, "load")
    new.migration(from_version=1, nodes={"fetch": "load"})
    await moved(harness, new)
    await harness.advance(29)
    assert world.did == ["fetch"]
    assert (await run.wait()).status == "blocked"
    assert (world.did, len(set(world.keys))) == (["fetch", "load", "load", "load"], 1)


async def test_an_effect_that_is_mapped_past_before_it_began_is_recorded_as_not_done(
    harness, world
):
    run = await parked(harness, world.graph(1, "ask?", "pay!", "note"))
    await run.approve()
    while not await run.effects():
        await harness._move()
    new = world.graph(2, "ask?", "note")
    new.migration(from_version=1, nodes={"pay": "note"})
    harness.deploy(new)
    assert (await run.result())["trail"] == ["note"]
    assert [effect.status for effect in await run.effects()] == ["not_done"]


async def test_an_effect_in_doubt_cannot_be_mapped_past(harness, world):
    harness.crash("pay")
    run = await harness.start(world.graph(1, "pay!", "note"), {})
    while [effect.status for effect in await run.effects()] != ["unknown"]:
        await harness._move()
    new = world.graph(2, "note")
    new.migration(from_version=1, nodes={"pay": "note"})
    assert "its outcome is unknown" in await refusal(harness, new)


def test_two_nested_strategies_of_one_name_must_be_one_version(world):
    bodies = [world.graph(version, "work", name="body") for version in (1, 2)]
    outer = Strategy("outer", Order)
    outer.chain(START, outer.subgraph("a", bodies[0]), outer.subgraph("b", bodies[1]), END)
    with pytest.raises(DefinitionError, match="two strategies named 'body' differ in version"):
        compile_strategy(outer)


def looping(world, version, *lap, shortcut=None):
    graph = Strategy("order", Order, version=version)
    names = [world.add(graph, step) for step in lap]
    graph.chain(START, *names)
    graph.edge(names[-1], names[1], when=lambda state: state.trail.count("pay") < 2)
    graph.edge(names[-1], END)
    if shortcut:
        graph.edge(names[0], shortcut, when=lambda state: state.big)
    return graph


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("load quote pay! ask?", "load quote ask? pay!", "'pay' is done, and the new graph would"),
        ("load quote ask? fraud pay!", "load quote fraud ask? pay!", "'fraud' now comes before"),
    ],
)
async def test_a_reorder_inside_a_loop_is_seen_in_a_later_lap(harness, world, old, new, reason):
    run = await parked(harness, looping(world, 1, *old.split()))
    await run.approve()
    await run.wait()
    assert reason in await refusal(harness, looping(world, 2, *new.split()))


async def test_a_new_way_into_a_loop_holds_up_no_run_that_is_inside(harness, world):
    run = await parked(harness, looping(world, 1, "load", "ask?", "pay!"))
    await run.approve()
    await run.wait()
    await moved(harness, looping(world, 2, "load", "ask?", "pay!", shortcut="pay"))
    assert (await finished(run))["trail"] == ["load", "pay", "pay"]


async def test_check_warns_that_a_new_effect_may_be_a_done_one_that_is_gone(harness, world):
    await parked(harness, world.graph(1, "pay!", "ask?"))
    [run] = (await harness.check(world.graph(2, "ask?", "refund!"))).runs
    assert run.verdict == "migrates" and "'pay' is done and gone, and 'refund' lies" in run.reason


async def test_check_warns_of_a_catch_up_before_an_effect_in_doubt(harness, world):
    world.failing.add("pay")
    await (await harness.start(world.graph(1, "pay!"), Order())).wait()
    (new := world.graph(2, "fee", "pay!")).migration(from_version=1, catch_up=["fee"])
    [run] = (await harness.check(new)).runs
    assert "effect 'pay' is in doubt. Resolve it before a catch-up" in run.reason


@pytest.mark.parametrize("rulings", [{"skip": ["guard"]}, {"catch_up": ["guard"]}])
@pytest.mark.parametrize("loops", [False, True])
async def test_a_mapping_function_may_fail_on_a_run_that_is_not_there_yet(
    harness, world, rulings, loops
):
    def graph(version, *names, **migration):
        back = [(f"{names[-1]} look", BIG)] if loops else []
        return built(world, version, " ".join(["START", *names, "END"]), *back, **migration)

    run = await parked(harness, graph(1, "look", "ask?", "pay!"))
    nodes = {"pay": lambda old: old["trail"][5]}
    await moved(harness, graph(2, "look", "guard", "ask?", "send!", nodes=nodes, **rulings))
    assert (await finished(run))["trail"] == ["look", *rulings.get("catch_up", []), "send"]


@pytest.mark.parametrize("node", ["look", "ask"])
async def test_but_not_on_one_that_has_come_to_its_node(harness, world, node):
    await parked(harness, built(world, 1, "START look ask? END"))
    new = built(world, 2, "START look ask? END", nodes={node: lambda old: old["trail"][5]})
    assert "raised IndexError" in await refusal(harness, new)
