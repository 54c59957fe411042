"""Keeps a small record in Temporal for a time, as a workflow whose start is put off until then.

No worker ever runs it. Its id makes it unique, its memo can be listed, and it can be deleted.
"""

import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Literal, NamedTuple

from temporalio.api.common.v1 import Memo, WorkflowExecution, WorkflowType
from temporalio.api.enums.v1 import (
    WorkflowExecutionStatus,
    WorkflowIdConflictPolicy,
    WorkflowIdReusePolicy,
)
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    StartWorkflowExecutionRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure_protocol.records import Json
from perdure_protocol.stored_names import CLAIM_QUEUE, RECORD_MEMO
from perdure_workflows.temporal.payloads import decoded, encoded
from perdure_workflows.temporal.requests import (
    RunNotFound,
    describe,
    history_so_far,
    is_closed,
    translated,
)
from perdure_workflows.temporal.visibility import memo_value

_REPLACE = WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING
_TIMED_OUT = WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_TIMED_OUT


class Record(NamedTuple):
    execution: WorkflowExecution
    status: Literal["open", "expired", "removed"]
    memo: Json


async def put(
    temporal: Client,
    kind: str,
    id: str,
    memo: Json,
    keep: timedelta,
    body: Json = None,
    *,
    replace: bool = False,
) -> bool:
    """Returns False if there is an open record of that id, and it is not to be replaced."""
    request = StartWorkflowExecutionRequest(
        namespace=temporal.namespace,
        workflow_id=id,
        workflow_type=WorkflowType(name=kind),
        task_queue=TaskQueue(name=CLAIM_QUEUE),
        input=await encoded(temporal, id, body),
        memo=Memo(fields={RECORD_MEMO: (await encoded(temporal, id, memo)).payloads[0]}),
        identity=temporal.identity,
        request_id=str(uuid.uuid4()),
        workflow_id_reuse_policy=WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE,
    )
    if replace:
        request.workflow_id_conflict_policy = _REPLACE
    request.workflow_start_delay.FromTimedelta(keep)
    request.workflow_execution_timeout.FromTimedelta(timedelta(seconds=1))
    try:
        await temporal.workflow_service.start_workflow_execution(request, retry=True)
    except RPCError as error:
        if error.status == RPCStatusCode.ALREADY_EXISTS:
            return False
        raise translated(error, "") from error
    return True


async def get(temporal: Client, id: str) -> Record | None:
    try:
        return await listed(temporal, (await describe(temporal, id)).workflow_execution_info)
    except RunNotFound:
        return None


async def listed(temporal: Client, info: WorkflowExecutionInfo) -> Record:
    memo = await memo_value(temporal, info, RECORD_MEMO)
    if not is_closed(info):
        return Record(info.execution, "open", memo)
    return Record(info.execution, "expired" if info.status == _TIMED_OUT else "removed", memo)


async def body_of(temporal: Client, record: Record) -> Json:
    """Raises RunNotFound if it has been deleted meanwhile."""
    id = record.execution.workflow_id
    first, *_ = await history_so_far(temporal, id, record.execution.run_id)
    payloads = first.workflow_execution_started_event_attributes.input.payloads
    return (await decoded(temporal, id, payloads))[0]


async def remove(temporal: Client, execution: WorkflowExecution) -> None:
    """An open record is closed at once. Temporal deletes it a little later."""
    request = DeleteWorkflowExecutionRequest(
        namespace=temporal.namespace, workflow_execution=execution
    )
    with suppress(RunNotFound):
        try:
            await temporal.workflow_service.delete_workflow_execution(request, retry=True)
        except RPCError as error:
            raise translated(error, execution.workflow_id) from error
