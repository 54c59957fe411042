"""The one Temporal activity, which runs every job of a strategy."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property

from temporalio import activity
from temporalio.client import AsyncActivityHandle, Client
from temporalio.common import RawValue
from temporalio.converter import ActivitySerializationContext
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from perdure_activities.attempt import Superseded
from perdure_activities.executor import Executor
from perdure_activities.user_code import left_running
from perdure_protocol import calls, formats, jobs, results, wire
from perdure_protocol.errors import Unavailable
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import Job
from perdure_protocol.results import Report
from perdure_store.blob_store import BlobStore
from perdure_worker import delivery
from perdure_worker.acting import Acting, run_was_reset
from perdure_worker.attempts import Journals, TemporalAttempt
from perdure_worker.delivery import Latecomer
from perdure_worker.heartbeats import Heartbeat, Heartbeater
from perdure_worker.peers import TemporalPeers
from perdure_worker.recalls import is_recalled
from perdure_worker.stragglers import Straggler
from perdure_workflows.runs.connection import Connection

_QUIET_TRIES = 8  # A parked job is tried this many times before it reports a new reason.
_QUICK_SECONDS = 1.0  # The SDK delivers the result of a job that is quicker, and has not acted.
_LATE_WORD_SECONDS = 2.0  # For a worker that was only out of touch to say so.
_LAST_WORDS_SECONDS = 5.0


@dataclass
class Runtime:
    temporal: Client
    heartbeater: Heartbeater
    journals: Journals
    graceful_seconds: float
    blobs: BlobStore | None
    acting: Acting = field(default_factory=Acting)

    @cached_property
    def connection(self) -> Connection:
        return Connection(self.temporal, self.blobs, None)


def job_activity(
    executors: Mapping[str, Executor], runtime: Callable[[], Runtime]
) -> Callable[[Sequence[RawValue]], Awaitable[RawValue]]:
    """Builds the activity. It is dynamic, so it also gets jobs for nodes that the graph lacks.

    `executors` are by strategy. A named queue may have the jobs of several.

    Heartbeats go straight to the server, so the SDK sees none. Five seconds past the heartbeat
    timeout it therefore cancels the activity, and drops its result. That cancellation is ignored
    here, and a slow job hands in its result itself.
    """

    @activity.defn(dynamic=True)
    async def run_job(arguments: Sequence[RawValue]) -> RawValue:
        if (info := activity.info()).activity_id.startswith(calls.PREFIX):
            raise calls.misdirected(info.activity_type, info.task_queue)
        reporting = asyncio.create_task(_report(executors, runtime(), arguments[0]))
        try:
            await asyncio.wait([reporting])
        except asyncio.CancelledError:
            details = activity.cancellation_details()
            if details and details.timed_out:
                await _outlast(reporting, runtime().graceful_seconds)
            reporting.cancel()
        payload = await reporting
        return activity.raise_complete_async() if payload is None else payload

    return run_job


async def _outlast(reporting: "asyncio.Task[RawValue | None]", graceful_seconds: float) -> None:
    """Waits for a job that the SDK has timed out, and so will not cancel again at shutdown."""
    stopping = asyncio.create_task(activity.wait_for_worker_shutdown())
    try:
        await asyncio.wait([reporting, stopping], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([reporting], timeout=graceful_seconds)
    finally:
        stopping.cancel()


async def _report(
    executors: Mapping[str, Executor], runtime: Runtime, argument: RawValue
) -> RawValue | None:
    """Runs the job and returns its encoded report, or None if it sent the result itself."""
    info, given = activity.info(), wire.decode(argument.payload)
    try:
        job = formats.read(Job, given, f"The job of run {info.workflow_id}")
        if (executor := executors.get(job.strategy or info.task_queue)) is None:
            raise Unavailable(
                f"Run {info.workflow_id} is of '{job.strategy}', which the worker that answers on "
                f"{info.task_queue} lacks. Give a queue's workers all the strategies that use it."
            )
    except Unavailable as error:
        report = Report(format=1, result=results.HandedBack(reason=str(error)))
        _keep_waiting(given.get("parked"), report, muted=given.get("muted", False))
        return wire.encode(report.to_json())
    scheduler = argument.payload.metadata.get(wire.EXECUTION, b"").decode()
    return await _Serving(executor, runtime, job, scheduler).serve()


class _Serving:
    """One activity, from its first heartbeat until its report has reached the run."""

    def __init__(self, executor: Executor, runtime: Runtime, job: Job, scheduler: str) -> None:
        info = self.info = activity.info()
        assert info.workflow_id and info.workflow_run_id and info.heartbeat_timeout
        self.executor, self.runtime, self.job, self.scheduler = executor, runtime, job, scheduler
        self.acts, self.began = job.task.tag in jobs.ACTING, time.monotonic()
        self.context = ActivitySerializationContext(
            namespace=info.namespace,
            workflow_id=info.workflow_id,
            workflow_type=info.workflow_type,
            activity_id=info.activity_id,
            activity_type=info.activity_type,
            activity_task_queue=info.task_queue,
            is_local=False,
        )
        loop = asyncio.get_running_loop()
        self.heartbeat = Heartbeat(
            info.task_token,
            info.heartbeat_timeout.total_seconds(),
            unwanted=lambda: loop.call_soon_threadsafe(self._unwanted),
            acts=self.acts,
        )
        self.attempt = TemporalAttempt(
            info.workflow_id,
            info.workflow_run_id,
            job.number,
            runtime.temporal,
            runtime.journals,
            TemporalPeers(runtime.connection, info.workflow_id, job.number),
            runtime.heartbeater,
            self.heartbeat,
            self.context,
        )
        self.latecomer = Latecomer(runtime.temporal, runtime.blobs, info.workflow_id, job)
        self.working = asyncio.current_task()
        """None once the attempt has ended."""
        self.telling: asyncio.Task[None] | None = None
        self.holds_key: str | None = None
        self.straggler = Straggler(runtime.temporal, job.waitlist, info.workflow_id, job.number)

    async def serve(self) -> RawValue | None:
        job, late = self.job, False
        left_running.set(self.straggler.threads)
        self.runtime.heartbeater.heartbeats.add(self.heartbeat)
        try:
            report = await self._attempt()
            await self.straggler.until_heard()
            _keep_waiting(job.parked, report, muted=job.muted)
            payload = wire.encode(report.to_json(), owner=self.attempt.run_id)
            fenced = self.acts and bool(self.heartbeat.mark)
            if not fenced and time.monotonic() - self.began < _QUICK_SECONDS:
                return payload
            with contextlib.suppress(asyncio.CancelledError, TimeoutError):
                # A worker that is stopping has been canceled already, and will not be again.
                async with asyncio.timeout(_LAST_WORDS_SECONDS if _was_canceled() else None):
                    if not await delivery.complete(self._handle(), payload):
                        self.straggler.hold_up()
                        late = fenced and await self.latecomer.report(report)
            late &= isinstance(report.result, results.Stepped | results.Done)
            return None
        finally:
            self.runtime.heartbeater.heartbeats.discard(self.heartbeat)
            if self.holds_key:
                self.runtime.acting.end(self.holds_key, answers_retry=late)

    def _handle(self) -> AsyncActivityHandle:
        handle = self.runtime.temporal.get_async_activity_handle(task_token=self.info.task_token)
        return handle.with_context(self.context)

    def _unwanted(self) -> None:
        """Stops the attempt, unless it is an effect or an undo that has begun."""
        if self.working is None or self.telling:
            return
        self.straggler.hold_up()
        if self.acts and isinstance(mark := self.attempt.mark, str):
            self.telling = asyncio.create_task(self.latecomer.say_it_still_runs(mark))
        else:
            self.working.cancel()

    async def _attempt(self) -> Report:
        attempt = self.attempt
        try:
            # If this worker was frozen or blocked, another may have taken the job since.
            waited = (datetime.now(UTC) - self.info.started_time).total_seconds()
            if self.acts and (report := await self._reason_not_to_act()):
                return report
            if waited > self.heartbeat.timeout / 2:
                await attempt.fence(None)
            report = await self.executor.run(self.job, attempt)
            if _has_just_found_a_doubt(self.job, report):
                await asyncio.sleep(_LATE_WORD_SECONDS)
            return report
        except (Superseded, asyncio.CancelledError):
            if isinstance(attempt.mark, Report):
                return attempt.mark
            stopping = activity.is_worker_shutdown()
            reason = "its worker was stopped" if stopping else "it was interrupted"
            return self._interrupted(reason, attempt.mark, crashed=not stopping)
        finally:
            self.working = None
            self.straggler.end()
            if self.telling:
                self.telling.cancel()

    async def _reason_not_to_act(self) -> Report | None:
        job, info = self.job, self.info
        assert job.place is not None
        if info.heartbeat_details:  # An operator has reset the activity, which runs it again.
            return self._interrupted("its activity was reset in Temporal", results.BEGAN)
        if await run_was_reset(self.runtime.temporal, job, self.scheduler):
            return self._interrupted("its run was reset in Temporal", None)
        if job.queue and await is_recalled(self.runtime.temporal, self.attempt):
            return Report(format=job.format, result=results.Recalled(), untried=True)
        if getattr(job.task, "resolved", None) is None:
            if not await self.runtime.acting.begin(key := f"{info.workflow_id} {job.place.key}"):
                return self._interrupted("an earlier attempt has reported late", None)
            self.holds_key = key
        return None

    def _interrupted(self, reason: str, mark: str | None, *, crashed: bool = False) -> Report:
        result = results.Interrupted(reason=reason, mark=mark, crashed=crashed)
        untried = self.acts and mark is None and Rule.LATE_RESULTS.applies(self.job)
        return Report(format=self.job.format, result=result, untried=untried)


def _has_just_found_a_doubt(job: Job, report: Report) -> bool:
    """Whether the run is about to ask a person about an attempt whose worker may be alive."""
    doubt, result = getattr(job.task, "doubt", None), report.result
    fresh = doubt is not None and doubt.cause is None and doubt.since_ms == job.now_ms
    blocks = isinstance(result, results.Faulted) and result.retry_seconds is None
    return fresh and blocks and report.untried


def _was_canceled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _keep_waiting(parked: str | None, report: Report, *, muted: bool) -> None:
    if keeps_waiting(parked, report, activity.info().attempt, muted=muted):
        message = "The run is parked: see `perdure status`."
        raise ApplicationError(message, category=ApplicationErrorCategory.BENIGN)


def keeps_waiting(parked: str | None, report: Report, attempt: int, *, muted: bool) -> bool:
    result = report.result
    if parked is None or not isinstance(result, results.HandedBack | results.Stalled):
        return False
    return muted or result.reason == parked or attempt < _QUIET_TRIES
