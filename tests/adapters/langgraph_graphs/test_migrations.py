"""A run that waits in a LangGraph graph meets a new version of it."""

import operator
from typing import Annotated, Literal, NamedTuple, TypedDict

import pytest
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send

from perdure.adapters import from_langgraph
from perdure.testing import migrate_everywhere
from tests.adapters.langgraph_graphs.support import Log, asked, blocked, graph_of, logs
from tests.adapters.langgraph_graphs.versions import FAN, LINE, InText, finish, review, version


class Line(NamedTuple):
    number: int


async def test_a_renamed_node_keeps_its_request(park, refusal, deploy, paid):
    run = await park(LINE)
    [request] = (await run.status()).approvals
    new = version(2, "START load sign pay END", paid=paid)
    assert "stands at 'review', and version 2 has no such node" in await refusal(new)
    new.migration(from_version=1, nodes={"review": "sign"})
    await deploy(new)
    assert (await run.approve(request=request.id, answer=True)).outcome == "accepted"
    assert (await run.result()).log == ["load", "review", "pay"]
    assert paid == [5]


GUARDS = {
    "router": lambda limit: {
        "paths": ("START load guard", "review pay END"),
        "route": {"guard": (lambda s: "review" if s["amount"] < limit else END, ["review", END])},
    },
    "router with no path map": lambda limit: {
        "paths": ("START load guard", "review pay END"),
        "route": {"guard": (lambda s: "review" if s["amount"] < limit else END,)},
    },
    "command": lambda limit: {
        "paths": ("START load guard", "review pay END"),
        "guard": lambda s: Command(
            update={"log": ["guard"]}, goto="review" if s["amount"] < limit else END
        ),
    },
}


@pytest.mark.parametrize("kind", GUARDS)
@pytest.mark.parametrize("limit", [1, 100])
async def test_a_guard_before_the_interrupt_is_caught_up_on(
    park, refusal, deploy, paid, kind, limit
):
    run, options = await park(LINE), GUARDS[kind](limit)
    new = version(2, *options.pop("paths"), paid=paid, **options)
    assert "'guard' now comes before its position" in await refusal(new)
    new.migration(from_version=1, catch_up=["guard"])
    await deploy(new)
    await run.approve(answer=True)
    passes = limit > 5
    assert (await run.result()).log == ["load", "guard", *["review", "pay"] * passes]
    assert paid == [5] * passes


async def test_a_guard_that_is_skipped_does_not_run(park, deploy, paid):
    run, new = await park(LINE), version(2, "START load guard review pay END", paid=paid)
    new.migration(from_version=1, skip=["guard"])
    await deploy(new)
    assert await finish(run) == ["load", "review", "pay"]


async def test_catch_ups_run_in_order_and_one_may_bypass_another(park, deploy, paid):
    run = await park(LINE)
    route = {"first": (lambda state: "third", ["second", "third"])}
    new = version(2, "START load first", "second third review pay END", paid=paid, route=route)
    new.migration(from_version=1, catch_up=["third", "second", "first"])
    await deploy(new)
    assert await finish(run) == ["load", "first", "third", "review", "pay"]


async def test_a_retyped_field_is_converted_and_the_person_is_asked_again(
    park, refusal, deploy, paid
):
    run, new = await park(LINE), version(2, LINE, state=InText, paid=paid)
    assert "field 'amount' holds a value that is not of its new type" in await refusal(new)

    @new.migration(from_version=1)
    def in_text(old):
        assert old == {"amount": 5, "log": ["load"]}
        return {"amount": f"${old['amount']}", "log": old["log"]}

    await deploy(new)
    await run.approve(answer=True)
    assert await asked(run) == {"review": {"amount": "$5"}}
    assert not paid
    await finish(run)
    assert paid == ["$5"]


async def test_a_value_that_never_fitted_its_type_holds_up_nothing(park, deploy, paid):
    run = await park(LINE, amount="five")
    await deploy(version(2, "START load review pay thank END", paid=paid))
    assert await finish(run) == ["load", "review", "pay", "thank"]


async def test_a_removed_field_is_not_dropped(park, refusal, paid):
    class Less(TypedDict):
        log: Annotated[list, operator.add]

    await park(LINE)
    reason = await refusal(version(2, LINE, state=Less, paid=paid))
    assert "field 'amount' holds a value and version 2 has no such field" in reason


async def test_a_payment_that_moves_ahead_of_the_run_is_refused(park, refusal, paid):
    await park("START pay review END")
    reason = await refusal(version(2, "START review pay END", paid=paid))
    assert "effect 'pay' is done, and the new graph would do it again" in reason


async def test_a_guard_that_turns_away_from_a_payment_says_so(park, deploy, paid):
    run = await park("START pay review END")
    route = {"guard": (lambda state: END, ["pay", END])}
    new = version(2, "START guard", "pay review END", paid=paid, route=route)
    new.migration(from_version=1, catch_up=["guard"])
    await deploy(new)
    await run.approve(answer=True)
    assert "leaves behind the effect of pay" in await blocked(run)


def laps(count):
    return lambda state: "load" if state["log"].count("load") < count else END, ["load", END]


async def test_a_payment_that_moves_ahead_inside_a_loop_is_refused(park, refusal, deploy, paid):
    run = await park("START load pay review", route={"review": laps(2)})
    new = version(2, "START load review pay", paid=paid, route={"pay": laps(2)})
    assert "effect 'pay' is done, and the new graph would do it again" in await refusal(new)
    await deploy(version(2, "START load pay review note", paid=paid, route={"note": laps(2)}))
    await finish(run)
    assert paid == [5, 5]


async def test_a_guard_that_was_passed_only_in_an_earlier_lap_is_missed(park, refusal, paid):
    run = await park("START load review guard pay", route={"pay": laps(2)})
    await run.approve(answer=True)
    await asked(run)
    new = version(2, "START load guard review pay", paid=paid, route={"pay": laps(2)})
    assert "'guard' now comes before its position" in await refusal(new)


async def test_a_done_effect_that_is_gone_may_be_the_new_one_ahead(park, refusal, deploy, paid):
    await park("START pay review END")
    graph = graph_of({"review": review}, "START review refund").compile()
    new = from_langgraph("refund", graph, version=2, effects=["refund"])
    assert "'pay' is done and gone, and 'refund' lies ahead" in await refusal(new)
    new.migration(from_version=1, nodes={"pay": None})
    await deploy(new)


async def test_an_answer_that_was_used_cannot_be_asked_again(park, refusal, paid):
    run = await park("START review sign pay")
    await run.approve(answer=True)
    await asked(run)
    new = version(2, "START review sign pay", paid=paid)
    new.migration(from_version=1, ask_again=["review"])
    assert "it has gone on from the answer at 'review'" in await refusal(new)


async def test_a_class_that_is_gone_is_not_read_as_something_else(park, refusal, monkeypatch):
    await park(LINE, load=lambda state: {"log": [Line(1)]})
    monkeypatch.delitem(globals(), "Line")
    assert "Line, and no such class is loaded" in await refusal(version(2, LINE))


# Several positions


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
    route, runs = {"load": (lambda s: [Send("audit", n) for n in range(30)], ["audit"])}, []
    await park(*FAN[:1], "audit", route=route)
    new = version(2, *FAN[:1], "audit", paid=paid, route=route)
    new.migration(from_version=1)(lambda old: runs.append(1) or old | {"amount": 500})
    await deploy(new)
    assert len(runs) < 10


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


# Routes that are not declared


def leads_to(name, target):
    return lambda state: Command(update={"log": [name]}, goto=target)


async def test_it_does_not_guess_where_a_node_with_no_edges_lies(
    harness, park, refusal, deploy, paid
):
    run = await park("START load", "review pay", load=leads_to("load", "review"))
    nodes = {"load": leads_to("load", "guard"), "guard": leads_to("guard", "review")}
    new = version(2, "START load", "review pay", paid=paid, **nodes)
    new.migration(from_version=1, catch_up=["guard"])
    assert "it cannot be told whether the run has gone past it" in await refusal(new)

    options = {"guard": {"destinations": ("review",)}}
    new = version(2, "START load", "review pay", paid=paid, options=options, **nodes)
    assert "'guard' now comes before" in await refusal(new)
    new.migration(from_version=1, catch_up=["guard"])
    assert "routes out of 'load' are not declared" in str((await harness.check(new)).findings)
    await deploy(new)
    assert await finish(run) == ["load", "guard", "review", "pay"]


async def test_a_node_that_guards_what_lies_ahead_is_not_caught_up_on_early(park, deploy, paid):
    def undeclared(target):
        return lambda state: Command(update=review(state), goto=target)

    load = leads_to("load", "review")
    run = await park("START load", "pay END", load=load, review=undeclared("pay"))
    new = version(
        2, "START load", "guard pay END", paid=paid, load=load, review=undeclared("guard")
    )
    new.migration(from_version=1, catch_up=["guard"])
    await deploy(new)
    assert await finish(run) == ["load", "review", "guard", "pay"]


async def test_a_route_that_no_code_shows_is_known_once_the_run_has_taken_it(park, refusal, paid):
    hidden = {"goto": ["review"]}

    def load(state):
        return Command(**hidden)

    paths, never = ("START load", "note review pay"), lambda state: END
    await park(*paths, load=load, route={"load": (never, ["note", END])})
    route = {"load": (never, ["note", END]), "note": (never, ["guard", END])}
    new = version(2, *paths, paid=paid, load=load, route=route, guard=logs("guard"))
    assert "cannot be told" in await refusal(new)


# Subgraphs


def nested(number, *paths, state=Log, paid):
    inner = graph_of({name: review for name in ("review", "sign") if name in paths[0]}, *paths)
    if state is not Log:
        inner = graph_of({"review": review}, *paths, state=state)
    return version(number, "START desk pay END", desk=inner.compile(), state=state, paid=paid)


async def test_a_node_inside_a_subgraph_is_renamed_and_guarded(harness, refusal, deploy, paid):
    run = await harness.start(nested(1, "START review END", paid=paid), {"amount": 5})
    assert await asked(run) == {"desk/review": {"amount": 5}}
    new = nested(2, "START guard sign END", paid=paid)
    assert 'refund.inside("desk").migration(from_version=1)' in await refusal(new)
    new.migration(from_version=1, nodes={"desk/review": "desk/sign"}, catch_up=["desk/guard"])
    await deploy(new)
    assert await finish(run) == ["guard", "review", "pay"]


async def test_a_subgraph_does_not_write_back_a_field_unconverted(harness, refusal, deploy, paid):
    run = await harness.start(nested(1, "START review END", paid=paid), {"amount": 5})
    await asked(run)
    new = nested(2, "START review END", paid=paid)
    in_cents = lambda old: old | {"amount": old["amount"] * 100}  # noqa: E731
    new.migration(from_version=1)(in_cents)
    assert "'desk' has a copy of it, and would write that back" in await refusal(new)
    new.inside("desk").migration(from_version=1)(in_cents)
    await deploy(new)
    await finish(run)
    assert paid == [500]


async def test_a_deploy_at_any_job_changes_nothing():
    def build(number, price, paid):
        def total(state) -> Command[Literal["pay"]]:
            return Command(goto="pay", update={"amount": len(state["log"])})

        builder = StateGraph(Log)
        builder.add_node(price, logs("price")).add_node(total, defer=True)
        builder.add_node("pay", lambda state: paid.append(state["amount"]))
        builder.add_node("desk", graph_of({}, "START a c", "START b c").compile())
        builder.add_conditional_edges(START, lambda s: [Send(price, n) for n in range(3)], [price])
        builder.add_edge(START, "desk").add_edge([price, "desk"], "total")
        config = {"max_concurrency": 2}
        return from_langgraph(
            "r", builder.compile(), version=number, effects=["pay"], config=config
        )

    paid = []
    new = build(2, "quote", paid)
    new.migration(from_version=1, nodes={"price": "quote"})

    async def scenario(harness):
        paid.clear()
        run = await harness.start(build(1, "price", paid), {})
        return dict(await run.result()), [*paid]

    drill = await migrate_everywhere(scenario, to=new)
    assert drill.outcome == ({"log": [*"abc", *["price"] * 3], "amount": 6}, [6])
