"""Resumes, pauses or cancels many runs.

Each run is read just before it gets its one signal, and nothing else is recorded. So the work is
safe to stop, and to repeat. What takes a look at one particular run is left for a person.
"""

import asyncio
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from perdure_protocol.errors import InvalidValue, PerdureError
from perdure_protocol.records import Json, View
from perdure_workflows.machine.summary import summary_of
from perdure_workflows.runs import bulk_rules, listing, sending
from perdure_workflows.runs.bulk_rules import Hindrance
from perdure_workflows.runs.concurrently import for_each
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.listing import Filter, Listed
from perdure_workflows.runs.reading import Reader, RunView
from perdure_workflows.temporal.requests import RunNotFound

Command = Literal["resume", "pause", "cancel"]
Outcome = Literal["accepted", "pending", "refused", "needs_person", "skipped"]
OnProgress = Callable[[int, int], object]
"""Called with the number of runs that have their verdict, and how many there are."""

PER_SECOND = 10.0
"""The default pace of a command that makes runs call their providers."""
_NOT_OK = ("refused", "needs_person")


class BulkVerdict(View):
    id: str
    strategy: str | None
    """None if the run cannot be read."""
    outcome: Outcome
    """`skipped`: the run has no need of the command, or no longer."""
    reason: str | None = None


class BulkReport(View):
    command: Command
    dry_run: bool
    """Nothing was sent, and each verdict is the one that the run would have given."""
    runs: list[BulkVerdict]
    remaining: list[str] = []
    """The ids of the runs that were not looked at, since `limit` was reached."""

    @property
    def ok(self) -> bool:
        return all(run.outcome not in _NOT_OK for run in self.runs)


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
    sender, verdicts = _Sender(connection, order, frozenset(ids)), dict[str, BulkVerdict]()

    async def one(run_id: str) -> None:
        verdicts[run_id] = await sender.verdict(run_id)
        if progress is not None:
            progress(len(verdicts), len(ids))

    # No batch is larger than what the limit has room for, so the oldest runs get that room.
    while batch := ids[len(verdicts) :][: order.limit and order.limit - sender.sent]:
        await for_each(batch, one)
    runs = [sender.with_parent(id, verdicts) for id in ids[: len(verdicts)]]
    remaining = ids[len(verdicts) :]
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
        self.sent = 0
        """How many runs got the command, or would have."""
        self._parents: dict[str, str] = {}
        """Of each child that is left to its parent's cancel."""
        self._turn, self._next_at = asyncio.Lock(), 0.0

    async def verdict(self, run_id: str) -> BulkVerdict:
        reader, strategy = self._connection.reader(run_id), None
        try:
            strategy = (view := await reader.view()).journal.history.strategy
            outcome, reason = await self._send(reader, view)
        except RunNotFound:
            outcome, reason = "skipped", "There is no such run."
        except PerdureError as error:
            outcome, reason = "needs_person", str(error)
        return BulkVerdict(id=run_id, strategy=strategy, outcome=outcome, reason=reason)

    def with_parent(self, run_id: str, verdicts: Mapping[str, BulkVerdict]) -> BulkVerdict:
        """A child that was left to its parent shares the trouble of that one."""
        own, parent = verdicts[run_id], self._parents.get(run_id)
        if parent not in verdicts or parent is None:
            return own
        if self.with_parent(parent, verdicts).outcome not in _NOT_OK:
            return own
        reason = f"Its parent, run {parent}, waits for it, and is not canceled."
        return own.model_copy(update={"outcome": "needs_person", "reason": reason})

    async def _send(self, reader: Reader, view: RunView) -> tuple[Outcome, str | None]:
        order, body = self._order, sending.body_of(**self._order.fields)
        if hindrance := await self._hindrance(view):
            return hindrance
        if (verdict := sending.foresee(view, order.command, body)).outcome == "refused":
            return verdict.outcome, verdict.reason
        if not order.dry_run:
            await self._keep_pace()
            if hindrance := await self._hindrance(view := await reader.view()):
                return hindrance
            temporal = self._connection.temporal
            verdict = await sending.deliver(temporal, reader, view, order.command, body)
        self.sent += 1
        return verdict.outcome, verdict.reason

    async def _keep_pace(self) -> None:
        """A pause does not earn a burst: no two runs are closer than the pace allows."""
        clock = asyncio.get_running_loop().time
        async with self._turn:
            await asyncio.sleep(self._next_at - clock())
            self._next_at = clock() + 1 / self._order.pace

    async def _hindrance(self, view: RunView) -> Hindrance | None:
        run, run_id, order = view.run, view.journal.run_id, self._order
        if view.journal.history.closed or run.closed:
            return Hindrance("skipped", "It has closed.")
        strategy = view.journal.history.strategy
        now = Listed(**dict(summary_of(run)), id=run_id, strategy=strategy, started_ms=0)
        if order.wanted.strategy not in (None, strategy) or not order.wanted.admits(now):
            unfit = f"It is {now.status} now, and is not one of those asked for."
            return Hindrance("skipped", unfit)
        if order.command == "pause":
            return bulk_rules.against_pause(run)
        if order.command == "resume":
            return bulk_rules.against_resume(view, by_cause=order.wanted.cause is not None)
        undo, parent = bool(order.fields.get("undo")), run.parent
        own = await bulk_rules.against_cancel(self._connection, view, undo=undo)
        if own or not (parent and parent.waits and parent.id in self._ids):
            return own
        self._parents[run_id] = parent.id  # If it ended first, the parent would act on that.
        return Hindrance("skipped", f"It goes with its parent, run {parent.id}.")
