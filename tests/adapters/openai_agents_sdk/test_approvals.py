import pytest

from tests.adapters.openai_agents_sdk.scripts import PAY, desk, paying, start, then_echo


async def is_large(context, arguments, call_id):
    return isinstance(arguments["cents"], int) and arguments["cents"] > 100


async def test_an_edit_is_checked_and_paid_and_told_to_the_model(harness, model):
    model.script = then_echo(PAY)
    run = await start(harness, desk(paying(paid := [], needs_approval=True)))
    [request] = (await run.wait()).approvals
    assert (request.shown, paid) == ({"cents": 500}, [])
    assert not (await run.approve(edit={"cents": "some"})).accepted
    assert (await run.approve(edit={"cents": 200})).accepted
    told = (await run.result()).output
    assert paid == [200] and '{"cents": 200}' in told and told.endswith("Paid 200.")


async def test_a_rejection_is_told_to_the_model(harness, model):
    model.script = then_echo(PAY)
    run = await start(harness, desk(paying(paid := [], needs_approval=True)))
    await run.wait()
    await run.reject(comment="Too much.")
    assert "Too much." in (await run.result()).output and paid == []


@pytest.mark.parametrize(("cents", "asks"), [(5, False), (500, True), ("500", True)])
async def test_a_rule_decides_only_on_what_the_tool_will_get(harness, model, cents, asks):
    model.script = then_echo(("refund", {"cents": cents}))
    run = await start(harness, desk(paying(paid := [], needs_approval=is_large)))
    assert (bool((await run.wait()).approvals), paid) == (asks, [] if asks else [5])


async def test_other_calls_go_ahead_and_none_runs_again_after_the_approval(harness, model):
    model.script = then_echo(PAY, ("refund", {"cents": 5}))
    run = await start(harness, desk(paying(paid := [], needs_approval=is_large)))
    await run.wait()
    assert paid == [5]
    await run.approve()
    assert ((await run.result()).output, paid) == ("Paid 500. | Paid 5.", [5, 500])


async def test_a_tool_that_was_disabled_during_the_wait_does_not_run(harness, model):
    model.script, switch = then_echo(PAY), ["on"]
    tool = paying(paid := [], needs_approval=True, is_enabled=lambda context, agent: bool(switch))
    run = await start(harness, desk(tool))
    await run.wait()
    switch.clear()
    await run.approve()
    assert ((await run.result()).output, paid) == ("Tool 'refund' not found.", [])
