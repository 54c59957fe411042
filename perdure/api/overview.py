"""Builds a run's overview, its log pages and the approvals inbox, with few reads of history."""

from datetime import datetime
from typing import Any

from perdure.api import pages
from perdure.api.path_taken import Drawing, draw
from perdure.client.client import Client
from perdure.client.many import approvals_of, read_each
from perdure.client.run import Run
from perdure_protocol.decisions import ApprovalRequest, moment
from perdure_protocol.records import Json, Record
from perdure_protocol.usage import Budget
from perdure_workflows.runs import log_and_state
from perdure_workflows.runs.listing import Filter
from perdure_workflows.runs.views import Effect, LogEntry, Status


class Overview(Record):
    status: Status
    graph: Drawing
    effects: list[Effect]
    unresolved: list[str]
    """The paths in `status.unresolved`, which also tells an undo from its effect."""
    budget: Budget | None
    started_at: datetime | None
    updated_at: datetime | None
    state: Json
    """None if the run never had one, or no worker has taken it yet."""


async def overview(handle: Run[Any]) -> Overview:
    reader = handle._reader()
    status = await reader.status_at(view := await reader.view())
    run, timeline = view.run, view.timeline
    log = await timeline.log()
    return Overview(
        status=status,
        graph=draw(run, log),
        effects=[Effect.of(each) for each in await timeline.ledger()],
        unresolved=[each.node for each in status.unresolved],
        budget=run.budget or (run.manifest.budget if run.manifest else None),
        started_at=moment(log[0].at_ms) if log else None,
        updated_at=moment(log[-1].at_ms) if log else None,
        state=await timeline.value(run.root.state) if run.root and run.root.state else None,
    )


async def log_page(
    handle: Run[Any], limit: int, cursor: int | None, *, newest_first: bool, changes: bool
) -> pages.Page[LogEntry]:
    """One page of the log. The cursor is an index, and only this page's changes are computed."""
    timeline = (await handle._reader().view()).timeline
    log = await timeline.log()
    if newest_first:
        end = len(log) if cursor is None else min(cursor, len(log))
        start = max(0, end - limit)
        following = start or None
    else:
        start, end = cursor or 0, (cursor or 0) + limit
        following = end if end < len(log) else None
    items = await log_and_state.entries(timeline, log, changes=changes, start=start, end=end)
    return pages.Page(
        items=items[::-1] if newest_first else items,
        next=None if following is None else str(following),
        total=len(log),
    )


class Inbox(pages.Page[ApprovalRequest]):
    unreadable: dict[str, str]
    """The runs of this page whose requests could not be read, each with the reason."""


async def inbox(client: Client, strategy: str | None, limit: int, cursor: str | None) -> Inbox:
    """The open requests of `limit` runs, newest first. Only those runs' histories are read."""
    wanted = Filter(strategy=strategy, asking=True)
    page = await pages.runs(client.temporal, wanted, limit, cursor)
    found, unreadable = await read_each((client.run(run.id) for run in page.items), approvals_of)
    items = [request for each in found for request in each]
    return Inbox(items=items, next=page.next, total=page.total, unreadable=unreadable)
