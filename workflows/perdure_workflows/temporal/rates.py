"""Reads the rates that a task queue's workers ask for. Temporal goes by the latest poll's."""

from datetime import UTC, datetime, timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.service import RPCError

from perdure_workflows.temporal.requests import translated

_UNLIMITED = 100_000  # What Temporal shows for a worker that asks for none.
_POLL_LASTS = timedelta(seconds=70)


async def rates(temporal: Client, task_queue: str) -> set[float | None]:
    request = DescribeTaskQueueRequest(
        namespace=temporal.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
    )
    try:
        queue = await temporal.workflow_service.describe_task_queue(request, retry=True)
    except RPCError as error:
        raise translated(error, "") from error
    since = datetime.now(UTC) - _POLL_LASTS
    recent = (each for each in queue.pollers if each.last_access_time.ToDatetime(UTC) > since)
    return {e.rate_per_second if 0 < e.rate_per_second < _UNLIMITED else None for e in recent}


def in_words(*rates: float | None) -> str:
    return ", ".join(sorted(f"{rate:g} a second" if rate else "no rate" for rate in rates))
