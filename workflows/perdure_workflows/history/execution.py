"""Turns Temporal's history of one execution into the events that its workflow saw."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent
from temporalio.converter import DataConverter
from temporalio.exceptions import CancelledError

from perdure_protocol import calls, formats, wire
from perdure_protocol.events import (
    Early,
    Event,
    JobEnded,
    Notified,
    ReportedLate,
    Reset,
    Signaled,
    Started,
    Summary,
    TimerFired,
    in_task_order,
)
from perdure_protocol.results import Link
from perdure_workflows.history.audit import Activity, Audit
from perdure_workflows.history.decoding import Decoder
from perdure_workflows.history.fold import Fold

_RESET = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW
_CLOSINGS = {
    "workflow_execution_completed": None,
    "workflow_execution_failed": "It failed in Temporal.",
    "workflow_execution_canceled": "Canceled through Temporal.",
    "workflow_execution_terminated": "Terminated through Temporal.",
    "workflow_execution_timed_out": "It ran past Temporal's execution timeout.",
}


class _Upgrade(NamedTuple):
    format: int


class TaskFailure(NamedTuple):
    message: str
    worker: str


Content = Event | Activity | Summary | _Upgrade | None
"""What one of Temporal's events holds: an event for the machine, or what the workflow did."""


class History:
    """Folds one execution's history. Events wait until a workflow task that saw them completes."""

    def __init__(self, run_id: str, converter: DataConverter, namespace: str = "default") -> None:
        self.fold = Fold(run_id)
        self.strategy = ""
        """The task queue, which picks the graph whatever the workflow's type is."""
        self.started_ms = 0
        self.length = 0
        self.successor: str | None = None
        self.reset_from: str | None = None
        """The execution that was last reset to make this one."""
        self.paused = False
        """By Temporal's own pause, and not by `perdure pause`."""
        self.closed = False
        self.closed_ms = 0
        self.closing: str | None = None
        """The reason to report if Temporal closed the execution before the machine did."""
        self.task_failure: TaskFailure | None = None
        self.retrying = False
        """A workflow task is being retried. Its events only borrow their ids, so later events may
        come with no change in `length`."""
        self._decoder = Decoder(converter, namespace, run_id)
        self._waiting: list[Event] = []
        self._in_task = 0
        self._task_ms = 0
        self._jobs: dict[int, int] = {}
        self._calls: set[int] = set()
        """The ids of the events that scheduled someone else's activity."""
        self._audit = Audit(run_id)
        self._last_task: tuple[int, int, list[Event]] = 0, 0, []
        """The last task's completion event id, the fold's event count before it, and its events."""

    def copy(self) -> "History":
        """A history that can take more events, and leave this one as it is."""
        other = copy.copy(self)
        other.fold, other._waiting = self.fold.then(()), list(self._waiting)
        other._decoder, other._audit = self._decoder.copy(), self._audit.copy()
        other._jobs, other._calls = dict(self._jobs), set(self._calls)
        return other

    def waiting(self, at_ms: int, *, results: bool = False, upgrade: int = 0) -> list[Event]:
        """The events that no worker has seen yet, in the order in which a worker will see them.

        A command's verdict is certain, but a result's outcome is not: a later command would precede
        it.
        """
        events = [e for e in self._waiting if results or isinstance(e, Early)]
        return _ordered(events, at_ms, upgrade)

    def events_of(self, link: Link) -> list[Event]:
        """The part of this history that belongs to the segment."""
        unseen = self.waiting(link.unseen_ms, results=True) if link.unseen_ms else []
        return [*self.fold.events, *unseen][: link.events]

    @property
    def settled(self) -> bool:
        return not self._waiting

    async def decode(self, event: HistoryEvent) -> Content:
        """Decodes one event. A JobEnded has job number 0 until `take` fills it in."""
        return (await self.parser(event))()

    async def parser(self, event: HistoryEvent) -> Callable[[], Content]:
        """Runs the codec over one event, and returns the rest of `decode`, which does no I/O."""
        kind, attributes = _parts(event)
        self._decoder.note(event)
        decode = self._decoder.payloads
        match kind:
            case "workflow_execution_started":
                arguments = await decode(attributes.input.payloads)
                return lambda: wire.started(arguments)
            case "workflow_execution_signaled":
                arguments = await decode(attributes.input.payloads)
                return lambda: wire.signaled(attributes.signal_name, arguments)
            case "workflow_execution_cancel_requested":
                return lambda: wire.CANCEL_REQUEST
            case "activity_task_completed":
                result = await decode(attributes.result.payloads, attributes.scheduled_event_id)
                foreign = attributes.scheduled_event_id in self._calls
                ended = calls.completed if foreign else wire.job_ended
                return lambda: ended(0, next(iter(result), Payload()))
            case "activity_task_failed" | "activity_task_timed_out" | "activity_task_canceled":
                activity = attributes.scheduled_event_id
                failed = calls.failed if activity in self._calls else wire.failed
                if kind == "activity_task_canceled":
                    details = [] if attributes.started_event_id else [wire.NOT_STARTED]
                    return lambda: failed(0, CancelledError("Cancelled", *details))
                cause = await self._decoder.failure(attributes.failure, activity)
                return lambda: failed(0, cause)
            case "workflow_task_failed" if attributes.cause == _RESET:
                return Reset
            case "timer_fired":
                return TimerFired
            case "activity_task_scheduled" if attributes.activity_id.isdecimal():
                [job] = await decode(attributes.input.payloads, event.event_id)
                return lambda: Activity.of(attributes.activity_type.name, wire.decode(job))
            case "activity_task_scheduled" if attributes.activity_id.startswith(calls.PREFIX):
                self._calls.add(event.event_id)
                return lambda: Activity.call(attributes.activity_type.name)
            case "workflow_properties_modified" if wire.MEMO in attributes.upserted_memo.fields:
                [summary] = await decode([attributes.upserted_memo.fields[wire.MEMO]])
                return lambda: formats.read(Summary, wire.decode(summary), "The run")
            case "marker_recorded" if format := wire.upgrade_in(attributes):
                return lambda: _Upgrade(format)
        return lambda: None

    def take(self, event: HistoryEvent, content: Content) -> None:
        """Applies one event. Raises Unavailable if the machine disagrees with the history."""
        kind, attributes = _parts(event)
        self.length = max(self.length, event.event_id)
        match content:
            case Activity():
                self._jobs[event.event_id] = number = calls.job_number(attributes.activity_id)
                self._audit.scheduled(number, content)
            case Summary():
                self._audit.published(content.status)
            case _Upgrade():
                self._redo_task(content.format)
            case JobEnded():
                content.job = self._jobs.pop(attributes.scheduled_event_id, 0)
                self._waiting.append(content)
            case Started() | Reset() | Signaled() | ReportedLate() | Notified() | TimerFired():
                self._waiting.append(content)
        match kind:
            case "workflow_execution_started":
                self.strategy = attributes.task_queue.name or attributes.workflow_type.name
                self.started_ms = event.event_time.ToMilliseconds()
                self._waiting += [Reset()] if attributes.attempt > 1 else []
            case "workflow_execution_paused":
                self.paused = True
            # A pause that races a workflow task can be lost, and then the next task tells.
            case "workflow_execution_unpaused":
                self.paused = False
            case "workflow_task_scheduled":
                self.paused, self.retrying = False, self.retrying or attributes.attempt > 1
            case "workflow_task_started":
                self.verify()
                self._in_task = len(self._waiting)
                self._task_ms = event.event_time.ToMilliseconds()
            case "workflow_task_failed" if isinstance(content, Reset):
                self.reset_from = attributes.base_run_id
            case "workflow_task_failed":
                message = attributes.failure.message
                self.task_failure = TaskFailure(message, attributes.identity) if message else None
            case "workflow_task_completed":
                seen, self._waiting = self._waiting[: self._in_task], self._waiting[self._in_task :]
                self.task_failure, self.retrying = None, False
                self._last_task = event.event_id, len(self.fold.events), seen
                self._do_task()
            case "workflow_execution_continued_as_new":
                self.verify()
                self.successor = attributes.new_execution_run_id
            case _ if kind in _CLOSINGS:
                self.verify()
                self.closed, self.closing = True, _CLOSINGS[kind]
                self.closed_ms, self.paused = event.event_time.ToMilliseconds(), False

    def verify(self) -> None:
        """Audits the last workflow task. Call it only after reading all that task's events."""
        self._audit.finish()

    def _do_task(self, upgrade: int = 0) -> None:
        task, _, seen = self._last_task
        events = _ordered(seen, self._task_ms, upgrade)
        self._audit.expect(task, [output for event in events for output in self.fold.feed(event)])

    def _redo_task(self, upgrade: int) -> None:
        """Refolds the last task with the upgrade, whose marker follows that task in history."""
        _, before, _ = self._last_task
        self.fold = Fold(self.fold.machine.id, self.fold.events[:before])
        self._do_task(upgrade)


def _parts(event: HistoryEvent) -> tuple[str, Any]:
    field = event.WhichOneof("attributes") or ""
    return field.removesuffix("_event_attributes"), getattr(event, field, None)


def _ordered(events: list[Event], at_ms: int, upgrade: int) -> list[Event]:
    """Like `in_task_order`, but puts a cancel request after the signals, as the SDK does."""
    delivered = sorted(events, key=lambda event: event is wire.CANCEL_REQUEST)
    return in_task_order(delivered, at_ms=at_ms, upgrade=upgrade)
