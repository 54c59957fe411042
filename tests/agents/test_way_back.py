"""Where an interrupted run goes, and which blocks it leaves. The model is scripted."""

import re

import pytest

import perdure
from perdure import END, START, Message, Strategy, tool
from perdure.standin import calls
from tests.agents.desk import (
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
