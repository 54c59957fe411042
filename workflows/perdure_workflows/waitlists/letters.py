"""Signals a waitlist, and reads one from its history. Neither needs a worker."""

import uuid
from typing import Any, NamedTuple

from temporalio.api.common.v1 import Payload, WorkflowType
from temporalio.api.enums.v1 import PendingWorkflowTaskState
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import SignalWithStartWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.service import RPCError

from perdure_protocol import formats, stored_names
from perdure_protocol.waitlists import Enter, Letter, Signal, Waitlist
from perdure_workflows.temporal.payloads import decoded, encoded
from perdure_workflows.temporal.requests import (
    RunNotFound,
    describe,
    history_so_far,
    is_closed,
    keeps_failing,
    translated,
)
from perdure_workflows.waitlists import names, rules

FORMAT = 2
"""The oldest format that has the signals that this release sends."""
_STARTED = PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_STARTED


async def send(temporal: Client, waitlist: str, *signals: Signal) -> None:
    letter = Letter(format=FORMAT, signals=list(signals))
    request = SignalWithStartWorkflowExecutionRequest(
        namespace=temporal.namespace,
        workflow_id=waitlist,
        workflow_type=WorkflowType(name=stored_names.WAITLIST_TYPE),
        task_queue=TaskQueue(name=names.queue(names.strategy_of(waitlist))),
        input=await encoded(temporal, waitlist, Waitlist(format=FORMAT).to_json()),
        signal_name=stored_names.WAITLIST_SIGNAL,
        signal_input=await encoded(temporal, waitlist, letter.to_json()),
        identity=temporal.identity,
        request_id=str(uuid.uuid4()),
    )
    try:
        await temporal.workflow_service.signal_with_start_workflow_execution(request, retry=True)
    except RPCError as error:
        raise translated(error, "") from error


async def entering(temporal: Client, run_id: str, ticket: str, **more: Any) -> Enter:
    """A run's place goes by Temporal's time of its start, since callers' clocks differ."""
    info = (await describe(temporal, run_id)).workflow_execution_info
    started_ns = info.start_time.ToNanoseconds()
    return Enter(ticket=ticket, run=run_id, chain=info.first_run_id, started_ns=started_ns, **more)


class Reading(NamedTuple):
    waitlist: Waitlist
    complete: bool
    """False if signals may be missing: Temporal hides those that come during a workflow task."""


async def read(temporal: Client, id: str, now_ms: int) -> Reading:
    """A waitlist as it will be once a worker has taken the signals that it has by now."""
    history, complete = await _history(temporal, id)
    payloads, tasks, in_task = list[Payload](), list[tuple[int, int]](), (0, 0)
    for event in history:
        match event.WhichOneof("attributes"):
            case "workflow_execution_started_event_attributes":
                payloads += event.workflow_execution_started_event_attributes.input.payloads
            case "workflow_execution_signaled_event_attributes":
                signaled = event.workflow_execution_signaled_event_attributes
                if signaled.signal_name == stored_names.WAITLIST_SIGNAL:
                    payloads += signaled.input.payloads
            case "workflow_task_started_event_attributes":
                in_task = len(payloads), event.event_time.ToMilliseconds()
            case "workflow_task_completed_event_attributes":
                tasks.append(in_task)
    values = await decoded(temporal, id, payloads) or [{"format": FORMAT}]
    waitlist, done = formats.read(Waitlist, values[0], "The waitlist"), 1
    for end, at_ms in [*tasks, (len(values), now_ms)]:
        letters = (formats.read(Letter, each, "A waitlist's signal") for each in values[done:end])
        rules.advance(waitlist, (each for letter in letters for each in letter.signals), at_ms)
        done = end
    return Reading(waitlist, complete)


async def fails(temporal: Client, id: str) -> bool:
    try:
        return keeps_failing(await describe(temporal, id))
    except RunNotFound:
        return False


async def _history(temporal: Client, id: str) -> tuple[list[HistoryEvent], bool]:
    try:
        found = await describe(temporal, id)
        if is_closed(info := found.workflow_execution_info):
            return [], True
        complete = found.pending_workflow_task.state != _STARTED
        return await history_so_far(temporal, id, info.execution.run_id), complete
    except RunNotFound:
        return [], True
