"""`run.ask`, and messages that interrupt an agent. The model is scripted."""

import asyncio
import re
import threading
from contextlib import aclosing

import pytest
from pydantic import BaseModel

import perdure
from perdure import END, START, InvalidValue, Message, Plan, RunBlocked, Strategy, ask_user, tool
from perdure.standin import Stream, calls
from perdure.testing import Harness, crash_everywhere
from perdure_strategies.agents.calls import INTERRUPTED, NO_RESULT
from perdure_workflows.runs import sending

NOT_RUN = f"Error: {INTERRUPTED}"


class Desk(BaseModel):
    messages: list[Message] = []
    reply: str = ""
    notes: list[str] = []
    plan: Plan = Plan()


class Turn(BaseModel):
    text: str


class Paid(BaseModel):
    cents: int


REFUND, STOP = Turn(text="Refund A1."), Turn(text="No wait!")


def listening(name="desk"):
    strategy = Strategy(name, Desk)

    @strategy.receive(Turn, timeout=10**6)
    def listen(state: Desk, turn: Turn) -> None:
        state.messages.append(Message.user(turn.text))

    strategy.edge(START, listen)
    strategy.edge(listen, END, on="expired")
    return strategy


def desk(*tools, name="desk", **options):
    """What follows the agent acts on its answer, so it must not run without one."""
    strategy = listening(name)

    @strategy.node
    def file(state: Desk) -> None:
        state.notes.append(state.reply)

    support = strategy.agent("support", model="m", tools=tools, output="reply", **options)
    strategy.chain("listen", support, file, "listen")
    return strategy


def script(*wanted):
    def model(request):
        if request.messages[-1]["content"] == REFUND.text:
            return calls(*((name, {}) for name in wanted))
        return "Done." if request.results else "Stopped."

    return model


def effect(name, done, **options):
    return tool.effect(lambda: done.append(name), name=name, **options)


def said(state):
    return [message.text for message in state.messages if not message.tool_calls]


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


def inside_a_subgraph(strategy, tools):
    inner = Strategy("inner", Desk)
    inner.chain(START, inner.agent("support", model="m", tools=tools), END)
    return strategy.subgraph("turn", inner)


def beside_another_node(strategy, tools):
    strategy.node(name="other")(lambda state: None)
    return strategy.parallel("turn", strategy.agent("support", model="m", tools=tools), "other")


def as_a_planner(strategy, tools):
    return strategy.planner("turn", model="m", goal=lambda s: s.messages[-1].text, tools=tools)


@pytest.mark.parametrize("build", [inside_a_subgraph, beside_another_node, as_a_planner])
async def test_an_agent_is_interrupted_wherever_it_is_nested(harness, build):
    strategy = listening()
    turn = build(strategy, [effect("refund", done := [], approval=True)])
    strategy.chain("listen", turn, "listen")
    strategy.edge("listen", END, when=lambda state: state.messages[-1].text == STOP.text)
    harness.model = lambda r: calls(("refund", {})) if r.tools else '{"tasks": ["Refund."]}'
    run = await harness.start(strategy, {})
    await run.ask(REFUND)
    assert (await run.status()).approvals
    await run.ask(STOP, interrupt=True)
    assert ((await run.status()).status, done) == ("completed", [])


async def test_an_interrupted_edge_says_where_to_go_instead(harness):
    strategy = desk(ask := effect("refund", [], approval=True))
    strategy.node(name="release")(lambda state: state.notes.append("released"))
    strategy.edge("support", "release", on="interrupted")
    strategy.edge("release", "listen")
    harness.model = script(ask.name)
    run = await harness.start(strategy, {})
    await run.ask(REFUND)
    assert (await run.ask(STOP, interrupt=True)).notes == ["released", "Stopped."]


@pytest.mark.parametrize(
    ("edges", "heard"),
    [
        ("START>support>listen>support", True),
        ("START>listen>support>END", True),
        ("START>order>charge>support>listen>support", True),
        ("START>order>charge>support>END", False),
        ("START>listen>charge>support>END", False),
        ("START>support>charge>listen>support", False),
        ("START>support>gate>listen>support", False),
        ("START>support?listen>support support>END", False),
        ("START>support>listen>charge>END", False),
        ("START>charge>listen>support>END", True),
        ("START>listen>charge>support>END support!listen", False),
    ],
)
async def test_a_run_goes_back_only_where_no_guard_is_skipped_or_effect_repeated(
    harness, edges, heard
):
    strategy, done = Strategy("desk", Desk), []
    for name in {"order", "listen"} & {*re.findall(r"\w+", edges)}:
        strategy.receive(Turn, name=name)(lambda s, t: s.messages.append(Message.user(t.text)))
    if "charge" in edges:
        strategy.effect(name="charge")(lambda state: done.append("charge"))
    if "gate" in edges:
        strategy.approval("gate", question="Go?")
    strategy.agent("support", model="m", tools=[effect("refund", done, approval=True)])
    for source, sign, target in re.findall(r"\b(?=(\w+)([>?!])(\w+))", edges):
        options = {">": {}, "?": {"when": lambda state: False}, "!": {"on": "error"}}
        strategy.edge(source, target, **options[sign])
    if "END" not in edges:
        strategy.edge("listen", END, on="expired")
    harness.model = script("refund")
    if edges.startswith("START>support"):
        run = await harness.start(strategy, {"messages": [Message.user(REFUND.text)]})
    else:
        await (run := await harness.start(strategy, {})).send(REFUND)
    await run.wait()
    before, verdict = list(done), await run.send(STOP, interrupt=True)
    assert ("Agent 'support' goes on" in (verdict.reason or "")) is not heard
    assert (not (await run.wait()).approvals, done) == (heard, before)
    assert (said(await run.state())[-1] == "Stopped.") is heard


async def test_a_run_does_not_begin_its_one_turn_again_past_an_effect_in_a_block(harness):
    inner, strategy = Strategy("inner", Desk), listening()
    inner.effect(name="charge")(lambda state: None)
    tools = [effect("refund", [], approval=True)]
    inner.chain(START, "charge", inner.agent("support", model="m", tools=tools), END)
    strategy.chain("listen", strategy.subgraph("turn", inner), END)
    harness.model = script("refund")
    await (run := await harness.start(strategy, {})).ask(REFUND)
    assert "goes on" in (await run.send(STOP, interrupt=True)).reason


async def test_an_interrupted_edge_that_would_spin_is_refused(harness):
    strategy = desk()
    strategy.effect(name="tell")(lambda state: None)
    strategy.edge("support", "tell", on="interrupted")
    strategy.edge("tell", "support")
    with pytest.raises(perdure.DefinitionError, match="back to it past no receive node"):
        harness.deploy(strategy)


async def test_a_planner_plans_anew_from_what_it_had_done(harness):
    def model(request):
        if not request.tools:
            prompts.append(request.messages[-1]["content"])
            return '{"tasks": ["Refund."]}'
        return calls(("refund", {}), ("close", {}))

    strategy, prompts = listening(), []
    tools = [tool.effect(lambda: "Receipt 7.", name="refund"), effect("close", [], approval=True)]
    strategy.chain("listen", as_a_planner(strategy, tools), "listen")
    harness.model = model
    await (run := await harness.start(strategy, {})).ask(REFUND)
    await run.ask(STOP, interrupt=True)
    assert ["Receipt 7." in prompt for prompt in prompts] == [False, True]


async def test_a_rejection_that_no_worker_has_read_is_kept(harness):
    harness.model = script("refund")
    await (run := await harness.start(desk(effect("refund", [], approval=True)), {})).ask(REFUND)
    await run.reject(comment="Fraud.")
    assert said(await run.ask(STOP, interrupt=True))[1].endswith("They said: Fraud.")


async def test_a_run_goes_back_to_the_receive_node_that_it_passed_last(harness):
    strategy = desk(effect("refund", [], approval=True))
    strategy.receive(Turn, name="detail")(lambda s, t: s.messages.append(Message.user(t.text)))
    strategy.edge("file", "detail", when=lambda state: len(state.notes) == 1)
    strategy.edge("detail", "support")
    harness.model = script("refund")
    run = await harness.start(strategy, {})
    for turn in (Turn(text="Hi."), Turn(text="Well."), REFUND):
        await run.ask(turn)
    await run.ask(STOP, interrupt=True)
    heard = [e.node for e in await run.log() if e.kind == "step" and e.node in ("listen", "detail")]
    assert heard == ["listen", "detail", "listen", "listen"]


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


async def test_a_message_for_another_node_does_not_interrupt_every_turn(harness):
    strategy = desk()
    strategy.receive(Paid, name="paid")(lambda state, paid: None)
    strategy.edge("listen", "paid", when=lambda state: state.messages[-1].text == "Pay.")
    strategy.edge("paid", END)
    harness.model = script()
    run = await harness.start(strategy, {})
    await run.send(Paid(cents=1), interrupt=True)
    assert (await run.ask(STOP)).reply == "Stopped."
    await run.rollback("support")  # The run forgets which nodes take the message.
    await run.wait()
    assert (await run.state()).reply == "Stopped."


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
