"""Finds the runs on which a run's progress depends: its children, and whoever has its turn.

A status says that a run waits for another. To advise or to ask a person, a command must also know
which run that is in the end, and for what it waits.
"""

from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field

from perdure_protocol.errors import Unavailable
from perdure_protocol.position import active_visits
from perdure_protocol.records import Json
from perdure_workflows.machine import exclusive, tickets
from perdure_workflows.machine.children import awaited as awaited_children
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.reading import Reader, RunView
from perdure_workflows.runs.views import Status
from perdure_workflows.temporal.requests import RunNotFound
from perdure_workflows.waitlists import letters, rules

LOOKS_EVERY = 0.5
"""Seconds. What happens in another run leaves no mark in this one's history."""


@dataclass
class Holdup:
    """A run that is at work, or that waits for something other than a run."""

    status: Status
    own: bool = True
    """It is the run that was asked about, or descends from it."""
    moves: bool = False
    """It goes on by itself, or is about to."""
    accepts: list[Json] = field(default_factory=list)
    """The schemas of its receive nodes, if it stands at one."""
    key: str | None = None
    """A key for whose event it waits."""


class Holdups:
    """It keeps what it has read, so ask the same one again. Use it from one task at a time.

    `detached` names the strategies whose runs count even where their parent does not wait for them.
    """

    def __init__(self, connection: Connection, detached: Collection[str] = ()) -> None:
        self._connection, self._detached = connection, detached
        self._readers: dict[str, Reader] = {}
        self._over: set[str] = set()

    async def of(self, status: Status) -> list[Holdup]:
        """The run itself comes first, if it is among them."""
        seen = {status.id}
        found = [each async for each in self._walk(status, seen, own=True)]
        self._readers = {id: reader for id, reader in self._readers.items() if id in seen}
        return found

    async def status(self, run_id: str) -> Status | None:
        """None if the run is gone."""
        try:
            return await self._reader(run_id).status()
        except RunNotFound:
            return None

    def _reader(self, run_id: str) -> Reader:
        return self._readers.setdefault(run_id, self._connection.reader(run_id))

    async def _walk(self, status: Status, seen: set[str], *, own: bool) -> AsyncIterator[Holdup]:
        children: list[str] = []
        holder, holdup = None, Holdup(status, own, moves=status.status == "working")
        if not status.closed:
            view = await self._reader(status.id).view()
            children, holder = [*awaited_children(view.run).values()], await self._holder(view)
            if status.status == "waiting":
                _describe(holdup, view)
                holdup.moves |= holder == status.id  # Its turn has come since `status` was read.
            # A run takes the status of a child that is blocked, and only that child can be mended.
            passed_on = view.status().status == "waiting" and bool(children or holder)
            if holdup.moves or status.approvals or holdup.accepts or not passed_on:
                yield holdup
        others = [(id, True, own) for id in children] + [(holder, True, False)] * bool(holder)
        if own and self._detached:
            others += [(id, False, own) for id in status.children if id not in self._over]
        for id, awaited, is_own in others:
            if id is None or id in seen:
                continue
            seen.add(id)
            try:
                other = await self.status(id)
            except Unavailable:  # The status of the run that waits for it says so.
                continue
            if awaited and (other is None or other.closed):
                yield Holdup(status, own, moves=True)
            elif other and (awaited or other.strategy in self._detached):
                if other.closed and not other.children:
                    self._over.add(id)
                async for each in self._walk(other, seen, own=is_own):
                    yield each

    async def _holder(self, view: RunView) -> str | None:
        """The run that has the turn for which this one waits, or is next. It may be this one."""
        if (ticket := tickets.of_turn(view.run)) is None or ticket.granted:
            return None
        try:
            waitlist, _ = await letters.read(self._connection.temporal, ticket.waitlist, view.at_ms)
        except Unavailable:
            return None
        if ticket.id not in waitlist.waiters:
            return None
        return (rules.holder(waitlist) or rules.next_in_line(waitlist)).run


def _describe(holdup: Holdup, view: RunView) -> None:
    """Adds what a run that waits could be given."""
    run = view.run
    holdup.moves = view.status().status != "waiting" or run.step != holdup.status.step
    if holdup.moves or exclusive.why_it_waits(run):
        return
    specs = run.graph.nodes
    if any(specs[loc.visit.node].kind == "receive" for loc in active_visits(run.root)):
        holdup.accepts = [spec.accepts for spec in specs.values() if spec.kind == "receive"]
    holdup.key = next((each.key for each in run.tickets if each.visit), None)
