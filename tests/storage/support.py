import base64
import random

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from perdure import RunNotFound
from perdure_workflows.temporal.requests import describe
from tests.support.waiting import eventually


def noise(size, seed=0):
    """Text that is the same for one seed, and has nothing in common with that of another."""
    return base64.b64encode(random.Random(seed).randbytes(size)).decode()[:size]


async def until(run, status, reason=""):
    """Waits for as long as the run keeps taking steps."""
    steps = []

    async def reached():
        now = await run.status()
        steps.append(now.step)
        return now if now.status == status and reason in (now.reason or "") else None

    return await eventually(reached, timeout=90, progress=lambda: steps[-1])


async def chain(client, run_id):
    """The executions of a run that has only ever continued as new, oldest first."""
    found = [(await describe(client.temporal, run_id)).workflow_execution_info.execution.run_id]
    while True:
        handle = client.temporal.get_workflow_handle(run_id, run_id=found[0])
        first = await anext(handle.fetch_history_events(page_size=1))
        earlier = first.workflow_execution_started_event_attributes.continued_execution_run_id
        if not earlier:
            return found
        found.insert(0, earlier)


async def is_gone(client, run_id, execution=""):
    try:
        await describe(client.temporal, run_id, execution)
    except RunNotFound:
        return True
    return False


async def expire(client, run_id, executions):
    """Does to some executions what Temporal's retention would."""
    for execution in executions:
        request = DeleteWorkflowExecutionRequest(
            namespace=client.temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=run_id, run_id=execution),
        )
        await client.temporal.workflow_service.delete_workflow_execution(request)
    for execution in executions:
        await eventually(lambda each=execution: is_gone(client, run_id, each), timeout=120)
