"""Resumes, pauses or cancels many runs.

Each run is read just before it gets its one signal, and nothing else is recorded. So the work is
safe to stop, and to repeat. What takes a look at one particular run is left for a person.
"""

import asyncio
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from perdure_protocol.errors import InvalidValue, PerdureError
from perdure_protocol.ledger import Undoing
from perdure_protocol.position import Progress, Visit
from perdure_protocol.records import Json, View
from perdure_protocol.run import Run
from perdure_workflows.machine.status import status_of
from perdure_workflows.machine.summary import summary_of
from perdure_workflows.runs import listing, sending
from perdure_workflows.runs.concurrently import for_each
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.listing import Filter, Listed
from perdure_workflows.runs.reading import Reader, RunView
from perdure_workflows.temporal.requests import RunNotFound

Command = Literal["resume", "pause", "cancel"]
Outcome = Literal["accepted", "pending", "refused", "left", "skipped"]
Hindrance = tuple[Literal["left", "skipped"], str]
OnProgress = Callable[[int, int], object]
"""Called with the number of runs that have their verdict, and how many there are."""

PER_SECOND = 10.0
"""The default pace of a command that makes runs call their providers."""


class BulkVerdict(View):
    id: str
    strategy: str | None
    """None if the run cannot be read."""
    outcome: Outcome
    """`left`: the run needs a person. `skipped`: it has no need of the command, or no longer."""
    reason: str | None = None


class BulkReport(View):
    command: Command
    dry_run: bool
    """Nothing was sent, and each verdict is the one that the run would have given."""
    runs: list[BulkVerdict]
    remaining: int = 0
    """The runs that were not looked at, since `limit` was reached."""

    @property
    def ok(self) -> bool:
        return all(run.outcome not in ("refused", "left") for run in self.runs)


@dataclass(frozen=True)
class Order:
    command: Command
    wanted: Filter
    ids: Collection[str] | None
    dry_run: bool
    per_second: float | None
    limit: int | None
    fields: dict[str, Json] = field(default_factory=dict)

    @property
    def pace(self) -> float:
        acts = self.command == "resume" or self.fields.get("undo")
        return self.per_second or (PER_SECOND if acts else math.inf)


async def command(connection: Connection, order: Order, progress: OnProgress | None) -> BulkReport:
    if order.per_second is not None and not order.per_second > 0:
        raise InvalidValue("The pace is a number of runs a second, above zero.")
    if order.limit is not None and order.limit < 1:
        raise InvalidValue("The limit is a number of runs, from 1.")
    sending.check_command(order.command, sending.body_of(**order.fields))
    ids = await _selected(connection, order)
    sender, done = _Sender(connection, order, frozenset(ids)), 0

    async def one(run_id: str) -> BulkVerdict | None:
        nonlocal done
        verdict = await sender.verdict(run_id)
        if verdict is not None and progress is not None:
            progress(done := done + 1, len(ids))
        return verdict

    runs = await for_each(ids, one)
    remaining = len(ids) - len(runs)
    return BulkReport(command=order.command, dry_run=order.dry_run, runs=runs, remaining=remaining)


async def _selected(connection: Connection, order: Order) -> list[str]:
    """Oldest first. All are listed before any is changed, which could move it to another page."""
    if order.ids is not None:
        return list(dict.fromkeys(order.ids))
    filters = [replace(order.wanted, only_open=True)]
    if order.command == "resume" and order.wanted.cause is None:
        filters = [replace(order.wanted, status=status) for status in ("blocked", "paused")]
    found = [run for each in filters async for run in listing.summaries(connection.temporal, each)]
    return list(dict.fromkeys(run.id for run in sorted(found, key=lambda run: run.started_ms)))


class _Sender:
    def __init__(self, connection: Connection, order: Order, ids: frozenset[str]) -> None:
        self._connection, self._order, self._ids = connection, order, ids
        self._room = order.limit or math.inf
        self._turn, self._next_at = asyncio.Lock(), 0.0

    async def verdict(self, run_id: str) -> BulkVerdict | None:
        """None if the limit has been reached."""
        if self._room <= 0:
            return None
        reader, strategy = self._connection.reader(run_id), None
        try:
            strategy = (view := await reader.view()).journal.history.strategy
            found = await self._send(reader, view)
        except RunNotFound:
            found = "skipped", "There is no such run."
        except PerdureError as error:
            found = "left", str(error)
        return found and BulkVerdict(
            id=run_id, strategy=strategy, outcome=found[0], reason=found[1]
        )

    async def _send(self, reader: Reader, view: RunView) -> tuple[Outcome, str | None] | None:
        order, body = self._order, sending.body_of(**self._order.fields)
        if hindrance := self._hindrance(view):
            return hindrance
        if (verdict := sending.foresee(view, order.command, body)).outcome == "refused":
            return verdict.outcome, verdict.reason
        if self._room <= 0:
            return None
        self._room -= 1
        if not order.dry_run:
            await self._keep_pace()
            if hindrance := self._hindrance(view := await reader.view()):
                return hindrance
            temporal = self._connection.temporal
            verdict = await sending.deliver(temporal, reader, view, order.command, body)
        return verdict.outcome, verdict.reason

    async def _keep_pace(self) -> None:
        """A pause does not earn a burst: no two runs are closer than the pace allows."""
        clock = asyncio.get_running_loop().time
        async with self._turn:
            await asyncio.sleep(self._next_at - clock())
            self._next_at = clock() + 1 / self._order.pace

    def _hindrance(self, view: RunView) -> Hindrance | None:
        run, run_id, order = view.run, view.journal.run_id, self._order
        if view.journal.history.closed or run.closed:
            return "skipped", "It has closed."
        strategy = view.journal.history.strategy
        now = Listed(**dict(summary_of(run)), id=run_id, strategy=strategy, started_ms=0)
        if order.wanted.strategy not in (None, strategy) or not order.wanted.admits(now):
            return "skipped", f"It is {now.status} now, and is not one of those asked for."
        if order.command == "pause":
            return ("skipped", "It is paused already.") if run.paused else None
        if order.command == "cancel":
            return _against_cancel(run, run_id, self._ids, undo=bool(order.fields.get("undo")))
        return _against_resume(view, by_cause=order.wanted.cause is not None)


def _against_resume(view: RunView, *, by_cause: bool) -> Hindrance | None:
    run, run_id = view.run, view.journal.run_id
    if (status := status_of(run)[0]) not in ("blocked", "paused") and not run.paused:
        return "skipped", f"It is {status} now."
    if any(each.blocked and _needs_a_word(each) for each in run.all_progress()):
        return _in_doubt(run_id)
    alone = f"To go on, run `perdure resume {run_id}`."
    if run.paused and by_cause:
        return "left", f"Someone has paused it as well. {alone}"
    if run.reroute_warning and not by_cause:
        return "left", run.reroute_warning
    if run.paused and _is_untouched_copy(view):
        return "left", f"It is a fork or an import, whose source may still be running. {alone}"
    return None


def _needs_a_word(work: Progress) -> bool:
    """An effect in doubt needs none if it is idempotent, or only its `reconcile` has failed."""
    if work.cause is not None:
        return work.cause.kind in ("in_doubt", "kept") or bool(work.doubt and work.doubt.raised)
    if not isinstance(work, Visit):  # Format 1 has no cause, and no doubt of an undo that raised.
        return isinstance(work, Undoing)
    return work.unsettled and not (work.doubt and work.doubt.idempotent)


def _is_untouched_copy(view: RunView) -> bool:
    log = view.fold.log
    is_copy = bool(log) and log[0].kind == "start" and log[0].detail is not None
    return is_copy and all((entry.kind, entry.summary) != ("command", "resume") for entry in log)


def _against_cancel(run: Run, run_id: str, ids: frozenset[str], *, undo: bool) -> Hindrance | None:
    """A second cancel would drop the undos of the first, and any cancel would bury a doubt."""
    undoing = run.rollback or run.undos or (run.ending and run.ending.undo)
    if any(each.doubt and each.job is None for each in run.all_progress()):
        return _in_doubt(run_id)
    if undoing and any(each.blocked for each in run.undos):
        return "left", f"One of its undos has failed. See `perdure status {run_id}`."
    if run.ending and (undoing or not undo):
        return "skipped", f"It is ending as {run.ending.status} already."
    if undoing:
        return "left", "It is being rolled back, and a cancel would cut that short."
    if run.parent and run.parent.waits and run.parent.id in ids:
        return "skipped", f"It goes with its parent, run {run.parent.id}."
    return None


def _in_doubt(run_id: str) -> Hindrance:
    return "left", f"An outcome is in doubt. `perdure status {run_id}` says how to resolve it."
