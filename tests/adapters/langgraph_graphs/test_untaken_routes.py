"""A guard is put before a payment, while a run stands on another route of the same router."""

import pytest
from langgraph.graph import END
from langgraph.types import Command

from tests.adapters.langgraph_graphs.versions import finish, version

laps = pytest.mark.parametrize("laps", [0, 1])


def planned(laps, to):
    """Pays that many times, by way of `to`, and then asks."""
    return {"plan": (lambda s: to if s["log"].count("pay") < laps else "review", [to, "review"])}


def guarded(*paths, catch_up="guard", **more):
    new = version(2, "START plan", "review", *paths, **more)
    new.migration(from_version=1, catch_up=[catch_up])
    return new


@laps
@pytest.mark.parametrize("guard", ["plain", "routed", "chained", "moved"])
async def test_it_is_not_led_to_the_payment(park, deploy, paid, laps, guard):
    last = ["review guard"] if guard == "moved" else []
    run = await park("START plan", "pay plan", "review", *last, route=planned(laps, "pay"))
    route = planned(laps, "look" if guard == "chained" else "guard")
    route |= {"guard": (lambda state: "pay", ["pay", "plan", END])} if guard == "routed" else {}
    path = {"routed": ["guard", "pay plan"], "chained": ["look guard pay plan"]}
    await deploy(guarded(*path.get(guard, ["guard pay plan"]), route=route, paid=paid))
    assert await finish(run) == [*["plan", "pay"] * laps, "plan", "review"]


@pytest.mark.parametrize("work", ["pay", "look"])
async def test_nor_if_it_may_have_come_by_a_route_that_is_not_declared(
    park, refusal, deploy, paid, work
):
    def graph(to):
        route = {"plan": (lambda s: "review" if work in s["log"] else to, [to, "review"])}
        return {"route": route, "hop": lambda state: Command(goto="plan")}

    run = await park("START hop", f"{work} plan", "review", **graph(work))
    new = version(2, "START hop", f"guard {work} plan", "review", paid=paid, **graph("guard"))
    new.migration(from_version=1, catch_up=["guard"])
    if work == "pay":
        assert "may lead it to 'pay'" in await refusal(new)
    else:
        await deploy(new)
        assert await finish(run) == ["plan", "look", "plan", "guard", "review"]


async def test_it_needs_no_ruling(park, deploy, paid):
    await park("START plan", "pay review", route=planned(0, "pay"))
    await deploy(version(2, "START plan", "guard pay review", route=planned(0, "guard"), paid=paid))


async def test_a_run_that_took_the_route_catches_up(park, deploy, paid):
    run = await park("START plan", "pay review", route=planned(1, "pay"))
    await deploy(guarded("guard pay review", route=planned(1, "guard"), paid=paid))
    assert await finish(run) == ["plan", "pay", "guard", "review"]


EITHER = {"guard": (lambda state: "pay", ["pay", "review"])}


@laps
async def test_a_guard_in_the_place_of_the_route_is_left_out_by_name(harness, park, paid, laps):
    run = await park("START plan", "pay plan", "review", route=planned(laps, "pay"))
    new = guarded("guard", "pay plan", route=planned(laps, "guard") | EITHER, paid=paid)
    assert "did not take the route of guard" in (await harness.check(new)).runs[0].reason
    harness.deploy(new)
    await finish(run)
    assert paid == [5] * laps


async def test_a_guard_beside_both_routes_is_refused(park, refusal, paid):
    await park("START plan", "pay plan", "review", route=planned(1, "pay"))
    route = EITHER | {"plan": (lambda state: "guard", ["guard", "pay", "review"])}
    new = guarded("guard", "pay plan", route=route, paid=paid)
    assert "may lead it to 'pay', on a route that 'plan' did not take" in await refusal(new)


async def test_a_router_that_is_new_has_declined_nothing(park, deploy, paid):
    run = await park("START plan review pay")
    route = {"plan": (lambda state: "guard", ["guard", END])}
    await deploy(guarded("plan review", "guard+review pay", route=route, paid=paid))
    assert await finish(run) == ["plan", "guard", "review", "pay"]


@pytest.mark.parametrize("passes", [True, False])
@pytest.mark.parametrize("way", ["revise", "guard"])
async def test_a_guard_that_closes_the_loop_is_caught_up_on(park, deploy, paid, way, passes):
    def again(to):
        return {"review": (lambda s: to if s["log"].count("review") < 2 else "pay", [to, "pay"])}

    paths = ["START review", "pay", *(["revise review"] if way == "revise" else [])]
    run = await park(*paths, route=again("revise" if way == "revise" else "review"))
    await run.approve(answer=True)
    await run.wait()
    route = again(way) | {"guard": (lambda state: "review" if passes else END, ["review", END])}
    paths = ["START review", "pay", "revise guard" if way == "revise" else "guard"]
    new = version(2, *paths, route=route, paid=paid)
    new.migration(from_version=1, catch_up=["guard"])
    await deploy(new)
    assert (await finish(run)).count("guard") == 1
    assert paid == [5] * passes


async def test_a_payment_that_is_moved_out_of_its_loop_is_not_made_again(park, refusal, paid):
    await park("START plan", "pay plan", "review plan", route=planned(1, "pay"))
    route = {"plan": (lambda state: "pay", ["review", "pay"])}
    new = version(2, "START plan", "review plan", "pay", route=route, paid=paid)
    assert "effect 'pay' is done, and the new graph would do it again" in await refusal(new)


async def test_a_node_behind_a_deferred_one_is_not_caught_up_on_by_way_of_the_loop(
    park, deploy, paid
):
    route = {
        "plan": (lambda s: END if "pay" in s["log"] else ["review", "pay"], ["review", "pay", END])
    }
    more = {"route": route, "options": {"pay": {"defer": True}}}
    run = await park("START plan", "review", "pay plan", **more)
    await deploy(guarded("pay guard plan", paid=paid, **more))
    assert await finish(run) == ["plan", "review", "pay", "guard", "plan"]


async def test_a_new_short_cut_to_the_payment_is_refused(park, refusal, paid):
    await park("START plan review pay")
    route = EITHER | {"plan": (lambda state: "review", ["guard", "review"])}
    new = guarded("guard", "review pay", route=route, paid=paid)
    assert "may lead it to 'pay', on a route that 'plan' did not take" in await refusal(new)


async def test_a_guard_deep_in_another_branch_is_left_out(park, deploy, paid):
    run = await park("START plan", "look pay", "review", route=planned(0, "look"))
    await deploy(guarded("look guard", "pay", route=planned(0, "look") | EITHER, paid=paid))
    assert await finish(run) == ["plan", "review"]


@pytest.mark.parametrize("looped", [False, True])
async def test_a_passed_node_that_is_moved_ahead_puts_nothing_behind(park, deploy, paid, looped):
    route = {"pay": (lambda state: END, ["look", END])} if looped else {}
    run = await park("START load look review pay", route=route)
    await deploy(version(2, "START load review look pay", route=route, paid=paid))
    assert await finish(run) == ["load", "look", "review", "look", "pay"]


@laps
async def test_a_guard_may_send_the_run_round_a_loop_in_any_lap(park, deploy, paid, laps):
    route = {
        "review": (lambda s: "pay" if "guard" in s["log"] else "revise", ["revise", "pay"]),
        "revise": (lambda s: END if "guard" in s["log"] else "review", ["review", END]),
    }
    run = await park("START plan review", "revise", "pay", route=route)
    for _ in range(laps):
        await run.approve(answer=True)
        await run.wait()
    route |= {"guard": (lambda state: "revise", ["revise", "review"])}
    await deploy(guarded("plan guard", "revise", "pay", route=route, paid=paid))
    assert await finish(run) == ["plan", *["review", "revise"] * laps, "guard", "revise"]


async def test_a_payment_that_is_moved_ahead_in_its_loop_is_not_made_again(park, refusal, paid):
    route = {"plan": (lambda state: "pay", ["pay", "review"])}
    await park("START plan", "pay review plan", route=route)
    new = version(2, "START plan", "review pay plan", route=route, paid=paid)
    assert "a new way leads to 'pay' before its loop has come round" in await refusal(new)


async def test_a_payment_is_not_both_caught_up_on_and_ahead(park, refusal, paid):
    route = {"plan": (lambda state: "look", ["look", "review"])}
    await park("START plan", "look review", route=route)
    route |= {"pay": (lambda state: END, ["mail", END])}
    new = guarded("look pay", "review pay", "mail", route=route, paid=paid, catch_up="pay")
    assert "run 'pay' more often than a new run" in await refusal(new)
