"""A run that has several positions meets a new version of its graph."""

import operator
from typing import Annotated, Any, TypedDict

import pytest
from langgraph.graph import END
from langgraph.types import Send, interrupt

from perdure_protocol import limits
from tests.adapters.langgraph_graphs.support import Log, asked, blocked
from tests.adapters.langgraph_graphs.versions import FAN, LINE, InText, finish, version


def only_asks(state):
    interrupt("Go on?")


async def test_both_a_waiting_and_a_finished_branch_are_renamed(park, refusal, deploy, paid):
    run = await park(*FAN)
    assert (await run.status()).at == ["review"]
    new = version(2, "START load sign", "load log", "sign+log pay END", paid=paid)
    new.migration(from_version=1, nodes={"review": "sign"})
    assert "'audit'" in await refusal(new)
    new._migrations[0].nodes["audit"] = "log"
    await deploy(new)
    assert await finish(run) == ["load", "audit", "review", "pay"]
    assert paid == [5]


@pytest.mark.parametrize("goes_on", [True, False])
async def test_a_guard_before_a_fan_out_runs_once_and_its_branches_see_it(
    park, refusal, deploy, paid, goes_on
):
    run = await park(*FAN)
    route = {"guard": (lambda s: ["review", "audit"] if goes_on else END, ["review", "audit", END])}
    guard = lambda state: {"amount": 4, "log": ["guard"]}  # noqa: E731
    new = version(2, "START load guard", FAN[2], paid=paid, route=route, guard=guard)
    assert "'guard' now comes before" in await refusal(new)
    new.migration(from_version=1, catch_up=["guard"])
    await deploy(new)
    await run.approve(answer=True)
    if goes_on:
        assert await asked(run) == {"review": {"amount": 4}}
    assert await finish(run) == ["load", "guard", "audit", *["review", "pay"] * goes_on]
    assert paid == [4] * goes_on


async def test_a_guard_of_one_branch_ends_only_that(park, deploy, paid):
    run = await park("START load review pay END", "load audit archive END")
    route = {"guard": (lambda state: END, ["review", END])}
    paths = "START load guard", "review pay END", "load audit archive END"
    new = version(2, *paths, paid=paid, route=route)
    new.migration(from_version=1, catch_up=["guard"])
    await deploy(new)
    assert await finish(run) == ["load", "guard", "audit", "archive"]


async def test_a_guard_that_turns_away_from_a_finished_branch_blocks(park, deploy, paid):
    run = await park(*FAN)
    route = {"guard": (lambda state: END, ["audit", END])}
    new = version(2, FAN[0], "load guard", FAN[2], paid=paid, route=route)
    new.migration(from_version=1, catch_up=["guard"])
    await deploy(new)
    await run.approve(answer=True)
    assert "turns the run away from 'audit', while 'review' is at work" in await blocked(run)
    assert not paid


@pytest.mark.parametrize(
    "paths",
    [FAN, ("START load review pay END", "load audit pay")],
    ids=["joined", "two plain edges"],
)
@pytest.mark.parametrize("ruling", ["catch_up", "skip"])
async def test_a_new_branch_beside_the_run_is_not_lost_and_pays_once(
    park, refusal, deploy, paid, paths, ruling
):
    run, new = await park(LINE), version(2, *paths, paid=paid)
    assert "'audit'" in await refusal(new)
    new.migration(from_version=1, **{ruling: ["audit"]})
    await deploy(new)
    assert await finish(run) == ["load", *["audit"] * (ruling == "catch_up"), "review", "pay"]
    assert paid == [5]


async def test_a_new_join_counts_a_source_that_has_already_run(park, deploy, paid):
    run = await park("START audit END", "START load review pay END")
    await deploy(version(2, "START audit", "START load review", "review+audit pay END", paid=paid))
    assert await finish(run) == ["audit", "load", "review", "pay"]


async def test_a_half_filled_join_and_a_deferred_node_are_renamed(park, deploy, paid):
    def paths(audit, last):
        return f"START {audit} {last}", "START load review", f"review+{audit} pay"

    run = await park(*paths("audit", "close"), options={"close": {"defer": True}})
    new = version(2, *paths("log", "file"), paid=paid, options={"file": {"defer": True}})
    new.migration(from_version=1, nodes={"audit": "log", "close": "file"})
    await deploy(new)
    assert await finish(run) == ["audit", "load", "review", "pay", "file"]


async def test_a_finished_branch_is_routed_by_the_new_code(park, deploy, paid):
    old = {"audit": (lambda state: "pay", ["pay"])}
    run = await park("START review", "START audit", "pay END", route=old)
    route = {"audit": (lambda state: "guard", ["guard"])}
    await deploy(version(2, "START review", "START audit", "guard pay", paid=paid, route=route))
    assert await finish(run) == ["audit", "review", "guard", "pay"]


async def test_a_write_that_waits_for_its_superstep_is_converted(park, deploy, paid):
    run = await park(*FAN, audit=lambda state: {"amount": 7})
    new = version(2, *FAN, state=InText, paid=paid)
    new.migration(from_version=1)(lambda old: old | {"amount": f"${old['amount']}"})
    await deploy(new)
    await finish(run)
    assert paid == ["$7"]


async def test_a_write_that_waits_for_its_reducer_is_not_guessed_at(park, refusal, paid):
    await park(*FAN)
    new = version(2, *FAN, paid=paid)
    new.migration(from_version=1)(lambda old: old | {"log": [*map(str.upper, old["log"])]})
    assert "what 'audit' wrote to 'log' has yet to meet its reducer" in await refusal(new)


async def test_a_write_that_equals_its_renamed_field_is_not_lost(park, refusal):
    def counting(name):
        fields = {"amount": int, "ok": bool, "log": Log.__annotations__["log"]}
        state = TypedDict("State", {**fields, name: Annotated[int, operator.add]})
        return {"state": state, **dict.fromkeys(("load", "audit"), lambda state: {name: 1})}

    await park(*FAN, **counting("count"))
    new = version(2, *FAN, **counting("tally"))
    new.migration(from_version=1)(lambda old: {"tally": old.pop("count"), **old})
    assert "what 'audit' wrote to 'count' has yet to meet its reducer" in await refusal(new)


async def test_a_converter_is_not_run_for_each_write_that_it_leaves_alone(park, deploy, paid):
    route, runs = {"load": (lambda s: [Send("audit", n) for n in range(10, 40)], ["audit"])}, []
    await park(*FAN[:1], "audit", route=route)
    new = version(2, *FAN[:1], "audit", paid=paid, route=route)
    new.migration(from_version=1)(lambda old: runs.append(1) or old | {"amount": 500})
    await deploy(new)
    assert len(runs) < 10


@pytest.mark.parametrize(
    ("derive", "derived"),
    [(lambda old: old.get("ok") is False, True), (lambda old: [old["amount"]], [3])],
)
async def test_a_field_that_is_derived_follows_a_write_that_waits(
    harness, park, deploy, derive, derived
):
    run = await park(*FAN, audit=lambda state: {"amount": 3, "ok": False}, review=only_asks)
    state = TypedDict("State", {**Log.__annotations__, "derived": Any})
    new = version(2, *FAN, paid=[], state=state, review=only_asks)
    new.migration(from_version=1)(lambda old: old | {"derived": derive(old)})
    await deploy(new)
    await run.approve(answer=True)
    assert (await harness.run(run.id).result())["derived"] == derived


@pytest.mark.parametrize("to", ["pay", "sign"])
async def test_a_branch_is_not_mapped_to_what_another_will_run(park, refusal, deploy, paid, to):
    run = await park("START review", "START sign", "review+sign pay")
    new = version(2, "START sign pay", paid=paid)
    new.migration(from_version=1, nodes={"review": to})
    assert " to END in @refund.migration" in await refusal(new)
    new = version(2, "START sign pay", paid=paid)
    new.migration(from_version=1, nodes={"review": END})
    await deploy(new)
    await run.approve(request=(await run.status()).approvals[1].id, answer=True)
    assert await finish(run) == ["review", "pay"]
    assert paid == [5]


@pytest.mark.parametrize("done", ["audit", "sign"])
async def test_branches_that_become_a_sequence_are_refused(park, refusal, paid, done):
    await park("START review", f"START {done}", f"review+{done} pay")
    new = version(2, f"START {done} review pay", paid=paid)
    assert "the first now leads to the second, which would run twice" in await refusal(new)


@pytest.mark.parametrize("joined_first", [True, False])
async def test_a_join_and_a_deferred_node_may_take_each_others_place(
    park, deploy, paid, joined_first
):
    shapes = [
        (("START load review", "START audit", "review+audit pay"), {}),
        (("START load review pay", "START audit pay"), {"pay": {"defer": True}}),
    ]
    (old, was), (new, now) = shapes if joined_first else shapes[::-1]
    run = await park(*old, options=was)
    await deploy(version(2, *new, paid=paid, options=now))
    await finish(run)
    assert paid == [5]


async def test_an_input_that_was_made_of_a_converted_value_is_refused(park, refusal):
    route = {"load": (lambda s: [Send("review", {"dollars": s["amount"]})], ["review"])}
    await park("START load", "review", route=route, review=only_asks)
    new = version(2, "START load", "review", route=route)
    new.migration(from_version=1)(lambda old: old | {"amount": old["amount"] * 100})
    assert "holds 5, a value that is converted in the state" in await refusal(new)


@pytest.mark.parametrize("was", [False, True])
async def test_a_node_that_gains_or_loses_defer_runs_once(park, deploy, paid, was):
    paths = "START load review pay", "load audit total"
    run = await park(*paths, options={"total": {"defer": was}})
    await deploy(version(2, *paths, paid=paid, options={"total": {"defer": not was}}))
    assert (await finish(run)).count("total") == 1


def sends(state):
    return [Send("review", {"amount": state["amount"] + more}) for more in range(3)]


async def test_tasks_that_were_sent_keep_their_inputs_through_a_rename(
    harness, park, refusal, deploy, paid
):
    run = await park("START load", "review pay", route={"load": (sends, ["review"])})
    assert [*await asked(run)] == ["review[0]", "review[1]", "review[2]"]
    new = version(2, "START load", "sign pay", paid=paid, route={"load": (sends, ["sign"])})
    new.migration(from_version=1, nodes={"review": "sign"})(
        lambda old: old | {"amount": old["amount"] * 100}
    )
    assert "was sent an input of its own" in await refusal(new)
    new._migrations[0].convert = None
    await deploy(new)
    await harness.migrate(new)
    assert await asked(run) == {f"sign[{i}]": {"amount": 5 + i} for i in range(3)}


async def test_a_task_whose_input_no_longer_fits_is_refused(park, refusal, paid):
    class Cents(TypedDict):
        amount: int

    class Text(TypedDict):
        amount: str

    paths, route = ("START load", "review pay"), {"load": (sends, ["review"])}
    await park(*paths, route=route, options={"review": {"input_schema": Cents}})
    new = version(2, *paths, paid=paid, route=route, options={"review": {"input_schema": Text}})
    assert "'review' was sent an input that no longer fits" in await refusal(new)


OUT_OF_STEP = {
    "a new branch": (["START load review pay"], ["START load review pay", "START a b pay"]),
    "both are longer": (
        ["START stock pay", "START review pay"],
        ["START a stock pay", "START review audit pay"],
    ),
}


@pytest.mark.parametrize("change", OUT_OF_STEP)
async def test_branches_that_would_be_out_of_step_must_meet_in_another_way(
    park, refusal, deploy, paid, change
):
    def build(**options):
        new = version(2, *OUT_OF_STEP[change][1], paid=paid, options={"pay": options})
        new.migration(from_version=1, catch_up=["a"])
        return new

    run = await park(*OUT_OF_STEP[change][0])
    assert "out of step, and run 'pay' more often than a new run" in await refusal(build())
    await deploy(build(defer=True))
    await finish(run)
    assert paid == [5]


@pytest.mark.parametrize("ruling", ["catch_up", "skip"])
async def test_a_deferred_node_does_not_run_ahead_of_its_new_gate(
    park, refusal, deploy, paid, ruling
):
    def build(**migration):
        paths = "START stock gate pay", "START load review gate"
        new = version(2, *paths, paid=paid, options={"gate": {"defer": True}})
        new.migration(from_version=1, **migration)
        return new

    run = await park("START stock pay", "START load review pay", options={"pay": {"defer": True}})
    assert "now follows 'gate': map it to that node" in await refusal(build(**{ruling: ["gate"]}))
    await deploy(build(nodes={"pay": "gate"}))
    assert (await finish(run))[-3:] == ["review", "gate", "pay"]
    assert paid == [5]


async def test_a_version_that_mends_a_double_payment_does_not_make_it(park, refusal, deploy, paid):
    paths, options = ("START stock pay", "START load audit review pay"), {"pay": {"defer": True}}
    run = await park(*paths)
    assert "It is done" in await refusal(version(2, *paths, paid=paid, options=options))
    await deploy(
        version(2, "START stock", "START load audit review", "stock+review pay", paid=paid)
    )
    await finish(run)
    assert paid == [5]


async def test_a_catch_up_that_also_routes_to_a_new_branch_is_kept_in_step(park, deploy, paid):
    run = await park("START load review pay")
    route = {"guard": (lambda state: ["review", "audit"], ["review", "audit"])}
    new = version(2, "START load guard", "review pay", "audit pay", paid=paid, route=route)
    new.migration(from_version=1, catch_up=["guard"])
    await deploy(new)
    await run.approve(answer=True)
    assert "out of step, and run 'pay' more often" in await blocked(run)
    assert paid == []


async def test_the_rest_of_a_skipped_branch_is_not_dropped_in_silence(park, refusal, paid):
    await park("START load review pay")
    new = version(2, "START load review pay", "load audit report", paid=paid)
    new.migration(from_version=1, skip=["audit"])
    assert "'report' now comes before its position" in await refusal(new)


async def test_routers_with_too_many_ways_are_warned_of(harness, park, paid, monkeypatch):
    monkeypatch.setattr(limits, "REHEARSALS", 2)
    route = {"review": (lambda state: "pay", ["pay", "sign", END])}
    await park("START load review", "pay", "sign", route=route)
    new = version(2, "START load review", "load audit", "pay", "sign", paid=paid, route=route)
    new.migration(from_version=1, catch_up=["audit"])
    [checked] = (await harness.check(new)).runs
    assert "too many ways to tell whether its branches stay in step" in checked.reason


ONE_LAP = {"plan": (lambda state: "pay" if "work" in state["log"] else "work", ["work", "pay"])}


def looping(number, *paths, paid, **options):
    return version(number, "START plan", "pay", *paths, paid=paid, route=ONE_LAP, options=options)


async def test_branches_that_meet_at_the_head_of_a_loop_are_kept_in_step(
    park, refusal, deploy, paid
):
    def build(**options):
        new = looping(2, "work a stock plan", "work review audit plan", paid=paid, plan=options)
        new.migration(from_version=1, catch_up=["a"])
        return new

    run = await park("START plan", "pay", "work stock plan", "work review plan", route=ONE_LAP)
    assert "out of step, and run 'plan' more often" in await refusal(build())
    await deploy(looping(2, "work stock", "work review audit", "stock+audit plan", paid=paid))
    await finish(run)
    assert paid == [5]


async def test_a_catch_up_that_comes_round_a_loop_in_step_goes_on(park, deploy, paid):
    run = await park("START plan", "pay", "work review plan", route=ONE_LAP)
    new = looping(2, "work a plan", "work review plan", paid=paid)
    new.migration(from_version=1, catch_up=["a"])
    await deploy(new)
    assert await finish(run) == ["plan", "work", "a", "review", "plan", "pay"]


async def test_a_loop_that_a_join_closes_may_gain_a_node(park, deploy, paid):
    loop = "work review", "work audit", "review+audit plan"
    run = await park("START plan", "pay", *loop, route=ONE_LAP)
    await deploy(looping(2, *loop, "pay mail", paid=paid))
    assert (await finish(run))[-3:] == ["plan", "pay", "mail"]


async def test_a_route_that_the_run_took_is_not_rehearsed_as_untaken(park, deploy, paid):
    paths = "START stock", "START load audit review pay"
    route = {"stock": (lambda state: "pay", ["pay", END])}
    run = await park(*paths, route=route)
    await deploy(version(2, *paths, "review mail", paid=paid, route=route))
    await finish(run)
    assert paid == [5, 5]  # As in a new run of either version.


async def test_one_branch_is_in_step_whatever_routers_lie_ahead(harness, park, paid):
    paths = ["START review r0", *(f"{side}{i} r{i + 1}" for i in range(12) for side in "ab")]
    route = {f"r{i}": (lambda state, i=i: f"a{i}", [f"a{i}", f"b{i}"]) for i in range(12)}
    await park(*paths, route=route)
    [checked] = (await harness.check(version(2, *paths, "r12 pay", paid=paid, route=route))).runs
    assert (checked.verdict, "too many ways" in (checked.reason or "")) == ("migrates", False)
