"""Terminating, timing out, pausing and canceling a run through Temporal."""

import asyncio
from datetime import timedelta

import pytest
from temporalio.api.workflowservice.v1 import PauseActivityRequest
from temporalio.client import WorkflowExecutionStatus
from temporalio.worker import Worker

import perdure
from perdure import END, START, InvalidValue, Strategy
from perdure.cli.status_output import next_command
from perdure_worker.service import Service
from tests.runs.helpers import Order, closed, note
from tests.support.waiting import eventually
from tests.temporal.support import left_waiting, lists, pause, replays, reviewed, unpause


class Till:
    """A payment and its refund, which each wait to be let through."""

    def __init__(self, name):
        self.keys, self.through = asyncio.Queue(), asyncio.Semaphore(0)
        self.strategy = strategy = Strategy(name, Order)

        async def act(state, ctx):
            self.keys.put_nowait(ctx.key)
            await self.through.acquire()
            state.receipt = "r1"

        async def refund(state, ctx):
            self.keys.put_nowait(ctx.key)
            await self.through.acquire()

        strategy.effect(name="pay", undo=refund)(act)
        review = strategy.approval("review", question="?", show=[])
        strategy.chain(START, note(strategy, "first"), "pay", review, END)


async def ledger(run):
    return [(effect.node, effect.status) for effect in await run.effects()]


async def pending_activities(handle):
    return (await handle.describe()).raw_description.pending_activities


async def schedule_next_job(client, strategy, run):
    """Serves the run with a worker that takes no activity."""
    workflows = Service([strategy], None, {}).config(strategy.name)["workflows"]
    async with Worker(client.temporal, task_queue=strategy.name, workflows=workflows):
        await eventually(lambda: pending_activities(client.temporal.get_workflow_handle(run.id)))


async def terminate(client, run):
    await client.temporal.get_workflow_handle(run.id).terminate()


async def test_terminate_leaves_an_effect_in_flight_in_doubt(client, serve, name):
    await serve(client, (till := Till(name)).strategy)
    run = await client.start(till.strategy, Order())
    key = await till.keys.get()
    await terminate(client, run)
    status = await run.status()
    assert (status.status, status.reason) == (
        "canceled",
        f"Terminated through Temporal. Effect 'pay' may or may not have happened (key {key}).",
    )
    assert [(each.key, each.status) for each in await run.effects()] == [(key, "unknown")]
    with pytest.raises(InvalidValue, match="pay"):
        await run.fork(to="first", id=f"{name}-fork")


@pytest.mark.slow
async def test_terminate_leaves_an_undo_in_flight_in_doubt(client, serve, name):
    await serve(client, (till := Till(name)).strategy)
    run = await client.start(till.strategy, Order())
    till.through.release()
    await run.wait()
    await run.cancel(undo=True)
    _, key = await till.keys.get(), await till.keys.get()
    await terminate(client, run)
    doubt = f"The undo of 'pay' may or may not have happened (key {key})."
    assert (await run.status()).reason == f"Terminated through Temporal. {doubt}"
    assert await ledger(run) == [("pay", "unknown")]


@pytest.mark.slow
async def test_an_execution_timeout_leaves_an_effect_in_flight_in_doubt(client, serve, name):
    await serve(client, (till := Till(name)).strategy)
    limit = timedelta(seconds=3)
    await client.temporal.start_workflow(
        name, {}, id=name, task_queue=name, execution_timeout=limit
    )
    key, status = await till.keys.get(), await closed(run := client.run(name))
    assert "execution timeout" in status.reason and key in status.reason
    assert await ledger(run) == [("pay", "unknown")]


async def test_an_effect_that_ended_before_terminate_is_done_though_no_task_saw_it(
    client, serve, name
):
    await serve(client, (till := Till(name)).strategy)
    run = await client.start(till.strategy, Order())
    await till.keys.get()
    await pause(client, run)
    till.through.release()
    handle = client.temporal.get_workflow_handle(run.id)

    async def landed():
        return not await pending_activities(handle)

    await eventually(landed)
    await terminate(client, run)
    assert (await run.status()).reason == "Terminated through Temporal."
    assert (await ledger(run), (await run.state()).receipt) == ([("pay", "done")], "r1")


async def test_an_effect_that_no_worker_took_before_terminate_is_not_done(client, name):
    till = Till(name)
    async with perdure.Worker(client, [till.strategy]):
        source = await client.start(till.strategy, Order())
        till.through.release()
        await source.wait()
        run = await source.fork(to="pay", repeat=["pay"], id=f"{name}-fork")
    await run.resume()
    await schedule_next_job(client, till.strategy, run)
    await terminate(client, run)
    assert (await run.status()).reason == "Terminated through Temporal."
    assert await ledger(run) == [("pay", "not_done")]


async def test_a_run_that_temporal_paused_is_open_everywhere(client, serve, name):
    run = await left_waiting(client, strategy := reviewed(name))
    await pause(client, run)
    status = await run.wait()
    assert (status.status, status.at, next_command(status)) == ("paused", ["review"], None)
    assert f"temporal workflow unpause --workflow-id {run.id}" in status.reason
    assert (await run.resume()).reason == status.reason
    for wanted in ({}, {"only_open": True}, {"status": "paused"}):
        await lists(client, {run.id: "paused"}, strategy=name, **wanted)
    for other in ("waiting", "canceled"):
        await lists(client, {}, strategy=name, status=other)
    assert [each.node async for each in client.approvals(strategy=name)] == ["review"]
    assert [each.id for each in (await client.check(strategy)).runs] == [run.id]
    assert [each.runs for each in (await client.versions(strategy)).versions] == [1]
    assert run.id not in (await client.gc(older_than=0, dry_run=True)).expired
    with pytest.raises(InvalidValue, match="still open"):
        await client.erase(run.id)

    assert (await run.approve()).accepted
    await serve(client, strategy)
    reader = run._reader()
    view = await reader.view()
    await unpause(client, run)
    while not view.status().closed:  # One reader follows the run through its pause.
        view = await reader.next()
    assert view.status().status == "completed"
    assert [each.summary for each in await view.timeline.log()] == [
        each.summary for each in await run.log()
    ]
    assert (await run.result()).notes == ["first", "last"]


async def test_waiting_for_a_working_run_ends_when_temporal_pauses_it(client, name):
    run = await client.start(reviewed(name), Order())
    await pause(client, run)
    assert (await asyncio.wait_for(run.wait(), 10)).status == "paused"


async def test_a_paused_activity_is_named_in_the_status(client, name):
    run = await client.start(strategy := reviewed(name), Order())
    await schedule_next_job(client, strategy, run)
    request = PauseActivityRequest(namespace="default", execution={"workflow_id": run.id}, id="1")
    await client.temporal.workflow_service.pause_activity(request)
    command = f"temporal activity unpause --workflow-id {run.id} --activity-id 1"
    assert command in (await run.status()).reason


@pytest.mark.parametrize(
    ("format", "through", "close"),
    [
        ("2", "perdure", "CANCELED"),
        pytest.param("2", "temporal", "CANCELED", marks=pytest.mark.slow),
        ("1", "temporal", "COMPLETED"),
    ],
)
async def test_how_a_canceled_run_closes_in_temporal(
    temporal, serve, name, monkeypatch, format, through, close
):
    monkeypatch.setenv("PERDURE_FORMAT", format)
    client = await perdure.connect(temporal.address)
    await serve(client, strategy := reviewed(name))
    run = await client.start(strategy, Order())
    await run.wait()
    handle = client.temporal.get_workflow_handle(run.id)
    await (run if through == "perdure" else handle).cancel()
    with pytest.raises(perdure.RunCanceled):
        await run.result()
    assert (await handle.describe()).status == WorkflowExecutionStatus[close]
    assert (await run.state()).notes == ["first"]
    await replays(client, strategy, run)
    await lists(client, {run.id: "canceled"}, strategy=name, status="canceled")

    assert (await run.rollback(to="first")).accepted
    await run.resume()
    assert (await run.wait()).at == ["review"]
