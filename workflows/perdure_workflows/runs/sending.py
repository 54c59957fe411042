"""Sends a command or a start to Temporal, and waits for a command's verdict."""

import asyncio
import uuid
from datetime import timedelta
from typing import Any

from temporalio.api.common.v1 import Memo, Payloads, Priority, WorkflowExecution, WorkflowType
from temporalio.api.enums.v1 import WorkflowIdReusePolicy
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    SignalWithStartWorkflowExecutionRequest,
    SignalWorkflowExecutionRequest,
    StartWorkflowExecutionRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure_protocol import wire
from perdure_protocol.commands import addressed, parse
from perdure_protocol.errors import InvalidValue
from perdure_protocol.events import Opening, Signaled, Summary
from perdure_protocol.formats import FORMAT
from perdure_protocol.records import Json
from perdure_protocol.run import Verdict
from perdure_protocol.statuses import paused_in_temporal
from perdure_protocol.stored_names import CLAIM_HOLDER, CLAIM_QUEUE, CLAIM_TYPE
from perdure_protocol.unicode_text import check_text
from perdure_workflows.machine.turn import PENDING, refused
from perdure_workflows.runs.reading import Reader, RunView
from perdure_workflows.temporal.payloads import encoded
from perdure_workflows.temporal.requests import translated
from perdure_workflows.temporal.visibility import workers

_SHOW_SECONDS = 30  # A signal stays hidden for 10 s while a dead worker holds a workflow task.
_NOTICE_SECONDS = 6
_SETTLE_SECONDS = 30


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def body_of(id: str | None = None, **fields: Json) -> dict[str, Json]:
    """A command's body: the fields that are not None, with the given id or a new one."""
    return {"id": id or new_id()} | {k: v for k, v in fields.items() if v is not None}


def check_command(name: str, body: dict[str, Json]) -> None:
    """Raises InvalidValue if any run would refuse the command as malformed."""
    for field, value in body.items():
        check_text(value, f"The command's '{field}'")
    parse(Signaled(name=name, body=body), FORMAT)


def foresee(view: RunView, name: str, body: dict[str, Json]) -> Verdict:
    """The verdict that a command would get if it arrived now."""
    run_id = view.journal.run_id
    if view.journal.history.closed and not view.run.closed:
        return refused(f"Run {run_id} is closed. {view.journal.history.closing}")
    try:
        for field, value in body.items():
            check_text(value, f"The command's '{field}'")
        payload = wire.encode(addressed(body, view.run.format)).payload
    except InvalidValue as error:
        return refused(str(error))
    except ValueError as error:
        return refused(f"The command cannot be written as JSON: {error}.")
    signal = wire.signaled(name, [payload]).model_copy(update={"at_ms": view.at_ms})
    verdicts = view.fold.then([signal]).run.verdicts
    return verdicts.get(body["id"]) or refused("A command's id has 1 to 256 characters.")


async def deliver(
    temporal: Client, reader: Reader, view: RunView, name: str, body: dict[str, Json]
) -> Verdict:
    """Sends a command, unless it is sure to be refused or has been sent before."""
    run_id, foreseen = view.journal.run_id, foresee(view, name, body)
    if foreseen.outcome == "refused":
        paused = name == "resume" and view.journal.history.paused
        return refused(paused_in_temporal(run_id)) if paused else foreseen
    sent = body["id"] in view.run.verdicts
    if not (sent or await signal(temporal, run_id, name, addressed(body, view.run.format))):
        late = foresee(await reader.view(), name, body)
        return late if late.outcome == "refused" else refused(f"Run {run_id} had just closed.")
    return await verdict_of(temporal, reader, view, body["id"])


async def signal(temporal: Client, run_id: str, name: str, body: Json) -> bool:
    """Returns False if the run is not open."""
    request = SignalWorkflowExecutionRequest(
        namespace=temporal.namespace,
        workflow_execution=WorkflowExecution(workflow_id=run_id),
        signal_name=name,
        input=await encoded(temporal, run_id, body, large=name == wire.LATE),
        identity=temporal.identity,
        request_id=str(uuid.uuid4()),
    )
    try:
        await temporal.workflow_service.signal_workflow_execution(request, retry=True)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise translated(error, run_id) from error
        return False
    return True


async def verdict_of(temporal: Client, reader: Reader, view: RunView, command: str) -> Verdict:
    """Waits until a command appears in history, then for its verdict if a worker is available."""
    clock, stage = asyncio.get_running_loop().time, "sent"
    try:
        async with asyncio.timeout(_SHOW_SECONDS) as limit:
            while (verdict := view.verdict(command)) is None or verdict.outcome == "pending":
                history = view.journal.history
                if history.closed:
                    return refused(f"Run {view.journal.run_id} closed before it could answer.")
                if command in history.fold.run.verdicts and stage != "seen":
                    stage = "seen"
                    limit.reschedule(clock() + _SETTLE_SECONDS)
                elif verdict is not None and stage == "sent":
                    if history.paused or not await workers(temporal, history.strategy):
                        return verdict
                    stage = "shown"
                    limit.reschedule(clock() + _NOTICE_SECONDS)
                view = await reader.next()
    except TimeoutError:
        return PENDING
    return verdict


async def start(
    temporal: Client,
    strategy: str,
    run_id: str,
    input: Json,
    opening: Opening,
    priority: Priority | None = None,
    *,
    after: str | None = None,
    memo: dict[str, Json] | None = None,
    message: Json = None,
) -> bool:
    """Returns False if the id is taken. `after` is the closed execution that this one reopens.

    `message` is the body of a `send`, which goes to the run whether or not it is new.
    """
    if opening.run is not None and opening.run.rollback is not None:
        check_text(opening.run.rollback.to_json(), "The rollback")
    request = await start_request(temporal, strategy, run_id, input, opening, priority)
    for key, value in (memo or {}).items():
        request.memo.fields[key].CopyFrom((await encoded(temporal, run_id, value)).payloads[0])
    if message is not None:
        return await _send_start_with(temporal, request, message)
    if after is None:
        request.request_eager_execution = True  # Heeded only if a worker shares this connection.
        return await _send_start(temporal, request)
    from perdure_workflows.runs import erasing  # Lazy, for a quick start.

    # The server deduplicates starts by request id, so only one of two racing rollbacks wins.
    request.request_id = str(uuid.uuid5(uuid.NAMESPACE_OID, after))
    request.workflow_id_reuse_policy = _REUSE.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE
    if started := await _send_start(temporal, request):
        await erasing.confirm_source(temporal, None, run_id, run_id, after)
    return started


async def start_request(
    temporal: Client,
    strategy: str,
    run_id: str,
    input: Json,
    opening: Opening,
    priority: Priority | None = None,
) -> StartWorkflowExecutionRequest:
    """Its memo has a first summary, so that the run is listed before a worker takes it."""
    subject = (opening.run or opening).subject
    labels = (opening.run or opening).labels
    summary = Summary(status="working", subject=subject, format=opening.format, labels=labels)
    memo = await encoded(temporal, run_id, summary.to_json())
    request = _start_request(temporal, strategy, run_id, memo)
    request.input.CopyFrom(await encoded(temporal, run_id, input, opening.to_json(), large=True))
    if priority is not None:
        request.priority.CopyFrom(priority)
    return request


async def claim(temporal: Client, name: str, holder: str) -> bool:
    """Reserves a name until Temporal's retention ends, with a workflow that does nothing."""
    memo = await encoded(temporal, name, holder)
    request = _start_request(temporal, CLAIM_TYPE, name, memo, CLAIM_HOLDER)
    request.task_queue.name = CLAIM_QUEUE
    request.workflow_execution_timeout.FromTimedelta(timedelta(seconds=1))
    return await _send_start(temporal, request)


_REUSE = WorkflowIdReusePolicy


def _start_request(
    temporal: Client, kind: str, workflow_id: str, memo: Payloads, key: str = wire.MEMO
) -> StartWorkflowExecutionRequest:
    return StartWorkflowExecutionRequest(
        namespace=temporal.namespace,
        workflow_id=workflow_id,
        workflow_type=WorkflowType(name=kind),
        task_queue=TaskQueue(name=kind),
        identity=temporal.identity,
        request_id=str(uuid.uuid4()),
        workflow_id_reuse_policy=_REUSE.WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE,
        memo=Memo(fields={key: memo.payloads[0]}),
    )


async def _send_start(temporal: Client, request: StartWorkflowExecutionRequest) -> bool:
    try:
        await temporal.workflow_service.start_workflow_execution(request, retry=True)
    except RPCError as error:
        if error.status == RPCStatusCode.ALREADY_EXISTS:
            return False
        raise translated(error, request.workflow_id) from error
    return True


async def _send_start_with(
    temporal: Client, start: StartWorkflowExecutionRequest, message: Json
) -> bool:
    given: dict[str, Any] = {field.name: value for field, value in start.ListFields()}
    request = SignalWithStartWorkflowExecutionRequest(
        **given,
        signal_name="send",
        signal_input=await encoded(temporal, start.workflow_id, message),
    )
    try:
        call = temporal.workflow_service.signal_with_start_workflow_execution
        return (await call(request, retry=True)).started
    except RPCError as error:
        if error.status == RPCStatusCode.ALREADY_EXISTS:
            return False
        raise translated(error, start.workflow_id) from error
