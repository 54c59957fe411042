"""Reads a run's state at any step, its final state, and its log, in the form that users get."""

from perdure_protocol import patches
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json
from perdure_protocol.run import Entry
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
        return await view.timeline.value(run.root.state)
    if run.bind is not None:
        return await view.timeline.open(run.bind.input)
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


async def entries(
    timeline: Timeline, log: list[Entry], *, changes: bool, start: int = 0, end: int | None = None
) -> list[LogEntry]:
    """The log entries from `start` to `end`. State changes are computed only for that range."""
    abandoned, lines = abandoned_entries(log), []
    for index, entry in enumerate(log[start:end], start):
        line = LogEntry.of(entry, abandoned=index in abandoned)
        if changes and entry.before and entry.after:
            before = await timeline.value(entry.before)
            line.changes = patches.diff(before, await timeline.value(entry.after))
        lines.append(line)
    return lines
