"""Simulates one Temporal execution in memory: drives the machine, and writes a real history."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter
from temporalio.exceptions import CancelledError, TimeoutError, TimeoutType

from perdure.testing.histories import Workflow
from perdure_protocol import calls, events, wire
from perdure_protocol.events import Event, Opening, Summary
from perdure_protocol.jobs import Call, CallEffect, Job, RunEffect, Undo
from perdure_protocol.results import Report
from perdure_protocol.run import Run
from perdure_workflows.machine.core import Machine
from perdure_workflows.machine.outputs import (
    Abandon,
    Continue,
    Output,
    Publish,
    Recall,
    Schedule,
    SetTimer,
)

Watcher = Callable[[Event, list[Output], Run], None]
_FAILURES = DataConverter.default.failure_converter
_PAYLOADS = DataConverter.default.payload_converter


@dataclass(eq=False)
class Activity:
    execution: "Execution"
    job: Job
    scheduled: int
    """The id of the event that scheduled it."""
    mark: str | Report | None = None
    tries: int = 0
    dormant: bool = False
    """The job is parked, and a retry is useless until something outside the run changes."""

    @property
    def acts(self) -> bool:
        """Whether the job is an effect or undo, which can crash between its fence and call."""
        return isinstance(self.job.task, RunEffect | Undo | CallEffect)

    @property
    def wanted(self) -> bool:
        return self.execution.activities.get(self.job.number) is self


class Execution(Workflow):
    def __init__(
        self,
        id: str,
        run_id: str,
        strategy: str,
        arguments: Sequence[Payload],
        clock: Callable[[], int],
    ) -> None:
        super().__init__(id, run_id, strategy, arguments, clock)
        self.run_id, self.strategy = run_id, strategy
        self.machine = Machine(run_id)
        started = wire.started(arguments)
        self.arrived: list[Event] = [started]
        self.format = started.opening.format
        """The newest format that the execution began in, or was asked to upgrade to."""
        self.activities: dict[int, Activity] = {}
        labels = (started.opening.run or started.opening).labels
        self.summary = Summary(status="working", format=self.format, labels=labels)
        self.on_interrupt: Callable[[], None] | None = None

    def signal(self, name: str, arguments: Sequence[Payload]) -> None:
        super().signal(name, arguments)
        self.arrived.append(signal := wire.signaled(name, arguments))
        body = signal.body if isinstance(signal, events.Signaled) else None
        if self.on_interrupt and isinstance(body, dict) and body.get("interrupt"):
            self.on_interrupt()

    def complete(self, activity: Activity, report: Report) -> None:
        if activity.wanted:
            payload = wire.encode(report.to_json()).payload  # If this fails, it can still time out.
            del self.activities[activity.job.number]
            self._write(
                "activity_task_completed",
                scheduled_event_id=activity.scheduled,
                result={"payloads": [payload]},
            )
            self.arrived.append(wire.job_ended(activity.job.number, payload))

    def end_call(self, activity: Activity, result: object, error: Exception | None) -> None:
        """Ends the call of someone else's activity."""
        if error is not None:
            self._fail(activity, "activity_task_failed", error)
        elif activity.wanted:
            payload = wire.encode(result).payload
            del self.activities[activity.job.number]
            self._write(
                "activity_task_completed",
                scheduled_event_id=activity.scheduled,
                result={"payloads": [payload]},
            )
            self.arrived.append(calls.completed(activity.job.number, payload))

    def time_out(self, activity: Activity) -> None:
        """Simulates a heartbeat timeout. For a parked job, Temporal retries and writes nothing."""
        if activity.job.parked is None:
            marks = wire.heartbeat(activity.mark)
            error = TimeoutError("", type=TimeoutType.HEARTBEAT, last_heartbeat_details=marks)
            self._fail(activity, "activity_task_timed_out", error)

    def _fail(self, activity: Activity, kind: str, error: Exception) -> None:
        if activity.wanted:
            del self.activities[activity.job.number]
            event = self._write(kind, scheduled_event_id=activity.scheduled)
            failure = getattr(event, f"{kind}_event_attributes").failure
            _FAILURES.to_failure(error, _PAYLOADS, failure)
            failed = calls.failed if isinstance(activity.job.task, Call) else wire.failed
            cause = _FAILURES.from_failure(failure, _PAYLOADS)  # As the fold will read it.
            self.arrived.append(failed(activity.job.number, cause))

    def _recall(self, activity: Activity | None) -> None:
        """A job that a worker has taken meanwhile goes on."""
        if activity is not None and not activity.tries:
            del self.activities[activity.job.number]
            self._write("activity_task_canceled", scheduled_event_id=activity.scheduled)
            recalled = CancelledError("", wire.NOT_STARTED)
            self.arrived.append(wire.failed(activity.job.number, recalled))

    def fire_timers(self) -> None:
        while self.timers and min(self.timers) <= self._clock():
            self.timers.remove(min(self.timers))
            self._write("timer_fired", timer_id="")
            self.arrived.append(events.TimerFired())

    def work(self, writes: int, watch: Watcher | None) -> Opening | None:
        """Runs one workflow task in format `writes`. Returns the opening if it continues as new."""
        batch, self.arrived, following = self.arrived, [], None
        self._write_task()
        upgrade = self._upgrade(writes)
        for event in events.in_task_order(batch, at_ms=self._clock(), upgrade=upgrade):
            outputs = self.machine.handle(event)
            if watch is not None:
                watch(event, outputs, self.machine.run)
            for output in outputs:
                match output:
                    case Schedule():
                        self._schedule(output.data)
                    case Abandon():
                        self.activities.pop(output.job, None)
                    case Recall():
                        self._recall(self.activities.get(output.job))
                    case SetTimer():
                        self.timers.append(self._clock() + output.delay_ms)
                    case Publish():
                        self._publish(output.summary)
                    case Continue():
                        following = output.opening
        if self.machine.run.closed:
            self.close("workflow_execution_completed")
        return following

    def close(self, kind: str, **attributes: Any) -> None:
        self.activities = {}
        super().close(kind, **attributes)

    def _upgrade(self, writes: int) -> int:
        if writes <= self.format:
            return 0
        self.format = writes
        patch = wire.encode({"id": wire.upgrade_patch(writes, len(self.history))}).payload
        self._write("marker_recorded", details={"patch-data": {"payloads": [patch]}})
        return writes

    def _schedule(self, data: bytes) -> None:
        job = Job.model_validate_json(data)
        event = self._write(
            "activity_task_scheduled",
            activity_id=calls.activity_id(job),
            activity_type={"name": job.name},
            input={"payloads": [wire.wrap(data, None).payload]},
        )
        self.activities[job.number] = Activity(self, job, event.event_id)

    def _publish(self, summary: Summary) -> None:
        self.summary = summary
        memo = {wire.MEMO: wire.encode(summary.to_json()).payload}
        self._write("workflow_properties_modified", upserted_memo={"fields": memo})
