"""A new graph may lead a run to an effect that it went around, or has done under another name."""

import pytest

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
    assert "leaves behind the effect of card" in (await run.wait()).reason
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


async def test_check_warns_of_one_that_is_restored_before_the_run_has_moved(harness, world):
    await parked(harness, built(world, 1, "START pay! ask? END"))
    new = built(world, 3, "START ask? pay! END", nodes={"pay": None})
    assert "mapped to None, and one of that name lies ahead" in await reason(harness, new)


@pytest.mark.parametrize("head", ["plan", "route"])
async def test_a_short_cut_to_a_done_effect_counts_under_a_new_head(harness, world, head):
    await parked(harness, built(world, 1, "START plan pay! ask? plan", ("plan END", BIG)))
    paths = f"START {head} pay! {head}", (f"{head} ask? pay", BIG), ("pay END", BIG)
    new = built(world, 2, *paths, skip=[head])
    assert "a new way leads to 'pay'" in await reason(harness, new)
