"""Replays one recording, or the latest runs of some strategies."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Literal

from perdure_protocol import results
from perdure_protocol.errors import InvalidValue, Unavailable
from perdure_protocol.manifest import START, is_within
from perdure_protocol.position import item_numbers, node_at
from perdure_protocol.recording import RecordedJob, Recording
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Unmovable
from perdure_workflows.replay import checks
from perdure_workflows.replay.findings import Differs
from perdure_workflows.replay.options import Options
from perdure_workflows.replay.recordings import recording_of
from perdure_workflows.replay.rerun import Dependencies, Rerun
from perdure_workflows.replay.step import Replay, Step
from perdure_workflows.replay.translation import Translations
from perdure_workflows.replay.views import ReplayedRun, ReplayReport
from perdure_workflows.runs import listing
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.listing import Filter, Listed
from perdure_workflows.temporal.requests import RunNotFound

_READ_AHEAD = 4


async def replay_runs(
    connection: Connection,
    programs: Mapping[str, Program],
    ids: Sequence[str],
    last: int,
    options: Options,
    progress: Callable[[int, int], object] | None,
) -> ReplayReport:
    """One run is replayed at a time, so that the user's code is not run side by side."""
    if last < 1:
        raise InvalidValue("A replay takes one run or more.")
    options, named = options.checked([*programs.values()]), bool(ids)
    ids = [*dict.fromkeys(ids)] or await _latest(connection, programs, last)
    runs: list[ReplayedRun] = []
    unreadable: list[Unavailable | RunNotFound] = []
    async with AsyncExitStack() as stack, aclosing(_read(connection, ids)) as recordings:
        dependencies = Dependencies(stack, options.deps)
        async for run_id, recording in recordings:
            if isinstance(recording, Recording):
                runs.append(await _replay(recording, programs, options, dependencies))
            elif named and isinstance(recording, RunNotFound):
                raise recording
            else:
                unreadable.append(recording)
                runs.append(ReplayedRun(id=run_id, verdict="unknown", reason=str(recording)))
            if progress is not None:
                progress(len(runs), len(ids))
    if unreadable and len(unreadable) == len(runs):  # A gate that lacks its keys must not pass.
        raise unreadable[0]
    return ReplayReport(runs=runs)


async def replay_recordings(
    recordings: Sequence[Recording], programs: Mapping[str, Program], options: Options
) -> ReplayReport:
    options = options.checked([*programs.values()])
    async with AsyncExitStack() as stack:
        dependencies = Dependencies(stack, options.deps)
        runs = [await _replay(each, programs, options, dependencies) for each in recordings]
    return ReplayReport(runs=runs)


async def _latest(connection: Connection, programs: Mapping[str, Program], last: int) -> list[str]:
    """Temporal lists all open runs before any closed one, so each kind is asked for apart."""
    found: list[Listed] = []
    for name in programs:
        for wanted in (Filter(name, only_open=True), Filter(name, only_closed=True)):
            runs = listing.summaries(connection.temporal, wanted)
            found += [run for _ in range(last) if (run := await anext(runs, None))]
    found.sort(key=lambda run: run.started_ms, reverse=True)
    return [*dict.fromkeys(run.id for run in found)][:last]


async def _read(
    connection: Connection, ids: Sequence[str]
) -> AsyncGenerator[tuple[str, Recording | Unavailable | RunNotFound]]:
    async def read(run_id: str) -> Recording | Unavailable | RunNotFound:
        try:
            return await recording_of(await connection.reader(run_id).view())
        except (Unavailable, RunNotFound) as error:
            return error

    ahead = [asyncio.ensure_future(read(run_id)) for run_id in ids[:_READ_AHEAD]]
    try:
        for index, run_id in enumerate(ids, _READ_AHEAD):
            recording = await ahead.pop(0)
            ahead += (asyncio.ensure_future(read(later)) for later in ids[index : index + 1])
            yield run_id, recording
    finally:
        for task in ahead:
            task.cancel()


async def _replay(
    recording: Recording,
    programs: Mapping[str, Program],
    options: Options,
    dependencies: Dependencies,
) -> ReplayedRun:
    if (program := programs.get(recording.strategy)) is None:
        raise InvalidValue(
            f"Run {recording.id} is of the strategy '{recording.strategy}', and the code has only "
            f"{', '.join(map(repr, programs))}."
        )
    rerun = Rerun(recording, program, dependencies, options.debugger)
    replay, translations = (
        Replay(recording, program, options, rerun),
        Translations(recording, program),
    )
    found = ReplayedRun(id=recording.id, verdict="same")
    try:
        chosen = _chosen(recording, translations, options)
    except Unmovable as error:
        return found.model_copy(update={"verdict": "unknown", "reason": _unconverted(error)})
    if not chosen:
        what = f"No step of '{options.node}'" if options.node else "No step"
        at = "" if options.at is None else f" at {options.at}"
        reason = f"{what} is recorded{at}."
        return found.model_copy(update={"verdict": "unknown", "reason": reason})
    for job in chosen:
        step = Step(replay, job, translations.of(job))
        try:
            await checks.check(step)
        except Unmovable as error:
            step.judge.unknown.append(_unconverted(error))
        except Differs as differs:
            found = _at(step, "differs", differs.reason)
            found.differences, found.traceback = differs.differences, differs.traceback
            break
        if step.judge.unknown and found.verdict == "same":
            found = _at(step, "unknown", step.judge.unknown[0])
    found.state = replay.left if options.node else None
    return found


def _chosen(
    recording: Recording, translations: Translations, options: Options
) -> list[RecordedJob]:
    """Of the attempts at one piece of work, only the last counts, unless one node is asked for."""
    wanted, at = options.node, options.at

    def is_wanted(job: RecordedJob) -> bool:
        also = job.result.also if isinstance(job.result, results.Stepped) else []
        names = map(translations.of(job).node, [job.place.node, *also])
        if wanted is None or at not in (None, job.step):
            return wanted is None
        same_items = item_numbers(job.path)[: len(item_numbers(wanted))] == item_numbers(wanted)
        return same_items and any(name and is_within(name, node_at(wanted)) for name in names)

    made = (job for job in recording.jobs if job.graph and (at is not None or not job.retried))
    chosen = [*filter(is_wanted, made)]
    return chosen[-1:] if options.debugger or at is not None else chosen


def _at(step: Step, verdict: Literal["differs", "unknown"], reason: str) -> ReplayedRun:
    run_id, node = step.replay.recording.id, None if step.blamed == START else step.blamed
    return ReplayedRun(id=run_id, verdict=verdict, step=step.job.step, node=node, reason=reason)


def _unconverted(error: Unmovable) -> str:
    return f"The recorded state cannot be given to the new code: {error}."
