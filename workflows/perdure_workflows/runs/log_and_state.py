"""Reads a run's state at any step, its final state, and its log, in the form that users get."""

from functools import partial

from perdure_protocol import patches
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json
from perdure_protocol.run import Entry
from perdure_protocol.supersteps import without_plan
from perdure_workflows.history.rollback_plan import abandoned_entries, find_step
from perdure_workflows.history.timeline import Timeline
from perdure_workflows.runs.reading import Reader, RunView
from perdure_workflows.runs.views import LogEntry, Status


async def state_at(view: RunView, at: int | str | None) -> Json:
    run = view.run
    if at is not None:
        numbered = isinstance(at, int) or at.isdecimal()  # Even an abandoned step can be read.
        run = await view.timeline.at(int(at) if numbered else await find_step(view.timeline, at))
    if run.root is not None and run.root.state is not None:
        return without_plan(await view.timeline.value(run.root.state))
    if run.bind is not None:
        return without_plan(await view.timeline.open(run.bind.input))
    view.require_whole()
    raise InvalidValue(f"Run {view.journal.run_id} never had a state. {view.status().reason}")


async def result(reader: Reader, every: float) -> Json | Status:
    """The final state, or the status of a run that has stopped without one."""
    if (state := await reader.lull(every)) is not None:
        return state
    async for view in reader.rests(every):
        if (status := view.status()).closed or status.status == "blocked":
            break
    return await state_at(view, None) if status.status == "completed" else status


async def log_of(timeline: Timeline, *, changes: bool, last: int | None) -> list[LogEntry]:
    if last is not None and (type(last) is not int or last < 0):
        raise InvalidValue(f"last= takes a number of entries, 0 or more, and got {last!r}.")
    log = await (timeline.log() if last is None else timeline.last(last))
    return await entries(timeline, log, changes=changes)


async def entries(
    timeline: Timeline, log: list[Entry], *, changes: bool, most: int | None = None
) -> list[LogEntry]:
    """The first `most` entries of `log`, which may begin anywhere, but must reach to the end."""
    lines = await timeline.compute(partial(_lines, log, most))
    for line, entry in zip(lines, log if changes else (), strict=False):
        if entry.before and entry.after:
            before, after = await timeline.value(entry.before), await timeline.value(entry.after)
            line.changes = await timeline.compute(
                partial(patches.diff, without_plan(before), without_plan(after))
            )
    return lines


def _lines(log: list[Entry], most: int | None) -> list[LogEntry]:
    abandoned = abandoned_entries(log)
    return [LogEntry.of(entry, abandoned=i in abandoned) for i, entry in enumerate(log[:most])]
