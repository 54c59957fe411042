"""Asks Temporal about one run, and turns its errors into Perdure's."""

import re
import time

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import HistoryEventFilterType, WorkflowExecutionStatus
from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    DescribeWorkflowExecutionRequest,
    DescribeWorkflowExecutionResponse,
    GetWorkflowExecutionHistoryRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure_protocol.errors import PerdureError, Unavailable
from perdure_protocol.records import Json
from perdure_workflows.temporal.payloads import decoded

_FAILING_TASK_ATTEMPTS = 3
_ARCHIVE_LACKS = re.compile("history does not exist|archiv", re.IGNORECASE)


class RunNotFound(PerdureError):
    """Temporal has no run of that id."""


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def is_paused(info: WorkflowExecutionInfo) -> bool:
    return info.status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_PAUSED


def is_closed(info: WorkflowExecutionInfo) -> bool:
    """Goes by the status, since Temporal's list gives a paused workflow a close time."""
    running = info.status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING
    return not (running or is_paused(info))


def keeps_failing(found: DescribeWorkflowExecutionResponse) -> bool:
    """Whether workers fail its workflow task again and again."""
    return found.pending_workflow_task.attempt >= _FAILING_TASK_ATTEMPTS


def strategy_of(info: WorkflowExecutionInfo) -> str:
    """A run's task queue picks its graph, whatever its workflow type is."""
    return info.task_queue or info.type.name


async def describe(
    temporal: Client, run_id: str, execution: str = ""
) -> DescribeWorkflowExecutionResponse:
    request = DescribeWorkflowExecutionRequest(
        namespace=temporal.namespace,
        execution=WorkflowExecution(workflow_id=run_id, run_id=execution),
    )
    try:
        return await temporal.workflow_service.describe_workflow_execution(request, retry=True)
    except RPCError as error:
        raise translated(error, run_id) from error


async def closing_state(temporal: Client, run_id: str) -> Json:
    """Waits for a run's latest execution to end. Returns its state, if completed and inline."""
    request = GetWorkflowExecutionHistoryRequest(
        namespace=temporal.namespace,
        execution=WorkflowExecution(workflow_id=run_id),
        wait_new_event=True,
        history_event_filter_type=HistoryEventFilterType.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT,
    )
    try:
        page = await temporal.workflow_service.get_workflow_execution_history(request, retry=True)
    except RPCError as error:
        raise history_error(error, run_id) from error
    for event in page.history.events:
        payloads = event.workflow_execution_completed_event_attributes.result.payloads
        for result in await decoded(temporal, run_id, payloads):
            return result["state"] if result["status"] == "completed" else None
    return None


async def delete_execution(temporal: Client, execution: WorkflowExecution) -> None:
    """An open one is closed at once. Temporal deletes it a little later."""
    request = DeleteWorkflowExecutionRequest(
        namespace=temporal.namespace, workflow_execution=execution
    )
    try:
        await temporal.workflow_service.delete_workflow_execution(request, retry=True)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise translated(error, "") from error


async def history_so_far(temporal: Client, id: str, execution: str) -> list[HistoryEvent]:
    request = GetWorkflowExecutionHistoryRequest(
        namespace=temporal.namespace, execution=WorkflowExecution(workflow_id=id, run_id=execution)
    )
    events: list[HistoryEvent] = []
    while not events or request.next_page_token:
        try:
            page = await temporal.workflow_service.get_workflow_execution_history(
                request, retry=True
            )
        except RPCError as error:
            raise history_error(error, id) from error
        events += page.history.events
        request.next_page_token = page.next_page_token
    return events


def history_error(error: RPCError, run_id: str) -> PerdureError:
    """Where Temporal archives histories, it calls a request for one that it lacks invalid."""
    if error.status == RPCStatusCode.INVALID_ARGUMENT and _ARCHIVE_LACKS.search(error.message):
        return RunNotFound(
            f"The history of run {run_id} is past Temporal's retention, and Temporal does not "
            f"give it from its archive: {error.message}"
        )
    return translated(error, run_id)


def translated(error: RPCError, run_id: str) -> PerdureError:
    """`run_id` is empty if the request was about no run."""
    if error.status == RPCStatusCode.NOT_FOUND and run_id and not _lacks_namespace(error):
        return RunNotFound(f"There is no run '{run_id}'. See `perdure list`.")
    if error.status == RPCStatusCode.INVALID_ARGUMENT:
        return PerdureError(f"Temporal refused the request: {error.message}")
    return Unavailable(f"Temporal did not answer: {error.message}. Try `perdure doctor`.")


def _lacks_namespace(error: RPCError) -> bool:
    return any(each.Is(NamespaceNotFoundFailure.DESCRIPTOR) for each in error.grpc_status.details)
