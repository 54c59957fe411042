"""Finds runs and workers through Temporal's lists, which may lag the truth by a second or so."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import (
    DescribeTaskQueueRequest,
    ListWorkflowExecutionsRequest,
    ListWorkflowExecutionsResponse,
)
from temporalio.client import Client
from temporalio.service import RPCError

from perdure_protocol.records import Json
from perdure_workflows.temporal.requests import translated

PAGE_SIZE = 200
_POLL_LASTS = timedelta(seconds=70)  # A living worker begins a new poll at least once a minute.


def quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


async def page(
    temporal: Client, query: str, size: int, token: bytes
) -> ListWorkflowExecutionsResponse:
    request = ListWorkflowExecutionsRequest(
        namespace=temporal.namespace, query=query, page_size=size, next_page_token=token
    )
    try:
        return await temporal.workflow_service.list_workflow_executions(request, retry=True)
    except RPCError as error:
        raise translated(error, "") from error


async def search(temporal: Client, query: str) -> AsyncIterator[WorkflowExecutionInfo]:
    token = None
    while token != b"":
        found = await page(temporal, query, PAGE_SIZE, token or b"")
        for info in found.executions:
            yield info
        token = found.next_page_token


async def memo_value(temporal: Client, info: WorkflowExecutionInfo, key: str) -> Json:
    [value] = await temporal.data_converter.decode([info.memo.fields[key]])
    return value


async def executions(temporal: Client, run_id: str) -> list[str]:
    """The executions under a run's id, newest first."""
    found = [info async for info in search(temporal, f"WorkflowId = {quoted(run_id)}")]
    found.sort(key=lambda info: info.start_time.ToNanoseconds(), reverse=True)
    return [info.execution.run_id for info in found]


async def workers(temporal: Client, strategy: str) -> list[str]:
    """The workers that recently polled for a strategy. A killed one stays listed for a minute."""
    return list(await polls(temporal, strategy, TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY))


async def polls(
    temporal: Client, strategy: str, kind: TaskQueueType.ValueType
) -> dict[str, datetime]:
    """When each worker last polled for that kind of task. Old polls are left out."""
    request = DescribeTaskQueueRequest(
        namespace=temporal.namespace, task_queue=TaskQueue(name=strategy), task_queue_type=kind
    )
    try:
        queue = await temporal.workflow_service.describe_task_queue(request, retry=True)
    except RPCError as error:
        raise translated(error, "") from error
    since = datetime.now(UTC) - _POLL_LASTS
    times = {poller.identity: poller.last_access_time.ToDatetime(UTC) for poller in queue.pollers}
    return {worker: time for worker, time in times.items() if time > since}
