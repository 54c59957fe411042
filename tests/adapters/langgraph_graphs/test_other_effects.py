"""A new graph may lead a run to an effect that it went around, or has done under another name."""

from functools import partial

import pytest
from langgraph.graph import END

import perdure
from perdure.adapters import from_langgraph
from tests.adapters.langgraph_graphs.support import asked, blocked, graph_of
from tests.adapters.langgraph_graphs.versions import finish, review


@pytest.fixture
def build(paid):
    def strategy(number, *paths, route=(), **migration):
        """A route is a node and its targets, of which it takes the first."""
        names = {name for path in (*paths, *route) for name in path.split()}
        effects = sorted(names & {"pay", "card", "bank"})
        nodes = {name: lambda state, name=name: paid.append(name) for name in effects}
        nodes |= dict.fromkeys(names & {"review", "sign"}, review)
        builder = graph_of(nodes, *paths)
        for source, *targets in map(str.split, route):
            targets = [END if name == "END" else name for name in targets]
            builder.add_conditional_edges(source, lambda state, to=targets[0]: to, targets)
        made = from_langgraph("refund", builder.compile(), version=number, effects=effects)
        made.migration(from_version=number - 1, **migration) if migration else None
        return made

    return strategy


@pytest.fixture
def parked(harness, build):
    async def start(*paths, **more):
        await asked(run := await harness.start(build(1, *paths, **more), {"amount": 5}))
        return run

    return start


async def test_a_run_that_went_around_a_payment_is_not_led_to_it(parked, build, refusal):
    await parked("START look", "pay review", route=["look review pay"])
    new = build(2, "START look", "review pay", route=["look END review"])
    assert "it went around effect 'pay'" in await refusal(new)


@pytest.mark.parametrize("catch_up", [["method"], ["method", "bank"]])
@pytest.mark.parametrize("route", ["card bank", "bank card"])
async def test_a_guard_does_not_lead_a_paid_run_to_another_payment(
    parked, build, deploy, paid, route, catch_up
):
    run = await parked("START card review")
    paths = "START method", "card review", "bank review"
    await deploy(build(2, *paths, route=[f"method {route}"], catch_up=catch_up))
    if route == "card bank":
        assert await finish(run) == ["method", "review"]
    else:
        await run.approve(answer=True)
        assert "leaves behind the effect of card" in await blocked(run)
    assert paid == ["card"]


@pytest.mark.parametrize("paths", [["method card", "method bank"], ["method bank", "START card"]])
async def test_a_payment_beside_a_done_one_is_caught_up_on(parked, build, deploy, paid, paths):
    run = await parked("START card review")
    paths = "START method", *paths, "card+bank review"
    await deploy(build(2, *paths, catch_up=["method", "bank"]))
    await finish(run)
    assert paid == ["card", "bank"]


async def test_a_guard_may_take_over_a_router_whose_routes_meet(parked, build, deploy):
    paths = "left review", "right review"
    run = await parked("START look", *paths, route=["look left right"])
    await deploy(
        build(2, "START look guard", *paths, route=["guard left right END"], catch_up=["guard"])
    )
    assert await finish(run) == ["look", "left", "guard", "review"]


async def test_a_lane_that_is_removed_must_be_mapped(parked, build, refusal):
    await parked("START look", "card review", "pay review", route=["look card pay"])
    new = build(2, "START look pay review", catch_up=["pay"])
    assert "'card' is done and gone, and 'pay' lies ahead" in await refusal(new)


async def test_an_effect_is_still_done_when_a_later_version_restores_it(
    harness, parked, build, deploy, refusal, paid
):
    run = await parked("START look pay review")
    await deploy(without := build(2, "START look review"))
    await harness.migrate(without)
    assert "effect 'pay' is done" in await refusal(build(3, "START look review pay"))
    await deploy(build(3, "START look pay review", catch_up=["pay"]))
    await finish(run)
    assert paid == ["pay"]


async def test_a_run_does_not_catch_up_on_a_route_that_it_declined(parked, build, refusal):
    await parked("START look", "pay review", route=["look review pay"])
    new = build(2, "START look", "pay review", route=["look END pay"], catch_up=["pay"])
    assert "is an effect, on a route that 'look' did not take" in await refusal(new)


async def test_an_answer_that_may_now_end_a_run_leads_it_to_no_new_effect(
    parked, build, refusal, deploy
):
    run = await parked("START sign review")
    await run.approve(answer=False)
    await asked(run)
    new = partial(build, 2, "START sign", "review pay", route=["sign review END"])
    assert "the answer at 'sign' may now lead elsewhere" in await refusal(new())
    await deploy(new(catch_up=["pay"]))


async def test_a_payment_of_the_open_superstep_is_done(harness, parked, build, refusal, deploy):
    await parked("START look card", "look review")
    assert "it has just run 'card'" in await refusal(build(2, "START look review pay"))
    new = build(2, "START look review pay", nodes={"card": perdure.END})
    assert "'card' is done and gone, and 'pay' lies ahead" in await refusal(new)
    await deploy(without := build(2, "START look review", nodes={"card": perdure.END}))
    await harness.migrate(without)
    assert "effect 'card' is done" in await refusal(build(3, "START look review card"))


async def test_a_new_edge_beside_its_way_gives_an_answer_no_choice(parked, build, deploy, paid):
    run = await parked("START sign review")
    await run.approve(answer=True)
    await asked(run)
    await deploy(build(2, "START sign review pay", "sign note", skip=["note"]))
    await finish(run)
    assert paid == ["pay"]


async def test_a_mapping_function_may_fail_on_a_run_that_is_not_there_yet(
    parked, build, deploy, refusal, paid
):
    run = await parked("START look review card")
    new = partial(build, 2, "START look guard review bank", catch_up=["guard"])
    assert "raised KeyError" in await refusal(new(nodes={"review": lambda old: old["way"]}))
    await deploy(new(nodes={"card": lambda old: old["way"]}))
    await finish(run)
    assert paid == ["bank"]
