"""Reads a run's current state and status, including commands that no worker has seen yet."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse
from temporalio.client import Client

from perdure_protocol import calls, wire
from perdure_protocol.decisions import ApprovalRequest
from perdure_protocol.errors import Unavailable
from perdure_protocol.formats import FORMAT
from perdure_protocol.records import Json
from perdure_protocol.run import Run, Verdict
from perdure_protocol.statuses import as_reported, paused_in_temporal
from perdure_store.blob_store import BlobStore
from perdure_workflows.history import cut_short
from perdure_workflows.history.fold import Fold
from perdure_workflows.history.journal import Journal
from perdure_workflows.history.timeline import Timeline
from perdure_workflows.machine import takeover
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.machine.status import positions, status_of, troubled
from perdure_workflows.machine.turn import PENDING
from perdure_workflows.runs import elsewhere, unattended
from perdure_workflows.runs.unresolved import unresolved
from perdure_workflows.runs.views import QueuedMessage, Status
from perdure_workflows.temporal.requests import (
    RunNotFound,
    closing_state,
    describe,
    is_closed,
    is_paused,
    now_ms,
)
from perdure_workflows.temporal.visibility import memo_value

T = TypeVar("T")

_FAR_FUTURE_MS = 2**47
_FIRST_POLLS_PER_INTERVAL = 4
_FAILING_LOOKS_EVERY = 1.0
_ELSEWHERE_SECONDS = 30.0  # The longest pause between two looks at a waitlist or a child.
_SCHEDULED = PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED


@dataclass
class RunView:
    """A run at one moment. It is valid only until its reader reads further.

    Change nothing in it: in the API, other requests share its parts.
    """

    journal: Journal
    at_ms: int
    unstarted: frozenset[int] = frozenset()
    """If Temporal closed the run: the jobs that no worker had taken."""
    found_elsewhere: elsewhere.Finding | None = None

    @cached_property
    def fold(self) -> Fold:
        history = self.journal.history
        if history.closed and not history.fold.run.closed:
            unseen = history.waiting(history.closed_ms, results=True)
            return cut_short.settled(history.fold, unseen, self.unstarted, history.closed_ms)
        waiting = [] if history.closed else history.waiting(self.at_ms)
        return history.fold.then(waiting) if waiting else history.fold

    @property
    def run(self) -> Run:
        return self.fold.run

    @cached_property
    def timeline(self) -> Timeline:
        return self.journal.timeline_of(self.fold)

    def require_whole(self) -> None:
        """Raises if the run is a shell, whose position and ledger are not yet its own."""
        if why := takeover.pending(self.run):
            raise Unavailable(takeover.CUT_SHORT if self.journal.history.closed else why)

    def verdict(self, command: str) -> Verdict | None:
        """None if the command has not shown in history yet."""
        history = self.journal.history
        verdict = self.run.verdicts.get(command)
        if verdict is None or command in history.fold.run.verdicts:
            return verdict
        # An earlier decision with no timestamp is dated when a worker sees it, however late. That
        # worker may also upgrade the run, so that earlier commands start no job. Try both cases.
        futures = [history.waiting(_FAR_FUTURE_MS)]
        if self.run.format < FORMAT:
            futures.append(history.waiting(self.at_ms, upgrade=FORMAT))
        others = (history.fold.then(events).run.verdicts.get(command) for events in futures)
        certain = all(other and other.outcome == verdict.outcome for other in others)
        return verdict if certain else PENDING

    def status(self) -> Status:
        run, history, run_id = self.run, self.journal.history, self.journal.run_id
        state, reason = status_of(run)
        asked = [] if history.closed or run.ending else open_requests(run)
        # A request past its deadline is about to expire, unless a decision made in time waits.
        live = [
            (s, r) for s, r in asked if r.ballots or not r.expires_ms or r.expires_ms > self.at_ms
        ]
        expiring, over = len(live) < len(asked), history.closed or run.closed
        if (reported := as_reported(state, closed_in_temporal=history.closed)) != state:
            unread = takeover.CUT_SHORT if run.takeover else None
            said = [history.closing, unread, *cut_short.doubts_in_words(run)]
            state, reason = reported, " ".join(filter(None, said)) or None
        elif history.paused:
            state, reason = "paused", paused_in_temporal(run_id)
        elif not history.closed and (not history.settled or run.closed or expiring):
            state, reason = "working", reason if state == "working" else None
        elif state == "waiting" and (found := self.found_elsewhere):
            state, reason = found.status, found.reason or reason
        work, problem = troubled(run), run.derived.problem
        told = work and work.trouble and reason and reason.startswith(work.trouble)
        return Status(
            id=run_id,
            strategy=history.strategy,
            version=run.manifest.version if run.manifest else None,
            status=state,
            at=[] if history.closed else positions(run),
            step=run.step,
            reason=reason,
            usage=run.usage,
            approvals=[ApprovalRequest.of(r, run_id, s.path, self.at_ms) for s, r in live],
            pinned=run.pinned,
            unresolved=[]
            if over
            else [e.shown for e in unresolved(run) if not e.progress.did_happen],
            queued=[] if over else [QueuedMessage.of(each) for each in run.inbox],
            warnings=[*run.warnings, *([f"Its labels= failed: {problem}"] if problem else [])],
            labels=run.labels,
            traceback=work.traceback if work and told else None,
            parent=run.parent.id if run.parent else None,
            children=run.children,
        )


class Reader:
    """Follows a run from one execution to the next. Use it from one asyncio task at a time."""

    def __init__(
        self,
        temporal: Client,
        blobs: BlobStore | None,
        run_id: str,
        clock: Callable[[], int] = now_ms,
    ) -> None:
        self._temporal, self._blobs, self._run_id, self._clock = temporal, blobs, run_id, clock
        self._journal: Journal | None = None
        self._description = DescribeWorkflowExecutionResponse()
        self._others: dict[str, Reader] = {}
        """The readers of the runs for which this one waits."""
        self._askers: tuple[str, ...] = ()

    async def view(self) -> RunView:
        self._description = await describe(self._temporal, self._run_id)
        info = self._description.workflow_execution_info
        if wire.MEMO not in info.memo.fields and info.task_queue != info.type.name:
            raise RunNotFound(
                f"'{self._run_id}' is a Temporal workflow, but not a run of Perdure's."
            )
        journal = await self._read(info.execution.run_id, info.history_length)
        if journal.history.length == info.history_length:
            journal.history.verify()
        return await self._latest(journal)

    async def next(self) -> RunView:
        """Waits for the run's history to grow, unless it has closed."""
        if (journal := self._journal) is None:
            return await self.view()
        return await self._latest(await self._read(journal.execution, journal.history.length + 1))

    async def unless_unreadable(self, waiting: Awaitable[T]) -> T | Status:
        """Returns the result of `waiting`, or the run's status if no worker can read the run.

        A run whose workflow tasks keep failing changes neither its summary nor its history. So once
        this reader has seen a task fail, a second reader polls the full status.
        """
        task = asyncio.ensure_future(waiting)
        second = self._another(self._run_id)
        try:
            while not (await asyncio.wait([task], timeout=_FAILING_LOOKS_EVERY))[0]:
                if self._saw_task_fail() and (status := await second.status()).status == "blocked":
                    return status
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def wait(self, every: float) -> Status:
        """The first status that is not `working`. `every` is as for `lull`."""
        return (await anext(self.rests(every))).status()

    def _saw_task_fail(self) -> bool:
        failure = self._journal and self._journal.history.task_failure
        return bool(failure) or self._description.pending_workflow_task.attempt > 1

    async def rests(self, every: float) -> AsyncIterator[RunView]:
        """Yields whenever the run is seen not to be working. `every` is as for `lull`."""
        while True:
            await self.lull(every)
            view, since = await self.view(), time.monotonic()
            while view.status().status != "working":
                if (await self._with_elsewhere(view)).status().status != "working":
                    yield view
                pause = min(max(every, (time.monotonic() - since) / 10), _ELSEWHERE_SECONDS)
                view = await (self._soon(pause) if view.found_elsewhere else self.next())
            if not await self._summary_says_working():  # Or the next `lull` would end at once.
                await self.next()

    @property
    def waits_elsewhere(self) -> bool:
        """Whether the run, as last read, waits for a waitlist or a child."""
        return bool(self._journal and elsewhere.is_awaited(self._journal.history.fold.run))

    async def _with_elsewhere(self, view: RunView) -> RunView:
        """Also reads the waitlists and the children, if the run waits for any."""
        if elsewhere.is_awaited(view.run) and view.status().status == "waiting":
            known, self._others = self._others, {}

            async def status_of(id: str) -> Status | None:
                if id in (askers := (*self._askers, self._run_id)):
                    return None
                other = known.pop(id, None) or self._another(id)
                other._askers, self._others[id] = askers, other
                return await other.status()

            found = await elsewhere.finding(
                self._temporal, self._run_id, view.run, view.at_ms, status_of
            )
            # A waitlist forgets a ticket once the run has moved on, which it may just have done.
            now = (await describe(self._temporal, self._run_id)).workflow_execution_info
            same = now.execution.run_id == view.journal.execution
            moved = not same or now.history_length > view.journal.history.length
            view.found_elsewhere = elsewhere.Finding("working", None) if moved else found
        return view

    async def next_whole(self, *, within: float | None) -> RunView:
        """Like `next`, with what waitlists and children add. It waits at most `within` seconds."""
        return await self._with_elsewhere(await (self._soon(within) if within else self.next()))

    async def _soon(self, seconds: float) -> RunView:
        """Like `next`, but a child or a waitlist may change while this run's history does not."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.next()
        return await self.view()

    async def lull(self, every: float) -> Json:
        """Returns once the run closes or its summary says that it is not working.

        That costs far less than following a busy history. The summary is read at growing
        intervals of up to `every` seconds. The result is the final state, if Temporal has it.
        """
        pause = every / _FIRST_POLLS_PER_INTERVAL
        while await self._summary_says_working():
            closing = asyncio.create_task(closing_state(self._temporal, self._run_id))
            try:
                while not (await asyncio.wait([closing], timeout=pause))[0]:
                    if not await self._summary_says_working():
                        return None
                    pause = min(every, pause * 2)
                if (state := closing.result()) is not None:
                    return state
            finally:
                closing.cancel()
        return None

    async def _summary_says_working(self) -> bool:
        self._description = await describe(self._temporal, self._run_id)
        info = self._description.workflow_execution_info
        if is_closed(info) or is_paused(info) or wire.MEMO not in info.memo.fields:
            return False
        return bool((await memo_value(self._temporal, info, wire.MEMO))["status"] == "working")

    def _another(self, run_id: str) -> "Reader":
        return type(self)(self._temporal, self._blobs, run_id, self._clock)

    async def _read(self, execution: str, length: int) -> Journal:
        """Follows an execution until its history has that many events, or ends."""
        if self._journal is None or self._journal.execution != execution:
            self._journal = Journal(self._temporal, self._blobs, self._run_id, execution)
        await self._journal.read(until=lambda history: history.length >= length)
        return self._journal

    async def _latest(self, journal: Journal) -> RunView:
        while (successor := journal.history.successor) is not None:
            journal = await self._read(successor, 1)
        return RunView(journal, self._clock(), await unstarted_jobs(self._temporal, journal))

    async def status(self) -> Status:
        """The run's status, with the reason if it should be working and no worker advances it."""
        return await self.status_at(await self.view())

    async def status_at(self, view: RunView) -> Status:
        """As `status`, for what this reader's `view` has just returned."""
        view = await self._with_elsewhere(view)
        if (status := view.status()).status == "working":
            await unattended.explain(
                self._temporal,
                status,
                view.run,
                self._description,
                view.at_ms,
                failure=view.journal.history.task_failure,
                waits_elsewhere=view.found_elsewhere is not None,
            )
        return status


async def unstarted_jobs(temporal: Client, journal: Journal) -> frozenset[int]:
    """History shows an activity's start only once it ends, but a description shows it."""
    if not (journal.history.closed and cut_short.acting_jobs(journal.history.fold.run)):
        return frozenset()
    closed = await describe(temporal, journal.run_id, journal.execution)
    return frozenset(
        calls.job_number(each.activity_id)
        for each in closed.pending_activities
        if each.state == _SCHEDULED
        and each.attempt == 1
        and not (each.HasField("last_started_time") or each.heartbeat_details.payloads)
    )
