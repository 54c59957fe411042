"""`create_agent` and `ToolNode`. The model is a stand-in, over real HTTP."""

import json
import operator
import uuid
from typing import Annotated

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ToolRetryMiddleware,
    wrap_tool_call,
)
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import InjectedToolCallId, tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime, tools_condition
from langgraph.types import Command, interrupt
from pydantic import BaseModel, Field

from perdure import Budget, DefinitionError, TextEvent, current
from perdure.adapters import from_langgraph
from perdure.standin import StandIn, calls
from perdure.testing import crash_everywhere
from tests.adapters.langgraph_graphs.support import asked, blocked, graph_of

ASKED = {"messages": [{"role": "user", "content": "Refund order 7."}]}


class Desk:
    """Its model makes the calls in `wanted`, and then says what they gave."""

    def __init__(self):
        self.wanted = [("total", {"order": 7}), ("refund", {"cents": 500})]
        self.paid, self.error = [], None

        @tool
        def total(order: int) -> int:
            """The order's total."""
            return 500

        @tool
        def refund(cents: int, reason: str = "none") -> dict:
            """Pays money back."""
            self.paid.append(cents)
            if self.error:
                raise self.error
            return {"receipt": f"r{cents}"}

        self.tools = [total, refund]

    def script(self, request):
        return " ".join(request.results) if request.results else calls(*self.wanted)

    def model(self):
        return ChatOpenAI(
            model="stand-in", base_url=self.standin.url, api_key="none", max_retries=0
        )

    def agent(self, **options):
        return create_agent(self.model(), self.tools, **options)

    def by_hand(self, tools=None, **options):
        bound = self.model().bind_tools(self.tools)
        builder = StateGraph(MessagesState)
        builder.add_node("model", lambda state: {"messages": bound.invoke(state["messages"])})
        builder.add_node("tools", tools or ToolNode(self.tools)).add_edge("tools", "model")
        builder.add_edge(START, "model").add_conditional_edges("model", tools_condition)
        return builder.compile(**options)


@pytest.fixture
def desk():
    desk = Desk()
    with StandIn(desk.script) as desk.standin:
        yield desk


def adapted(graph, **options):
    return from_langgraph("desk", graph, **{"read_only": ["total"], **options})


def said(state):
    return [(message.type, message.content, message.name) for message in state["messages"]]


@pytest.mark.parametrize("build", [Desk.agent, Desk.by_hand])
async def test_an_agent_says_and_asks_what_it_does_natively(harness, desk, build):
    desk.wanted += [("refund", {"cents": "many"}), ("nothing", {})]
    run = await harness.start(adapted(build(desk)), ASKED)
    assert said(await run.result()) == said(build(desk).invoke(ASKED))
    assert desk.paid == [500, 500]
    first, _, natively, _ = desk.standin.requests
    assert first.body == natively.body
    done = sorted((effect.node.rpartition("/")[2], effect.status) for effect in await run.effects())
    assert done == [("other_tool", "not_done"), ("refund", "done"), ("refund", "not_done")]
    usage = (await run.status()).usage
    assert usage.requests == 2 and usage.input_tokens and usage.output_tokens


async def test_no_crash_changes_what_it_says_or_pays(desk):
    agent = desk.agent()

    def look_up(cents):
        return {"receipt": f"r{cents}"} if desk.paid else None

    async def scenario(harness):
        desk.paid.clear()
        run = await harness.start(adapted(agent, effects={"refund": {"reconcile": look_up}}), ASKED)
        return said(await run.result()), [*desk.paid]

    drill = await crash_everywhere(scenario)
    assert drill.outcome == (said(agent.invoke(ASKED)), [500])
    assert "crash after tools[1][0]/refund" in drill.passed and not drill.in_doubt


@wrap_tool_call
def tells_the_model(request, handler):
    try:
        return handler(request)
    except BaseException as error:
        return ToolMessage(str(error), tool_call_id=request.tool_call["id"])


HIDERS = {
    "handle_tool_errors": lambda desk: desk.by_hand(ToolNode(desk.tools, handle_tool_errors=True)),
    "retries": lambda desk: desk.agent(middleware=[ToolRetryMiddleware(initial_delay=0)]),
    "middleware": lambda desk: desk.agent(middleware=[tells_the_model]),
}


@pytest.mark.parametrize("hider", HIDERS)
async def test_a_tools_error_is_a_doubt_that_nothing_hides(harness, desk, hider):
    desk.error = TimeoutError("slow")
    run = await harness.start(adapted(HIDERS[hider](desk)), ASKED)
    assert "/refund' may or may not have happened" in await blocked(run)
    await run.resolve(done=True, set={"result": "by hand"})
    assert (await run.result()).messages[-1].content == "500 by hand"
    assert desk.paid == [500]


async def test_a_validation_error_from_a_tools_body_is_a_doubt_too(harness, desk):
    class Receipt(BaseModel):
        id: int

    with pytest.raises(ValueError) as invalid:
        Receipt(id="?")
    desk.error = invalid.value
    assert "may or may not" in await blocked(await harness.start(adapted(desk.agent()), ASKED))


async def test_an_error_that_says_not_done_goes_to_the_model(harness, desk):
    desk.error, effects = LookupError("no card"), {"refund": {"not_done": [LookupError]}}
    run = await harness.start(adapted(HIDERS["handle_tool_errors"](desk), effects=effects), ASKED)
    assert "no card" in (await run.result()).messages[-1].content


async def test_a_middleware_cannot_call_an_effect_twice(harness, desk):
    twice = wrap_tool_call(lambda request, handler: handler(request) and handler(request))
    run = await harness.start(adapted(desk.agent(middleware=[twice])), ASKED)
    assert "called a second time, which was prevented" in await blocked(run)
    assert desk.paid == [500]


def with_fallbacks(desk):
    tell = RunnableLambda(lambda state: {"messages": [ToolMessage("Try again", tool_call_id="")]})
    return desk.by_hand(ToolNode(desk.tools).with_fallbacks([tell]))


async def test_a_tool_that_a_plain_node_calls_by_itself_does_not_run(harness, desk):
    run = await harness.start(adapted(with_fallbacks(desk)), ASKED)
    assert "calls the tool 'refund', which did not run" in await blocked(run)
    assert not desk.paid


async def test_in_an_effect_its_error_is_a_doubt(harness, desk):
    desk.error = TimeoutError()
    run = await harness.start(adapted(with_fallbacks(desk), effects=["tools"]), ASKED)
    assert "its tool 'refund' raised TimeoutError" in await blocked(run)
    assert desk.paid == [500]


async def test_human_in_the_loop_middleware_opens_a_request(harness, desk):
    middleware = [HumanInTheLoopMiddleware({"refund": True}), ModelCallLimitMiddleware(run_limit=5)]
    run = await harness.start(adapted(desk.agent(middleware=middleware)), ASKED)
    [shown] = (await asked(run)).values()
    assert shown["action_requests"][0]["args"] == {"cents": 500}
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"cents": 400}}}
    await run.approve(answer={"decisions": [edit]})
    await run.result()
    assert desk.paid == [400]


async def test_a_tool_may_be_given_an_approval_and_an_undo(harness, desk):
    undone = []
    options = {"approval": True, "undo": lambda reason, result: undone.append((reason, result))}
    run = await harness.start(adapted(desk.by_hand(), effects={"refund": options}), ASKED)
    assert await asked(run) == {"tools[1]/refund.approval": {"cents": 500, "reason": "none"}}
    assert (await run.approve(edit={"cents": "less"})).outcome == "refused"
    await run.approve(edit={"cents": 400})
    assert "A reviewer changed" in (await run.result()).messages[-1].content
    await run.rollback(to=0)
    await run.wait()
    assert (desk.paid, undone) == ([400], [("none", {"receipt": "r400"})])


async def test_a_rollback_keeps_a_payment_for_the_models_new_call(harness, desk):
    run = await harness.start(adapted(desk.agent()), ASKED)
    first = said(await run.result())
    await run.rollback(to=0, keep=["refund"])
    state = await run.result()
    assert said(state) == first and desk.paid == [500]
    assert [call["id"] for call in state.messages[1].tool_calls] == [
        message.tool_call_id for message in state.messages[2:4]
    ]


async def test_a_tool_is_renamed_under_a_call_that_waits(harness, desk):
    old = adapted(desk.agent(), effects={"refund": {"approval": True}})
    await asked(run := await harness.start(old, ASKED))
    desk.tools[1].name = "pay_back"
    new = adapted(desk.agent(), version=2, effects={"pay_back": {"approval": True}})
    assert (await harness.check(new)).runs[0].verdict == "blocked"
    new.migration(from_version=1, nodes={"tools/refund": "tools/pay_back"})
    harness.deploy(new)
    await run.approve()
    await run.result()
    assert desk.paid == [500]


async def test_interrupt_before_the_tools_shows_the_calls(harness, desk):
    run = await harness.start(adapted(desk.by_hand(interrupt_before=["tools"])), ASKED)
    [shown] = (await asked(run)).values()
    assert '"cents": 500' in json.dumps(shown) and not desk.paid
    await run.approve()
    await run.result()
    assert desk.paid == [500]


async def test_a_tool_reads_the_state_asks_first_and_writes_by_a_command(harness, desk):
    class Shop(AgentState):
        customer: str
        keys: Annotated[list, operator.add]

    @tool
    async def refund(cents: int, runtime: ToolRuntime) -> Command:
        """Pays money back."""
        reply = ToolMessage(interrupt(runtime.state["customer"]), tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [reply], "keys": [current().key]})

    desk.tools[1] = refund
    with pytest.raises(DefinitionError, match="tool 'refund' is an effect, and calls interrupt"):
        adapted(desk.agent())
    strategy = adapted(desk.agent(state_schema=Shop), effects={"refund": {"asks_first": True}})
    run = await harness.start(strategy, {**ASKED, "customer": "ann"})
    assert [*(await asked(run)).values()] == ["ann"]
    await run.approve(answer="paid")
    state = await run.result()
    assert state.messages[-1].content == "500 paid"
    assert state["keys"] == [effect.key for effect in await run.effects()]


async def test_an_agent_hands_over_to_another_node_of_its_parent(harness, desk):
    @tool
    def hand_over(runtime: ToolRuntime) -> Command:
        """Goes to billing."""
        return Command(graph=Command.PARENT, goto="billing")

    desk.tools, desk.wanted = [hand_over], [("hand_over", {})]
    nodes = {"triage": desk.agent(), "billing": lambda state: {"messages": [("ai", "Billing.")]}}
    graph = graph_of(nodes, "START triage", state=MessagesState).compile()
    run = await harness.start(adapted(graph, read_only=["hand_over"]), ASKED)
    assert said(await run.result()) == said(graph.invoke(ASKED))


class Verdict(BaseModel):
    cents: int


async def test_a_structured_response_keeps_its_class(harness, desk):
    desk.wanted = [("Verdict", {"cents": 5})]
    run = await harness.start(adapted(desk.agent(response_format=Verdict)), ASKED)
    assert (await run.result()).structured_response == Verdict(cents=5)


async def test_its_text_is_streamed_and_its_budget_holds(harness, desk):
    strategy = adapted(desk.agent(), stream=True)
    run = await harness.start(strategy, ASKED)
    text = "".join([e.text async for e in run.stream() if isinstance(e, TextEvent)])
    assert text == '500 {"receipt": "r500"}'
    run = await harness.start(strategy, ASKED, budget=Budget(requests=0))
    assert "budget" in await blocked(run)
    assert desk.paid == [500]


async def test_a_replay_asks_no_model_and_pays_nothing(harness, desk):
    strategy = adapted(desk.agent())
    await (run := await harness.start(strategy, ASKED)).result()
    [replayed] = (await harness.replay(strategy, ids=[run.id])).runs
    assert (replayed.verdict, replayed.node) == ("unknown", "model")
    [replayed] = (await harness.replay(strategy, ids=[run.id], recorded_nodes=["model"])).runs
    assert replayed.verdict == "same", replayed.reason
    assert (len(desk.standin.requests), desk.paid) == (2, [500])


@pytest.mark.parametrize("build", [Desk.agent, Desk.by_hand])
async def test_calls_that_ask_the_same_at_once_each_get_their_own_answer(harness, desk, build):
    @tool
    def refund(cents: int) -> str:
        """Pays money back."""
        return str(interrupt("Pay?") and desk.paid.append(cents))

    desk.tools, desk.wanted = [refund], [("refund", {"cents": cents}) for cents in (1, 2, 3)]
    run = await harness.start(adapted(build(desk), effects={"refund": {"asks_first": True}}), ASKED)
    first, second, third = (await run.wait()).approvals
    assert second.shown == {"value": "Pay?", "arguments": {"cents": 2}}
    await run.approve(request=second.id, answer=True)
    assert [each.id for each in (await run.wait()).approvals] == [first.id, third.id]
    await run.approve(request=first.id, answer=False)
    await run.approve(request=third.id, answer=True)
    await run.result()
    assert desk.paid == [2, 3]


@wrap_tool_call
def in_cents(request, handler):
    call = request.tool_call
    return handler(
        request.override(tool_call={**call, "args": {"cents": call["args"]["cents"] * 100}})
    )


@pytest.mark.parametrize("option", [{"approval": True}, {"reconcile": lambda: None}])
async def test_a_middleware_does_not_change_a_call_behind_its_record(harness, desk, option):
    desk.wanted = desk.wanted[1:]
    strategy = adapted(desk.agent(middleware=[in_cents]), effects={"refund": option})
    run = await harness.start(strategy, ASKED)
    if (await run.wait()).approvals:
        await run.approve()
    assert f"a middleware changes the call, so its {min(option)}" in await blocked(run)
    assert not desk.paid


async def test_an_undo_gets_the_arguments_that_a_middleware_gave_the_tool(harness, desk):
    desk.wanted, undone = desk.wanted[1:], []
    effects = {"refund": {"undo": lambda cents: undone.append(cents)}}
    run = await harness.start(adapted(desk.agent(middleware=[in_cents]), effects=effects), ASKED)
    await run.result()
    await run.rollback(to=0)
    await run.wait()
    assert undone == desk.paid[:1] == [50_000]


async def test_what_is_injected_into_a_tool_is_no_change_of_its_call(harness, desk):
    @tool
    def refund(
        cents: int,
        runtime: ToolRuntime,
        state: Annotated[dict, InjectedState],
        id: Annotated[str, InjectedToolCallId],
    ) -> str:
        """Pays money back."""
        return str(desk.paid.append(cents))

    desk.tools[1] = refund
    run = await harness.start(adapted(desk.agent(), effects={"refund": {"approval": True}}), ASKED)
    await asked(run)
    await run.approve()
    await run.result()
    assert desk.paid == [500]


async def test_a_tool_that_needs_an_approval_does_not_run_inside_another(harness, desk):
    @tool
    def delegate() -> str:
        """Has someone else pay."""
        return str(desk.tools[1].invoke({"cents": 500}))

    desk.tools, desk.wanted = [*desk.tools, delegate], [("delegate", {})]
    run = await harness.start(adapted(desk.agent(), effects={"refund": {"approval": True}}), ASKED)
    assert "calls the tool 'refund' by itself, which needs an approval" in await blocked(run)
    assert not desk.paid


async def test_a_no_is_not_dropped_because_a_middleware_no_longer_asks(harness, desk):
    asks, desk.wanted = [True], desk.wanted[1:]

    @wrap_tool_call
    def review(request, handler):
        if asks and not interrupt("Pay?"):
            return ToolMessage("No.", tool_call_id=request.tool_call["id"])
        return handler(request)

    run = await harness.start(adapted(desk.agent(middleware=[review])), ASKED)
    await asked(run)
    asks.clear()
    await run.approve(answer=False)
    assert "no longer asks" in (await run.wait()).approvals[0].question
    assert not desk.paid


async def test_two_calls_that_change_a_field_in_place_do_not_lose_a_change(harness, desk):
    class Shop(MessagesState):
        cart: list

    @tool
    def total(order: int, state: Annotated[dict, InjectedState]) -> None:
        """Adds to the cart."""
        state["cart"].append(order)

    both = [{"name": "total", "args": {"order": n}, "id": str(n)} for n in (1, 2)]
    graph = graph_of({"tools": ToolNode([total])}, "START tools", state=Shop).compile()
    given = {"cart": [], "messages": [AIMessage("", tool_calls=both)]}
    assert "changed field 'cart' in place" in await blocked(
        await harness.start(adapted(graph), given)
    )


async def test_a_new_version_of_an_agent_has_no_route_to_declare(harness, desk):
    options = {"effects": {"refund": {"approval": True}}}
    await asked(await harness.start(adapted(desk.agent(), **options), ASKED))
    assert not (await harness.check(adapted(desk.agent(), version=2, **options))).findings


async def test_an_approver_a_reconcile_and_an_undo_get_the_defaults_that_the_tool_got(
    harness, desk
):
    class Refund(BaseModel):
        cents: int = 500
        ref: str = Field(default_factory=lambda: uuid.uuid4().hex)

    @tool(args_schema=Refund)
    def refund(cents: int, ref: str) -> str:
        """Pays money back."""
        desk.paid.append({"cents": cents, "ref": ref})
        raise TimeoutError

    def look_up(cents, ref):
        return {"cents": cents, "ref": ref} in desk.paid

    desk.tools, desk.wanted, undone = [refund], [("refund", {})], []
    undo = lambda cents, ref: undone.append({"cents": cents, "ref": ref})  # noqa: E731
    effects = {"refund": {"approval": True, "reconcile": look_up, "undo": undo}}
    run = await harness.start(adapted(desk.agent(), effects=effects), ASKED)
    [shown] = (await asked(run)).values()
    await run.approve()
    await run.result()
    await run.rollback(to=0)
    await run.wait()
    assert desk.paid == undone == [shown]


async def test_an_undo_gets_the_result_that_a_middleware_hid(harness, desk):
    @wrap_tool_call
    def redact(request, handler):
        (message := handler(request)).content = "redacted"
        return message

    desk.wanted, undone = desk.wanted[1:], []
    effects = {"refund": {"undo": lambda result: undone.append(result)}}
    run = await harness.start(adapted(desk.agent(middleware=[redact]), effects=effects), ASKED)
    assert (await run.result()).messages[-1].content == "redacted"
    await run.rollback(to=0)
    await run.wait()
    assert undone == [{"receipt": "r500"}]
