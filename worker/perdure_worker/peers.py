"""Implements `Peers` on Temporal: a job's dealings with waitlists, children and a parent."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client

from perdure_activities.peers import ChildView, PeerTrouble
from perdure_protocol import calls, formats, limits, outbox, wire
from perdure_protocol.errors import PerdureError
from perdure_protocol.events import Opening
from perdure_protocol.manifest import Manifest
from perdure_protocol.outbox import ChildEnds, Errand, Notice
from perdure_protocol.records import Json, digest
from perdure_protocol.results import Done, NotYet, Unstarted
from perdure_protocol.waitlists import Drop, Envelope, Leave, Published
from perdure_store.blob_store import BlobStore
from perdure_worker import holders, stragglers
from perdure_workflows.runs import child_runs, log_and_state, sending, starting
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.inputs import can_recheck
from perdure_workflows.runs.reading import Reader
from perdure_workflows.temporal import stored_records
from perdure_workflows.temporal.priority import priority_of
from perdure_workflows.temporal.requests import RunNotFound, describe
from perdure_workflows.waitlists import letters, names, registration

if TYPE_CHECKING:
    from perdure_strategies.graph.program import Program

_CLOSING_SECONDS = 2.0
_SCHEDULED = PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED


@asynccontextmanager
async def _reaching() -> AsyncIterator[None]:
    try:
        yield
    except PerdureError as error:
        raise PeerTrouble(str(error)) from error


@dataclass
class TemporalPeers:
    connection: Connection
    run_id: str
    job: int
    waits: bool = True
    """Whether it may wait a moment for what other workers are about to do."""

    @property
    def _temporal(self) -> Client:
        return self.connection.temporal

    @property
    def _blobs(self) -> BlobStore | None:
        return self.connection.blobs

    # Waitlists

    @_reaching()
    async def waitlist(self, strategy: Manifest, key: str, *, exclusive: bool) -> str:
        salt = await registration.salt_of(self._temporal, strategy)
        return names.waitlist(strategy.name, salt, key, exclusive=exclusive)

    @_reaching()
    async def is_full(self, waitlist: str) -> bool:
        found, _ = await letters.read(self._temporal, waitlist, self.connection.clock())
        return len(found.waiters) >= limits.WAITERS_PER_KEY

    @_reaching()
    async def is_offered(self, waitlist: str, ticket: str) -> bool:
        found, complete = await letters.read(self._temporal, waitlist, self.connection.clock())
        return not complete or (ticket in found.waiters and found.waiters[ticket].holds is not None)

    @_reaching()
    async def event(self, waitlist: str, name: str) -> Published | None:
        record = await stored_records.get(self._temporal, names.record(waitlist, name))
        with suppress(RunNotFound):
            if record is not None and record.status != "removed":
                sent = formats.read(Envelope, record.memo, "An event")
                message = await stored_records.body_of(self._temporal, record)
                return Published(id=sent.id, message=message, type=sent.type, by=sent.by)
        await letters.send(self._temporal, waitlist, Drop(event=name))
        return None

    # Errands

    @_reaching()
    async def run_errands(self, errands: Sequence[Errand]) -> Done | Unstarted | NotYet:
        unstarted: list[int] = []
        for errand in errands:
            match errand:
                case outbox.TakePlace():
                    place = errand.model_dump(exclude={"waitlist"})
                    enter = await letters.entering(self._temporal, self.run_id, **place)
                    await letters.send(self._temporal, errand.waitlist, enter)
                case outbox.GiveUpPlace():
                    for child in errand.after:
                        if await self._may_act(child, errand.waitlist):
                            return NotYet(child=child)
                    await self._give_up_place(errand)
                case outbox.CancelChild():
                    await self._cancel(errand.child, hold=errand.hold)
                case outbox.WakeParent():
                    await self._wake_parent(errand)
                case outbox.FindUnstarted():
                    pending = (await describe(self._temporal, self.run_id)).pending_activities
                    waiting = (each for each in pending if each.state == _SCHEDULED)
                    unstarted = [calls.job_number(each.activity_id) for each in waiting]
        return Unstarted(jobs=unstarted) if unstarted else Done()

    async def _may_act(self, child: str, waitlist: str) -> bool:
        """One that waits for this very turn will not act before it has it."""
        try:
            view = await self._reader(child).view()
        except RunNotFound:
            return False
        in_line = any(each.waitlist == waitlist for each in view.run.tickets)
        return not (
            view.journal.history.closed or view.run.closed or view.run.told_others or in_line
        )

    async def _give_up_place(self, errand: outbox.GiveUpPlace) -> None:
        leave = Leave(ticket=errand.ticket, took=errand.took)
        if errand.exclusive:
            leave.busy = await stragglers.after_a_moment(
                self._temporal, self.run_id, self.job, waits=self.waits
            )
        await holders.leave(self._temporal, errand.waitlist, leave)

    async def _wake_parent(self, errand: outbox.WakeParent) -> None:
        news = ChildEnds(child=self.run_id)
        if errand.with_outcome:
            news.outcome = await child_runs.outcome_of(await self._reader(self.run_id).view())
        notice = Notice(format=letters.FORMAT, news=news)
        await sending.signal(self._temporal, errand.parent, wire.NOTICE, notice.to_json())

    async def _cancel(self, child: str | None, *, hold: bool) -> None:
        """With no `child`, cancels them all."""
        if child is not None:
            await child_runs.cancel(self.connection, self.run_id, child, hold=hold)
            return
        view = await self._reader(self.run_id).view()
        if view.run.ending and not view.run.rollback:  # Or this job is late, and the run reopened.
            await child_runs.cancel_all(self.connection, self.run_id, view.timeline, hold=hold)

    # Children

    @_reaching()
    async def start_child(
        self, strategy: "Program | str", id: str, input: Json, opening: Opening
    ) -> None:
        name = strategy if isinstance(strategy, str) else strategy.manifest.name
        given = starting.Input(name, input, None if isinstance(strategy, str) else strategy)
        opening.origin = digest(opening.parent and opening.parent.key)  # Its input may vary.
        if given.program is not None:
            opening.versions = given.program.manifest.versions
            opening.final = not can_recheck(given.program, input)
        own = (await describe(self._temporal, self.run_id)).workflow_execution_info
        await starting.start(self.connection, id, given, opening, priority_of(own))

    @_reaching()
    async def child(self, id: str) -> ChildView | None:
        try:
            view = await (reader := self._reader(id)).view()
        except RunNotFound:
            return None
        if self.waits and view.run.told_others:  # It has told its parent, and is about to close.
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSING_SECONDS):
                    while not (await reader.next()).journal.history.closed:
                        pass
            view = await reader.view()
        status, run = view.status(), view.run
        final = await log_and_state.state_at(view, None) if status.status == "completed" else None
        closing = run.told_others or run.closed
        versions = run.manifest.versions if run.manifest else {}
        return ChildView(
            status.status, status.reason, run.usage, closing, versions, run.manifest, final
        )

    @_reaching()
    async def undo_child(self, id: str, key: str) -> list[str] | NotYet:
        return await child_runs.undo(self.connection, self.run_id, id, key)

    def _reader(self, run_id: str) -> Reader:
        return self.connection.reader(run_id)
