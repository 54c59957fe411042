"""Finds runs and workers through Temporal's lists, which may lag the truth by a second or so."""

from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import (
    DescribeTaskQueueRequest,
    ListWorkflowExecutionsRequest,
    ListWorkflowExecutionsResponse,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure_protocol.records import Json
from perdure_workflows.temporal.payloads import decoded
from perdure_workflows.temporal.requests import translated

T = TypeVar("T")

PAGE_SIZE = 200
RUNNING = "ExecutionStatus = 'Running'"
OR_PAUSED = " OR ExecutionStatus IN ('Paused')"
"""It is left out of a query to a server that is too old to know that status."""
OPEN = f"({RUNNING}{OR_PAUSED})"
_POLL_LASTS = timedelta(seconds=70)  # A living worker begins a new poll at least once a minute.


def quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def of_strategy(name: str) -> str:
    """The term for a strategy's runs. Its workers run any type of workflow on their queue."""
    return f"TaskQueue IN ({quoted(name)})"


async def page(
    temporal: Client, query: str, size: int, token: bytes
) -> ListWorkflowExecutionsResponse:
    def ask(query: str) -> Awaitable[ListWorkflowExecutionsResponse]:
        request = ListWorkflowExecutionsRequest(
            namespace=temporal.namespace, query=query, page_size=size, next_page_token=token
        )
        return temporal.workflow_service.list_workflow_executions(request, retry=True)

    return await _answer(ask, query)


async def count(temporal: Client, query: str) -> int:
    return (await _answer(temporal.count_workflows, query)).count


async def _answer(ask: Callable[[str], Awaitable[T]], query: str) -> T:
    try:
        return await ask(query)
    except RPCError as error:
        if error.status == RPCStatusCode.INVALID_ARGUMENT and OR_PAUSED in query:
            return await _answer(ask, query.replace(OR_PAUSED, ""))
        raise translated(error, "") from error


async def search(temporal: Client, query: str) -> AsyncIterator[WorkflowExecutionInfo]:
    token = None
    while token != b"":
        found = await page(temporal, query, PAGE_SIZE, token or b"")
        for info in found.executions:
            yield info
        token = found.next_page_token


async def memo_value(temporal: Client, info: WorkflowExecutionInfo, key: str) -> Json:
    [value] = await decoded(temporal, info.execution.workflow_id, [info.memo.fields[key]])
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
