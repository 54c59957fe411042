"""Tool calls on a real Temporal server: parallel, gated, faulty and nested."""

import asyncio
import functools

import pytest
from pydantic import BaseModel

from perdure import END, START, Context, Message, Strategy, ToolError, tool
from perdure.standin import Stream, calls
from tests.agents.scripts import Chat, agent, approvals, turns


@pytest.fixture
def ran():
    return []


@pytest.fixture
def refund(ran):
    @tool.effect(approval=True)
    def refund(amount: int, currency: str = "EUR") -> str:
        ran.append(amount)
        return f"Refunded {amount}."

    return refund


@pytest.fixture
def double(ran):
    @tool
    async def double(n: int) -> int:
        ran.append(n)
        return 2 * n

    return double


async def test_calls_run_at_once_and_their_results_come_in_call_order(start, standin, name):
    second_is_done = asyncio.Event()

    @tool
    async def first() -> dict[str, int]:
        await second_is_done.wait()
        return {"place": 1}

    @tool
    async def second() -> None:
        second_is_done.set()

    standin.script = turns(calls(("first", {}), ("second", {})), "Both done.")
    final = await (await start(agent(name, first, second))).result()
    assert [m.text for m in final.messages[2:]] == ['{"place": 1}', "Done.", "Both done."]


async def test_gated_calls_answered_in_reverse_each_get_their_own_answer(
    start, standin, name, refund, ran
):
    standin.script = turns(calls(*[("refund", {"amount": n}) for n in (1, 2, 3)]), "Done.")
    run = await start(agent(name, refund))
    requests = {request.shown["amount"]: request for request in await approvals(run, 3)}
    assert requests[2].node == "support/tools[1]/refund.approval"

    await run.approve(requests[3].id)
    await run.reject(requests[2].id, comment="Too soon.")
    await approvals(run, 1)
    assert ran == [3]
    await run.approve(requests[1].id)
    await run.result()

    one, two, three = standin.requests[-1].results
    assert (one, three, ran) == ("Refunded 1.", "Refunded 3.", [3, 1])
    assert "rejected" in two
    assert "Too soon." in two


async def test_only_an_edited_call_runs_and_the_model_sees_the_edit(
    start, standin, name, refund, ran
):
    standin.script = turns(calls(("refund", {"amount": 100})), "Done.")
    run = await start(agent(name, refund))
    [request] = await approvals(run)
    assert request.shown == {"amount": 100, "currency": "EUR"}

    assert (await run.approve(edit={"amount": "lots"})).outcome == "refused"
    [request] = await approvals(run)
    await run.approve(request.id, edit={"amount": 10})
    await run.result()

    assert ran == [10]
    assert standin.requests[-1].results == [
        'A reviewer changed this call\'s arguments to {"amount": 10, "currency": "EUR"}.\n'
        "Refunded 10."
    ]


async def test_a_model_that_repeats_a_rejected_call_stops_at_max_turns(
    start, standin, name, refund, ran
):
    standin.script = lambda request: calls(("refund", {"amount": 5}))
    run = await start(agent(name, refund, max_turns=3))
    while (status := await run.wait()).approvals:
        await run.reject(status.approvals[0].id)
    assert status.status == "blocked"
    assert "Raise its max_turns" in status.reason
    assert (len(standin.requests), ran) == (3, [])


async def test_approval_can_depend_on_the_call_and_can_expire(start, standin, name, ran):
    @tool.effect(approval=lambda amount: amount > 50, expires=0.2)
    def refund(amount: int) -> None:
        ran.append(amount)

    standin.script = turns(calls(("refund", {"amount": 5}), ("refund", {"amount": 500})), "Ok.")
    await (await start(agent(name, refund))).result()
    assert ran == [5]
    assert "Nobody approved this call in time" in standin.requests[-1].results[1]


async def test_streamed_calls_with_one_index_and_no_id_pair_with_their_results(
    start, standin, name, double
):
    def call(n):
        function = {"name": "double", "arguments": f'{{"n": {n}}}'}
        return {"tool_calls": [{"index": 0, "function": function}]}

    standin.script = turns(Stream([call(1), call(2)]), Stream([call(3)]), "Done.")
    await (await start(agent(name, double, stream=True))).result()

    prompt = standin.requests[-1].messages
    asked = {c["id"]: c["function"]["arguments"] for m in prompt for c in m.get("tool_calls", [])}
    pairs = [(asked[m["tool_call_id"]], m["content"]) for m in prompt if m["role"] == "tool"]
    assert pairs == [('{"n": 1}', "2"), ('{"n": 2}', "4"), ('{"n": 3}', "6")]


async def test_a_call_runs_despite_a_stop_reason_and_arguments_as_an_object(
    start, standin, name, double
):
    call = {"id": "a", "function": {"name": "double", "arguments": {"n": 21}}}
    standin.script = turns({"tool_calls": [call], "finish_reason": "stop"}, "Done.")
    await (await start(agent(name, double))).result()
    assert standin.requests[-1].results == ["42"]


async def test_calls_that_cannot_run_go_back_to_the_model_and_ask_nobody(
    start, standin, name, refund, ran
):
    @tool
    def find() -> None:
        ran.append("find")
        raise ToolError("Nothing found.")

    reply = calls(("refund", {"amount": "all"}), ("refund", {}), ("rfeund", {}), ("find", {}))
    reply["tool_calls"][1]["function"]["arguments"] = '{"amount": 1'
    standin.script = turns(reply, "Sorry.")
    await (await start(agent(name, refund, find))).result()

    invalid, broken, unknown, failed = standin.requests[-1].results
    assert "field 'amount'" in invalid
    assert "not a JSON object" in broken
    assert "no tool named 'rfeund'" in unknown
    assert (failed, ran) == ("Error: Nothing found.", ["find"])


async def test_no_call_of_a_reply_that_was_cut_off_runs(start, standin, name, double, ran):
    standin.script = turns({**calls(("double", {"n": 1})), "finish_reason": "length"}, "Sorry.")
    await (await start(agent(name, double))).result()
    assert "cut off" in standin.requests[-1].results[0]
    assert ran == []


async def test_a_tool_reads_the_state_but_cannot_change_it(start, standin, name):
    @tool
    def peek(chat: Chat) -> str:
        return chat.messages.pop(0).text

    standin.script = turns(calls(("peek", {})), "Seen.")
    final = await (await start(agent(name, peek))).result()
    assert [message.text for message in final.messages] == ["Help me.", "", "Help me.", "Seen."]


async def test_a_tool_that_keeps_raising_blocks_the_run_until_it_is_mended(start, standin, name):
    outcomes = ["Mended.", None, None]

    @tool(retries=1, backoff=0.01)
    def flaky() -> str:
        return outcomes.pop().strip()

    standin.script = turns(calls(("flaky", {})), "Done.")
    run = await start(agent(name, flaky))
    assert "'support/tools[0]/flaky' failed 2 times" in (await run.wait()).reason
    await run.resume()
    await run.result()
    assert [request.results for request in standin.requests] == [[], ["Mended."]]


async def test_calls_in_doubt_are_reconciled_or_resolved_and_never_repeated(
    start, standin, name, ran
):
    def pay(order: str, ctx: Context) -> str:
        ran.append(ctx.key)
        raise TimeoutError

    tools = (
        tool.effect(reconcile=lambda order: f"Paid {order}.")(pay),
        tool.effect(name="wire")(pay),
    )
    standin.script = turns(calls(("pay", {"order": "A"}), ("wire", {"order": "B"})), "Done.")
    run = await start(agent(name, *tools))
    assert "may or may not have happened" in (await run.wait()).reason
    await run.resolve(done=True, set={"result": "Wired B."})
    await run.result()
    assert standin.requests[-1].results == ["Paid A.", "Wired B."]
    assert len(ran) == len(set(ran)) == 2


async def test_an_agent_can_be_the_tool_of_another(start, standin, name, refund, ran):
    class Case(BaseModel):
        messages: list[Message]
        verdict: str = ""

    clerk = Strategy("clerk", Case)
    clerk.chain(START, clerk.agent("work", model="clerk", tools=[refund], output="verdict"), END)

    @clerk.as_tool(output=lambda case: case.verdict)
    def ask_clerk(task: str) -> Case:
        return Case(messages=[Message.user(task)])

    scripts = {
        "stand-in": turns(calls(("ask_clerk", {"task": "Refund 7."})), "Done."),
        "clerk": turns(calls(("refund", {"amount": 7})), "I refunded it."),
    }
    standin.script = lambda request: scripts[request.body["model"]](request)
    run = await start(agent(name, ask_clerk))
    [request] = await approvals(run)
    assert request.node == "support/tools[0]/ask_clerk/work/tools[0]/refund.approval"
    await run.approve()
    await run.result()
    assert (standin.requests[-1].results, ran) == (["I refunded it."], [7])
    assert (await run.status()).usage.requests == 4


async def test_an_async_tool_behind_a_plain_decorator_is_awaited(start, standin, name, ran):
    async def pay(amount: int) -> str:
        if amount > 10:
            raise ToolError("Too much.")
        ran.append(amount)
        return "Paid."

    wrapped = tool.effect(functools.wraps(pay)(lambda **arguments: pay(**arguments)))
    standin.script = turns(calls(("pay", {"amount": 7}), ("pay", {"amount": 70})), "Done.")
    await (await start(agent(name, wrapped))).result()
    assert (standin.requests[-1].results, ran) == (["Paid.", "Error: Too much."], [7])


async def test_the_model_is_told_when_a_strategys_tool_refuses_its_arguments(start, standin, name):
    @agent("clerk").as_tool(output=lambda chat: chat.messages[-1].text)
    def ask_clerk(task: str) -> Chat:
        raise ToolError("Say more.")

    standin.script = turns(calls(("ask_clerk", {"task": ""})), "Done.")
    await (await start(agent(name, ask_clerk))).result()
    assert standin.requests[-1].results == ["Error: Say more."]
