"""Signals a waitlist, and reads one from its history. Neither needs a worker."""

import uuid
from typing import NamedTuple

from temporalio.api.common.v1 import WorkflowType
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


async def entering(temporal: Client, run_id: str, ticket: str, *, exclusive: bool) -> Enter:
    """A run's place goes by Temporal's time of its start, since callers' clocks differ."""
    started = (await describe(temporal, run_id)).workflow_execution_info.start_time.ToNanoseconds()
    return Enter(ticket=ticket, run=run_id, started_ns=started, exclusive=exclusive)


class Reading(NamedTuple):
    waitlist: Waitlist
    whole: bool
    """False if signals may be missing: Temporal hides those that come during a workflow task."""


async def read(temporal: Client, id: str, now_ms: int) -> Waitlist:
    return (await reading(temporal, id, now_ms)).waitlist


async def reading(temporal: Client, id: str, now_ms: int) -> Reading:
    """A waitlist as it will be once a worker has taken the signals that it has by now."""
    waitlist, signals, in_task, task_ms = Waitlist(format=FORMAT), list[Signal](), 0, 0
    history, whole = await _history(temporal, id)
    for event in history:
        match event.WhichOneof("attributes"):
            case "workflow_execution_started_event_attributes":
                payloads = event.workflow_execution_started_event_attributes.input.payloads
                [opening] = await decoded(temporal, id, payloads)
                waitlist = formats.read(Waitlist, opening, "The waitlist")
            case "workflow_execution_signaled_event_attributes":
                signaled = event.workflow_execution_signaled_event_attributes
                if signaled.signal_name == stored_names.WAITLIST_SIGNAL:
                    [letter] = await decoded(temporal, id, signaled.input.payloads)
                    signals += formats.read(Letter, letter, "A signal to the waitlist").signals
            case "workflow_task_started_event_attributes":
                in_task, task_ms = len(signals), event.event_time.ToMilliseconds()
            case "workflow_task_completed_event_attributes":
                rules.advance(waitlist, signals[:in_task], task_ms)
                del signals[:in_task]
    rules.advance(waitlist, signals, now_ms)
    return Reading(waitlist, whole)


async def _history(temporal: Client, id: str) -> tuple[list[HistoryEvent], bool]:
    try:
        found = await describe(temporal, id)
        if is_closed(info := found.workflow_execution_info):
            return [], True
        whole = found.pending_workflow_task.state != _STARTED
        return await history_so_far(temporal, id, info.execution.run_id), whole
    except RunNotFound:
        return [], True
