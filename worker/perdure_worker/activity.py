"""The one Temporal activity, which runs every job of a strategy."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from perdure_activities.attempt import Superseded
from perdure_activities.executor import Executor
from perdure_protocol import formats, results, wire
from perdure_protocol.errors import Unavailable
from perdure_protocol.jobs import Job
from perdure_protocol.results import Report
from perdure_worker.attempts import Journals, TemporalAttempt
from perdure_worker.heartbeats import Heartbeat, Heartbeater

_QUIET_TRIES = 8  # A parked job is tried this many times before it reports a new reason.


@dataclass
class Runtime:
    temporal: Client
    heartbeater: Heartbeater
    journals: Journals
    graceful_seconds: float


def job_activity(
    executor: Executor, runtime: Callable[[], Runtime]
) -> Callable[[Sequence[RawValue]], Awaitable[RawValue]]:
    """Builds the activity. It is dynamic, so it also gets jobs for nodes that the graph lacks.

    Heartbeats go straight to the server, so the SDK sees none. Five seconds past the heartbeat
    timeout it therefore cancels the activity, and drops its result. That cancellation is ignored
    here, and a slow job hands in its result itself.
    """

    @activity.defn(dynamic=True)
    async def run_job(arguments: Sequence[RawValue]) -> RawValue:
        reporting = asyncio.create_task(_report(executor, runtime(), arguments[0]))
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


async def _report(executor: Executor, runtime: Runtime, argument: RawValue) -> RawValue | None:
    """Runs the job and returns its encoded report, or None if it sent the result itself."""
    info, given, began = activity.info(), wire.decode(argument.payload), time.monotonic()
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task and info.heartbeat_timeout
    timeout = info.heartbeat_timeout.total_seconds()
    heartbeat = Heartbeat(
        info.task_token, timeout, stop=lambda: loop.call_soon_threadsafe(task.cancel)
    )
    runtime.heartbeater.heartbeats.add(heartbeat)
    try:
        try:
            job = formats.read(Job, given, f"The job of run {info.workflow_id}")
        except Unavailable as error:
            report = Report(format=1, result=results.HandedBack(reason=str(error)))
        else:
            report = await _attempt(executor, runtime, job, heartbeat)
        if keeps_waiting(
            given.get("parked"), report, info.attempt, muted=given.get("muted", False)
        ):
            message = "The run is parked: see `perdure status`."
            raise ApplicationError(message, category=ApplicationErrorCategory.BENIGN)
        payload = wire.encode(report.to_json(), owner=info.workflow_id)
        if time.monotonic() - began < timeout:
            return payload
        handle = runtime.temporal.get_async_activity_handle(task_token=info.task_token)
        # If this fails, the server has timed the attempt out, or soon will.
        with contextlib.suppress(RPCError, asyncio.CancelledError):
            await handle.complete(payload)
        return None
    finally:
        runtime.heartbeater.heartbeats.discard(heartbeat)


async def _attempt(executor: Executor, runtime: Runtime, job: Job, heartbeat: Heartbeat) -> Report:
    info = activity.info()
    assert info.workflow_id and info.workflow_run_id
    attempt = TemporalAttempt(
        info.workflow_id,
        info.workflow_run_id,
        job.number,
        runtime.temporal,
        runtime.journals,
        runtime.heartbeater,
        heartbeat,
    )
    try:
        # If this worker was frozen or blocked, another may have taken the job since. Check first.
        if (datetime.now(UTC) - info.started_time).total_seconds() > heartbeat.timeout / 2:
            await attempt.fence(None)
        return await executor.run(job, attempt)
    except (Superseded, asyncio.CancelledError):
        if isinstance(attempt.mark, Report):
            return attempt.mark
        stopping = activity.is_worker_shutdown()
        reason = "its worker was stopped" if stopping else "it was interrupted"
        result = results.Interrupted(reason=reason, mark=attempt.mark, crashed=not stopping)
        return Report(format=job.format, result=result)


def keeps_waiting(parked: str | None, report: Report, attempt: int, *, muted: bool) -> bool:
    result = report.result
    if parked is None or not isinstance(result, results.HandedBack | results.Stalled):
        return False
    return muted or result.reason == parked or attempt < _QUIET_TRIES
