"""Schedules a task as a job, and tells when a piece of work is ready for its next attempt."""

from collections.abc import Iterable

from pydantic_core import to_json

from perdure_protocol import format1_rules, jobs, limits, sizes, stored_names
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import Exit, Job, NodeTask, Place, RunErrands, RunTask, Upgrade
from perdure_protocol.position import Progress
from perdure_protocol.run import Run
from perdure_workflows.machine.outputs import Schedule
from perdure_workflows.machine.turn import Turn


def ready(turn: Turn, progress: Progress) -> bool:
    return (
        progress.job is None
        and (not progress.blocked or progress.outage is not None)
        and max(progress.not_before_ms or 0, progress.lease_ms or 0) <= turn.now_ms
        and not (progress.call_end and _is_laden(turn.run))
    )


def _is_laden(run: Run) -> bool:
    """The results of many calls may come at once, and each goes into a job whole."""
    flying = (run.segment.heavy.get(each.job or 0, 0) for each in run.all_progress())
    return bool(run.segment.heavy) and sum(flying) >= limits.HEAVY_JOBS_BYTES


def schedule(
    turn: Turn,
    progress: Progress,
    task: NodeTask | RunTask | RunErrands,
    place: Place | None = None,
    exits: Iterable[Exit] = (),
) -> None:
    run = turn.run
    run.jobs += 1
    progress.job, progress.doing = run.jobs, task.tag
    progress.not_before_ms = progress.lease_ms = None
    progress.attempts, progress.stalled = progress.attempts + 1, False
    progress.queue, progress.recalled = _queue(run, task, place), False
    job = Job(
        format=run.newest_format if isinstance(task, Upgrade) else run.format,
        number=run.jobs,
        task=task,
        place=place,
        uid=run.uid,
        subject=run.subject,
        now_ms=turn.now_ms,
        past_graphs=list(run.past_graphs),
        pinned=run.pinned,
        labels_mark=run.derived.mark,
        fenced=progress.delays > 0,
        parked=(run.stall or "") if run.probe and progress is run.run_task else None,
    )
    # After a lost attempt the task runs alone, in case it was a rider that killed the worker.
    if Rule.RIDERS.applies(job) and not progress.losses:
        job.exits = list(exits)
    job.muted = run.probe is not None and run.probe.reports >= limits.PARKED_REPORTS
    if run.manifest is not None:
        job.version, job.fingerprint = run.graph.version, run.graph.fingerprint
        job.options = run.graph.options
    if progress.queue is not None:
        job.queue, job.strategy = progress.queue, run.graph.name
    if run.exclusive and place is not None:
        job.waitlist = run.exclusive[1]
    fixed_sizes = Rule.FIXED_SIZES.applies(job)
    data = b"" if turn.silent and fixed_sizes else to_json(job.to_json())
    size = sizes.of(job) if fixed_sizes else format1_rules.job_size(data)
    size = min(size, limits.EVENT_BYTES)
    run.segment.size += size
    if size > limits.HEAVY_JOB_BYTES:
        run.segment.heavy[job.number] = size
    eager = run.segment.eager and job.parked is None
    turn.outputs.append(Schedule(job, data, eager, min(2**progress.losses, limits.PATIENCE)))


def _queue(run: Run, task: NodeTask | RunTask | RunErrands, place: Place | None) -> str | None:
    """Only a job that calls the node's own function goes to the node's queue."""
    if isinstance(task, jobs.Call):
        return task.activity.task_queue
    if isinstance(task, jobs.Migrate | jobs.Probe):
        return run.turned_away_on
    if place is None or not isinstance(task, jobs.RunNode | jobs.RunEffect | jobs.Undo):
        return None
    if isinstance(task, jobs.RunEffect) and (
        task.resolved is not None or task.kept or task.call_end
    ):
        return None
    spec = run.graph.nodes.get(place.node)
    return stored_names.NAMED_QUEUE + spec.queue if spec and spec.queue else None
