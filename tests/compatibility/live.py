"""Makes runs of the kinds that the simulation lacks, and keeps what a real Temporal stored."""

import os
from unittest.mock import patch

from temporalio.client import Client
from temporalio.worker import Worker

import perdure
from perdure.standin import StandIn
from perdure_worker.service import Service
from perdure_workflows.temporal.visibility import executions
from tests.compatibility import apps
from tests.support.waiting import eventually

HELP = {"messages": [{"role": "user", "content": "Refund A1."}]}
LARGE = "a large value " * 2_000
PLAIN = [f"{name}{end}" for name in ("agent", "planner", "mcp") for end in ("", "-parked")]
PLAIN += ["racing", "by-hand", "pinned", "terminated", "plain", "stored", "forked", "imported"]


async def reading(run):
    """All that a client can read of a run."""
    return {
        "status": (await run.status()).model_dump(mode="json"),
        "state": await run.state(),
        "log": [entry.model_dump(mode="json") for entry in await run.log(changes=True)],
        "effects": [effect.model_dump(mode="json") for effect in await run.effects()],
    }


async def approve_all(run):
    while (status := await run.wait()).approvals:
        await run.approve(by="finance")
    assert status.status == "completed", status


async def in_review(client, id, *pages, **options):
    run = await client.start(apps.account, {"pages": list(pages[:1])}, id=id, **options)
    for text in (*pages[1:], "last"):
        await run.send({"text": text})
        await run.wait()
    return run


async def plain_runs(client):
    temporal = client.temporal
    async with perdure.Worker(client, apps.STRATEGIES):
        for strategy in (apps.agent, apps.planner, apps.mcp):
            await approve_all(await client.start(strategy, HELP, id=strategy.name))
            parked = await client.start(strategy, HELP, id=f"{strategy.name}-parked", pinned=True)
            await parked.wait()
        racing = await in_review(client, "racing")
        by_hand = await in_review(client, "by-hand")
        await in_review(client, "pinned", pinned=True)
        await in_review(client, "terminated")
        await temporal.get_workflow_handle("terminated").terminate()
        handle = await temporal.start_workflow("account", {}, id="plain", task_queue="account")
        await handle.signal("send", {"message": {"text": "last"}})
        await client.run("plain").wait()
        await handle.cancel()
        await handle.result()

    # One workflow task sees both, so it schedules a job and abandons it.
    await racing.approve()
    await racing.cancel()

    await by_hand.approve()
    await complete_by_hand(client, by_hand, {"format": 1, "answer": {"is": "Unheard"}})

    async with perdure.Worker(client, [apps.account], segment_events=6):
        await racing.wait()
        await by_hand.result()
        stored = await in_review(client, "stored", LARGE, *(f"{n}{LARGE}" for n in range(8)))
        await stored.approve(edit={"amount": "9.99"})
        await stored.result()
        await (await stored.fork("review", id="forked", keep=["pay"])).resume()
        await client.run("forked").wait()
        await client.import_checkpoint(await client.run("pinned").export(), id="imported")
        await client.run("imported").wait()
        await stored.rollback("review")
        await stored.wait()
    await client.run("pinned").pause()  # No worker sees it.


async def complete_by_hand(client, run, result):
    """A worker with no activities leaves the run's next job on its queue."""
    workflows = Service([apps.account], None, {}).config("account")["workflows"]
    handle = client.temporal.get_workflow_handle(run.id)

    async def pending():
        return (await handle.describe()).raw_description.pending_activities

    async with Worker(client.temporal, task_queue="account", workflows=workflows):
        [activity] = await eventually(pending)
    await client.temporal.get_async_activity_handle(
        workflow_id=run.id, run_id=None, activity_id=activity.activity_id
    ).complete(result)


async def encrypted_runs(client):
    async with perdure.Worker(client, [apps.account], segment_events=5):
        await in_review(client, "encrypted", LARGE, "a", "b")


async def histories(temporal, run_id):
    """By execution, newest first."""
    latest = (await temporal.get_workflow_handle(run_id).describe()).run_id

    async def listed():
        return latest in (found := await executions(temporal, run_id)) and found

    handles = (temporal.get_workflow_handle(run_id, run_id=id) for id in await eventually(listed))
    return {each.run_id: (await each.fetch_history()).to_json_dict() for each in handles}


async def record(address, store):
    temporal, runs = await Client.connect(address, identity="recorder"), {}
    for make, env in ((plain_runs, {}), (encrypted_runs, {"PERDURE_KEYS": apps.KEYS})):
        with StandIn(apps.script) as standin, patch.dict(os.environ, standin.env | env):
            client = perdure.Client(temporal, store=store)
            await make(client)
        ids = PLAIN if make is plain_runs else ["encrypted"]
        for run in map(client.run, ids):
            runs[run.id] = {
                "histories": await histories(temporal, run.id),
                "reading": await reading(run),
                "checkpoint": await run.export(),
            }
    return runs
