"""Runs the real executor as an in-process worker, which a test can crash in the middle of a job."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from perdure.testing.execution import Activity
from perdure.testing.server import Server
from perdure_activities.attempt import Services, Superseded
from perdure_activities.executor import Executor
from perdure_protocol import results
from perdure_protocol.results import Report
from perdure_store.states import StateCache
from perdure_strategies.graph.program import Program
from perdure_worker.activity import keeps_waiting
from perdure_worker.attempts import HistoryAttempt, Journals
from perdure_worker.peers import TemporalPeers
from perdure_workflows.runs.connection import Connection

Moment = Literal["before", "during", "after"]
"""When a worker dies. `before`: it has taken the job. `during`: it has told the server that an
effect begins, and has not called it. `after`: the code has run, and its result is not recorded."""


@dataclass
class LocalAttempt(HistoryAttempt):
    activity: Activity
    fenced: Callable[[], Awaitable[None]] | None
    """Called between the fence and the user's code."""

    @property
    def mark(self) -> str | Report | None:
        return self.activity.mark

    async def fence(self, mark: str | Report) -> None:
        if not self.activity.wanted:
            raise Superseded
        self.activity.mark = mark
        if self.fenced is not None and isinstance(mark, str):
            await self.fenced()

    def expect(self, seconds: float) -> None:
        pass


class LocalWorker:
    def __init__(self, server: Server, programs: Sequence[Program], services: Services) -> None:
        self.programs, self._server, self._services = programs, server, services
        self._connection = Connection(server.client, services.blobs, None, lambda: server.now_ms)
        self.restart()

    def restart(self) -> None:
        """Forgets every state and history that it had in memory."""
        self._executor = Executor(self.programs, replace(self._services, cache=StateCache()))
        self._journals = Journals(self._server.client, self._services.blobs)

    async def attempt(
        self, activity: Activity, fenced: Callable[[], Awaitable[None]] | None = None
    ) -> Report | None:
        """Runs a job without completing its activity. None if it was superseded or stays parked."""
        execution, job = activity.execution, activity.job
        attempt = LocalAttempt(
            run_id=execution.run_id,
            execution=execution.id,
            job=job.number,
            temporal=self._server.client,
            journals=self._journals,
            peers=TemporalPeers(self._connection, execution.run_id, job.number, waits=False),
            activity=activity,
            fenced=fenced,
        )
        activity.tries += 1
        try:
            report = await self._executor.run(job, attempt)
        except Superseded:
            return None
        if isinstance(report.result, results.Bound):  # Same seed, same effect keys.
            report.result.uid = execution.id[:16]
        if keeps_waiting(job.parked, report, activity.tries, muted=job.muted):
            activity.dormant = job.muted or getattr(report.result, "reason", None) == job.parked
            return None
        return report

    async def serve(self, activity: Activity, crash: Moment | None = None) -> None:
        if crash is None:
            if (report := await self.attempt(activity)) is not None:
                activity.execution.complete(activity, report)
            elif activity.acts and activity.mark:  # Or the same attempt would be served again.
                activity.execution.time_out(activity)
            return
        if crash != "before":
            await self.attempt(activity, _die if crash == "during" else None)
        activity.execution.time_out(activity)
        self.restart()


async def _die() -> None:
    raise Superseded
