"""Migrates open runs now, instead of when each takes its next step.

Each run moves by one signal and one event, with no other record, so it is safe to stop and rerun.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue, Unavailable
from perdure_protocol.manifest import is_within
from perdure_protocol.position import all_visits
from perdure_protocol.run import Run
from perdure_strategies.graph.program import Program
from perdure_workflows.runs import sending
from perdure_workflows.runs.concurrently import for_each
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.reading import RunView
from perdure_workflows.runs.unattended import no_worker
from perdure_workflows.temporal.visibility import workers
from perdure_workflows.versions.dry_run import DryRun, outdated_requests
from perdure_workflows.versions.scanning import open_ids, view_if_open
from perdure_workflows.versions.views import MigratedRun, MigrateReport, Outcome

MOST_IN_A_BATCH = 500

OnProgress = Callable[[int, int], object]
"""Called with the number of open runs examined so far, and their total."""

_HALTED: tuple[Outcome, str] = (
    "pending",
    "It is paused or blocked. Its open requests take up the new rule when it is resumed.",
)


@dataclass(frozen=True)
class Order:
    ids: Sequence[str]
    """Shell-style patterns. If empty, every id matches."""
    from_version: int | None
    at: str | None
    unpin: bool
    batch: int
    wait: float
    by: str | None

    def names(self, run_id: str) -> bool:
        return not self.ids or any(run_id == id or fnmatchcase(run_id, id) for id in self.ids)

    def selects(self, run: Run) -> bool:
        if self.from_version not in (None, run.manifest and run.manifest.version):
            return False
        nodes = (loc.visit.node for loc in all_visits(run.root))
        return self.at is None or any(is_within(node, self.at) for node in nodes)


async def migrate(
    connection: Connection, program: Program, order: Order, progress: OnProgress | None
) -> MigrateReport:
    if not 1 <= order.batch <= MOST_IN_A_BATCH:
        raise InvalidValue(f"A batch has 1 to {MOST_IN_A_BATCH} runs.")
    if not 0 < order.wait <= limits.WAIT_SECONDS:
        raise InvalidValue("The wait for a batch must be above zero, and finite.")
    name = program.manifest.name
    ids = [run_id for run_id in await open_ids(connection, name) if order.names(run_id)]
    mover = _Mover(
        connection, program, order, served=bool(await workers(connection.temporal, name))
    )
    runs: list[MigratedRun] = []
    for start in range(0, len(ids), order.batch):
        batch = ids[start : start + order.batch]
        runs += await mover.batch(batch)
        if progress is not None:
            progress(start + len(batch), len(ids))
    return MigrateReport(strategy=name, version=program.manifest.version, runs=runs)


class _Mover:
    def __init__(
        self, connection: Connection, program: Program, order: Order, *, served: bool
    ) -> None:
        self._connection, self._order, self._served = connection, order, served
        self._name, self._program = program.manifest.name, program
        self._dry_run = DryRun([program], limits.MIGRATION_SECONDS)
        self._told: list[Outcome] = []
        self._stopped = False

    async def batch(self, ids: list[str]) -> list[MigratedRun]:
        self._told = []
        runs = await for_each(ids, self._one, at_once=len(ids))
        # A run that is told to move waits for a worker with this graph. If the running workers lack
        # it, stop after one batch, so that not every run is left waiting.
        self._stopped |= self._served and bool(self._told) and "moved" not in self._told
        return runs

    async def _one(self, run_id: str) -> MigratedRun | None:
        version = None
        try:
            view = await view_if_open(self._connection, run_id)
            if view is None or not self._order.selects(view.run):
                return None
            version = view.run.manifest.version if view.run.manifest else None
            outcome, reason = await self._hindrance(view) or await self._tell(view)
        except Unavailable as error:
            outcome, reason = "blocked", str(error)
        return MigratedRun(id=run_id, version=version, outcome=outcome, reason=reason)

    async def _hindrance(self, view: RunView) -> tuple[Outcome, str | None] | None:
        """Why not to signal the run. One that the move would block is better left alone."""
        run, unpins = view.run, view.run.pinned and self._order.unpin
        if self._is_current(run) and not unpins:
            return "current", None
        if run.pinned and not unpins:
            if self._is_on_graph(run):
                return "pending", "It is pinned here, and takes up the new rule at its next job."
            return "pinned", "It is pinned to its version. Add --unpin to move it."
        outcome = await self._dry_run.outcome(view, unpin=True)
        if outcome.verdict == "blocked":
            return "blocked", outcome.reason
        if run.manifest is None and not unpins:
            return "pending", "It starts on the version of the first worker that takes it."
        if self._stopped:
            return "left", "No run of an earlier batch moved. Start workers that have this graph."
        return None

    def _is_current(self, run: Run) -> bool:
        """Whether the run is on this graph, and its open requests have this graph's rules."""
        return self._is_on_graph(run) and not outdated_requests(run, self._program)

    def _is_on_graph(self, run: Run) -> bool:
        """The types count too, since a client checks a message by those that the run has."""
        if run.manifest is None:
            return False
        return self._program.matches(run.graph) and not self._program.retypes(run.graph)

    async def _tell(self, view: RunView) -> tuple[Outcome, str | None]:
        reader = self._connection.reader(view.journal.run_id)
        format = max(view.run.format, await self._connection.format_for(self._name))
        target = self._program.manifest_in(format).identity
        # The run may already have been signaled. If it has stalled since, signal again to retry.
        if view.run.target != target or view.run.stall:
            version, fingerprint = target
            body = {"version": version, "fingerprint": fingerprint, "unpin": self._order.unpin}
            body |= {"id": sending.new_id(), "by": self._order.by}
            verdict = await sending.deliver(
                self._connection.temporal, reader, view, "migrate", body
            )
            if verdict.outcome == "refused":
                return "blocked", verdict.reason
        found: tuple[Outcome, str | None] = "pending", no_worker(self._name)
        if self._served:
            found = "pending", "It was told to move, and no worker has moved it yet."
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._order.wait):
                    view = await reader.view()
                    while (settled := self._settled(view)) is None:
                        view = await reader.next()
                    found = settled
        # A worker has served a halted run too, so that is no reason to stop.
        self._told.append("moved" if found == _HALTED else found[0])
        return found

    def _settled(self, view: RunView) -> tuple[Outcome, str | None] | None:
        run = view.run
        # A worker with an even newer graph moves the run past this version, which also counts.
        if self._is_current(run) or (
            run.manifest and run.graph.version > self._program.manifest.version
        ):
            return "moved", None
        if view.journal.history.closed:
            return "current", "It closed before it could move."
        if self._is_on_graph(run) and not run.outdated:  # Only the rules of its requests are old.
            if run.newest_format == 1:
                return "moved", "In format 1, its open requests keep the rule that they have."
            if run.paused or view.status().status == "blocked":
                return _HALTED
        return ("blocked", run.stall) if run.stall else None
