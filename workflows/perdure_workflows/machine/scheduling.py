"""Turns a task into a job, when its effort is ready for one."""

from pydantic_core import to_json

from perdure_protocol import format1_rules, limits, sizes
from perdure_protocol.jobs import Job, NodeTask, Place, RunTask, Upgrade
from perdure_protocol.position import Effort
from perdure_workflows.machine.outputs import Schedule
from perdure_workflows.machine.turn import Turn

ACTING = ("Perform", "Undo")
"""The tasks that act on the world, and so are never abandoned."""


def ready(turn: Turn, effort: Effort) -> bool:
    return effort.job is None and not effort.blocked and (effort.not_before_ms or 0) <= turn.now_ms


def schedule(
    turn: Turn, effort: Effort, task: NodeTask | RunTask, place: Place | None = None
) -> None:
    run = turn.run
    run.jobs += 1
    effort.job, effort.doing, effort.not_before_ms = run.jobs, task.tag, None
    effort.attempts, effort.stalled = effort.attempts + 1, False
    job = Job(
        format=run.newest_format if isinstance(task, Upgrade) else run.format,
        number=run.jobs,
        task=task,
        place=place,
        uid=run.uid,
        subject=run.subject,
        now_ms=turn.now_ms,
        left=list(run.left),
        pinned=run.pinned,
        fenced=effort.delays > 0,
        parked=(run.stall or "") if run.probe and effort is run.chore else None,
    )
    if run.manifest is not None:
        job.version, job.fingerprint = run.graph.version, run.graph.fingerprint
        job.options = run.graph.options
    data = to_json(job.to_json())
    size = min(
        format1_rules.job_size(data) if job.format == 1 else sizes.of(job), limits.EVENT_BYTES
    )
    run.segment.size += size
    if size > limits.HEAVY_JOB_BYTES:
        run.segment.heavy[job.number] = size
    turn.outputs.append(Schedule(job, data, eager=run.segment.eager and job.parked is None))
