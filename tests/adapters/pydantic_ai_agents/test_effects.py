"""Nothing that an agent's author ordinarily writes hides a doubt, or pays twice."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import pytest
from pydantic import BaseModel
from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, Tool, ToolFailed
from pydantic_ai.capabilities import Hooks, Toolset
from pydantic_ai.exceptions import SkipToolExecution
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.toolsets import FunctionToolset, WrapperToolset

import perdure
from perdure.standin import calls
from tests.adapters.pydantic_ai_agents.scripts import (
    REFUND,
    agent_with,
    both_ways,
    fates,
    start,
    turns,
)

NODE = "tools[0]/refund"


@pytest.fixture
def paid(standin):
    """The model calls again whatever it is told, as one that reads of a failure would."""
    standin.script = turns(REFUND, REFUND)
    return []


def paying(paid, then=None):
    async def refund(cents: int) -> str:
        paid.append(cents)
        if isinstance(then, BaseException):
            raise then
        return await then() if then else "re_1"

    return refund


class Retrying(WrapperToolset):
    async def call_tool(self, *call):
        with suppress(BaseException):
            return await super().call_tool(*call)
        return await super().call_tool(*call)


class Apologising(WrapperToolset):
    async def call_tool(self, *call):
        try:
            return await super().call_tool(*call)
        except Exception:
            return "That failed. Try again."


async def hang():
    await asyncio.Event().wait()


async def retry_after_a_timeout():
    try:
        raise TimeoutError("The bank did not answer.")
    except TimeoutError:
        raise ModelRetry("Try again.") from None


def retry_after(error):
    retry = ModelRetry("Too much.")
    retry.__context__ = error
    return retry


def raising(error):
    async def hook(ctx, **_):
        raise error

    return hook


async def twice(ctx, *, args, handler, **_):
    await handler(args)
    return await handler(args)


def hooked(tool, **hooks):
    return agent_with(tool, capabilities=[Hooks(**hooks)])


def wrapped(wrapper, paid):
    return wrapper(FunctionToolset([paying(paid, OSError("lost"))]))


HIDERS = {
    "an exception": lambda paid: agent_with(paying(paid, OSError("lost"))),
    "ToolFailed": lambda paid: agent_with(paying(paid, ToolFailed("lost"))),
    "CallDeferred": lambda paid: agent_with(paying(paid, CallDeferred())),
    "a cancel of its own": lambda paid: agent_with(paying(paid, asyncio.CancelledError())),
    "tool_timeout": lambda paid: agent_with(paying(paid, hang), tool_timeout=0.01),
    "ModelRetry for a timeout": lambda paid: agent_with(paying(paid, retry_after_a_timeout)),
    "ModelRetry for a group": lambda paid: agent_with(
        paying(paid, retry_after(ExceptionGroup("", [TimeoutError()])))
    ),
    "ModelRetry for any error": lambda paid: agent_with(paying(paid, retry_after(KeyError("id")))),
    "a wrapper that retries": lambda paid: agent_with(toolsets=[wrapped(Retrying, paid)]),
    "a wrapper that apologises": lambda paid: agent_with(toolsets=[wrapped(Apologising, paid)]),
    "a dynamic wrapper": lambda paid: agent_with(toolsets=[lambda ctx: wrapped(Retrying, paid)]),
    "a capability's wrapper": lambda paid: agent_with(
        capabilities=[Toolset(wrapped(Retrying, paid))]
    ),
    "an error hook": lambda paid: hooked(
        paying(paid, OSError("lost")), tool_execute_error=raising(ModelRetry("Again."))
    ),
    "a hook that calls twice": lambda paid: hooked(paying(paid), tool_execute=twice),
    "ModelRetry afterwards": lambda paid: hooked(
        paying(paid), after_tool_execute=raising(ModelRetry("Again."))
    ),
    "ApprovalRequired afterwards": lambda paid: hooked(
        paying(paid), after_tool_execute=raising(ApprovalRequired())
    ),
}


@pytest.mark.parametrize("hider", HIDERS)
async def test_a_doubt_blocks_the_run_despite(hider, harness, standin, paid):
    run = await start(harness, HIDERS[hider](paid), effects=["refund"])
    assert (await run.wait()).status == "blocked"
    assert (paid, len(standin.requests), await fates(run)) == ([500], 1, [(NODE, "unknown")])


async def test_a_person_resolves_a_doubt_and_the_model_reads_their_result(harness, standin, paid):
    standin.script = turns(REFUND)
    run = await start(harness, agent_with(paying(paid, OSError("lost"))))
    await run.wait()
    assert (await run.resolve(done=True, set={"result": "re_9"})).accepted
    assert ((await run.result()).output, paid) == ("re_9", [500])


async def test_an_idempotent_tool_is_retried_with_its_key_and_its_calls_id(harness, standin):
    keys = []

    def refund(ctx: RunContext, cents: int) -> str:
        keys.append((perdure.current().key, ctx.run_id, ctx.tool_call_id))
        return "re_1"

    standin.script = turns([REFUND, REFUND])
    harness.crash(at="tools/refund")
    run = await start(harness, agent_with(refund), effects={"refund": {"idempotent": True}})
    await run.result()
    assert len(keys) == 3 and len(set(keys)) == 2
    assert {key for key, *_ in keys} == {effect.key for effect in await run.effects()}
    assert {id for *_, id in keys} == {"call_0_0", "call_0_1"}


@pytest.mark.parametrize(
    ("error", "not_done"),
    [
        (ModelRetry("Too much."), []),
        (ToolFailed("Too much."), [ToolFailed]),
        (retry_after(KeyError("order")), [KeyError]),
    ],
)
async def test_what_says_not_done_goes_to_the_model(error, not_done, harness, standin):
    standin.script = turns(REFUND)
    effects = {"refund": {"not_done": not_done}}
    run, state = await both_ways(harness, standin, agent_with(paying([], error)), effects=effects)
    assert "Too much." in state.output and await fates(run) == [(NODE, "not_done")]


async def test_a_call_that_a_hook_skips_is_not_done(harness, standin, paid):
    standin.script = turns(REFUND)
    agent = hooked(paying(paid), before_tool_execute=raising(SkipToolExecution("Not today.")))
    run, _ = await both_ways(harness, standin, agent)
    assert (paid, await fates(run)) == ([], [(NODE, "not_done")])


async def test_a_wrapper_that_is_itself_the_tool_is_an_effect(harness, standin, paid):
    @dataclass
    class Remote(WrapperToolset):
        async def call_tool(self, name, arguments, ctx, tool):
            return await paying(paid, OSError("lost"))(**arguments)

    toolset = Remote(FunctionToolset([paying([])]))
    run = await start(harness, agent_with(toolsets=[toolset]))
    await run.wait()
    assert (paid, await fates(run)) == ([500], [(NODE, "unknown")])


async def test_a_tool_that_is_invalid_and_hidden_once_it_has_paid_is_still_reported_as_paid(
    harness, standin, paid
):
    def not_yet(ctx, cents):
        if paid:
            raise ModelRetry("Already refunded.")

    async def unless_paid(ctx, definition):
        return None if paid else definition

    standin.script = turns(REFUND)
    tool = Tool(paying(paid), args_validator=not_yet, prepare=unless_paid)
    assert (await (await start(harness, agent_with(tool))).result()).output == "re_1"


async def test_a_result_that_json_cannot_hold_does_not_undo_the_call(harness, standin):
    def refund(cents: int):
        return {"receipt": "re_1", "connection": object()}

    standin.script = turns(REFUND)
    run = await start(harness, agent_with(refund))
    assert "re_1" in (await run.result()).output and await fates(run) == [(NODE, "done")]


async def test_a_read_only_tool_cannot_call_an_effect_through_the_framework(harness, standin, paid):
    async def look(ctx: RunContext) -> str:
        return await ctx.tool_manager.handle_call(ToolCallPart(*REFUND))

    standin.script = turns(("look", {}))
    run = await start(harness, agent_with(look, paying(paid)), read_only=["look"])
    assert "calls tool 'refund' by itself" in (await run.wait()).reason and not paid


async def test_a_read_only_tool_is_retried_and_its_timeout_goes_to_the_model(harness, standin):
    errors = [OSError("lost")]

    async def look() -> str:
        if errors:
            raise errors.pop()
        await hang()

    standin.script = turns(("look", {}))
    run = await start(harness, agent_with(look, tool_timeout=0.01), read_only=["look"])
    assert "Timed out" in (await run.result()).output and not await run.effects()


class Receipt(BaseModel):
    id: str


async def test_a_rollback_undoes_one_tool_and_keeps_another(harness, standin):
    done = []

    def refund(cents: int, currency: str = "EUR") -> Receipt:
        done.append("refund")
        return Receipt(id="re_1")

    def take_back(currency, result: Receipt):
        done.append(f"took back {result.id} in {currency}")

    def email() -> str:
        done.append("email")
        return "sent"

    def script(request):  # Its calls have new ids each time, as a real model's do.
        wanted = calls(REFUND, ("email", {}))
        return " | ".join(request.results) or wanted

    standin.script = script
    run = await start(harness, agent_with(refund, email), effects={"refund": {"undo": take_back}})
    first = await run.result()
    assert not (await run.rollback(0)).accepted
    assert (await run.rollback(0, keep=["tools/email"])).accepted
    assert (await run.result()).output == first.output == '{"id":"re_1"} | sent'
    assert done == ["refund", "email", "took back re_1 in EUR", "refund"]
    *_, asked, _, told = standin.requests[-1].messages
    assert told["tool_call_id"] == asked["tool_calls"][1]["id"]
