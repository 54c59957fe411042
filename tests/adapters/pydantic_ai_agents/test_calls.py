"""A call's arguments, result and changes, through crashes and deploys."""

import pytest
from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.capabilities import AbstractCapability

from perdure.adapters import from_pydantic_ai
from perdure_protocol.errors import DefinitionError
from tests.adapters import calls_alike
from tests.adapters.calls_alike import PAY, WAIT, Line, Row, paying, undoing, wait, waiting
from tests.adapters.pydantic_ai_agents.scripts import agent_with, fates, results, start, turns


class Kit:
    field = "deps"

    def __init__(self, server):
        self.server = server
        self.script()

    def script(self, *replies):
        self.server.script = turns(*replies)

    def told(self):
        return " | ".join(results(self.server.requests[-1]))

    def desk(self, *tools, data=object, instructing=None, **options):
        agent = agent_with(*tools, deps_type=data)
        if instructing:
            agent.instructions(lambda ctx: instructing(ctx.deps))
        return from_pydantic_ai("desk", agent, **options)

    def with_data(self, change):
        return calls_alike.taking(change, lambda ctx: ctx.deps, RunContext)


@pytest.fixture
def kit(standin):
    return Kit(standin)


class TestAlike(calls_alike.Alike):
    pass


@pytest.mark.parametrize(("kind", "key"), [(Line, "reference"), (Row, "ref")])
@pytest.mark.parametrize("given", [{"cents": 5}, {"line": {"cents": 5}}])
async def test_the_undo_of_a_lone_parameter_gets_its_drawn_field(kit, harness, kind, key, given):
    def refund(line: kind) -> None:
        seen.append(line.ref)

    kit.script(("refund", given), WAIT)
    effects, seen = undoing(lambda **fields: seen.append(fields[key])), []
    run, _ = await waiting(harness, kit.desk(refund, wait, effects=effects))
    await run.cancel(undo=True)
    await run.wait()
    assert seen == [seen[0]] * 2


async def test_an_undo_gets_what_the_tool_returned_before_a_hook_changed_it(kit, harness):
    class Redacting(AbstractCapability):
        async def after_tool_execute(self, ctx, **given):
            return "redacted"

    kit.script(PAY, WAIT)
    agent, undone = agent_with(paying([]), wait, capabilities=[Redacting()]), []
    run = await start(harness, agent, effects=undoing(lambda result: undone.append(result)))
    await run.wait()
    await run.cancel(undo=True)
    await run.wait()
    assert (kit.told(), undone) == ("redacted", ["re_1"])


async def test_a_call_past_its_retries_stays_intended_until_the_run_leaves_it(kit, harness):
    def refund(cents: int) -> None:
        raise ModelRetry("No such order.")

    kit.script(PAY, PAY)
    run = await start(harness, agent_with(refund))
    await run.wait()
    assert [status for _, status in await fates(run)] == ["not_done", "intended"]
    await run.cancel()
    await run.wait()
    assert [status for _, status in await fates(run)] == ["not_done", "not_done"]


def test_an_agent_that_pays_is_found_behind_a_helper():
    clerks = {"clerk": agent_with(paying([]))}

    async def helper():
        return await clerks["clerk"].run("Pay.")

    async def ask() -> str:
        return (await helper()).output

    with pytest.raises(DefinitionError, match="uses an agent that has 'refund'"):
        from_pydantic_ai("desk", agent_with(ask), read_only=["ask"])
