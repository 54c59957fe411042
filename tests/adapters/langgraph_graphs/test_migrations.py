"""A run that waits in a LangGraph graph meets a new version of it."""

import operator
from typing import Annotated, Literal, NamedTuple, TypedDict

import pytest
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send

from perdure.adapters import from_langgraph
from perdure.testing import migrate_everywhere
from tests.adapters.langgraph_graphs.support import Log, asked, blocked, graph_of, logs
from tests.adapters.langgraph_graphs.versions import LINE, InText, finish, review, version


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


async def test_a_node_that_is_added_ahead_in_a_loop_is_not_missed(park, deploy, paid):
    run = await park("START load review pay", route={"pay": laps(2)})
    await run.approve(answer=True)
    await asked(run)
    await deploy(version(2, "START load review fee pay", paid=paid, route={"pay": laps(2)}))
    assert (await finish(run))[3:] == ["load", "review", "fee", "pay"]


async def test_a_node_on_a_branch_that_the_run_did_not_take_is_not_caught_up_on(park, deploy, paid):
    route = {"load": (lambda state: "review", ["pay", "review"])}
    run = await park("START load", "pay review", route=route)
    new = version(2, "START load", "pay bonus review", paid=paid, route=route)
    new.migration(from_version=1, catch_up=["bonus"])
    await deploy(new)
    assert await finish(run) == ["load", "review"]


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
