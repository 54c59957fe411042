"""The SDK turns a tool's error into text for the model. That must not hide a payment."""

import asyncio
import json
from dataclasses import dataclass, field, replace

import pytest
from agents import (
    FunctionTool,
    ModelBehaviorError,
    RunContextWrapper,
    RunHooks,
    Runner,
    function_tool,
    handoff,
)

import perdure
from tests.adapters.openai_agents_sdk.scripts import (
    PAY,
    both_ways,
    calls,
    desk,
    ledger,
    paying,
    start,
    then_echo,
    turns,
)
from tests.adapters.openai_agents_sdk.shop import Topic
from tests.agents.providers import Fault

REFUND = "tools[0]/refund"


def hanging(paid):
    @function_tool(timeout=0.01)
    async def refund(cents: int) -> str:
        paid.append(cents)
        await asyncio.Event().wait()

    return refund


def wrapped(paid):
    """Its own code sees no error, since the tool inside has turned that into text."""
    inner = paying(paid, TimeoutError())

    async def logged(context, arguments):
        return await inner.on_invoke_tool(context, arguments)

    return replace(inner, on_invoke_tool=logged)


def by_hand(paid):
    async def invoke(context, arguments):
        paid.append(json.loads(arguments)["cents"])
        raise ConnectionError

    return FunctionTool("refund", "", paying(paid).params_json_schema, invoke)


FAILING = {
    "error": lambda paid: paying(paid, TimeoutError()),
    "own_text": lambda paid: paying(
        paid, OSError(), failure_error_function=lambda *_: "Try again."
    ),
    "like_bad_arguments": lambda paid: paying(paid, ModelBehaviorError("Invalid JSON input")),
    "canceled_inside": lambda paid: paying(paid, asyncio.CancelledError()),
    "timeout": hanging,
    "wrapped": wrapped,
    "by_hand": by_hand,
}


@pytest.mark.parametrize("kind", FAILING)
async def test_a_failure_after_paying_is_a_doubt_that_the_model_never_sees(harness, model, kind):
    model.script, paid = then_echo(PAY), []
    run = await start(harness, desk(FAILING[kind](paid)))
    assert (await run.wait()).status == "blocked"
    assert (await ledger(run), len(model.requests)) == ([(REFUND, "unknown")], 1)
    await run.resolve(done=True, set={"result": "re_1"})
    assert ((await run.result()).output, paid) == ("re_1", [500])


async def test_a_hook_that_fails_after_the_payment_does_not_repeat_it(harness, model):
    class Audit(RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            raise perdure.NotDone("The log is down.")

    model.script, paid = then_echo(PAY), []
    run = await start(harness, desk(paying(paid)), hooks=Audit())
    assert "The log is down" in (await run.wait()).reason
    assert (await ledger(run), paid) == ([(REFUND, "unknown")], [500])


async def test_an_idempotent_tool_is_retried_with_its_key_and_its_call_id(harness, model):
    @function_tool
    def refund(context: RunContextWrapper, cents: int) -> str:
        seen.append((perdure.current().key, context.tool_call_id))
        if len(seen) == 1:
            raise TimeoutError
        return "Paid."

    model.script, seen = then_echo((*PAY, "call_7")), []
    run = await start(harness, desk(refund), effects={"refund": {"idempotent": True}})
    assert (await run.result()).output == "Paid."
    assert seen == [((await run.effects())[0].key, "call_7")] * 2


async def test_an_error_that_says_not_done_goes_to_the_model(harness, model):
    tool = paying([], LookupError("Declined."), failure_error_function=lambda _, e: str(e))
    model.script = then_echo(PAY)
    run = await start(harness, desk(tool), effects={"refund": {"not_done": [LookupError]}})
    assert ((await run.result()).output, await ledger(run)) == ("Declined.", [(REFUND, "not_done")])


@pytest.mark.parametrize("arguments", [{"cents": "many"}, '{"cents": 5', "[5]"])
async def test_invalid_arguments_go_to_the_model_and_ask_nobody(harness, model, arguments):
    model.script, paid = then_echo(("refund", arguments)), []
    run = await start(harness, desk(paying(paid, needs_approval=True)))
    assert "error occurred" in (await run.result()).output
    assert (paid, await ledger(run)) == ([], [])


@pytest.mark.parametrize("kind", ["error", "own_text", "timeout"])
async def test_the_errors_of_a_read_only_tool_go_to_the_model_as_natively(harness, model, kind):
    model.script = then_echo(PAY)
    await both_ways(harness, model, desk(FAILING[kind]([])), read_only=["refund"])


async def test_a_call_that_comes_again_under_its_id_runs_once(harness, model):
    same, paid = (*PAY, "call_1"), []
    model.script = turns(calls(same, same), calls(same, ("refund", {"cents": 7})), "Done.")
    await both_ways(harness, model, desk(paying(paid)))
    assert paid == [500, 7] * 2


async def test_another_call_under_a_used_id_does_not_run(harness, model):
    model.script = turns(calls((*PAY, "call_1")), calls(("refund", {"cents": 7}, "call_1")))
    run = await start(harness, desk(paying(paid := [])))
    assert "no id of its own" in (await run.wait()).reason and paid == [500]


async def test_the_calls_in_a_history_do_not_run_again(harness, model):
    model.script, agent = turns(calls(PAY), "Paid.", "Welcome."), desk(paying(paid := []))
    first = await (await start(harness, agent)).result()
    second = await (await start(harness, agent, {"prompt": "Ta.", "history": first.items})).result()
    assert (second.output, second.items[:4], paid) == ("Welcome.", first.items, [500])


async def test_a_tools_own_guard_sees_an_earlier_call_of_the_same_reply(harness, model):
    @dataclass
    class Seen:
        orders: list[str] = field(default_factory=list)

    @function_tool
    async def refund(context: RunContextWrapper[Seen], order: str) -> str:
        if order in context.context.orders:
            return "Already paid."
        context.context.orders.append(order)
        return "Paid."

    model.script = then_echo(*[("refund", {"order": order}) for order in ("A", "A", "B")])
    final = await both_ways(harness, model, desk(refund), context=Seen())
    assert final.output == "Paid. | Already paid. | Paid."


async def test_on_handoff_runs_once_though_the_next_request_fails(harness, model):
    tickets, billing = [], desk(name="Billing")
    agent = desk(handoffs=[handoff(billing, on_handoff=tickets.append)])
    model.script = turns(calls(("transfer_to_billing", {})), Fault("unknown_model"))
    run = await start(harness, agent)
    assert (await run.wait()).status == "blocked"
    model.script = lambda request: "Hello."
    await run.resume()
    assert ((await run.result()).agent, len(tickets)) == ("Billing", 1)


async def test_on_handoff_is_an_effect_and_a_bare_handoff_is_not(harness, model):
    def escalate(context):
        raise ModelBehaviorError("This is what the SDK raises for a handoff's invalid input.")

    last = desk(name="Last")
    middle = desk(name="Middle", handoffs=[handoff(last, on_handoff=escalate)])
    model.script = turns(calls(("transfer_to_middle", {})), calls(("transfer_to_last", {})), "Hi.")
    run = await start(harness, desk(handoffs=[handoff(middle)]))
    await run.wait()
    assert await ledger(run) == [("tools[0]/transfer_to_last", "unknown")]
    await run.resolve(done=True)
    assert (await run.result()).agent == "Last"


async def test_a_handoff_with_invalid_input_is_not_taken(harness, model):
    model.script, target = then_echo(("transfer_to_billing", {"topic": 5})), desk(name="Billing")
    way = handoff(target, on_handoff=lambda context, given: pytest.fail(), input_type=Topic)
    run = await start(harness, desk(handoffs=[way]))
    assert (await run.result()).output.startswith("Invalid input for transfer_to_billing")
    assert await ledger(run) == [("tools[0]/transfer_to_billing", "not_done")]


async def test_an_agent_that_a_tool_runs_cannot_hide_an_error_and_pay_again(harness, model):
    clerk = desk(paying(paid := [], TimeoutError()), name="Clerk", instructions="clerk")

    @function_tool
    async def delegate(context: RunContextWrapper) -> str:
        return (await Runner.run(clerk, "Pay.", run_config=context.run_config)).final_output

    model.script = lambda request: calls(PAY if request.instructions else ("delegate", {}))
    run = await start(harness, desk(delegate))
    await run.wait()
    assert (await ledger(run), paid) == ([("tools[0]/delegate", "unknown")], [500])


async def test_a_rollback_undoes_one_call_and_keeps_another(harness, model):
    paid, mailed, undone = [], [], []
    model.script = then_echo(PAY, ("mail", {"cents": 1}))
    run = await start(
        harness,
        desk(paying(paid), paying(mailed, name="mail")),
        effects={"refund": {"undo": lambda cents, result: undone.append((cents, result))}},
    )
    await run.result()
    assert not (await run.rollback(0)).accepted
    assert (await run.rollback(0, keep=["tools/mail"])).accepted
    assert (await run.result()).output == "Paid 500. | Paid 1."
    assert (paid, undone, mailed) == ([500, 500], [(500, "Paid 500.")], [1])
