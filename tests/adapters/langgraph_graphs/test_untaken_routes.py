"""A guard is put before a payment, while a run stands on another route of the same router."""

import pytest
from langgraph.graph import END
from langgraph.types import Command

from tests.adapters.langgraph_graphs.versions import finish, version

laps = pytest.mark.parametrize("laps", [0, 1])


def planned(laps, to):
    """Pays that many times, by way of `to`, and then asks."""
    return {"plan": (lambda s: to if s["log"].count("pay") < laps else "review", [to, "review"])}


def guarded(*paths, **more):
    new = version(2, "START plan", "review", *paths, **more)
    new.migration(from_version=1, catch_up=["guard"])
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


@laps
async def test_a_guard_that_may_lead_down_either_route_is_refused(park, refusal, paid, laps):
    await park("START plan", "pay plan", "review", route=planned(laps, "pay"))
    route = planned(laps, "guard") | {"guard": (lambda state: "pay", ["pay", "review"])}
    new = guarded("guard", "pay plan", route=route, paid=paid)
    assert "may lead it to 'pay', on a route that 'plan' did not take" in await refusal(new)
