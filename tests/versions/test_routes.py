"""A catch-up meets runs that took other routes, or that have come round a loop."""

import pytest

from tests.versions.building import BIG, REJECTED, built, shared
from tests.versions.driving import finished, moved, parked, reason, refusal


def triage(world, version, *steps):
    """Big orders go through the steps before they are asked about."""
    graph = world.graph(version, "triage", "ask?")
    first, *rest = (world.add(graph, step) for step in steps)
    graph.edge("triage", first, when=lambda state: state.big)
    graph.chain(first, *rest, "ask")
    return graph


@pytest.mark.parametrize("before", [(), ("look",)])
@pytest.mark.parametrize("big", [True, False])
async def test_only_a_run_that_took_a_branch_catches_up_on_it(harness, world, big, before):
    run = await parked(harness, triage(world, 1, *before, "pay!"), {"big": big})
    new = triage(world, 2, *before, "guard", "pay!")
    new.migration(from_version=1, catch_up=["guard"])
    await moved(harness, new)
    assert (await finished(run))["trail"] == ["triage", *[*before, "pay", "guard"] * big]


async def test_a_branch_that_is_listed_whole_is_caught_up_on(harness, world):
    run = await parked(harness, triage(world, 1, "look"))
    new = triage(world, 2, "first", "look", "last")
    new.migration(from_version=1, catch_up=["first", "look", "last"])
    await moved(harness, new)
    assert (await finished(run))["trail"] == ["triage", "first", "look", "last"]


async def test_check_warns_of_a_catch_up_that_may_lead_down_another_branch(harness, world):
    await parked(harness, triage(world, 1, "pay!"))
    new = triage(world, 2, "guard", "pay!")
    new.edge("guard", "ask", when=lambda state: state.amount > 100)
    new.edge("triage", "pay", when=lambda state: state.amount < 5)
    new.migration(from_version=1, catch_up=["guard"])
    [checked] = (await harness.check(new)).runs
    assert "may lead it to 'pay', on a route that 'triage' did not take" in checked.reason


async def test_a_guard_that_replaces_a_node_of_another_route_is_left_out(harness, world):
    run = await parked(harness, triage(world, 1, "look", "pay!"))
    new = triage(world, 2, "guard", "pay!")
    new.migration(from_version=1, catch_up=["guard"])
    assert "did not take the route of guard" in (await harness.check(new)).runs[0].reason
    await moved(harness, new)
    assert (await finished(run))["trail"] == ["triage"]


async def test_a_subgraph_on_another_route_may_gain_a_node(harness, world):
    run = await parked(harness, triage(world, 1, shared("sub", world.graph(1, "pay!", name="s"))))
    await moved(harness, triage(world, 2, shared("sub", world.graph(2, "a", "pay!", name="s"))))
    assert (await finished(run))["trail"] == ["triage"]


async def test_a_guard_counts_if_the_route_that_the_run_took_is_gone(harness, world):
    run = await parked(harness, triage(world, 1, "look"))
    paths = "START triage look guard ask? END", ("look ask", {"on": "error"})
    await moved(harness, built(world, 2, *paths, catch_up=["guard"], skip=["look"]))
    assert (await finished(run))["trail"] == ["triage", "guard"]


async def test_a_rejected_run_does_not_pass_the_guard_of_the_payment(harness, world):
    denied = ("ask deny close? END", REJECTED)
    run = await parked(harness, built(world, 1, "START ask? pay! END", denied))
    await run.reject()
    await run.wait()
    paths = "START ask? guard pay! END", denied, ("guard deny", BIG)
    await moved(harness, built(world, 2, *paths, catch_up=["guard"]))
    assert (await finished(run))["trail"] == ["deny"]


async def test_a_mapping_may_fail_on_a_run_that_is_not_there_yet(harness, world):
    paths = "START triage ask? later END", ("triage look ask", BIG)
    run = await parked(harness, built(world, 1, *paths))
    await moved(harness, built(world, 2, *paths, nodes={"later": lambda old: old["trail"][1]}))
    assert (await finished(run))["trail"] == ["triage", "later"]


@pytest.mark.parametrize("big", [True, False])
async def test_a_guard_may_send_the_run_back(harness, world, big):
    run = await parked(harness, built(world, 1, "START draft ask? pay! END"), {"big": big})
    once = {"when": lambda state: state.big and state.trail.count("draft") < 2}
    paths = "START draft guard ask? pay! END", ("guard draft", once)
    await moved(harness, built(world, 2, *paths, catch_up=["guard"]))
    assert (await finished(run))["trail"] == [*["draft", "guard"] * (1 + big), "pay"]


async def test_a_guard_that_leads_round_a_loop_that_the_run_has_left_lets_it_be(harness, world):
    first = ("model pay!", {"when": lambda state: "pay" not in state.trail})
    run = await parked(harness, built(world, 1, "START model ask? END", first, "pay model"))
    paths = "START model ask? END", first, "pay guard model", ("guard ask", BIG)
    await moved(harness, built(world, 2, *paths, catch_up=["guard"]))
    assert (await finished(run))["trail"] == ["model", "pay", "model", "guard"]


@pytest.mark.parametrize("laps", [0, 1])
async def test_a_guard_that_closes_a_loop_holds_a_run_that_came_round(harness, world, laps):
    old = built(world, 1, "START ask? pay! END", ("ask revise ask", REJECTED))
    run = await parked(harness, old, {"big": True})
    for _ in range(laps):
        await run.reject()
        await run.wait()
    paths = "START ask? pay! END", ("ask revise guard ask", REJECTED), ("guard END", BIG)
    await moved(harness, built(world, 2, *paths, catch_up=["guard"]))
    assert (await finished(run))["trail"] == (["revise", "guard"] if laps else ["pay"])


async def test_a_new_short_cut_in_a_loop_puts_no_node_before_the_run(harness, world):
    paths = "ask? pay! done END", ("done next", BIG)
    run = await parked(harness, built(world, 1, *paths, "START next ask"))
    new = built(world, 2, *paths, "START next guard ask", ("guard done", BIG), catch_up=["guard"])
    await moved(harness, new)
    assert (await finished(run))["trail"] == ["next", "guard", "pay", "done"]


async def test_a_guard_may_cut_a_later_lap_short(harness, world):
    paths = "ask? pay! done END", ("done next", {"when": lambda s: s.trail.count("done") < 2})
    run = await parked(harness, built(world, 1, *paths, "START next ask"), {"big": True})
    await run.approve()
    await run.wait()
    new = built(world, 2, *paths, "START next guard ask", ("guard done", BIG), catch_up=["guard"])
    await moved(harness, new)
    assert "leads to done, a route that leaves behind" in (await run.wait()).reason
    await run.resume()
    assert (await finished(run))["trail"] == ["next", "pay", "done", "next", "guard", "done"]


async def test_an_effect_that_is_moved_out_of_its_loop_is_not_done_again(harness, world):
    first = ("model pay! model", {"when": lambda state: "pay" not in state.trail})
    await parked(harness, built(world, 1, "START model ask? model", first, ("model END", BIG)))
    new = built(world, 2, "START model ask? model", ("model pay! END", BIG))
    assert "effect 'pay' is done, and the new graph would do it" in await refusal(harness, new)


@pytest.mark.parametrize(
    ("route", "catch_up", "risk"),
    [
        ([("load guard ask", BIG), ("guard pay", BIG)], "guard", "may lead it to 'pay'"),
        ([("load credit! ask", BIG)], "credit", "is an effect"),
    ],
)
async def test_check_warns_of_a_new_route_that_pays(harness, world, route, catch_up, risk):
    await parked(harness, built(world, 1, "START load ask? pay! END"))
    new = built(world, 2, "START load ask? pay! END", *route, catch_up=[catch_up])
    assert f"{risk}, on a route that 'load' did not take" in await reason(harness, new)


async def test_an_effect_on_the_route_that_the_run_took_needs_no_warning(harness, world):
    old = built(world, 1, "START load ask? END", ("load look ask", BIG))
    await parked(harness, old, {"big": True})
    paths = "START load ask? END", ("load notify! look ask", BIG)
    assert await reason(harness, built(world, 2, *paths, catch_up=["notify"])) == (
        "catches up on notify"
    )


async def test_an_old_branch_that_now_leads_to_the_run_is_still_not_its_own(harness, world):
    paths = "START load ask? END", ("load pay! END", BIG)
    run = await parked(harness, built(world, 1, *paths))
    await moved(harness, built(world, 2, *paths, ("pay ask", {"on": "error"})))
    assert (await finished(run))["trail"] == ["load"]


@pytest.mark.parametrize("replaced", ["guard", "ask"])
async def test_a_guard_to_which_a_passed_node_is_mapped_runs_or_is_warned_of(
    harness, world, replaced
):
    await parked(harness, built(world, 1, "START look ask? END"))
    new = built(world, 2, "START guard ask? END", nodes={"look": replaced}, catch_up=["guard"])
    told = "not catch up on 'guard'" if replaced == "guard" else "catches up on guard"
    assert told in await reason(harness, new)


async def test_check_warns_of_a_guard_whose_hold_is_skipped(harness, world):
    await parked(harness, built(world, 1, "START ask? pay! END"))
    paths = "START guard ask? pay! END", ("guard hold? ask", BIG)
    new = built(world, 2, *paths, catch_up=["guard"], skip=["hold"])
    assert "goes on even if the catch-up on 'guard' sends it there" in await reason(harness, new)


@pytest.mark.parametrize("laps", [0, 1])
async def test_a_guard_may_send_the_run_round_a_loop_in_any_lap(harness, world, laps):
    stopped = ("revise END", {"when": lambda state: "guard" in state.trail})
    paths = "ask? pay! END", ("ask revise ask", REJECTED), stopped
    run = await parked(harness, built(world, 1, *paths, "START ask"), {"big": True})
    for _ in range(laps):
        await run.reject()
        await run.wait()
    new = built(world, 2, *paths, "START guard ask", ("guard revise", BIG), catch_up=["guard"])
    await moved(harness, new)
    assert (await finished(run))["trail"] == [*["revise"] * laps, "guard", "revise"]


@pytest.mark.parametrize("last", ["ship", "pay!"])
async def test_a_guard_after_an_open_approval_waits_though_it_may_lead_back(harness, world, last):
    again = ("ask draft", REJECTED)
    run = await parked(harness, built(world, 1, "START draft ask? END", again))
    await run.reject()
    await run.wait()
    paths = f"START draft ask? guard {last} END", again, ("guard draft", BIG)
    await moved(harness, built(world, 2, *paths, catch_up=["guard"]))
    assert (await run.wait()).status == "waiting"
    assert (await finished(run))["trail"] == ["draft", "draft", "guard", last.rstrip("!")]


@pytest.mark.parametrize(
    ("paths", "skip"),
    [
        (["START load END", ("load credit! ask? END", BIG)], []),
        (["START load sort END", ("sort credit! ask? END", BIG)], ["sort"]),
    ],
)
async def test_check_warns_of_an_effect_behind_a_new_choice(harness, world, paths, skip):
    await parked(harness, built(world, 1, "START load ask? END"))
    new = built(world, 2, *paths, catch_up=["credit"], skip=skip)
    assert "the catch-up on 'credit' is an effect" in await reason(harness, new)


async def test_check_warns_if_a_guard_leads_to_the_run_only_by_a_skipped_hold(harness, world):
    await parked(harness, built(world, 1, "START ask? pay! END"))
    paths = "START guard END", ("guard hold ask? pay! END", BIG)
    new = built(world, 2, *paths, catch_up=["guard"], skip=["hold"])
    assert "'hold' is skipped, so the run goes on" in await reason(harness, new)


async def test_check_warns_of_a_hold_that_an_earlier_migration_skipped(harness, world):
    await parked(harness, built(world, 1, "START ask? pay! END"))
    await moved(harness, built(world, 2, "START hold ask? pay! END", skip=["hold"]))
    paths = "START guard ask? pay! END", ("guard hold ask", BIG)
    new = built(world, 3, *paths, since=2, catch_up=["guard"])
    new.migration(from_version=1, skip=["hold"])
    assert (await reason(harness, new)).endswith("the catch-up on 'guard' sends it there")


async def test_check_names_a_listed_node_that_lies_beside_the_run(harness, world):
    await parked(harness, built(world, 1, "START look ask? pay! END"))
    paths = "START look ask? pay! END", ("look manager? pay", BIG)
    new = built(world, 2, *paths, catch_up=["manager"])
    assert await reason(harness, new) == "did not take the route of manager"


@pytest.mark.parametrize("big", [True, False])
async def test_a_guard_in_a_loop_may_go_around_the_next_catch_up(harness, world, big):
    again = ("ask draft", REJECTED)
    run = await parked(harness, built(world, 1, "START draft ask? END", again), {"big": big})
    paths = "START draft guard ask? END", again, ("guard freeze! ask", BIG)
    await moved(harness, built(world, 2, *paths, catch_up=["guard", "freeze"]))
    assert (await finished(run))["trail"] == ["draft", "guard", *["freeze"] * big]
