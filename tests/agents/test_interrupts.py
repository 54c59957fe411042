"""`run.ask`, and messages that interrupt an agent. The model is scripted."""

import asyncio
import threading
from contextlib import aclosing

import pytest

import perdure
from perdure import END, START, InvalidValue, RunBlocked, Strategy, ask_user, tool
from perdure.standin import Stream, calls
from perdure.testing import Harness, crash_everywhere
from perdure_strategies.agents.calls import NO_RESULT
from perdure_workflows.runs import sending
from tests.agents.desk import (
    NOT_RUN,
    REFUND,
    STOP,
    Desk,
    Paid,
    Turn,
    desk,
    effect,
    listening,
    said,
    script,
)


async def test_ask_returns_the_state_after_its_own_message(harness):
    harness.model = lambda request: request.messages[-1]["content"].upper()
    run = await harness.start(desk(), {})
    await run.send(Turn(text="a"))
    assert (await run.ask(Turn(text="b"), command_id="once")).notes == ["A", "B"]
    assert (await run.ask(Turn(text="b"), command_id="once")).notes == ["A", "B"]


async def test_ask_raises_if_its_message_will_not_be_answered(harness):
    run = await harness.start(desk(), {})
    with pytest.raises(InvalidValue, match="The message"):
        await run.ask({"txt": "a"})
    with pytest.raises(RunBlocked, match="asks no real model"):
        await run.ask(REFUND)


async def test_ask_raises_if_the_run_ends_without_reading_it(harness):
    once = listening()
    once.edge("listen", END)
    run = await harness.start(once, {})
    await run.send(REFUND)
    with pytest.raises(InvalidValue, match="ended before it read the message"):
        await run.ask(STOP)


async def test_an_interrupt_withdraws_approvals_and_keeps_what_other_calls_did(harness):
    done = []
    tools = effect("email", done), effect("refund", done, approval=True), effect("ship", done)
    harness.model = script("email", "refund", "ship")
    run = await harness.start(desk(*tools, concurrency=1), {})
    await run.ask(REFUND)
    [request] = (await run.status()).approvals

    assert (await run.send(STOP, interrupt=True)).accepted
    assert "withdrawn" in (await run.approve(request.id)).reason
    await run.wait()
    state = await run.state()
    assert said(state) == ["Refund A1.", "Done.", NOT_RUN, NOT_RUN, "No wait!", "Stopped."]
    assert (done, state.notes) == (["email"], ["Stopped."])
    assert [(e.node, e.status) for e in await run.effects()] == [("support/tools[0]/email", "done")]


async def test_a_yes_that_no_worker_has_acted_on_is_overtaken(harness):
    done = []
    harness.model = script("refund")
    run = await harness.start(desk(effect("refund", done, approval=True)), {})
    await run.ask(REFUND)
    assert (await run.approve()).accepted
    assert (await run.ask(STOP, interrupt=True)).reply == "Stopped."
    assert done == []


async def test_an_answer_that_no_worker_has_read_is_kept(harness):
    question = calls(("ask_user", {"question": "Which?"}))
    harness.model = lambda request: question if len(request.messages) == 1 else "Stopped."
    run = await harness.start(desk(ask_user), {})
    await run.ask(REFUND)
    signal = {"id": "answer", "answer": "A7."}
    await sending.signal(harness.temporal, run.id, "approve", signal)
    await run.send(STOP, interrupt=True)
    await run.wait()
    assert said(await run.state())[:3] == ["Refund A1.", "A7.", "No wait!"]


async def test_a_yes_meant_for_a_withdrawn_request_does_not_go_to_the_next(harness):
    done = []
    tools = [effect(name, done, approval=True) for name in ("refund", "close")]
    harness.model = lambda r: calls(("close" if len(r.messages) > 1 else "refund", {}))
    run = await harness.start(desk(*tools), {})
    await run.ask(REFUND)
    await run.ask(STOP, interrupt=True)
    assert "superseded" in (await run.approve()).reason


async def test_an_interrupt_stops_a_turn_that_has_yet_to_begin(harness):
    harness.model = script("refund")
    run = await harness.start(desk(effect("refund", done := [])), {})
    await run.send(REFUND)
    assert said(await run.ask(STOP, interrupt=True)) == ["Refund A1.", "No wait!", "Stopped."]
    assert (done, (await run.status()).usage.requests) == ([], 1)


async def test_an_effect_that_has_begun_finishes_and_the_model_is_told(harness):
    verdicts = []

    @tool.effect
    async def refund() -> str:
        verdicts.append(await run.send(STOP, interrupt=True))
        await asyncio.sleep(0)
        return "Refunded."

    harness.model = script("refund")
    run = await harness.start(desk(refund), {})
    assert said(await run.ask(REFUND)) == ["Refund A1.", "Refunded.", "No wait!", "Stopped."]
    assert verdicts[0].reason == "'support/tools[0]/refund' is under way, and is left to finish."


async def test_an_effect_in_doubt_is_not_dropped(harness):
    harness.model = script("refund")
    harness.crash(at="support/tools/refund")
    run = await harness.start(desk(effect("refund", done := [])), {})
    with pytest.raises(RunBlocked):
        await run.ask(REFUND)
    with pytest.raises(RunBlocked, match="may or may not have happened"):
        await run.ask(STOP, interrupt=True)
    await run.resolve(done=True)
    await run.wait()
    assert (said(await run.state())[1:], done) == (["Done.", "No wait!", "Stopped."], ["refund"])


@pytest.mark.parametrize("gate_first", [True, False])
async def test_a_strategy_as_a_tool_is_dropped_only_if_it_has_not_acted(harness, gate_first):
    trip = Strategy("trip", Paid)
    trip.effect(name="reserve")(lambda state: None)
    steps = [trip.approval("gate", question="Book?"), "reserve"]
    trip.chain(START, *(steps if gate_first else steps[::-1]), END)
    harness.model = script("book")
    book = trip.as_tool(output=lambda final: "Booked.", name="book")(lambda: Paid(cents=1))
    run = await harness.start(desk(book), {})
    await run.ask(REFUND)
    await run.send(STOP, interrupt=True)
    assert (await run.approve()).accepted is not gate_first
    await run.wait()
    assert said(await run.state())[1] == (NOT_RUN if gate_first else "Booked.")


def talking(more):
    """Streams two words, and a third once `more` is set."""

    def words():
        yield {"content": "Once upon "}
        more.wait(60)
        yield {"content": "a time."}

    return lambda request: Stream(words()) if len(request.messages) == 1 else "Stopped."


async def watch_and_interrupt(run, then=lambda: None):
    """Interrupts at the first words. Returns the text that a watcher has of each reply."""
    shown = {}
    await run.send(REFUND)
    async with aclosing(run.stream()) as events:
        async for event in events:
            if event.type == "text":
                if not shown:
                    await run.send(STOP, interrupt=True)
                shown[event.id] = shown.get(event.id, "") + event.text
            elif event.type == "reset":
                del shown[event.id]
            elif event.type == "log" and event.entry.summary == "was interrupted":
                then()
            elif event.type == "log" and event.entry.node == "file":
                break
    return list(shown.values())


async def test_a_reply_that_is_cut_short_keeps_what_was_shown(harness):
    harness.model = talking(more := threading.Event())
    run = await harness.start(desk(stream=True), {})
    try:
        assert await watch_and_interrupt(run) == ["Once upon ", "Stopped."]
    finally:
        more.set()
    assert said(await run.state()) == ["Refund A1.", "Once upon ", "No wait!", "Stopped."]
    assert (await run.wait()).usage.requests == 2


async def test_what_a_real_worker_streams_after_the_cut_is_neither_shown_nor_kept(
    client, standin, name
):
    standin.script = talking(more := threading.Event())
    async with perdure.Worker(client, [strategy := desk(name=name, stream=True)]):
        run = await client.start(strategy, {})
        assert await watch_and_interrupt(run, then=more.set) == ["Once upon ", "Stopped."]
        assert said(await run.ask(Turn(text="Thanks.")))[:3] == [
            "Refund A1.",
            "Once upon ",
            "No wait!",
        ]
        await run.cancel()
        replayed = [event.text async for event in run.stream() if event.type == "text"]
    assert "".join(replayed) == "Once upon Stopped.Stopped."


async def test_a_run_of_format_1_is_upgraded_to_be_interrupted(client, standin, name, monkeypatch):
    standin.script = script("refund")
    strategy = desk(effect("refund", done := [], approval=True), name=name)
    with monkeypatch.context() as patched:
        patched.setenv("PERDURE_FORMAT", "1")
        old_client, old_worker = perdure.Client(client.temporal), perdure.Worker(client, [strategy])
    async with old_worker:
        await (run := await old_client.start(strategy, {})).ask(REFUND)
        assert "is in format 1" in (await run.send(STOP, interrupt=True)).reason
    async with perdure.Worker(client, [strategy]):
        assert ((await run.ask(STOP, interrupt=True)).reply, done) == ("Stopped.", [])


async def test_a_rejection_that_no_worker_has_read_is_kept(harness):
    harness.model = script("refund")
    await (run := await harness.start(desk(effect("refund", [], approval=True)), {})).ask(REFUND)
    await run.reject(comment="Fraud.")
    assert said(await run.ask(STOP, interrupt=True))[1].endswith("They said: Fraud.")


@pytest.mark.parametrize("sibling", ["ask_user", "email"])
async def test_a_handoff_does_not_outrun_an_interrupt(harness, sibling):
    @tool.effect
    async def email(question: str) -> None:
        await run.send(STOP, interrupt=True)

    strategy, done = listening(), []
    strategy.effect(name="pay")(lambda state: done.append("pay"))
    support = strategy.agent("support", model="m", tools=[ask_user, email], handoffs={"pay": ""})
    strategy.chain("listen", support, "listen")
    strategy.edge("pay", "listen")
    wanted = calls((sibling, {"question": "Sure?"}), ("to_pay", {}))
    harness.model = lambda request: wanted if len(request.messages) == 1 else "Stopped."
    run = await harness.start(strategy, {})
    state = await run.ask(REFUND)
    if sibling == "ask_user":
        state = await run.ask(STOP, interrupt=True)
    assert (said(state)[-1], done) == ("Stopped.", [])
    assert not any(text.startswith("Handed over") for text in said(state))


async def test_a_call_that_a_rollback_kept_is_not_said_never_to_have_run(harness):
    tools = effect("email", done := []), effect("refund", done, approval=True)
    harness.model = script("email", "refund")
    run = await harness.start(desk(*tools), {})
    await run.ask(REFUND)
    await run.pause()
    await run.rollback("support/tools", keep=["support/tools/email"])
    await run.send(STOP, interrupt=True)
    await run.resume()
    await run.wait()
    assert (said(await run.state())[1:3], done) == ([f"Error: {NO_RESULT}", NOT_RUN], ["email"])


async def test_a_rollback_past_an_interrupt_asks_again(harness):
    harness.model = script("refund")
    run = await harness.start(desk(effect("refund", done := [], approval=True)), {})
    await run.ask(REFUND)
    step = (await run.status()).step
    await run.ask(STOP, interrupt=True)
    await run.rollback(step)
    [request] = (await run.wait()).approvals
    await run.approve(request.id)
    await run.wait()
    assert (said(await run.state()), done) == (["Refund A1.", "Done.", "Done."], ["refund"])


@pytest.mark.slow
async def test_an_agent_that_writes_hands_off_asks_and_is_interrupted_survives_every_crash():
    @tool(writes=["notes"])
    def note(state: Desk) -> None:
        state.notes.append("VIP")

    def model(request):
        if request.messages[-1]["content"] == STOP.text:
            return "Stopped."
        if "to_billing" in request.tools:
            return calls(("note", {}), ("to_billing", {}))
        if request.results == ["The voucher."]:
            return calls(("voucher", {}), ("refund", {}))
        return calls(("ask_user", {"question": "Which?"}))

    async def scenario(harness: Harness):
        done, strategy = [], listening()
        tools = [ask_user, effect("voucher", done), effect("refund", done, approval=True)]
        triage = strategy.agent("triage", model="m", tools=[note], handoffs={"billing": "Money"})
        strategy.chain("listen", triage, "listen")
        strategy.edge(strategy.agent("billing", model="m", tools=tools), "listen")
        harness.model = model
        run = await harness.start(strategy, {})
        await run.ask(REFUND)
        await run.approve(answer="The voucher.")
        await run.wait()
        state = await run.ask(STOP, interrupt=True)
        return state.notes, said(state)[3:], done

    drill = await crash_everywhere(scenario)
    told = ["The voucher.", "Done.", NOT_RUN, "No wait!", "Stopped."]
    assert drill.outcome == (["VIP"], told, ["voucher"])
    assert "crash after billing:interrupt" in drill.passed
    assert [trial.split()[1] for trial in drill.in_doubt] == ["during", "after"]  # The voucher's.
