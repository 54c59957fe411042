"""The client reads a run by folding its history. That must give what the workflow itself did."""

import asyncio
import random
from contextlib import suppress

from temporalio.service import RPCError

from perdure import END, START, Strategy
from perdure_protocol import wire
from perdure_worker.service import Service
from perdure_workflows.machine.core import Machine
from perdure_workflows.machine.outputs import Schedule
from tests.runs.helpers import Order, named, note
from tests.support.replaying import patient_replayer


def racy():
    """Branches, timers and commands that keep landing in the same workflow task."""
    body = Strategy("item", Order)
    gate = body.approval("gate", question="On?", expires=0.15)
    body.chain(START, note(body, "a"), body.sleep("nap", 0.02), gate, note(body, "b"), END)
    body.edge(gate, "b", on="expired")
    strategy = named()
    strategy.chain(START, strategy.map("each", body, over=lambda _: [Order()] * 12), END)
    return strategy


async def pester(run, handle, seed):
    dice = random.Random(seed)
    with suppress(RPCError):  # The run may close between a look and a signal.
        while not (status := await run.status()).closed:
            for request in status.approvals:
                await handle.signal("approve", {"request": request.id})
            for name in [*dice.choices(["pause", "resume", "nonsense"], k=3), "resume"]:
                await handle.signal(name)


async def test_the_fold_schedules_exactly_the_jobs_that_the_workflow_did(serve, client):
    # One history must hold it all, however many signals a slow worker lets in.
    await serve(strategy := racy(), segment_events=4_000)
    run = await client.start(strategy, Order())
    handle = client.temporal.get_workflow_handle(run.id)
    await asyncio.gather(*(pester(run, handle, seed) for seed in range(2)))
    await run.resume()
    await run.result()

    history = await handle.fetch_history()
    scheduled = [e.activity_task_scheduled_event_attributes for e in history.events]
    real = [wire.decode(each.input.payloads[0]) for each in scheduled if each.activity_id]
    fold = (await run._reader().view()).fold
    machine, folded = Machine(run.id), []
    for event in fold.events:
        folded += [
            wire.wrap(o.data, None) for o in machine.handle(event) if isinstance(o, Schedule)
        ]
    assert [wire.decode(job.payload) for job in folded] == real
    assert len(real) > 12 * 6

    config = Service([strategy], None, {}).config(strategy.name)
    await patient_replayer(workflows=config["workflows"]).replay_workflow(history)
