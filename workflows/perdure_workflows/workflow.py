"""The Temporal workflow: it feeds events to the machine, and carries out what comes back.

No user code runs here, so one class serves every strategy and no deploy can break a replay.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, Protocol, cast

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue, RetryPolicy, SearchAttributeUpdate, VersioningBehavior
from temporalio.exceptions import ApplicationError
from temporalio.worker import (
    Interceptor,
    StartActivityInput,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from perdure_protocol import calls, events, wire
from perdure_protocol.events import Event, Summary
from perdure_protocol.format1_rules import Rule
from perdure_protocol.formats import FORMAT
from perdure_protocol.jobs import Call, Job
from perdure_protocol.records import Json
from perdure_protocol.run import Run
from perdure_protocol.supersteps import without_plan
from perdure_workflows import resets
from perdure_workflows.machine.core import Machine
from perdure_workflows.machine.outputs import (
    Abandon,
    Close,
    Continue,
    Output,
    Publish,
    Recall,
    Schedule,
    SetTimer,
)

# The machine records every retry itself, since history keeps only an activity's last failure.
_ONCE = RetryPolicy(maximum_attempts=1)
_UNTIL_SERVED = RetryPolicy(
    initial_interval=timedelta(seconds=0.5),
    backoff_coefficient=1.3,
    maximum_interval=timedelta(seconds=15),
)
# A node's timeout is the worker's to enforce, and heartbeats tell when the worker is gone.
_NO_DEADLINE = timedelta(days=3650)
# A job that is recalled from its queue ends only once the server says that no worker had it.
_AT_ONCE = workflow.ActivityCancellationType.TRY_CANCEL
_BY_THE_SERVER = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED


class WorkflowObserver(Protocol):
    """Observes the workflow for telemetry, also in replay. It must not change or raise anything."""

    def saw(self, event: Event, outputs: Sequence[Output], run: Run) -> None: ...

    def task_ends(self, *, last: bool) -> None: ...


class RunWorkflow(resets.NoticesResets):
    """The workflow's logic. `workflow_class` makes the subclass that a worker registers."""

    heartbeat_timeout: timedelta
    writes: "staticmethod[[], int]"
    searchable: "staticmethod[[], bool]"
    label_terms: "staticmethod[[Mapping[str, str]], list[str] | None]"
    new_observer: "staticmethod[[], WorkflowObserver | None]"

    def __init__(self) -> None:
        self.machine = Machine(workflow.info().workflow_id)
        self.arrived: list[Callable[[], Event]] = []
        """Decoded in `drive`, where an error fails the task. In a callback it would be lost."""
        self.task = self.format = 0
        self.activities: dict[int, workflow.ActivityHandle[Any]] = {}
        self.summary: Summary | None = None
        self.final: dict[str, Json] = {}
        self.indexed = False
        """Whether it writes the search attributes, though the run began without them."""
        self.eager = True
        self.observer = self.new_observer()

    @workflow.signal(dynamic=True)
    def signal(self, name: str, arguments: Sequence[RawValue]) -> None:
        read = partial(wire.signaled, name, [each.payload for each in arguments])
        self.arrived.append(events.Reset if name == resets.SIGNAL else read)

    async def drive(self, arguments: Sequence[RawValue]) -> RawValue:
        started = wire.started([each.payload for each in arguments])
        self.format = max(1, started.opening.format)
        inherited = workflow.info().typed_search_attributes.get(wire.STATUS) is not None
        self.indexed = inherited and Rule.LATE_INDEXING.applies(started.opening)
        self.arrived.append(lambda: started)
        if workflow.info().attempt > 1:  # A retry policy has started the run afresh.
            self.arrived.append(events.Reset)
        while True:
            try:
                await workflow.wait_condition(lambda: bool(self.arrived))
            except asyncio.CancelledError:
                self.arrived.append(lambda: wire.CANCEL_REQUEST)
                continue
            batch, self.arrived = [read() for read in self.arrived], []
            last, now_ms = None, workflow.time_ns() // 1_000_000
            task = workflow.info().get_current_history_length()
            new_task, self.task = task != self.task, task
            upgrade = self.upgrade() if new_task else 0
            for event in events.in_task_order(batch, at_ms=now_ms, upgrade=upgrade):
                if isinstance(event, events.JobEnded):
                    self.activities.pop(event.job, None)
                    self.final = event.report.final
                outputs = self.machine.handle(event)
                if self.observer:
                    self.observer.saw(event, outputs, self.machine.run)
                for output in outputs:
                    self.carry_out(output)
                    last = output if isinstance(output, Continue | Close) else last
            if new_task and not isinstance(last, Continue):
                self.index_late()
            if self.observer:
                self.observer.task_ends(last=last is not None)
            if isinstance(last, Continue):
                opening = last.opening.to_json()
                arguments = [wire.encode(None), wire.encode(opening, owner=self.machine.id)]
                workflow.continue_as_new(args=arguments, memo=self.next_memo())
            if isinstance(last, Close):
                return self.result(last)

    def upgrade(self) -> int:
        """The format to which this workflow task asks to upgrade the run, or 0.

        A Temporal patch records that in history, and stops an older worker from replaying past it.
        The SDK caches the result for each patch id, so each task uses its own id.
        """
        for format in range(FORMAT, self.format, -1):
            possible = workflow.unsafe.is_replaying() or format == self.writes()
            if possible and workflow.patched(wire.upgrade_patch(format, self.task)):
                self.format = format
                return format
        return 0

    def index_late(self) -> None:
        """Starts to index a run that began before the search attributes were registered.

        A patch records the task in which that happened, as for an upgrade.
        """
        run = self.machine.run
        if self.indexed or run.searchable or not (run.manifest and Rule.LATE_INDEXING.applies(run)):
            return
        possible = workflow.unsafe.is_replaying() or self.searchable()
        if possible and workflow.patched(f"perdure-index-{self.task}"):
            self.indexed = True
            if summary := self.summary or workflow.memo_value(wire.MEMO, None):
                self.index(Summary.model_validate(summary))

    def next_memo(self) -> dict[str, Any]:
        """The next execution's whole memo, since a memo that is passed replaces the old one."""
        own = round(workflow.info().workflow_start_time.timestamp() * 1_000_000) // 1000
        summary = self.summary.to_json() if self.summary else workflow.memo_value(wire.MEMO, None)
        memo = {wire.MEMO: summary, wire.STARTED: workflow.memo_value(wire.STARTED, own)}
        return {key: value for key, value in memo.items() if value is not None}

    def carry_out(self, output: Output) -> None:
        match output:
            case Schedule(job=job):
                self.eager = output.eager
                handle = self.activities[job.number] = self.start(output)
                handle.add_done_callback(partial(self.on_answer, job))
            case Abandon():
                self.activities.pop(output.job).cancel()
            case Recall():
                self.activities[output.job].cancel()
            case SetTimer():
                delay = output.delay_ms / 1000
                asyncio.get_running_loop().call_later(delay, self.on_timer)
            case Publish(summary=summary):
                self.publish(summary, searchable=output.searchable)

    def start(self, output: Schedule) -> workflow.ActivityHandle[Any]:
        job = output.job
        arguments = [wire.job(output.data, self.machine.id, workflow.info().run_id)]
        deadline, silence = _NO_DEADLINE, cast(timedelta | None, self.heartbeat_timeout)
        start_within = None
        if isinstance(job.task, Call):
            start_within = job.task.start_within_seconds
            arguments, seconds = calls.arguments(job.task), job.task.activity.heartbeat_seconds
            deadline = timedelta(seconds=job.task.activity.timeout_seconds)
            silence = timedelta(seconds=seconds) if seconds else None
        return workflow.start_activity(
            job.name,
            args=arguments,
            result_type=RawValue,
            activity_id=calls.activity_id(job),
            task_queue=job.queue,
            schedule_to_start_timeout=timedelta(seconds=start_within) if start_within else None,
            start_to_close_timeout=deadline,
            heartbeat_timeout=silence and silence * output.patience,
            retry_policy=_ONCE if job.parked is None else _UNTIL_SERVED,
            cancellation_type=_AT_ONCE if job.queue is None else _BY_THE_SERVER,
        )

    def on_answer(self, job: Job, handle: "asyncio.Future[RawValue | None]") -> None:
        error = asyncio.CancelledError() if handle.cancelled() else handle.exception()
        if job.number not in self.activities:
            return
        foreign = isinstance(job.task, Call)
        if error is not None:
            failed = calls.failed if foreign else wire.failed
            self.arrived.append(partial(failed, job.number, error.__cause__))
        else:
            payload = result.payload if (result := handle.result()) else Payload()
            ended = calls.completed if foreign else wire.job_ended
            self.arrived.append(partial(ended, job.number, payload))

    def on_timer(self) -> None:
        self.arrived.append(events.TimerFired)

    def publish(self, summary: Summary, *, searchable: bool) -> None:
        self.summary = summary
        workflow.upsert_memo({wire.MEMO: summary.to_json()})
        if searchable or self.indexed:
            self.index(summary)

    def index(self, summary: Summary) -> None:
        """A replay does not compare the attributes, so they may depend on the worker.

        A run whose labels cannot be indexed is left out of the index whole, since every query
        allows for such runs. Otherwise a search for its label would miss it.
        """
        terms = self.label_terms(summary.labels)
        updates: list[SearchAttributeUpdate[Any]] = [
            wire.STATUS.value_set(summary.status),
            wire.VERSION.value_set(summary.version or 0),
            wire.ASKING.value_set(summary.asking),
        ]
        if summary.labels and terms is None:
            updates = [update.key.value_unset() for update in updates]
        elif terms:
            updates.append(wire.LABELS.value_set(terms))
        elif workflow.info().typed_search_attributes.get(wire.LABELS):
            updates.append(wire.LABELS.value_unset())
        workflow.upsert_search_attributes(updates)

    def result(self, close: Close) -> RawValue:
        if close.ending.status == "canceled" and Rule.CLOSES_AS_CANCELED.applies(self.machine.run):
            _close_as_canceled()
        root = self.machine.run.root
        state = root and root.state
        result = wire.encode(
            {
                "status": close.ending.status,
                "reason": close.ending.reason,
                "state": without_plan(self.final.get(state.ref or "", state.value))
                if state
                else None,
            }
        )
        if close.ending.status == "failed":
            # The reason goes in the details, which are encrypted whenever payloads are.
            raise ApplicationError("The run failed.", result, type="RunFailed", non_retryable=True)
        return result


def _close_as_canceled() -> NoReturn:
    """The server lets any workflow close as Canceled, but the SDK only one that was asked to.

    `perdure cancel` is a signal, and a workflow cannot ask for its own cancellation. So this sets
    the SDK's private note of a request. The SDK's workflow instance is the event loop.
    """
    vars(asyncio.get_running_loop())["_cancel_reason"] = ""
    raise asyncio.CancelledError


def workflow_class(
    heartbeat_timeout: timedelta,
    writes: Callable[[], int],
    observer: Callable[[], WorkflowObserver | None] = lambda: None,
    *,
    searchable: Callable[[], bool] = lambda: False,
    label_terms: Callable[[Mapping[str, str]], list[str] | None] = lambda labels: None,
    versioned: bool = False,
) -> type:
    """Builds the workflow class for a worker. It is dynamic: its type is the strategy's name.

    `writes` returns the format to which the worker upgrades the runs that it works on.
    `searchable` returns whether the search attributes are registered. `label_terms` returns what
    is indexed of some labels, or None if their attribute is not registered. `versioned` says that
    the worker uses Worker Versioning. Any build can replay a run, so none is pinned to its build.
    """

    class PerdureRun(RunWorkflow):
        async def run(self, arguments: Sequence[RawValue]) -> RawValue:
            return await self.drive(arguments)

    PerdureRun.heartbeat_timeout, PerdureRun.writes = heartbeat_timeout, staticmethod(writes)
    PerdureRun.new_observer = staticmethod(observer)
    PerdureRun.searchable = staticmethod(searchable)
    PerdureRun.label_terms = staticmethod(label_terms)
    PerdureRun.run.__qualname__ = "PerdureRun.run"  # The SDK refuses a name with "<locals>".
    workflow.run(PerdureRun.run)
    behavior = VersioningBehavior.AUTO_UPGRADE if versioned else VersioningBehavior.UNSPECIFIED
    return workflow.defn(dynamic=True, sandboxed=False, versioning_behavior=behavior)(PerdureRun)


class EagerControl(Interceptor):
    """Lets a run turn off eager dispatch, which the SDK exposes only to interceptors."""

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        return _Inbound


class _Inbound(WorkflowInboundInterceptor):
    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        super().init(_Outbound(outbound))


class _Outbound(WorkflowOutboundInterceptor):
    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        instance = workflow.instance()
        if isinstance(instance, RunWorkflow) and not instance.eager:
            input.disable_eager_execution = True
        return super().start_activity(input)
