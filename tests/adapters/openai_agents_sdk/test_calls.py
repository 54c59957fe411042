"""A call's arguments, result and changes, through crashes and deploys."""

import pytest
from agents import (
    RunContextWrapper,
    Runner,
    ToolGuardrailFunctionOutput,
    function_tool,
    handoff,
    tool_output_guardrail,
)

from perdure.adapters import from_openai_agents
from perdure_protocol.errors import DefinitionError
from tests.adapters import calls_alike
from tests.adapters.openai_agents_sdk.scripts import (
    PAY,
    both_ways,
    calls,
    desk,
    paying,
    start,
    turns,
)


class Kit:
    field = "context"

    def __init__(self, server):
        self.server = server

    def script(self, *replies):
        made = (calls(*each) if isinstance(each, list) else calls(each) for each in replies)
        self.server.script = turns(*made, "Done.")

    def told(self):
        return " | ".join(self.server.requests[-1].results)

    def desk(self, *tools, data=None, instructing=None, **options):
        instructions = instructing and (lambda ctx, agent: instructing(ctx.context) or "")
        offered = (function_tool(tool, strict_mode=False) for tool in tools)
        agent = desk(*offered, instructions=instructions)
        return from_openai_agents("desk", agent, context=data, **options)

    def with_data(self, change):
        return calls_alike.taking(change, lambda ctx: ctx.context, RunContextWrapper)


@pytest.fixture
def kit(model):
    return Kit(model)


class TestAlike(calls_alike.Alike):
    pass


@pytest.mark.parametrize("trips", [True, False])
async def test_an_output_guardrail_does_not_take_the_result_from_the_undo(kit, harness, trips):
    verdicts = ToolGuardrailFunctionOutput
    verdict = verdicts.raise_exception() if trips else verdicts.reject_content("redacted")
    refund = paying([], tool_output_guardrails=[tool_output_guardrail(lambda data: verdict)])
    kit.script(PAY, calls_alike.WAIT)
    effects, undone = calls_alike.undoing(lambda result: undone.append(result)), []
    agent = desk(refund, function_tool(calls_alike.wait))
    run = await start(harness, agent, effects=effects, undo_on_failure=True)
    if (await run.wait()).approvals:
        await run.cancel(undo=True)
        await run.wait()
    assert (undone, kit.told()) == (["Paid 500."], "" if trips else "redacted")


async def test_a_result_that_ends_the_run_need_not_be_of_the_output_type(kit, harness, model):
    kit.script(PAY)
    agent = desk(paying([]), output_type=calls_alike.Row, tool_use_behavior="stop_on_first_tool")
    assert (await both_ways(harness, model, agent)).output == "Paid 500."


CLERK = desk(paying([]), name="Clerk")


async def _ask_the_clerk():
    return await Runner.run(CLERK, "Pay.")


@function_tool(name_override="ask")
async def through_a_helper() -> str:
    return (await _ask_the_clerk()).final_output


@pytest.mark.parametrize(
    "agent",
    [
        desk(CLERK.as_tool("ask", "")),
        desk(desk(name="Front", handoffs=[CLERK]).as_tool("ask", "")),
        desk(through_a_helper),
        desk(
            handoffs=[
                handoff(
                    desk(name="Billing"),
                    tool_name_override="ask",
                    on_handoff=lambda context: _ask_the_clerk(),
                )
            ]
        ),
    ],
)
def test_what_is_read_only_cannot_run_an_agent_that_acts(agent):
    with pytest.raises(DefinitionError, match=r"'ask' is read_only, .* agent that has 'refund'"):
        from_openai_agents("desk", agent, read_only=["ask"])
    strategy = from_openai_agents("desk", agent, read_only=["ask", "refund"])
    assert strategy.name == "desk"
