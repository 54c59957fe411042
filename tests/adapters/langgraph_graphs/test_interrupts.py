"""`interrupt` opens a request, whose answer counts once, and only for what the person saw."""

from itertools import count
from typing import TypedDict

import pytest
from langgraph.func import task
from langgraph.types import Send, interrupt
from pydantic import BaseModel, field_validator

from perdure import RunRejected, current
from perdure.adapters import from_langgraph
from tests.adapters.langgraph_graphs.support import asked, blocked, graph_of


def review(state):
    return {"ok": interrupt({"amount": state["amount"]})}


async def start(harness, nodes, *paths, compile={}, **options):  # noqa: B006
    graph = graph_of(nodes, *paths).compile(**compile)
    return await harness.start(from_langgraph("g", graph, **options), {"amount": 5})


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_a_node_keeps_its_visit_and_its_key_through_several_questions(harness, asynchronous):
    seen = set()

    def ask(state):
        seen.add((current().key, current().visit))
        first = interrupt("First?")
        return {"log": [first, interrupt(f"And after {first}?")]}

    run = await start(harness, {"ask": ask}, "START ask", asynchronous=asynchronous)
    assert await asked(run) == {"ask": "First?"}
    [first] = (await run.status()).approvals
    assert "needs an answer" in (await run.approve()).reason
    await run.approve(answer=False)
    assert await asked(run) == {"ask": "And after False?"}
    assert "already approved" in (await run.approve(request=first.id, answer=1)).reason
    await run.approve(answer={"a": 0})
    assert (await run.result()).log == [False, {"a": 0}]
    assert len(seen) == 1


async def test_each_visit_of_a_loop_asks_anew(harness):
    builder = graph_of({"review": review}, "START review")
    builder.add_conditional_edges("review", lambda state: [] if state["ok"] else "review")
    run = await harness.start(from_langgraph("g", builder.compile()), {"amount": 5})
    for answer in (False, True):
        await asked(run)
        await run.approve(answer=answer)
    assert (await run.result()).ok


async def test_each_branch_has_its_own_request(harness):
    builder = graph_of({"ask": lambda n: {"log": [interrupt(n)]}}, "START load", "ask")
    builder.add_conditional_edges("load", lambda state: [Send("ask", 1), Send("ask", 2)])
    run = await harness.start(from_langgraph("g", builder.compile()), {})
    assert await asked(run) == {"ask[0]": 1, "ask[1]": 2}
    assert "Several requests are open" in (await run.approve(answer="?")).reason
    for request in reversed((await run.status()).approvals):
        await run.approve(request=request.id, answer=request.node)
    assert (await run.result()).log == ["load", "ask[0]", "ask[1]"]


async def test_a_rejection_ends_the_run_and_the_node_does_not_run_again(harness):
    runs = []
    run = await start(
        harness, {"review": lambda s: runs.append(1) or review(s)}, "START review pay"
    )
    await asked(run)
    await run.reject(by="ann")
    with pytest.raises(RunRejected, match="'review' was rejected by ann"):
        await run.result()
    assert runs == [1]


async def test_an_answer_does_not_go_to_a_question_that_has_changed(harness):
    price = [5]
    run = await start(harness, {"ask": lambda state: {"ok": interrupt(price[0])}}, "START ask")
    await asked(run)
    price[0] = 5000
    await run.approve(answer=True)
    assert await asked(run) == {"ask": 5000}
    assert "superseded" in (await run.approve(answer=True)).reason


async def test_a_question_that_is_never_the_same_blocks_and_says_why(harness):
    clock = count()
    run = await start(harness, {"ask": lambda state: {"ok": interrupt(next(clock))}}, "START ask")
    await asked(run)
    await run.approve(answer=True)
    assert "Work out the value in an earlier node" in await blocked(run)


async def test_an_answer_is_held_to_its_schema(harness):
    class Verdict(BaseModel):
        cents: int

        @field_validator("cents")
        @classmethod
        def even(cls, cents):
            assert cents % 2 == 0
            return cents

    nodes = {"ask": lambda state: {"amount": interrupt("?", response_schema=Verdict).cents}}
    run = await start(harness, nodes, "START ask")
    await asked(run)
    assert "field 'cents'" in (await run.approve(answer={"cents": "many"})).reason
    await run.approve(answer={"cents": 1})
    [again] = (await run.wait()).approvals
    await run.approve(request=again.id, answer={"cents": 2})
    assert (await run.result()).amount == 2


async def test_a_rollback_takes_back_an_answer_that_the_node_cannot_use(harness):
    run = await start(harness, {"ask": lambda state: {"ok": interrupt("?")["ok"]}}, "START ask")
    await asked(run)
    await run.approve(answer={})
    assert "KeyError" in await blocked(run)
    await run.rollback(to="ask")
    await asked(run)
    await run.approve(answer={"ok": True})
    assert (await run.result()).ok


async def test_an_effect_that_asks_first_pays_once(harness):
    paid = []

    def pay(state):
        if interrupt("Pay?") and interrupt("Sure?"):
            paid.append(current().key)

    run = await start(harness, {"pay": pay}, "START pay", effects={"pay": {"asks_first": True}})
    for _ in range(2):
        await asked(run)
        assert [effect.status for effect in await run.effects()] == ["not_done"]
        await run.approve(answer=True)
    await run.result()
    assert [(effect.key, effect.status) for effect in await run.effects()] == [(*paid, "done")]


async def test_an_effect_whose_interrupt_no_reading_finds_is_not_run_again(harness):
    paid, steps = [], {"ask": interrupt}

    def pay(state):
        paid.append(1)
        steps["ask"]("Was that right?")

    reason = await blocked(await start(harness, {"pay": pay}, "START pay", effects=["pay"]))
    assert "may or may not have happened" in reason and "asks_first=True" in reason
    assert paid == [1]


@pytest.mark.parametrize("inside", ["graph", "task", "graph with no checkpointer"])
async def test_work_that_langgraph_would_have_saved_is_not_run_again(harness, inside):
    paid = []
    graph = graph_of({"pay": lambda s: paid.append(1), "ask": review}, "START pay ask")
    nodes = {
        "graph": lambda state: graph.compile().invoke(state),
        "task": lambda state: task(lambda: paid.append(1))().result() or review(state),
        "graph with no checkpointer": lambda state: graph.compile(False).invoke(state),
    }
    run = await start(harness, {"node": nodes[inside]}, "START node")
    if inside.endswith("no checkpointer"):  # Natively too, that one runs again.
        await asked(run)
        await run.approve(answer=True)
    else:
        await run.wait()
        assert paid == [1]
    assert "Add that graph as a node" in await blocked(run)


async def test_a_rollback_does_not_use_an_answer_twice_unless_told_to(harness):
    paid = []
    nodes = {"review": review, "pay": lambda state: paid.append(state["amount"])}
    run = await start(harness, nodes, "START review load pay thank", effects=["pay"])
    await asked(run)
    await run.approve(answer=True)
    await run.result()
    refusal = await run.rollback(to="pay", repeat=["pay"], set={"amount": 5000})
    assert "counts on the answer that was given at 'review'" in refusal.reason
    assert (await run.rollback(to="thank")).outcome == "accepted"
    await run.result()
    await run.rollback(to="pay", repeat=["pay"], keep=["review"])
    await run.result()
    assert paid == [5, 5]


@pytest.mark.parametrize("paths", [["START load pay"], ["START load pay", "load other"]])
async def test_interrupt_before_is_an_approval_that_guards_its_effect(harness, paths):
    paid = []
    nodes, before = {"pay": lambda s: paid.append(s["amount"])}, {"interrupt_before": ["pay"]}
    run = await start(harness, nodes, *paths, compile=before, effects=["pay"])
    assert await asked(run) == {"pay.approval": {"amount": 5, "log": ["load"]}}
    await run.approve()
    await run.result()
    await run.rollback(to="pay", repeat=["pay"])
    assert "pay.approval" in await asked(run)
    await run.approve()
    await run.result()
    assert paid == [5, 5]


@pytest.mark.parametrize("goes_on", [True, False])
async def test_a_no_is_not_dropped_because_the_node_no_longer_asks(harness, goes_on):
    limit = [1]
    nodes = {"review": lambda state: review(state) if state["amount"] > limit[0] else {"ok": True}}
    run = await start(harness, nodes, "START review pay")
    await asked(run)
    limit[0] = 100
    await run.approve(answer=False)
    [request] = (await run.wait()).approvals
    assert "no longer asks what was answered" in request.question
    await (run.approve() if goes_on else run.reject())
    assert (await run.wait()).status == ("completed" if goes_on else "rejected")


async def test_an_effect_that_no_longer_asks_is_said_to_have_had_no_answer(harness):
    asks = [True]
    nodes, effects = {"pay": lambda state: review(state) if asks else None}, {"asks_first": True}
    run = await start(harness, nodes, "START pay", effects={"pay": effects})
    [request] = (await run.wait()).approvals
    asks.clear()
    await run.approve(answer=False)
    [warning] = (await run.wait()).warnings
    assert f"the answer to {request.id} had no say" in warning


async def test_subgraphs_that_ask_the_same_at_once_each_get_their_own_answers(harness):
    ask = {"ask": lambda state: {"log": [interrupt("First?"), interrupt("Second?")]}}
    desk = graph_of(ask, "START ask", state=TypedDict("Desk", {"log": list})).compile()
    run = await start(harness, {"a": desk, "b": desk}, "START a", "START b")
    for node, answer in [("b/ask", 3), ("a/ask", 1), ("a/ask", 2), ("b/ask", 4)]:
        [request] = [each for each in (await run.wait()).approvals if each.node == node]
        await run.approve(request=request.id, answer=answer)
    assert (await run.result()).log == [1, 2, 3, 4]


@pytest.mark.parametrize("before", [None, ["review"]], ids=["interrupt", "interrupt_before"])
async def test_a_decision_counts_for_a_rollback_even_after_another_effect(harness, before):
    nodes, effects = {} if before else {"review": review}, ["note", "pay"]
    compile = {"interrupt_before": before}
    run = await start(harness, nodes, "START review note pay", compile=compile, effects=effects)
    await asked(run)
    await run.approve(**({} if before else {"answer": True}))
    await run.result()
    refusal = await run.rollback(to="pay", repeat=["pay"], set={"amount": 5000})
    assert "counts on the answer that was given at 'review" in refusal.reason


async def test_an_open_question_of_one_branch_does_not_stand_for_anothers_answer(harness):
    builder = graph_of({"ask": lambda n: {"log": [interrupt(n)]}}, "START load", "ask pay")
    builder.add_conditional_edges("load", lambda s: [Send("ask", 1), Send("ask", 2)], ["ask"])
    run = await harness.start(from_langgraph("g", builder.compile(), effects=["pay"]), {})
    await run.approve(request=(await run.wait()).approvals[0].id, answer=True)
    refusal = await run.rollback(to=(await run.wait()).step)
    assert "counts on the answer that was given at 'ask'" in refusal.reason


@pytest.mark.parametrize("how", ["import", "ask_again"])
async def test_an_effect_in_doubt_keeps_the_answer_on_which_it_began(harness, how):
    keys = []

    def pay(state):
        interrupt("Pay?")
        keys.append(current().key)
        if len(keys) == 1:
            raise TimeoutError

    graph = graph_of({"pay": pay}, "START pay").compile()
    effects = {"pay": {"asks_first": True, "idempotent": True, "retries": 0}}
    run = await harness.start(from_langgraph("g", graph, effects=effects), {})
    await asked(run)
    await run.approve(answer=True)
    await blocked(run)
    if how == "import":
        run = await harness.import_checkpoint(await run.export(), id="copy")
    else:
        new = from_langgraph("g", graph, effects=effects, version=2)
        new.migration(from_version=1, ask_again=["pay"])
        harness.deploy(new)
    await run.resume()
    await run.result()
    assert keys == keys[:1] * 2


@pytest.mark.parametrize("shape", ["deferred", "asked by an effect"])
async def test_a_rollback_finds_each_way_from_an_answer_to_an_effect(harness, shape):
    paths, effects, pay = ["START review note pay"], {"pay": {}, "review": {"asks_first": True}}, {}
    if shape == "deferred":
        paths, effects, pay = ["START review note", "review pay"], {"pay": {}}, {"defer": True}
    graph = graph_of({"review": review}, *paths, pay=pay).compile()
    run = await harness.start(from_langgraph("g", graph, effects=effects), {"amount": 5})
    await asked(run)
    await run.approve(answer=True)
    await run.result()
    assert "counts on the answer" in (await run.rollback(to="note", repeat=["pay"])).reason
