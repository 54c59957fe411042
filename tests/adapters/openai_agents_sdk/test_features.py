"""What the SDK's runner does besides calling tools. Most tests compare with that runner itself."""

import json
from datetime import date
from decimal import Decimal

import pytest
from agents import (
    AgentHooks,
    GuardrailFunctionOutput,
    InputGuardrail,
    ModelSettings,
    OutputGuardrail,
    RunConfig,
    RunHooks,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolOutputGuardrail,
    ToolOutputText,
    ToolsToFinalOutputResult,
    function_tool,
    handoff,
)
from agents.extensions.handoff_filters import remove_all_tools
from pydantic import BaseModel, ConfigDict

from perdure import Budget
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
from tests.agents.providers import Call, Reply, Usage

OVER = ("transfer_to_billing", {})


class Receipt(BaseModel):
    amount: Decimal


@function_tool
def receipt() -> Receipt:
    return Receipt(amount=Decimal("4.20"))


def by_agent(**scripts):
    """Picks the script by the instructions, since a filter may leave no turns to count."""
    return lambda request: scripts[request.instructions](request)


HANDOFFS = {
    "plain": {},
    "no_tools": {"input_filter": remove_all_tools},
    "no_past": {"input_filter": lambda data: data.clone(pre_handoff_items=())},
    "short": {"input_filter": lambda data: data.clone(input_history=data.input_history[:2])},
    "nested": {"nest_handoff_history": True},
}


@pytest.mark.parametrize("kind", HANDOFFS)
async def test_a_handoff_passes_on_what_it_does_natively(harness, model, kind):
    billing = desk(name="Billing", instructions="billing")
    agent = desk(receipt, instructions="desk", handoffs=[handoff(billing, **HANDOFFS[kind])])
    first = Reply("Looking.", [Call("receipt", id="call_1")])
    second = calls((*OVER, "call_2"), ("receipt", {}, "call_3"), (*OVER, "call_4"))
    model.script = by_agent(desk=turns(first, second), billing=lambda request: "Hello.")
    await both_ways(harness, model, agent)


async def test_agents_hand_back_and_each_has_its_own_tool_of_one_name(harness, model):
    small, large = [], []
    agent, billing = desk(paying(small)), desk(paying(large), name="Billing")
    agent.handoffs.append(billing)
    billing.handoffs.append(agent)
    back, little = ("transfer_to_desk", {}), ("refund", {"cents": 1})
    model.script = turns(calls(OVER), calls(PAY), calls(back), calls(little), "Done.")
    run = await start(harness, agent)
    assert ((await run.result()).agent, small, large) == ("Desk", [1], [500])
    assert [node for node, _ in await ledger(run)] == [
        "tools[0]/billing.refund",
        "tools[0]/desk.refund",
    ]


async def test_a_run_can_begin_with_the_agent_that_last_spoke(harness, model):
    agent = desk(handoffs=[desk(name="Billing", instructions="billing")])
    await (await start(harness, agent, {"prompt": "Go.", "agent": "Billing"})).result()
    assert [request.instructions for request in model.requests] == ["billing"]


async def test_what_is_disabled_or_unknown_is_not_run(harness, model):
    never = handoff(desk(name="Billing"), is_enabled=lambda context, agent: False)
    agent = desk(paying(paid := [], is_enabled=False), handoffs=[never])
    model.script = then_echo(PAY, OVER, ("invented", {}))
    config = RunConfig(tool_not_found_behavior="return_error_to_model")
    final = await both_ways(harness, model, agent, run_config=config)
    assert (final.output.count("not found"), paid) == (3, [])


async def test_tool_choice_is_reset_for_each_agent_as_natively(harness, model):
    must = ModelSettings(tool_choice="required")
    billing = desk(receipt, name="Billing", model_settings=must)
    agent = desk(handoffs=[billing], model_settings=must)
    billing.handoffs.append(agent)
    model.script = turns(
        calls(OVER), calls(("receipt", {})), calls(("transfer_to_desk", {})), "Hi."
    )
    await both_ways(harness, model, agent)
    assert [request.body.get("tool_choice") for request in model.requests[1:3]] == [
        "required",
        None,
    ]


def doubled(context, results):
    return ToolsToFinalOutputResult(len(results) > 1, results[-1].output.amount * 2)


@pytest.mark.parametrize(
    ("behavior", "kind", "output"),
    [
        ("stop_on_first_tool", None, "amount=Decimal('4.20')"),
        ("stop_on_first_tool", Receipt, Receipt(amount=Decimal("4.20"))),
        ({"stop_at_tool_names": ["refund"]}, None, "Paid 500."),
        (doubled, None, "8.40"),
    ],
)
async def test_a_result_may_be_the_answer(harness, model, behavior, kind, output):
    agent = desk(receipt, paying([]), tool_use_behavior=behavior, output_type=kind)
    model.script = turns(calls(("receipt", {})), calls(PAY, ("receipt", {})))
    assert (await both_ways(harness, model, agent)).output == output


@pytest.mark.slow
async def test_results_and_arguments_have_their_native_forms(harness, model):
    class Day(BaseModel):
        model_config = ConfigDict(strict=True)
        on: date

    class Lookup:
        def __call__(self, day: Day) -> list:
            return [ToolOutputText(text=str(day.on.year))]

    model.script = then_echo(("Lookup", {"day": {"on": "2026-05-01"}}), ("Lookup", {"day": 1}))
    prompt = [{"role": "user", "content": [{"type": "input_text", "text": "When?"}]}]
    final = await both_ways(harness, model, desk(function_tool(Lookup())), prompt)
    assert final.output.startswith("2026 | An error")


def recording(base, events):
    def record(name):
        async def hook(self, context, *given, **named):
            agent = [*given, *named.values()][0]
            events.append((base.__name__, name, id(agent), context.usage.requests))

        return hook

    return type("Recording", (base,), {n: record(n) for n in dir(base) if n.startswith("on_")})()


async def test_hooks_fire_as_often_as_natively_and_get_the_users_agents(harness, model):
    events = []
    own = recording(AgentHooks.__origin__, events)
    billing = desk(receipt, name="Billing", hooks=own)
    model.script = turns(calls(OVER), calls(("receipt", {})), "Done.")
    agent = desk(handoffs=[billing], hooks=own)
    await both_ways(harness, model, agent, hooks=recording(RunHooks.__origin__, events))
    native, adapted = events[: len(events) // 2], events[len(events) // 2 :]
    assert sorted(adapted) == sorted(native) and len(native) == 24


def tripwire(kind, trips, checked):
    def check(context, agent, value):
        checked.append(value)
        return GuardrailFunctionOutput(None, trips)

    return [kind(check)]


async def test_guardrails_that_pass_run_once(harness, model):
    model.script, checked = then_echo(PAY), []
    agent = desk(paying([]), input_guardrails=tripwire(InputGuardrail, False, checked))
    config = RunConfig(output_guardrails=tripwire(OutputGuardrail, False, checked))
    await both_ways(harness, model, agent, run_config=config)
    assert checked == ["Go.", "Paid 500."] * 2


async def test_an_input_guardrail_trips_before_any_request(harness, model):
    run = await start(harness, desk(input_guardrails=tripwire(InputGuardrail, True, [])))
    status = await run.wait()
    assert (status.status, model.requests) == ("failed", []) and "'check' tripped" in status.reason


@pytest.mark.parametrize("behavior", ["run_llm_again", "stop_on_first_tool"])
async def test_an_output_guardrail_fails_the_run_and_keeps_no_answer(harness, model, behavior):
    model.script, guardrails = then_echo(PAY), tripwire(OutputGuardrail, True, [])
    agent = desk(paying([]), output_guardrails=guardrails, tool_use_behavior=behavior)
    run = await start(harness, agent)
    assert ((await run.wait()).status, (await run.state()).output) == ("failed", None)


SIDES = [
    ("tool_input_guardrails", ToolInputGuardrail, "not_done"),
    ("tool_output_guardrails", ToolOutputGuardrail, "done"),
]


@pytest.mark.parametrize(("option", "kind", "fate"), SIDES)
async def test_a_tool_guardrail_replaces_the_result(harness, model, option, kind, fate):
    guardrail = kind(lambda data: ToolGuardrailFunctionOutput.reject_content("Withheld."))
    model.script = then_echo(PAY)
    run = await start(harness, desk(paying([], **{option: [guardrail]})))
    assert (await run.result()).output == "Withheld."
    assert await ledger(run) == [("tools[0]/refund", fate)]
    assert "Paid" not in json.dumps(await run.export())


@pytest.mark.parametrize(("option", "kind", "fate"), SIDES)
async def test_a_tool_guardrail_that_trips_leaves_a_true_ledger(harness, model, option, kind, fate):
    guardrail = kind(lambda data: ToolGuardrailFunctionOutput.raise_exception(), "limit")
    model.script = then_echo(PAY)
    run = await start(harness, desk(paying(paid := [], **{option: [guardrail]})))
    status = await run.wait()
    assert status.status == "failed" and "'limit' of tool 'refund'" in status.reason
    assert (await ledger(run), bool(paid)) == ([("tools[0]/refund", fate)], fate == "done")


async def test_text_is_streamed(harness, model):
    model.script = lambda request: "It is on its way to you."
    run = await start(harness, desk(), stream=True)
    pieces = [event.text async for event in run.stream() if event.type == "text"]
    assert "".join(pieces) == "It is on its way to you."


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_usage_is_counted_and_a_budget_bites(harness, model, stream):
    used = Usage(100, 20, cached=60, reasoning=5)
    model.script = lambda request: Reply(calls=[Call("receipt")], usage=used)
    run = await start(harness, desk(receipt), budget=Budget(tokens=200), stream=stream)
    status = await run.wait()
    assert status.status == "blocked" and len(model.requests) == status.usage.requests == 2
    assert (status.usage.tokens, status.usage.reasoning_tokens) == (240, 10)


async def test_max_turns_blocks_the_run(harness, model):
    model.script = lambda request: calls(("receipt", {}))
    run = await start(harness, desk(receipt), max_turns=2)
    assert "not finished in 2 turns" in (await run.wait()).reason and len(model.requests) == 2


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_reply_that_is_no_answer_is_followed_by_another_step(harness, model, stream):
    replies = [Reply(""), '{"amount": "wrong"}', '{"amount": "1"}']
    model.script = lambda request: replies.pop(0)
    run = await start(harness, desk(output_type=Receipt), stream=stream)
    assert (await run.result()).output == Receipt(amount=1)
    assert (await run.status()).usage.requests == 3


async def test_an_agent_that_only_reads_can_be_a_tool_and_its_usage_counts(harness, model):
    inner = desk(receipt, name="Clerk", instructions="clerk").as_tool("clerk", "Asks the clerk.")
    model.script = by_agent(
        desk=then_echo(("clerk", {"input": "Total?"})), clerk=then_echo(("receipt", {}))
    )
    run = await start(harness, desk(inner, instructions="desk"), read_only=["clerk", "receipt"])
    assert "4.20" in (await run.result()).output and (await run.status()).usage.requests == 4


@pytest.mark.slow
async def test_an_inner_agent_that_asks_for_approval_blocks_the_run(harness, model):
    clerk = desk(paying(paid := [], needs_approval=True), name="Clerk", instructions="clerk")
    model.script = by_agent(desk=then_echo(("clerk", {"input": "Pay."})), clerk=then_echo(PAY))
    agent = desk(clerk.as_tool("clerk", ""), instructions="desk")
    run = await start(harness, agent, read_only=["clerk", "refund"])
    assert "needs approval" in (await run.wait()).reason and paid == []
