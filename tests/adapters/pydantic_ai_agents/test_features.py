"""The framework's features do through the adapter what they do natively."""

import asyncio
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, SecretStr
from pydantic_ai import (
    BinaryContent,
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    RunContext,
    StructuredDict,
    TextOutput,
    Tool,
    ToolReturn,
    UsageLimits,
)
from pydantic_ai.capabilities import Capability, Hooks, ProcessHistory
from pydantic_ai.toolsets import FunctionToolset

from perdure import Budget
from perdure.adapters import from_pydantic_ai
from perdure.standin import Raw
from tests.adapters.pydantic_ai_agents.scripts import (
    ASK,
    REFUND,
    agent_with,
    both_ways,
    fates,
    results,
    start,
    taken,
    turns,
)

PICTURE = BinaryContent(b"\x89PNG\xff\x00", media_type="image/png")


def refund(cents: int) -> str:
    return f"Paid {cents}."


class Granted(BaseModel):
    reason: str


@dataclass
class Due:
    on: date


def shout(text: str) -> str:
    return text.upper()


@pytest.mark.parametrize(
    ("output_type", "reply"),
    [
        (list[Due], ("final_result", {"response": [{"on": "2031-01-02"}]})),
        (NativeOutput(Due), '{"on": "2031-01-02"}'),
        (PromptedOutput(Due), '{"on": "2031-01-02"}'),
        ([Granted, Due, str], ("final_result_Due", {"on": "2031-01-02"})),
        (StructuredDict({"type": "object", "properties": {}}), ("final_result", {"a": 1})),
        (Annotated[int, AfterValidator(lambda n: 2 * n)], ("final_result", {"response": 1})),
        (TextOutput(shout), "done"),
    ],
    ids=["list", "native", "prompted", "choice", "dict", "validated", "function"],
)
async def test_the_output_has_its_type(output_type, reply, harness, standin):
    standin.script = turns(reply)
    read_only = ["shout"] * isinstance(output_type, TextOutput)
    await both_ways(harness, standin, agent_with(output_type=output_type), read_only=read_only)


@pytest.mark.parametrize("end_strategy", ["early", "graceful"])
@pytest.mark.parametrize("answer", [1, pytest.param("none", marks=pytest.mark.slow)])
async def test_a_reply_with_a_call_and_an_output(end_strategy, answer, harness, standin):
    paid = []
    tool = Tool(lambda cents: paid.append(cents), name="refund")
    output = ("final_result", {"response": answer})
    standin.script = turns([REFUND, output], ("final_result", {"response": 2}))
    agent = agent_with(tool, output_type=int, end_strategy=end_strategy)
    native, natively = (await agent.run("Go.")).output, paid.copy()
    paid.clear()
    assert ((await (await start(harness, agent)).result()).output, paid) == (native, natively)


async def test_pictures_extra_content_and_enqueued_messages_reach_the_model(harness, standin):
    def photo() -> BinaryContent:
        return PICTURE

    def remind(ctx: RunContext) -> None:
        ctx.enqueue("Mind the date.")

    def label() -> ToolReturn:
        return ToolReturn(b"\xff", content=["The label:", PICTURE], metadata={"shelf": 7})

    standin.script = turns([("label", {}), ("photo", {})], ("remind", {}))
    _, state = await both_ways(
        harness, standin, agent_with(photo, label, remind), ["Look.", PICTURE]
    )
    assert state.all_messages()[2].parts[0].metadata == {"shelf": 7}


async def test_a_next_turn_goes_on_from_an_earlier_runs_messages(harness, standin):
    standin.script = turns(REFUND, "Refunded.", "You are welcome.")
    agent = agent_with(refund, system_prompt="Be brief.")
    first = await (await start(harness, agent)).result()
    taken(standin)
    await agent.run("Thanks.", message_history=first.all_messages())
    natively = taken(standin)
    for history in (first.messages, first.all_messages()):
        run = await start(harness, agent, {"prompt": "Thanks.", "history": history})
        assert (await run.result()).messages[:4] == first.messages and taken(standin) == natively


async def test_toolsets_keep_their_names_and_unlisted_tools_are_effects(harness, standin):
    def named(name):
        return FunctionToolset([Tool(refund, name=name)])

    toolsets = [
        named("refund").prefixed("shop"),
        named("old").renamed({"new": "old"}),
        lambda ctx: named("late") if ctx.run_step > 1 else None,
        lambda ctx: named("listed"),
    ]
    made = [(name, REFUND[1]) for name in ("shop_refund", "new", "late", "listed")]
    standin.script = turns(made, made[2])
    agent = agent_with(toolsets=toolsets)
    run, _ = await both_ways(harness, standin, agent, read_only=["listed"])
    nodes = ["tools[0]/shop_refund", "tools[1]/new", "tools[0]/other_tool"]
    assert await fates(run) == [(node, "done") for node in nodes]


async def test_a_capability_that_is_loaded_on_demand_stays_loaded(harness, standin):
    refunds = Capability(id="refunds", description="Refunds.", tools=[refund], defer_loading=True)
    standin.script = turns(("load_capability", {"id": "refunds"}), REFUND)
    _, state = await both_ways(harness, standin, agent_with(capabilities=[refunds]))
    assert state.output == "Paid 500."


async def test_hooks_around_calls_requests_and_the_end_run_once_each(harness, standin):
    seen = []

    async def call(ctx, *, args, **_):
        seen.append("call")
        return {"cents": args["cents"] // 2}

    async def request(ctx, request_context):
        seen.append("request")
        return request_context

    async def end(ctx, *, result):
        seen.append(len(result.new_messages()))
        return result

    hooks = Hooks(before_tool_execute=call, before_model_request=request, after_run=end)
    standin.script = turns(REFUND)
    agent = agent_with(refund, capabilities=[hooks, ProcessHistory(lambda messages: messages)])
    _, state = await both_ways(harness, standin, agent)
    assert state.output == "Paid 250." and seen == ["request", "call", "request", 4] * 2


@pytest.mark.parametrize(
    ("sequential", "options", "alone"),
    [(False, {}, False), (True, {}, True), (False, {"max_tool_concurrency": 1}, True)],
)
async def test_a_call_that_must_run_alone_holds_back_the_next(
    sequential, options, alone, harness, standin
):
    emails = []

    def lost(cents: int):
        raise OSError("lost")

    tools = (
        Tool(lost, name="refund", sequential=sequential),
        Tool(lambda: emails.append(1), name="email"),
    )
    standin.script = turns([REFUND, ("email", {})])
    run = await start(harness, agent_with(*tools, **options))
    await harness.advance()
    assert (await run.status()).status == "blocked" and emails == [1] * (not alone)
    await run.resolve(done=True, set={"result": "re_1"})
    assert (await run.result()).output.startswith("re_1 | ") and emails == [1]


# Limits


async def test_a_tools_retries_are_counted_across_activities(harness, standin):
    seen = []

    def refund(ctx: RunContext, cents: int) -> str:
        seen.append(ctx.retry)
        if cents:
            raise ModelRetry("Too much.")
        return "Paid nothing."

    standin.script = turns(REFUND, ("refund", {"cents": 0}), ("refund", {}), *[REFUND] * 5)
    run = await start(harness, agent_with(refund, retries=2))
    assert "exceeded max retries count of 2" in (await run.wait()).reason
    assert seen == [0, 1, 1, 2] and "unknown" not in dict(await fates(run)).values()


async def test_the_outputs_retries_are_counted_across_activities(harness, standin):
    standin.script = lambda request: "Not JSON."
    run = await start(harness, agent_with(output_type=PromptedOutput(Due), retries=2))
    assert "maximum output retries (2)" in (await run.wait()).reason
    assert len(standin.requests) == (await run.status()).usage.requests == 3


@pytest.mark.parametrize(
    ("options", "reason", "requests"),
    [
        ({"usage_limits": UsageLimits(request_limit=2)}, "request_limit of 2", 2),
        ({"usage_limits": UsageLimits(tool_calls_limit=5)}, "tool_calls_limit of 5", 3),
        ({"budget": Budget(requests=2)}, "budget", 2),
    ],
)
async def test_a_limit_stops_a_model_that_never_ends(options, reason, requests, harness, standin):
    standin.script = turns(*[[REFUND, REFUND]] * 9)
    run = await start(harness, agent_with(refund), **options)
    assert reason in (await run.wait()).reason
    assert (len(standin.requests), len(await run.effects())) == (requests, 4)


async def test_a_delegates_requests_count_for_the_run(harness, standin):
    poet = agent_with(instructions="Rhyme.")

    async def verse(ctx: RunContext) -> str:
        return (await poet.run("Write.", usage=ctx.usage)).output

    outer = turns(("verse", {}))
    standin.script = lambda request: outer(request) if request.tools else "Roses are red."
    run, state = await both_ways(harness, standin, agent_with(verse), read_only=["verse"])
    assert (await run.status()).usage.requests == state.progress.usage["requests"] == 3


@pytest.mark.parametrize(("status", "attempts"), [(503, 4), (401, 1)])
async def test_only_a_models_passing_error_is_retried(status, attempts, harness, standin):
    standin.script = lambda request: Raw({"error": {"message": "No."}}, status=status)
    run = await start(harness, agent_with(), model_settings={"temperature": 0.25})
    assert (await run.wait()).status == "blocked" and len(standin.requests) == attempts
    standin.script = turns("Back.")
    await run.resume()
    assert (await run.result()).output == "Back."
    assert standin.requests[-1].body["temperature"] == 0.25


async def test_a_reply_whose_calls_share_an_id_runs_none_of_them(harness, standin):
    call = {"id": "1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    standin.script = turns({"content": None, "tool_calls": [call, call]})
    run = await start(harness, agent_with(Tool(lambda: "Paid.", name="refund")))
    assert "the same id" in (await run.wait()).reason and not await run.effects()


async def test_the_text_is_streamed_as_it_is_written(harness, standin):
    standin.script = turns(REFUND, "It is on its way.")
    run = await start(harness, agent_with(refund), stream=True)
    pieces = [event.text async for event in run.stream() if event.type == "text"]
    assert "".join(pieces) == (await run.result()).output == "It is on its way."
    assert all(request.body["stream"] for request in standin.requests)


# What cannot outlive an activity


async def test_a_tool_that_submits_the_output_blocks_the_run(harness, standin):
    async def finish(ctx: RunContext) -> str:
        await ctx.submit_output("final_result", {"response": 1})
        return "Submitted."

    standin.script = turns(("finish", {}))
    run = await start(harness, agent_with(finish, output_type=int), read_only=["finish"])
    assert "ctx.submit_output" in (await run.wait()).reason


async def test_a_tool_that_leaves_work_in_flight_blocks_the_run(harness, standin):
    async def begin(ctx: RunContext) -> str:
        ctx.in_flight.start(asyncio.Event().wait, kind="job", name="job", id="1")
        return "Begun."

    standin.script = turns(("begin", {}))
    run = await start(harness, agent_with(begin), read_only=["begin"])
    assert "ctx.in_flight" in (await run.wait()).reason


# Deps


@dataclass
class Account:
    customer: str
    refunded: list[int] = field(default_factory=list)


def refund_once(ctx: RunContext[Account], cents: int) -> str:
    if ctx.deps.refunded:
        return "Already refunded."
    ctx.deps.refunded.append(cents)
    return f"Paid {ctx.deps.customer}."


def accounts(standin):
    standin.script = turns([("refund_once", REFUND[1])] * 2)
    return agent_with(refund_once, deps_type=Account)


async def test_deps_from_the_input_keep_each_calls_change_for_the_next(harness, standin):
    run = await start(harness, accounts(standin), ASK | {"deps": {"customer": "Ada"}})
    assert (await run.result()).deps == Account("Ada", [500])
    assert results(standin.requests[-1]) == ["Paid Ada.", "Already refunded."]


async def test_a_change_to_live_deps_is_named_in_the_log(harness, standin, caplog):
    strategy = from_pydantic_ai("desk", accounts(standin))

    @strategy.lifespan
    async def connect():
        yield Account("Ada")

    assert (await (await harness.start(strategy, ASK)).result()).output.startswith("Paid Ada.")
    assert caplog.text.count("Tool 'refund_once' changed deps.refunded") == 1

    run = await harness.start(strategy, ASK | {"deps": {"customer": "Eve"}})
    assert "from both its input and its lifespan" in (await run.wait()).reason


def test_deps_with_a_secret_cannot_come_in_the_input():
    strategy = from_pydantic_ai("desk", agent_with(deps_type=dict[str, SecretStr]))
    assert "deps" not in strategy.state.model_fields


async def test_a_run_with_no_deps_says_how_to_give_them(harness, standin):
    run = await start(harness, accounts(standin))
    assert "needs deps of type Account" in (await run.wait()).reason and not standin.requests
