"""Turns a run's events into spans and metrics: its root span, its waits and its lost workers.

An observer runs beside the machine in the workflow. It follows every event to know what is open,
but reports none during replay. It does no I/O: its reports are functions that the worker calls.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from opentelemetry.metrics import Counter
from temporalio import workflow

from perdure_protocol import events
from perdure_protocol.decisions import Request
from perdure_protocol.jobs import Call, Job, LookAtChild
from perdure_protocol.position import Location
from perdure_protocol.results import Called
from perdure_protocol.run import Entry, Run
from perdure_worker.telemetry import ids
from perdure_worker.telemetry.instruments import Instruments
from perdure_worker.telemetry.spans import (
    Attributes,
    Spans,
    has_span,
    job_attributes,
    job_name,
    present,
)
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.machine.outputs import Abandon, Output, Publish, Schedule

logger = logging.getLogger("perdure.telemetry")

Note = Callable[[], None]


@dataclass(frozen=True)
class LastTask:
    """A workflow task that tries to close its execution. A racing signal makes it fail."""

    run_id: str
    execution: str
    started_event: int


class RunObserver:
    def __init__(
        self,
        spans: Spans,
        instruments: Instruments,
        deliver: Callable[[list[Note], LastTask | None], None],
    ) -> None:
        self._spans, self._instruments, self._deliver = spans, instruments, deliver
        self._info = workflow.info()
        self._labels = {"perdure.strategy": self._info.workflow_type}
        self._run = Run()
        self._jobs: dict[int, Job] = {}
        self._requests: dict[str, tuple[Location, Request]] = {}
        self._blocked = False
        self._notes: list[Note] = []

    def saw(self, event: events.Event, outputs: Sequence[Output], run: Run) -> None:
        self._run = run
        try:
            self._follow(event, outputs)
        except Exception:  # No fault in telemetry may hold up a run.
            logger.exception("Run %s: its telemetry is incomplete", self._info.workflow_id)

    def task_ends(self, *, last: bool) -> None:
        notes, self._notes = self._notes, []
        if notes and not workflow.unsafe.is_replaying():
            info = workflow.info()
            task = LastTask(info.workflow_id, info.run_id, info.get_current_history_length())
            self._deliver(notes, task if last else None)

    def _follow(self, event: events.Event, outputs: Sequence[Output]) -> None:
        continues = isinstance(event, events.Started) and event.opening.run is not None
        job = self._answered(event) if isinstance(event, events.JobEnded) else None
        # What a parent learns of its child's usage, the child has counted already.
        spends = not (job and isinstance(job.task, LookAtChild))
        for output in outputs:
            match output:
                case Schedule():
                    self._jobs[output.job.number] = output.job
                case Abandon():
                    self._jobs.pop(output.job, None)
                case Publish(summary=summary):
                    was, self._blocked = self._blocked, summary.status == "blocked"
                    if self._blocked and not was and not continues:
                        self._count(self._instruments.blocked)
                case Entry() if not _is_carried(output, event):
                    self._logged(output if spends else output.model_copy(update={"usage": None}))
        self._follow_requests(event.at_ms)

    def _answered(self, event: events.JobEnded) -> Job | None:
        """Writes the span that a dead worker never ended, so that its children have a parent."""
        job = self._jobs.pop(event.job, None)
        if job and event.lost and has_span(job):
            self._count(self._instruments.lost, {"perdure.node": job.place and job.place.node})
            key, times = (self._info.run_id, job.number), (job.now_ms, event.at_ms)
            self._span(job_name(job), key, times, job_attributes(job), ("WorkerLost", None))
        elif job and isinstance(event.report.result, Called):
            self._called(job, event.report.result, event.at_ms)
        return job

    def _called(self, job: Job, result: Called, now_ms: int) -> None:
        """No worker of Perdure's sees someone else's activity. Its time in the queue counts too."""
        assert isinstance(job.task, Call) and job.place is not None
        error = (fault.type, fault.message) if (fault := result.end.error) else None
        attributes = {**job_attributes(job), "perdure.activity": job.task.activity.name}
        key = (self._info.run_id, job.number)
        self._span(job_name(job), key, (job.now_ms, now_ms), attributes, error)
        labels = present({"perdure.node": job.place.node, "error.type": error and error[0]})
        record, seconds = self._instruments.try_duration.record, (now_ms - job.now_ms) / 1000
        self._notes.append(partial(record, seconds, self._labels | labels))

    def _logged(self, entry: Entry) -> None:
        instruments, node = self._instruments, {"perdure.node": entry.node}
        if usage := entry.usage:
            for kind, count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
                self._count(instruments.tokens, node | {"gen_ai.token.type": kind}, count)
            self._count(instruments.cost, node, usage.cost)
        match entry.kind:
            case "start":
                self._count(instruments.started)
            case "step":
                for name in (entry.node, *entry.also):
                    self._count(instruments.steps, {"perdure.node": name})
            case "migration":
                self._count(instruments.migrations, {"perdure.version": self._run.graph.version})
                self._moment("migrated", entry)
            case "rollback":
                self._count(instruments.rollbacks)
                self._moment("rolled back", entry)
            case "blocked" if self._run.uid:
                self._moment("blocked", entry, ("Blocked", entry.detail))
            case "end":
                self._ended(entry)

    def _moment(self, name: str, entry: Entry, error: tuple[str, str | None] | None = None) -> None:
        key = (name, self._info.run_id, self._run.segment.events, entry.path)
        attributes = {"perdure.node": entry.node, "perdure.path": entry.path}
        self._span(name, key, (entry.at_ms, entry.at_ms), attributes, error)

    def _ended(self, entry: Entry) -> None:
        run = self._run
        assert run.ending is not None
        status = {"perdure.status": run.ending.status}
        self._count(self._instruments.closed, status)
        attributes = status | {
            "perdure.parent.id": run.parent and run.parent.id,
            "perdure.steps": run.step,
            "perdure.usage.input_tokens": run.usage.input_tokens,
            "perdure.usage.output_tokens": run.usage.output_tokens,
            "perdure.usage.cached_tokens": run.usage.cached_tokens,
            "perdure.usage.reasoning_tokens": run.usage.reasoning_tokens,
            "perdure.usage.cost": run.usage.cost,
        }
        error = ("RunFailed", entry.detail) if run.ending.status == "failed" else None
        # A run that a rollback reopened already has a root span.
        verb, key = ("reopen", (self._info.run_id,)) if run.reopened else ("run", ())
        times = (run.opened_ms, entry.at_ms)
        self._span(f"{verb} {self._info.workflow_type}", key, times, attributes, error)

    def _follow_requests(self, now_ms: int) -> None:
        before = self._requests
        self._requests = {request.id: (loc, request) for loc, request in open_requests(self._run)}
        for loc, request in (before[gone] for gone in before.keys() - self._requests.keys()):
            past = self._run.past.get(request.id)
            decision = past.decision if past else None
            # A decision is timed by its client's clock, and a worker may see it much later.
            end_ms = min(max(decision.at_ms, request.opened_ms), now_ms) if decision else now_ms
            labels = {
                "perdure.node": loc.visit.node,
                "perdure.approval.outcome": decision.outcome if decision else "withdrawn",
            }
            waited = (end_ms - request.opened_ms) / 1000
            record = self._instruments.approval_wait.record
            self._notes.append(partial(record, waited, self._labels | labels))
            attributes = labels | {"perdure.path": loc.path, "perdure.approval.id": request.id}
            times = (request.opened_ms, end_ms)
            self._span(f"approval {loc.visit.node}", (request.id,), times, attributes)

    def _count(self, counter: Counter, labels: Attributes | None = None, amount: float = 1) -> None:
        if amount:
            self._notes.append(partial(counter.add, amount, self._labels | present(labels or {})))

    def _span(
        self,
        name: str,
        key: tuple[object, ...],
        times_ms: tuple[int, int],
        attributes: Attributes,
        error: tuple[str, str | None] | None = None,
    ) -> None:
        run, run_id, spans = self._run, self._info.workflow_id, self._spans
        # A run whose input was refused never got a uid.
        trace_id = ids.trace_id(run_id, run.uid or self._info.run_id)
        version = run.manifest and run.manifest.version
        whole = {**self._labels, "perdure.run.id": run_id, "perdure.version": version, **attributes}

        def note() -> None:
            span_id = ids.span_id(trace_id, *key)
            span = spans.start(
                name, whole, trace_id=trace_id, span_id=span_id, start_ms=times_ms[0]
            )
            if error:
                spans.fail(span, *error)
            span.end(times_ms[1] * 1_000_000)

        self._notes.append(note)


def _is_carried(entry: Entry, event: events.Event) -> bool:
    """Whether the previous segment already reported the entry. A fork's start entry is new."""
    if not isinstance(event, events.Started) or entry.kind == "start":
        return False
    return any(entry is carried for carried in event.opening.log)
