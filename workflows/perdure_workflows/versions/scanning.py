"""Reads the open runs of a strategy. Only a few histories are in memory at any time."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from perdure_protocol.ledger import LedgerEntry
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.listing import is_run
from perdure_workflows.runs.reading import RunView
from perdure_workflows.temporal.requests import RunNotFound, is_closed
from perdure_workflows.temporal.visibility import OPEN, of_strategy, search

_LIST_LAG = timedelta(minutes=1)


class Queue(NamedTuple):
    """The open workflows on a strategy's task queue."""

    runs: list[str]
    others: Counter[str]
    """By workflow type, those that are not known to be runs."""


async def open_on_queue(connection: Connection, strategy: str) -> Queue:
    """Lists all ids before any run is read, since a run that changes may move to another page.

    A run that continues as new meanwhile moves to a page that was already read, or is not listed
    at all for a moment. So the executions that have just done that are listed afterwards.
    """
    since = (datetime.now(UTC) - _LIST_LAG).isoformat()
    continued = f"ExecutionStatus = 'ContinuedAsNew' AND CloseTime > '{since}'"
    ids, others = set(), Counter[str]()
    for state in (OPEN, continued):
        async for info in search(connection.temporal, f"{state} AND {of_strategy(strategy)}"):
            if is_run(info, strategy):
                ids.add(info.execution.workflow_id)
            elif not is_closed(info):
                others[info.type.name] += 1
    return Queue(sorted(ids), others)


async def open_ids(connection: Connection, strategy: str) -> list[str]:
    """It may include runs that have just closed."""
    return (await open_on_queue(connection, strategy)).runs


async def view_if_open(connection: Connection, run_id: str) -> RunView | None:
    """None if the run has closed, or was erased, since it was listed."""
    try:
        view = await connection.reader(run_id).view()
    except RunNotFound:
        return None
    return None if view.journal.history.closed or view.run.closed else view


async def undoable_effects(view: RunView) -> list[LedgerEntry]:
    """The effects that may still be undone or reused. Their states have not been migrated."""
    run = view.run
    if not (run.owed or run.kept):  # Avoid the ledger, which needs the run's whole history.
        return []
    due = {undo.effect.key for undo in run.undos}  # One whose undo is in doubt may be tried again.
    return [
        effect
        for effect in await view.timeline.ledger()
        if effect.status == "kept"
        or effect.key in due
        or (effect.status == "done" and effect.node in run.owed and not effect.inherited)
    ]
