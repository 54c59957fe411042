"""Builds a run's overview and its log pages, with few reads of history."""

from datetime import datetime
from typing import Any

from perdure.api import pages
from perdure.api.path_taken import Drawing, draw
from perdure.client.run import Run
from perdure_protocol.decisions import moment
from perdure_protocol.position import active_visits
from perdure_protocol.records import Json, Record
from perdure_protocol.usage import Budget
from perdure_workflows.runs import as_seen, log_and_state
from perdure_workflows.runs.views import Effect, LogEntry, Status


class Overview(Record):
    status: Status
    graph: Drawing
    effects: list[Effect]
    effects_left_out: int
    """The oldest, if only so many were asked for."""
    unresolved: list[str]
    """The paths in `status.unresolved`, which also tells an undo from its effect."""
    budget: Budget | None
    started_at: datetime | None
    updated_at: datetime | None
    state: Json
    """None if the run never had one, or no worker has taken it yet."""
    seen: str
    """An opaque token of what holds the run up, which binds a `resume`."""
    live_after: int
    """The events after this step have all the live output of the steps that are at work."""
    has_agent: bool
    """Only an agent can be interrupted."""


async def overview(handle: Run[Any], most_effects: int | None = None) -> Overview:
    reader = handle._reader()
    status = await reader.status_at(view := await reader.view())
    run, timeline = view.run, view.timeline
    log, ledger = await timeline.log(), await timeline.ledger()
    left_out = 0 if most_effects is None else max(0, len(ledger) - most_effects)
    at_work = (loc.visit.since for loc in active_visits(run.root) if loc.visit.block is None)
    return Overview(
        status=status,
        graph=await timeline.compute(lambda: draw(run, log)),
        effects=await timeline.compute(lambda: [Effect.of(each) for each in ledger[left_out:]]),
        effects_left_out=left_out,
        unresolved=[each.node for each in status.unresolved],
        budget=run.budget or (run.manifest.budget if run.manifest else None),
        started_at=moment(log[0].at_ms) if log else None,
        updated_at=moment(log[-1].at_ms) if log else None,
        state=await timeline.value(run.root.state) if run.root and run.root.state else None,
        seen=as_seen.resume_token(view),
        live_after=min(at_work, default=run.step),
        has_agent=bool(run.manifest and any(map(run.graph.is_agent, run.graph.graphs))),
    )


async def log_page(
    handle: Run[Any], limit: int, cursor: int | None, *, newest_first: bool, changes: bool
) -> pages.Page[LogEntry]:
    """One page of the log. The cursor is an index, and nothing before this page is read."""
    timeline = (await handle._reader().view()).timeline
    total = await timeline.log_length()
    if newest_first:
        end = total if cursor is None else min(cursor, total)
        start = max(0, end - limit)
        following = start or None
    else:
        start, end = cursor or 0, (cursor or 0) + limit
        following = end if end < total else None
    log = await timeline.last(max(0, total - start))
    items = await log_and_state.entries(timeline, log, changes=changes, most=end - start)
    return pages.Page(
        items=items[::-1] if newest_first else items,
        next=None if following is None else str(following),
        total=total,
    )
