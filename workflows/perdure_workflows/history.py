"""Turns Temporal's history of one execution into the events that its workflow saw."""

from collections.abc import Sequence
from typing import Any

from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.history.v1 import HistoryEvent
from temporalio.converter import DataConverter

from perdure_workflows import wire
from perdure_workflows.fold import Fold
from perdure_workflows.machine.events import (
    Answered,
    Event,
    Signaled,
    Started,
    Ticked,
    in_task_order,
)

_CLOSINGS = {
    "workflow_execution_completed": None,
    "workflow_execution_failed": "It failed in Temporal.",
    "workflow_execution_canceled": "Canceled through Temporal.",
    "workflow_execution_terminated": "Terminated through Temporal.",
    "workflow_execution_timed_out": "It ran past Temporal's execution timeout.",
}


class History:
    """An event counts once a workflow task that saw it has completed. Until then it is waiting."""

    def __init__(self, run_id: str, converter: DataConverter) -> None:
        self.fold = Fold(run_id)
        self.strategy = ""
        self.started_ms = 0
        self.length = 0
        self.successor: str | None = None
        self.closed = False
        self.closing: str | None = None
        """What Temporal says, should it have closed the execution over the machine's head."""
        self.task_failure: str | None = None
        self._converter = converter
        self._waiting: list[Event] = []
        self._in_task = 0
        self._task_ms = 0
        self._jobs: dict[int, int] = {}

    def waiting(self, at_ms: int, *, answers: bool = False) -> list[Event]:
        """The events that no worker has seen yet, in the order that one will see them.

        Commands go first, so their verdicts are already certain. What follows from an answer is
        not: a command that has yet to come would go before it.
        """
        events = [e for e in self._waiting if answers or isinstance(e, Started | Signaled)]
        return _ordered(events, at_ms)

    @property
    def settled(self) -> bool:
        return not self._waiting

    async def decode(self, event: HistoryEvent) -> Event | None:
        """What one of Temporal's events is to the machine. Answers get their job in `take`."""
        kind, attributes = _parts(event)
        match kind:
            case "workflow_execution_started":
                return wire.started(await self._decode(attributes.input))
            case "workflow_execution_signaled":
                return wire.signaled(attributes.signal_name, await self._decode(attributes.input))
            case "workflow_execution_cancel_requested":
                return wire.CANCEL_REQUEST
            case "activity_task_completed":
                return wire.answered(
                    0, next(iter(await self._decode(attributes.result)), Payload())
                )
            case "activity_task_failed" | "activity_task_timed_out":
                return wire.failed(0, await self._converter.decode_failure(attributes.failure))
            case "timer_fired":
                return Ticked()
        return None

    def take(self, event: HistoryEvent, content: Event | None) -> None:
        kind, attributes = _parts(event)
        self.length = max(self.length, event.event_id)
        if isinstance(content, Answered):
            content.job = self._jobs.pop(attributes.scheduled_event_id, 0)
        if content is not None:
            self._waiting.append(content)
        match kind:
            case "workflow_execution_started":
                self.strategy = attributes.workflow_type.name
                self.started_ms = event.event_time.ToMilliseconds()
            case "activity_task_scheduled" if attributes.activity_id.isdecimal():
                self._jobs[event.event_id] = int(attributes.activity_id)
            case "workflow_task_started":
                self._in_task = len(self._waiting)
                self._task_ms = event.event_time.ToMilliseconds()
            case "workflow_task_failed":
                self.task_failure = attributes.failure.message or None
            case "workflow_task_completed":
                seen, self._waiting = self._waiting[: self._in_task], self._waiting[self._in_task :]
                self.task_failure = None
                for each in _ordered(seen, self._task_ms):
                    self.fold.feed(each)
            case "workflow_execution_continued_as_new":
                self.successor = attributes.new_execution_run_id
            case _ if kind in _CLOSINGS:
                self.closed, self.closing = True, _CLOSINGS[kind]

    async def _decode(self, payloads: Payloads) -> Sequence[Payload]:
        codec = self._converter.payload_codec
        return await codec.decode(payloads.payloads) if codec else payloads.payloads


def _parts(event: HistoryEvent) -> tuple[str, Any]:
    field = event.WhichOneof("attributes") or ""
    return field.removesuffix("_event_attributes"), getattr(event, field, None)


def _ordered(events: list[Event], at_ms: int) -> list[Event]:
    """The SDK delivers a cancel request after the signals of the same task."""
    return in_task_order(sorted(events, key=lambda e: e is wire.CANCEL_REQUEST), at_ms=at_ms)
