"""Asks Temporal about one run, and turns its errors into Perdure's."""

import time

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import HistoryEventFilterType
from temporalio.api.workflowservice.v1 import (
    DescribeWorkflowExecutionRequest,
    DescribeWorkflowExecutionResponse,
    GetWorkflowExecutionHistoryRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure_protocol.errors import PerdureError, Unavailable
from perdure_protocol.records import Json


class RunNotFound(PerdureError):
    """Temporal has no run of that id."""


def now_ms() -> int:
    return time.time_ns() // 1_000_000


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
        raise translated(error, run_id) from error
    for event in page.history.events:
        payloads = event.workflow_execution_completed_event_attributes.result.payloads
        for result in await temporal.data_converter.decode(payloads):
            return result["state"] if result["status"] == "completed" else None
    return None


def translated(error: RPCError, run_id: str) -> PerdureError:
    if error.status == RPCStatusCode.NOT_FOUND:
        return RunNotFound(f"There is no run '{run_id}'. See `perdure list`.")
    if error.status == RPCStatusCode.INVALID_ARGUMENT:
        return PerdureError(f"Temporal refused the request: {error.message}")
    return Unavailable(f"Temporal did not answer: {error.message}. Try `perdure doctor`.")
