import uuid

from temporalio.api.workflowservice.v1 import (
    PauseWorkflowExecutionRequest,
    UnpauseWorkflowExecutionRequest,
)

import perdure
from perdure import END, START, Strategy
from perdure_worker.service import Service
from tests.runs.helpers import Order, note
from tests.support.replaying import patient_replayer
from tests.support.waiting import eventually


def reviewed(name, **options):
    """A strategy that waits for an approval between two nodes."""
    strategy = Strategy(name, Order, **options)
    review = strategy.approval("review", question="?", show=[])
    strategy.chain(START, note(strategy, "first"), review, note(strategy, "last"), END)
    return strategy


async def left_waiting(client, strategy):
    """A run that waits for its approval, and has no worker."""
    async with perdure.Worker(client, [strategy], graceful_timeout=0):
        run = await client.start(strategy, Order())
        assert (await run.wait()).status == "waiting"
    return run


async def lists(client, expected, **wanted):
    """Waits until the list has just these statuses, by run id."""

    async def same():
        return {each.id: each.status async for each in client.runs(**wanted)} == expected

    await eventually(same, timeout=15)


async def pause(client, run):
    request = PauseWorkflowExecutionRequest(
        namespace="default", workflow_id=run.id, request_id=str(uuid.uuid4())
    )
    await client.temporal.workflow_service.pause_workflow_execution(request)


async def unpause(client, run):
    request = UnpauseWorkflowExecutionRequest(
        namespace="default", workflow_id=run.id, request_id=str(uuid.uuid4())
    )
    await client.temporal.workflow_service.unpause_workflow_execution(request)


async def replays(client, strategy, run):
    workflows = Service([strategy], None, {}).config(strategy.name)["workflows"]
    history = await client.temporal.get_workflow_handle(run.id).fetch_history()
    await patient_replayer(workflows=workflows).replay_workflow(history)
