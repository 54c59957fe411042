"""`temporal workflow reset` on a real server: nothing is repeated, and nothing is forgotten."""

import uuid
from datetime import timedelta

import pytest
from pydantic import BaseModel
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.common import RetryPolicy

import perdure
from perdure import END, START, Strategy
from perdure_workflows.runs import erasing
from perdure_workflows.temporal.visibility import executions
from tests.support.bank import call
from tests.support.waiting import eventually


class Order(BaseModel):
    receipts: list[str] = []
    bulk: str = ""


class Delivered(BaseModel):
    pass


def shop(name):
    order = Strategy(name, Order)

    def effect(what):
        def act(state):
            state.receipts.append(call(what))

        return order.effect(name=what, undo=lambda state: call(f"un{what}"))(act)

    review = order.approval("review", question="Pay?")
    delivery = order.receive(Delivered, name="delivery")(lambda state, message: None)
    order.chain(START, effect("reserve"), review, effect("pay"), delivery, END)
    return order


async def tasks_of(client, run):
    """The execution, and the id of each workflow task to which it can be reset."""
    handle = client.temporal.get_workflow_handle(run.id)
    execution, history = (await handle.describe()).run_id, await handle.fetch_history()
    kind = "workflow_task_completed_event_attributes"
    return execution, [event.event_id for event in history.events if event.HasField(kind)]


async def reset(client, run, execution, task):
    await client.temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=client.temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=run.id, run_id=execution),
            reason="An operator's try",
            workflow_task_finish_event_id=task,
            request_id=uuid.uuid4().hex,
        )
    )


async def paid(client, strategy, bank, **given):
    """A run that has paid. It was paused and resumed meanwhile, so some tasks saw `pay` pending."""
    run = await client.start(strategy, Order(**given))
    await run.wait()
    bank.hold("pay")
    await run.approve(by="ana")
    await eventually(lambda: bank.done("pay"))
    await run.pause()
    await run.resume()
    bank.release("pay")
    assert (await run.wait()).at == ["delivery"]
    return run


async def account(run):
    decisions = [entry.by for entry in await run.log() if entry.kind == "decision"]
    return await run.effects(), decisions, await run.state()


@pytest.mark.parametrize("closed", [False, True])
async def test_a_reset_to_any_workflow_task_repeats_and_forgets_nothing(client, name, bank, closed):
    async with perdure.Worker(client, [strategy := shop(name)]):
        run = await paid(client, strategy, bank, bulk="x" * 5000)
        if closed:
            await run.send(Delivered())
            await run.result()
        before, (execution, tasks) = await account(run), await tasks_of(client, run)
        assert len(tasks) >= 8
        for task in tasks:
            await reset(client, run, execution, task)
            status = await run.wait()
            assert status.status == ("completed" if closed else "blocked")
            assert "was reset in Temporal" in (status.warnings[-1] if closed else status.reason)
            assert await account(run) == before
            if not closed:
                await run.resume()
                assert (await run.wait()).status == "waiting"
        if not closed:
            await run.send(Delivered())
        assert len((await run.result()).receipts) == 2
        assert bank.names() == ["reserve", "pay"]
        await eventually(lambda: listed(client, name, ["completed"]))


async def listed(client, name, statuses):
    return [each.status async for each in client.runs(strategy=name)] == statuses


async def test_the_rollback_that_a_reset_offers_undoes_and_asks_again(client, name, bank):
    async with perdure.Worker(client, [strategy := shop(name)]):
        run = await paid(client, strategy, bank)
        execution, tasks = await tasks_of(client, run)
        await reset(client, run, execution, tasks[3])
        assert f"`perdure rollback {run.id} --to 1 --dry-run`" in (await run.wait()).reason
        assert (await run.rollback(1)).accepted
        assert (await run.wait()).approvals
        assert bank.names() == ["reserve", "pay", "unpay"]


async def test_a_reset_takes_no_command_until_a_worker_has_read_the_past(client, name, bank):
    async with perdure.Worker(client, [strategy := shop(name)]):
        run = await paid(client, strategy, bank)
    await run.send(Delivered())  # No worker sees this before the reset.
    execution, tasks = await tasks_of(client, run)
    await reset(client, run, execution, tasks[3])
    status = await run.status()
    assert not status.approvals and "was reset in Temporal" in status.reason
    assert "was reset in Temporal" in (await run.cancel()).reason
    with pytest.raises(perdure.InvalidValue, match="was reset in Temporal"):
        await run.fork(1, id=f"{name}-fork")
    await reset(client, run, execution, tasks[1])
    async with perdure.Worker(client, [strategy]):
        assert (await run.wait()).status == "blocked"
        await run.resume()
        assert len((await run.result()).receipts) == 2
    assert bank.names() == ["reserve", "pay"]


async def test_an_effect_in_flight_at_a_reset_finishes_and_is_recorded(client, name, bank):
    async with perdure.Worker(client, [strategy := shop(name)]):
        bank.hold("reserve")
        run = await client.start(strategy, Order())
        await eventually(lambda: bank.done("reserve"))
        execution, tasks = await tasks_of(client, run)
        await reset(client, run, execution, tasks[0])
        await run.wait()
        assert [effect.status for effect in await run.effects()] == ["unknown"]
        bank.release("reserve")
        await eventually(lambda: recorded(run))
        await run.resume()
        assert (await run.wait()).approvals and bank.names() == ["reserve"]


async def recorded(run):
    return [effect.status for effect in await run.effects()] == ["done"]


async def test_a_retry_policy_does_not_start_a_run_afresh(client, name, bank):
    async with perdure.Worker(client, [shop(name)]):
        policy = RetryPolicy(maximum_attempts=2, initial_interval=timedelta(milliseconds=1))
        limits = {"run_timeout": timedelta(seconds=3), "retry_policy": policy}
        await client.temporal.start_workflow(name, {}, id=name, task_queue=name, **limits)

        async def held():
            return any("reset in Temporal" in each.summary for each in await client.run(name).log())

        await eventually(held)
        assert bank.names() == ["reserve"]


async def just_reset(client, strategy, bank, task=3):
    """A run that has paid and was reset, and that no worker has seen since."""
    async with perdure.Worker(client, [strategy]):
        run = await paid(client, strategy, bank)
    execution, tasks = await tasks_of(client, run)
    await reset(client, run, execution, tasks[task])
    return run


@pytest.mark.parametrize("task", [0, 3])
async def test_check_passes_no_run_whose_past_is_unread(client, name, bank, task):
    await just_reset(client, strategy := shop(name), bank, task)

    async def found():
        return (await client.check(strategy)).runs

    [checked] = await eventually(found)
    assert checked.verdict == "blocked" and "was reset in Temporal" in checked.reason


async def test_a_cancel_that_a_reset_made_the_run_refuse_is_not_lost_in_silence(client, name, bank):
    run = await just_reset(client, strategy := shop(name), bank)
    await client.temporal.get_workflow_handle(run.id).cancel()
    async with perdure.Worker(client, [strategy]):
        [warning] = (await run.wait()).warnings
    assert "(cancel)" in warning and "send it again" in warning


async def test_a_run_that_is_terminated_just_after_a_reset_shows_no_short_ledger(
    client, name, bank
):
    run = await just_reset(client, strategy := shop(name), bank)
    await client.temporal.get_workflow_handle(run.id).terminate()
    assert "lack effects" in (await run.status()).reason
    with pytest.raises(perdure.Unavailable, match="lack effects"):
        await run.effects()
    execution, tasks = await tasks_of(client, run)
    await reset(client, run, execution, tasks[0])
    async with perdure.Worker(client, [strategy]):
        await run.wait()
    assert [effect.node for effect in await run.effects()] == ["reserve", "pay"]


async def test_no_older_execution_stands_in_for_one_that_was_deleted(client, name, bank):
    async with perdure.Worker(client, [strategy := shop(name)], segment_events=5):
        run = await paid(client, strategy, bank)
    execution, tasks = await tasks_of(client, run)
    await reset(client, run, execution, tasks[0])
    gone = WorkflowExecution(workflow_id=run.id, run_id=execution)
    await erasing.delete_execution(client.temporal, gone)
    await erasing.deleted(client.temporal, [gone])

    async def says_so():
        return "has been deleted" in ((await run.status()).reason or "")

    assert await executions(client.temporal, run.id) != [(await tasks_of(client, run))[0]]
    async with perdure.Worker(client, [strategy]):
        await eventually(says_so)
    assert bank.names() == ["reserve", "pay"]
