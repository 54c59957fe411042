"""A new graph may lead a run to an effect that it went around, or has done under another name."""

import pytest

from perdure import END
from tests.versions.building import BIG, REJECTED, built, shared
from tests.versions.driving import finished, moved, parked, reason, refusal


async def turned_down(harness, world, *later):
    """Waits at `call`, as a paid run would."""
    way = " ".join([*later, "call? END"])
    old = built(world, 1, f"START ask? pay! {way}", (f"ask {way.split()[0]}", REJECTED))
    run = await parked(harness, old)
    await run.reject()
    for _ in later:
        await run.approve((await run.wait()).approvals[0].id)
    assert (await run.wait()).at == ["call"]
    return run


@pytest.mark.parametrize("effect", ["pay!", "refund!"])
@pytest.mark.parametrize("later", [[], ["tell?"]])
async def test_a_rejection_stands_when_its_route_becomes_the_approved_one(
    harness, world, later, effect
):
    await turned_down(harness, world, *later)
    way = " ".join(["START ask?", *later, "call?", effect, "END"])
    new = built(world, 2, way, ("ask END", REJECTED))
    assert "it was turned down at 'ask'" in await refusal(harness, new)


async def test_a_rejected_run_may_be_given_an_appeal(harness, world):
    run = await turned_down(harness, world)
    paths = "START ask? pay! call? END", ("ask call", REJECTED), ("call credit! END", BIG)
    new = built(world, 2, *paths)
    assert await reason(harness, new) == ""
    await moved(harness, new)
    assert (await finished(run))["trail"] == []


@pytest.mark.parametrize("catch_up", [[], ["pay"]])
async def test_check_warns_of_an_effect_that_the_run_went_around(harness, world, catch_up):
    await parked(harness, built(world, 1, "START look ask? END", ("look pay! ask", BIG)))
    new = built(world, 2, "START look ask? pay! END", catch_up=catch_up)
    assert ("it went around effect 'pay'" in await reason(harness, new)) != bool(catch_up)


async def test_a_new_route_ahead_may_lead_to_such_an_effect(harness, world):
    paths = "START look ask? END", ("look pay! END", BIG)
    await parked(harness, built(world, 1, *paths))
    assert await reason(harness, built(world, 2, *paths, ("ask pay", REJECTED))) == ""


@pytest.mark.parametrize("way", ["bank!", "prepare bank!"])
@pytest.mark.parametrize("listed", [False, True])
async def test_a_guard_does_not_lead_a_paid_run_to_another_payment(harness, world, way, listed):
    run = await parked(harness, built(world, 1, "START card! ask? END"), {"big": True})
    paths = "START method card! ask? END", (f"method {way} ask", BIG)
    catch_up = ["method", *(way.rstrip("!").split() if listed else ())]
    await moved(harness, built(world, 2, *paths, catch_up=catch_up))
    told = (await run.wait()).reason
    assert "leaves behind the effect of card" in told and "may then do 'bank' as well" in told
    assert world.did == ["card", "method"]


async def test_nor_if_a_loop_could_pass_both(harness, world):
    again = ("card look", {"on": "error"})
    run = await parked(harness, built(world, 1, "START look card! ask? END", again), {"big": True})
    paths = "START look method card! ask? END", again, ("method bank! ask", BIG)
    paths += (("bank look", {"on": "error"}),)
    await moved(harness, built(world, 2, *paths, catch_up=["method", "bank"]))
    assert "leaves behind the effect of card" in (await run.wait()).reason


async def test_an_effect_at_the_exit_of_a_loop_is_no_alternative_to_one_inside(harness, world):
    first = ("plan pay! plan", {"when": lambda state: "pay" not in state.trail})
    run = await parked(harness, built(world, 1, "START plan ask? END", first))
    await moved(harness, built(world, 2, "START plan tell! ask? END", first, catch_up=["tell"]))
    assert (await finished(run))["trail"] == ["plan", "pay", "plan", "tell"]


async def test_check_warns_if_the_run_can_only_catch_up_on_such_a_payment(harness, world):
    await parked(harness, built(world, 1, "START look card! ask? END"))
    paths = "START look card! END", ("look bank! ask? END", BIG)
    assert "List it under catch_up or skip" in await refusal(harness, built(world, 2, *paths))
    new = built(world, 2, *paths, catch_up=["bank"])
    assert "'card' is done, and the catch-up on 'bank' may act" in await reason(harness, new)


async def test_a_lane_that_is_removed_must_be_mapped_to_the_other(harness, world):
    old = built(world, 1, "START look fast! ask? END", ("look pay! ask", BIG))
    run, way = await parked(harness, old), "START look pay! ask? END"
    new = built(world, 2, way, catch_up=["pay"])
    assert "'fast' is done and gone, and 'pay' lies ahead" in await reason(harness, new)
    await moved(harness, built(world, 2, way, nodes={"fast": "pay"}, catch_up=["pay"]))
    assert (await finished(run))["trail"] == ["look", "fast"]


@pytest.mark.parametrize("nodes", [{}, {"pay": None}])
@pytest.mark.parametrize("versions_without", [1, 2])
async def test_an_effect_is_still_done_when_a_later_version_restores_it(
    harness, world, nodes, versions_without
):
    run = await parked(harness, built(world, 1, "START pay! ask? END"))
    for version in range(2, 2 + versions_without):
        await moved(harness, built(world, version, "START ask? END", nodes=nodes))
    ahead = built(world, 4, "START ask? pay! END")
    assert "effect 'pay' is done" in await refusal(harness, ahead)
    await moved(harness, built(world, 4, "START pay! ask? END"))
    assert "effect 'pay' is done" in await refusal(harness, built(world, 5, "START ask? pay! END"))
    assert (await finished(run))["trail"] == ["pay"]


async def test_so_is_one_inside_a_subgraph_that_the_run_has_left(harness, world):
    def desk(version, *steps):
        return shared("desk", world.graph(version, "look", *steps, name="desk"))

    await parked(harness, world.graph(1, desk(1, "pay!"), "ask?"))
    await moved(harness, world.graph(2, desk(2), "ask?"))
    assert "'desk/pay' is done" in await refusal(harness, world.graph(3, "ask?", desk(3, "pay!")))


async def test_check_warns_of_one_that_is_mapped_to_none_and_still_there(harness, world):
    await parked(harness, built(world, 1, "START pay! ask? END"))
    new = built(world, 2, "START ask? pay! END", nodes={"pay": None})
    assert "mapped to None, and 'pay' lies ahead" in await reason(harness, new)


@pytest.mark.parametrize("head", ["plan", "route"])
async def test_a_short_cut_to_a_done_effect_counts_under_a_new_head(harness, world, head):
    await parked(harness, built(world, 1, "START plan pay! ask? plan", ("plan END", BIG)))
    paths = f"START {head} pay! {head}", (f"{head} ask? pay", BIG), ("pay END", BIG)
    new = built(world, 2, *paths, skip=[head])
    assert "a new way leads to 'pay'" in await reason(harness, new)


@pytest.mark.parametrize("step", ["legal?", "register!"])
async def test_a_node_before_a_loop_is_no_alternative_to_an_effect_of_its_last_lap(
    harness, world, step
):
    loop = "draft ask? pay! END", ("pay draft", {"when": lambda state: len(state.trail) < 3})
    run = await parked(harness, built(world, 1, *loop, "START draft"))
    await run.approve()
    await run.wait()
    paths = *loop, f"START {step} book! draft"
    assert "now comes before its position" in await refusal(harness, built(world, 2, *paths))
    new = built(world, 2, *paths, catch_up=[step[:-1]], skip=["book"])
    assert await reason(harness, new) == f"catches up on {step[:-1]}; skips book"


async def test_a_rejected_run_does_not_catch_up_on_the_payment(harness, world):
    await turned_down(harness, world)
    new = built(world, 2, "START ask? pay! call? END", ("ask END", REJECTED), catch_up=["pay"])
    assert "it was turned down at 'ask'" in await refusal(harness, new)


async def test_one_that_was_sent_back_before_the_approval_goes_on(harness, world):
    run = await parked(harness, built(world, 1, "START draft? ask? END", ("ask draft", REJECTED)))
    await run.approve()
    await run.reject((await run.wait()).approvals[0].id)
    assert (await run.wait()).at == ["draft"]
    new = built(world, 2, "START draft? tell! ask? END", ("ask END", REJECTED))
    assert await reason(harness, new) == ""


@pytest.mark.parametrize("on", ["rejected", "error"])
async def test_a_new_way_out_on_failure_puts_no_effect_in_question(harness, world, on):
    run = await parked(harness, built(world, 1, "START ask? sign? END"))
    await run.approve()
    await run.wait()
    paths = "START ask? book! sign? END", ("ask END", {"on": on})
    assert await reason(harness, built(world, 2, *paths, catch_up=["book"])) == "catches up on book"


async def test_an_error_handler_is_not_an_effect_that_it_went_around(harness, world):
    alert = ("pay alert! END", {"on": "error"})
    await parked(harness, built(world, 1, "START pay! ask? END", alert))
    paths = "START log pay! ask? ship! END", alert, ("ship alert", {"on": "error"})
    assert await reason(harness, built(world, 2, *paths, skip=["log"])) == "skips log"


@pytest.mark.parametrize("dropped", [False, True])
async def test_a_removed_effect_may_come_back_under_another_name(harness, world, dropped):
    await parked(harness, built(world, 1, "START pay! ask? END"))
    await moved(harness, built(world, 2, "START ask? END"))
    new = built(world, 3, "START ask? refund! END")
    new.migration(from_version=1, nodes={"pay": None} if dropped else {})
    assert ("'pay' is done and gone" in await reason(harness, new)) != dropped
    mapped = built(world, 3, "START ask? refund! END", since=2, nodes={"pay": "refund"})
    assert "would do it again as 'refund'" in await refusal(harness, mapped)


async def test_a_dropped_branch_is_still_done(harness, world):
    def both(*steps):
        return lambda graph: graph.parallel("both", *(world.add(graph, step) for step in steps))

    def dropped(*later):
        new = world.graph(2, both("ask?", "look"), *later)
        new.migration(from_version=1, nodes={"both/pay": None})
        return new

    await parked(harness, world.graph(1, both("pay!", "ask?", "look")))
    assert "mapped to None, and 'pay' lies ahead" in await reason(harness, dropped("pay!"))
    await moved(harness, dropped())
    restored = world.graph(3, both("pay!", "ask?", "look"))
    assert "effect 'both/pay' is done" in await refusal(harness, restored)


async def test_a_route_leaves_no_effect_behind_that_did_not_happen(harness, world):
    def graph(version, *paths, **migration):
        made = built(world, version, *paths, **migration)
        made.effect(name="pay")(lambda state: 1 / 0)
        made.chain("look" if version == 1 else "guard", "pay", END)
        return made

    run = await harness.start(graph(1, "START look"), {"big": True})
    assert (await run.wait()).status == "blocked"
    paths = "START look ask? guard", ("guard END", BIG)
    await moved(harness, graph(2, *paths, catch_up=["ask", "guard"]))
    run = harness.run(run.id)
    await run.resolve(done=False)
    assert (await finished(run))["trail"] == ["look", "guard"]


async def test_an_effect_in_a_new_loop_is_no_alternative_to_one_at_its_exit(harness, world):
    run = await parked(harness, built(world, 1, "START pay! ask? END"))
    loop = ("plan register! plan", {"when": lambda state: "register" not in state.trail})
    paths = "START plan pay! ask? END", loop
    await moved(harness, built(world, 2, *paths, skip=["plan"], catch_up=["register"]))
    assert (await finished(run))["trail"] == ["pay", "register"]


async def test_an_effect_of_a_dropped_subgraph_holds_up_no_later_one(harness, world):
    desk = shared("desk", world.graph(1, "pay!", name="desk"))
    await parked(harness, world.graph(1, desk, "ask?"))
    await moved(harness, built(world, 2, "START ask? END", nodes={"desk": None}))
    assert (
        await reason(harness, built(world, 3, "START ask? tell! END", nodes={"desk": None})) == ""
    )
