"""Implements `Attempt` on Temporal: fences through heartbeats, and reads the run's history."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from temporalio.client import Client
from temporalio.converter import ActivitySerializationContext
from temporalio.service import RPCError

from perdure_activities.attempt import PlannedRollback, Superseded
from perdure_activities.peers import Peers
from perdure_protocol import wire
from perdure_protocol.errors import Unavailable
from perdure_protocol.events import Archive
from perdure_protocol.jobs import Plan
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import Manifest
from perdure_protocol.records import Json
from perdure_protocol.results import Link, Overtaken, Report
from perdure_protocol.values import Handle
from perdure_store.blob_store import BlobStore
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.held import Queued
from perdure_worker.heartbeats import Heartbeat, Heartbeater
from perdure_workflows.history.fold import Fold
from perdure_workflows.history.journal import Journal
from perdure_workflows.history.rollback_plan import planned
from perdure_workflows.runs.reading import unstarted_jobs
from perdure_workflows.temporal.requests import RunNotFound
from perdure_workflows.temporal.visibility import executions

_OPEN_JOURNALS = 16
_COUNTED_SEGMENTS = 3  # The most that continue-as-new reads, where their links have no count.
_GRACE_SECONDS = 5.0  # Time for the event loop to report a timeout itself, with its cause.


class Journals:
    """A cache of recently read histories, so that reading one again fetches only new events."""

    def __init__(self, temporal: Client, blobs: BlobStore | None) -> None:
        self._temporal, self._blobs = temporal, blobs
        self._open: OrderedDict[str, tuple[Journal, asyncio.Lock]] = OrderedDict()

    def fresh(self, run_id: str, execution: str) -> Journal:
        return Journal(self._temporal, self._blobs, run_id, execution)

    @asynccontextmanager
    async def up_to(self, run_id: str, execution: str, job: int) -> AsyncIterator[Journal]:
        """The history of an execution, at least as far as the scheduling of a job."""
        entry = self._open.pop(execution, None) or (self.fresh(run_id, execution), asyncio.Lock())
        self._open[execution] = journal, lock = entry
        if len(self._open) > _OPEN_JOURNALS:
            self._open.popitem(last=False)
        async with lock:
            try:
                await journal.read(until=lambda history: history.fold.run.jobs >= job)
            except RunNotFound:
                raise Superseded from None
            yield journal

    def forget(self, execution: str) -> None:
        self._open.pop(execution, None)


@dataclass
class HistoryAttempt:
    """The part of an attempt that reads the run's history."""

    run_id: str
    execution: str
    job: int
    temporal: Client
    journals: Journals
    peers: Peers

    async def value(self, handle: Handle) -> Json:
        async with self.journals.up_to(self.run_id, self.execution, self.job) as journal:
            return await journal.timeline.value(handle)

    async def manifest(self, options: str) -> Manifest:
        async with self.journals.up_to(self.run_id, self.execution, self.job) as journal:
            return journal.history.fold.manifests[options]

    async def manifest_at(self, step: int) -> Manifest | None:
        async with self.journals.up_to(self.run_id, self.execution, self.job) as journal:
            return await journal.timeline.manifest_at(step)

    async def undoing(self) -> LedgerEntry:
        async with self.journals.up_to(self.run_id, self.execution, self.job) as journal:
            undos = journal.history.fold.run.undos
            if not undos or undos[0].job != self.job:
                raise Superseded
            return undos[0].effect

    async def inbox(self) -> list[Queued]:
        async with self.journals.up_to(self.run_id, self.execution, self.job) as journal:
            return await journal.timeline.inbox()

    async def has_left(self, program: Program) -> bool:
        async with self.journals.up_to(self.run_id, self.execution, self.job) as journal:
            return await journal.timeline.has_left(program.matches)

    async def plan_rollback(self, task: Plan) -> PlannedRollback | Overtaken:
        async with self.journals.up_to(self.run_id, self.execution, self.job) as journal:
            run = journal.history.fold.run
            if task.reopens and run.previous and (rival := await self._rival(run.previous)):
                return rival
            plan = await planned(journal.timeline, task.order)
            plan.previous = run.previous if task.reopens else None
            return PlannedRollback(plan, run.graph, crosses=run.previous is not None)

    async def _rival(self, named: Link) -> Overtaken | None:
        """How the run really ended, if its previous execution is not the one in `named`."""
        found = await executions(self.temporal, self.run_id)
        last = next((each for each in found if each != self.execution), named.execution)
        if last == named.execution or named.execution not in found:
            return None
        journal = self.journals.fresh(self.run_id, last)
        await journal.read()
        if not journal.history.fold.run.closed:
            raise Unavailable(f"Temporal's list of the executions of run {self.run_id} lags")
        return Overtaken(run=journal.history.fold.run.to_json(), previous=Link(execution=last))

    async def predecessor(self) -> Overtaken:
        found = await executions(self.temporal, self.run_id)
        if self.execution not in found:
            raise Unavailable(f"Temporal's list of the executions of run {self.run_id} lags")
        async with self.journals.up_to(self.run_id, self.execution, self.job) as own:
            link = Link(execution="", unseen_ms=own.history.fold.events[-1].at_ms)
            base = own.history.reset_from
        deleted = Unavailable(
            f"The history from before run {self.run_id} was reset has been deleted, so nobody "
            "can tell what it had done. Terminate it in Temporal"
        )
        for link.execution in found[found.index(self.execution) + 1 :]:
            await (journal := self.journals.fresh(self.run_id, link.execution)).read()
            if (run := Fold(self.run_id, journal.history.events_of(link)).run).takeover is None:
                break
        else:
            raise deleted
        if journal.history.successor or (base and base not in found):
            raise deleted
        unstarted = await unstarted_jobs(self.temporal, journal)
        for progress in run.all_progress():
            if progress.job in unstarted or (progress.job or 0) > journal.history.fold.run.jobs:
                progress.job = progress.doing = None
        return Overtaken(run=run.to_json(), previous=link)

    async def log_length(self, events: int) -> int | None:
        async with self.journals.up_to(self.run_id, self.execution, self.job) as journal:
            with suppress(Unavailable):
                before = await journal.timeline.entries_before(most_segments=_COUNTED_SEGMENTS)
                if before is not None:
                    return before + journal.history.fold.log_lengths[events - 1]
        return None

    async def archive(self, link: Link) -> Json:
        if link.execution == self.execution:
            async with self.journals.up_to(self.run_id, link.execution, self.job) as journal:
                self.journals.forget(link.execution)
        else:
            await (journal := self.journals.fresh(self.run_id, link.execution)).read()
        format = journal.history.fold.run.newest_format
        return Archive(format=format, events=journal.history.events_of(link)).to_json()


@dataclass
class TemporalAttempt(HistoryAttempt):
    heartbeater: Heartbeater
    heartbeat: Heartbeat
    context: ActivitySerializationContext
    mark: str | Report | None = None

    async def fence(self, mark: str | Report | None) -> None:
        converter = self.temporal.data_converter.with_context(self.context)
        details = await converter.encode_wrapper(wire.heartbeat(mark))
        try:
            wanted = await self.heartbeater.mark(self.heartbeat, details.payloads)
        except RPCError:
            wanted = False
        if not wanted:
            raise Superseded
        self.mark = mark

    def expect(self, seconds: float) -> None:
        self.heartbeat.deadline = time.monotonic() + seconds + _GRACE_SECONDS
