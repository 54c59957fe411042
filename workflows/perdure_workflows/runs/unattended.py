"""Says why a run that should be working is not getting on, from what is pending in Temporal."""

import shlex

from temporalio.api.enums.v1 import PendingActivityState, PendingWorkflowTaskState
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse as Description
from temporalio.client import Client

from perdure_protocol import calls, stored_names
from perdure_protocol.formats import format_read_by
from perdure_protocol.run import Run
from perdure_protocol.statuses import State, paused_in_temporal
from perdure_workflows.history.execution import TaskFailure
from perdure_workflows.runs.views import Status
from perdure_workflows.temporal.requests import keeps_failing
from perdure_workflows.temporal.visibility import workers

_UNATTENDED_MS = 5_000
_SCHEDULED = PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
_STARTED = PendingActivityState.PENDING_ACTIVITY_STATE_STARTED


async def explain(
    temporal: Client,
    status: Status,
    run: Run,
    pending: Description,
    now_ms: int,
    *,
    failure: TaskFailure | None,
    waits_elsewhere: bool,
) -> None:
    """Changes `status`, which is working, if there is more to say."""
    if failure and keeps_failing(pending):
        status.status, status.reason = await _unreadable(temporal, status, run, failure)
    elif paused := [each for each in pending.pending_activities if each.paused]:
        status.reason = paused_in_temporal(status.id, activity=paused[0].activity_id)
    elif waits_elsewhere and not await workers(temporal, status.strategy):
        status.reason = _unserved(status, run)
    elif (since := _unattended_since(run, pending)) is not None:
        if now_ms - since > _UNATTENDED_MS or not await workers(temporal, status.strategy):
            status.reason = _unserved(status, run)
    elif why := await _wait_in_a_queue(temporal, status.id, run, pending, now_ms):
        status.reason = why


def no_worker(strategy: str) -> str:
    return (
        f"No worker serves '{strategy}', or none is free. Start one with `perdure worker TARGET`."
    )


def _unserved(status: Status, run: Run) -> str:
    canceled = run.ending is not None and run.ending.status == "canceled"
    return no_worker(status.strategy) + (" Its cancel then takes effect." if canceled else "")


async def _unreadable(
    temporal: Client, status: Status, run: Run, failure: TaskFailure
) -> tuple[State, str]:
    """The status of a run whose workflow task keeps failing."""
    needed = run.newest_format
    if format_read_by(failure.worker) >= needed:
        cause = failure.message.rstrip(".")
        return "blocked", f"Its workers cannot read it: {cause}. See their logs."
    cause = f"Run {status.id} is in format {needed}, which takes a newer Perdure than"
    if any(format_read_by(each) >= needed for each in await workers(temporal, status.strategy)):
        return "working", f"{cause} some of its workers have. It waits for one of the others."
    return "blocked", f"{cause} its workers have. Upgrade Perdure on them."


def _unattended_since(run: Run, pending: Description) -> int | None:
    """When the oldest task in its own queue was put there. None if a worker is running one."""
    activities, task = pending.pending_activities, pending.pending_workflow_task
    if any(each.state == _STARTED for each in activities):
        return None
    queued = {each.job for each in run.all_progress() if each.queue}
    own = (each for each in activities if calls.job_number(each.activity_id) not in queued)
    times = [activity.scheduled_time.ToMilliseconds() for activity in own]
    if task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED:
        times.append(task.scheduled_time.ToMilliseconds())
    return min(times, default=None)


async def _wait_in_a_queue(
    temporal: Client, run_id: str, run: Run, pending: Description, now_ms: int
) -> str | None:
    """Why a job of the run lies in a queue other than its own, if that is worth saying."""
    queues = {each.job: each.queue for each in run.all_progress()}
    waits = sorted(
        (each.scheduled_time.ToMilliseconds(), queue)
        for each in pending.pending_activities
        if each.state == _SCHEDULED and (queue := queues.get(calls.job_number(each.activity_id)))
    )
    for queue in dict.fromkeys(queue for _, queue in waits):
        if not await workers(temporal, queue):
            return _no_worker_on(queue, run_id)
    if waits and now_ms - waits[0][0] > _UNATTENDED_MS:
        name = waits[0][1].removeprefix(stored_names.NAMED_QUEUE)
        return f"It waits in the queue '{name}', whose workers are busy, limited or gone."
    return None


def _no_worker_on(queue: str, run_id: str) -> str:
    name = queue.removeprefix(stored_names.NAMED_QUEUE)
    ours = f"one with `perdure worker TARGET --queue {name}`"
    start = "the worker that has its activity" if name == queue else ours
    return (
        f"No worker serves the queue '{name}', or none is free. Start {start}. If a deploy has "
        f"moved that step elsewhere, run `perdure migrate TARGET --id {shlex.quote(run_id)}`."
    )
