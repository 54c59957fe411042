"""Tools that steer a run: `ends=`, `offer=`, handoffs and `ask_user`. The model is scripted."""

import pytest
from pydantic import BaseModel

from perdure import END, START, DefinitionError, Message, Model, Strategy, ToolError, ask_user, tool
from perdure.cli.graph import _Chart
from perdure.standin import calls
from perdure.testing import migrate_everywhere
from perdure_strategies.graph.compiler import compile_strategy
from perdure_strategies.migration.chain import Chain
from perdure_strategies.migration.graph_diff import compare
from tests.agents.scripts import HELP, agent, turns


class Quote(BaseModel):
    cents: int


class Desk(BaseModel):
    messages: list[Message] = []
    reply: str = ""
    quote: Quote | None = None
    verified: bool = False


class Turn(BaseModel):
    text: str


@tool(ends=True)
def quote(cents: int) -> Quote:
    if cents < 0:
        raise ToolError("Too low.")
    return Quote(cents=cents)


@tool
def echo(text: str) -> str:
    return text


def desk(*tools, **options):
    return agent("desk", *tools, state=Desk, **options)


@pytest.mark.parametrize(
    ("output", "expected"), [("quote", Quote(cents=5)), ("reply", '{"cents": 5}')]
)
async def test_a_result_that_ends_the_agent_is_its_answer(harness, output, expected):
    harness.model = turns(calls(("quote", {"cents": -1})), calls(("quote", {"cents": 5})))
    run = await harness.start(desk(quote, output=output), HELP)
    final = await run.result()
    assert getattr(final, output) == expected
    assert [message.role for message in final.messages[-2:]] == ["tool", "assistant"]
    assert (await run.status()).usage.requests == 2


async def test_an_answer_written_before_another_call_failed_does_not_end_the_agent(harness):
    @tool.effect(approval=True)
    def refund() -> None: ...

    @tool(ends=True)
    def finish(text: str) -> str:
        return text

    harness.model = turns(calls(("refund", {}), ("finish", {"text": "Refunded."})), "Sorry.")
    run = await harness.start(desk(refund, finish, output="reply"), HELP)
    await run.wait()
    await run.reject()
    assert (await run.result()).reply == "Sorry."


async def test_a_result_that_does_not_fit_the_output_blocks_the_run(harness):
    harness.model = turns(calls(("echo", {"text": "Five."})))
    run = await harness.start(desk(tool(echo.function, ends=True), output="quote"), HELP)
    assert "does not fit its output 'quote'" in (await run.wait()).reason


async def test_a_tool_that_is_not_on_offer_is_neither_shown_nor_run(harness):
    paid, offers = [], []

    @tool(writes=["verified"])
    def verify(state: Desk) -> None:
        state.verified = True

    @tool.effect
    def pay() -> None:
        paid.append(1)

    def model(request):
        offers.append(request.tools)
        return turns(calls(("verify", {}), ("pay", {})), calls(("pay", {})), "Done.")(request)

    harness.model = model
    strategy = desk(verify, pay, offer=lambda state: [pay] if state.verified else ["verify"])
    final = await (await harness.start(strategy, HELP)).result()
    assert (offers, paid) == ([["verify"], ["pay"], ["pay"]], [1])
    assert "'pay' is not on offer now" in final.messages[3].text


async def test_a_call_is_judged_by_the_offer_that_its_request_had(harness):
    harness.model = turns(calls(("echo", {"text": "Ran."})), "Done.")
    strategy = desk(echo, offer=lambda state: ["echo"] * (state.messages[-1].role == "user"))
    assert (await (await harness.start(strategy, HELP)).result()).messages[2].text == "Ran."


async def test_a_misspelt_offer_blocks_the_run(harness):
    run = await harness.start(desk(echo, offer=lambda state: ["eco"]), HELP)
    assert "offer= names eco, which the agent does not have" in (await run.wait()).reason


async def test_the_model_may_depend_on_the_state(harness):
    harness.model = lambda request: request.body["model"]
    strategy = desk(model=lambda s: Model("large") if s.verified else "small", output="reply")
    runs = [await harness.start(strategy, {**HELP, "verified": each}) for each in (False, True)]
    assert [(await run.result()).reply for run in runs] == ["small", "large"]


def team(*names, version=1):
    strategy = Strategy("team", Desk, version=version)
    handoffs = {name: f"All about {name}." for name in names}
    triage = strategy.agent("triage", model="triage", tools=[echo, ask_user], handoffs=handoffs)
    strategy.edge(triage, END, when=lambda state: state.verified)
    strategy.chain(START, triage, END)
    for name in names:
        strategy.edge(strategy.agent(name, model=name, output="reply"), END)
    return strategy


def handing(*wanted):
    """Triage makes these calls, and any other agent says its name."""

    def model(request):
        if request.body["model"] != "triage":
            return request.body["model"]
        return "I will do it." if request.results else calls(*wanted)

    return model


@pytest.mark.parametrize(
    ("wanted", "reply"),
    [
        ([("to_billing", {})], "billing"),
        ([("echo", {"text": "Hi"}), ("to_tech", {"why": "A bug"}), ("to_billing", {})], "tech"),
        ([("echo", {"text": "Handed over to tech, which carries on from here."})], ""),
        ([("to_sales", {})], ""),
    ],
    ids=["one", "the first of two", "a tool that imitates one", "an unknown one"],
)
async def test_a_handoff_takes_its_edge_before_any_other(harness, wanted, reply):
    harness.model = handing(*wanted)
    run = await harness.start(team("billing", "tech"), {**HELP, "verified": True})
    assert (await run.result()).reply == reply


@pytest.mark.parametrize("sibling", [("echo", {}), ("ask_user", {"question": "Sure?"})])
async def test_a_handoff_waits_until_the_model_has_read_a_failure_or_an_answer(harness, sibling):
    harness.model = handing(sibling, ("to_billing", {}))
    run = await harness.start(team("billing"), HELP)
    if (await run.wait()).approvals:
        await run.approve(answer="No!")
    assert (await run.result()).messages[-1].text == "I will do it."


async def test_check_and_its_forecast_cover_agents(harness):
    harness.model = handing(("ask_user", {"question": "Sure?"}))
    await (await harness.start(team("billing"), HELP)).wait()
    new = team("invoices", version=2)
    new.migration(from_version=1, nodes={"billing": "invoices"})
    assert [run.verdict for run in (await harness.check(new)).runs] == ["migrates"]


async def test_a_rollback_past_a_handoff_routes_by_the_new_branch(harness):
    harness.model = handing(("to_billing", {}))
    run = await harness.start(team("billing", "tech"), HELP)
    await run.result()
    for wanted, reply in [(("to_tech", {}), "tech"), (("echo", {"text": "Hi"}), "")]:
        harness.model = handing(wanted)
        assert (await run.rollback("triage")).accepted
        assert (await run.result()).reply == reply


def test_the_graph_and_the_diff_show_a_handoff():
    old, new = (compile_strategy(team(*names)) for names in (["billing"], ["billing", "tech"]))
    assert sum("-->|handoff|" in line for line in _Chart(new.manifest).lines("", "")) == 2
    added = compare(old.manifest, Chain(old.manifest.versions, new)).edges_added
    assert [(e.source, e.target) for e in added if e.handoff] == [("triage", "tech")]


async def test_a_handoff_that_a_deploy_renames_on_its_way_is_asked_for_again():
    def model(request):
        if request.body["model"] == "triage":
            return calls((request.tools[-1], {}))
        return "Answered."

    async def scenario(harness):
        harness.model = model
        return (await (await harness.start(team("billing"), HELP)).result()).reply

    new = team("invoices", version=2)
    new.migration(from_version=1, nodes={"billing": "invoices"})
    assert (await migrate_everywhere(scenario, to=new)).outcome == "Answered."


async def test_agents_that_hand_back_and_forth_run_out_of_turns(harness):
    strategy = Strategy("loop", Desk)
    for name, other in ("ab", "ba"):
        strategy.edge(strategy.agent(name, model="m", handoffs={other: ""}, max_turns=3), END)
    strategy.edge(START, "a")
    harness.model = lambda request: calls((request.tools[0], {}))
    status = await (await harness.start(strategy, HELP)).wait()
    assert ("has handed off 3 times" in status.reason, status.usage.requests) == (True, 6)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"handoffs": {"biling": "Invoices"}}, "'biling' is not a node"),
        ({"handoffs": ["billing"]}, "handoffs= must be a dict"),
        ({"offer": ["echo"]}, "offer= must be a plain `def` of the state"),
        ({"model": lambda: "m"}, "model= must be a plain `def` of the state"),
    ],
)
def test_steering_that_could_not_work_is_refused(options, problem):
    with pytest.raises(DefinitionError, match=problem):
        compile_strategy(desk(**options))


def asking_chat():
    chat = Strategy("chat", Desk)

    @chat.receive(Turn)
    def listen(state: Desk, turn: Turn) -> None:
        state.messages.append(Message.user(turn.text))

    chat.chain(START, listen, chat.agent("a", model="m", tools=[ask_user], output="reply"), listen)
    chat.edge(listen, END, on="expired")
    return chat


def asking(request):
    if request.results:
        return request.results[0]
    return calls(("ask_user", {"question": "Delete all 40 files?"}))


async def test_only_an_answer_given_after_the_question_answers_it(harness):
    harness.model = asking
    run = await harness.start(asking_chat(), {})
    assert not (await run.approve(answer="yes please")).accepted
    for text in ("Tidy up.", "yes please"):
        await run.send(Turn(text=text))
    status = await run.wait()
    [first] = status.approvals
    assert (first.question, len(status.queued)) == ("Delete all 40 files?", 1)
    assert not (await run.approve(first.id)).accepted

    assert (await run.approve(first.id, answer="Only the old ones.")).accepted
    [second] = (await run.wait()).approvals
    assert (await run.state()).reply == "Only the old ones."
    assert not (await run.approve(first.id, answer="Yes, all.")).accepted

    await run.reject(second.id, comment="Not now.")
    await run.wait()
    assert (await run.state()).reply == "Error: The user chose not to answer. They said: Not now."
