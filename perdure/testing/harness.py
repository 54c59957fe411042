"""A client whose server and workers are in this process, under a clock that the test controls."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self, cast, get_args

from temporalio.client import Client as Temporal

from perdure.client.client import Client
from perdure.testing.activities import Activities, serve_call
from perdure.testing.execution import Activity, Execution
from perdure.testing.models import Script, ScriptedGateway
from perdure.testing.server import Server
from perdure.testing.waitlists import WaitlistWorkflow
from perdure.testing.worker import LocalWorker, Moment
from perdure_activities.attempt import Services
from perdure_activities.lifespans import open_lifespans
from perdure_protocol import limits
from perdure_protocol.decisions import moment as moment_of
from perdure_protocol.errors import InvalidValue
from perdure_protocol.jobs import Call
from perdure_protocol.records import Duration, digest, seconds
from perdure_store import open_blob_store
from perdure_store.interface import Store
from perdure_store.sql import SqlStore
from perdure_strategies.graph import nodes
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.compiler import programs_by_name
from perdure_strategies.graph.program import Program
from perdure_workflows.machine.status import alarms, positions, status_of
from perdure_workflows.runs import sending
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.garbage import Collected
from perdure_workflows.runs.reading import Reader, RunView
from perdure_workflows.temporal.requests import now_ms
from perdure_workflows.waitlists import registration


@dataclass(frozen=True)
class _Crash:
    at: str
    moment: Moment


class Harness(Client):
    """Runs strategies with the real machine and executor, and no server. Use it with `async with`.

    A run moves only while the test waits for it, one job at a time. Waiting for a run that has
    nothing to do before a timer skips to that timer.

    Args:
        strategies: Those to serve. `start` adds the one it is given, if none has that name.
        model: Writes the reply to every model request. It must depend on the request alone.
        deps: Given to nodes as `ctx.deps`, in place of what the lifespans would yield.
        activities: Functions by name, in place of the activities that `activity` nodes call.
        seed: Harnesses with the same seed give their runs the same effect keys.
    """

    def __init__(
        self,
        *strategies: Graph[Any, Any],
        model: Script | None = None,
        deps: object = None,
        activities: Activities | None = None,
        seed: str | None = None,
    ) -> None:
        self.deps = deps
        self.activities = dict(activities or {})
        self._server = Server(seed or sending.new_id(), now_ms(), self._idle)
        self._stack = AsyncExitStack()
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-"))
        store = SqlStore(f"sqlite:///{folder}/store.db")
        super().__init__(self._server.client, store=store)
        self._gateway = ScriptedGateway(model)
        self._services = Services(blobs=self._connection.blobs, models=self._gateway)
        self._stack.callback(store.close)
        self._stack.push_async_callback(self._gateway.aclose)
        self._stack.push_async_callback(self._services.mcp.aclose)
        self._workers: dict[str, LocalWorker] = {}
        self._server.served = self._workers
        self._unregistered: dict[str, list[Program]] = {}
        self._server.before_describing = self._register
        self._crashes: list[_Crash] = []
        self._moving = asyncio.Lock()
        if strategies:
            self.deploy(*strategies)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._stack.aclose()
        if kind is None and self._crashes:
            crash = self._crashes[0]
            missing = "an effect or an undo" if crash.moment == "during" else "a job of its own"
            raise AssertionError(
                f"The crash {crash.moment} '{crash.at}' never happened: no node of that name or "
                f"path ran as {missing}."
            )

    @property
    def model(self) -> Script | None:
        return self._gateway.script

    @model.setter
    def model(self, script: Script | None) -> None:
        self._gateway.script = script

    @property
    def now(self) -> datetime:
        """The time as runs see it. The clocks that nodes read are not changed."""
        return moment_of(self._server.now_ms)

    def deploy(self, *strategies: Graph[Any, Any]) -> None:
        """Replaces the workers of these strategies. Older versions among them serve pinned runs.

        Their children are served too, unless a strategy of that name is served already.
        """
        deployed = programs_by_name(strategies)
        for name, programs in deployed.items():
            self._workers[name] = LocalWorker(self._server, programs, self._services)
            self._unregistered[name] = programs
        for node in (n for each in deployed.values() for n in each[-1].nodes.values()):
            child = node.strategy if isinstance(node, nodes.Child) else None
            if isinstance(child, Graph) and child.name not in self._workers:
                self.deploy(child)
        self._wake_parked()

    def crash(self, at: str, moment: Moment = "after") -> None:
        """Kills the worker once, the next time that it works on the node of that name or path.

        `before`: none of the node has run. `during`: an effect is marked as begun, and has not
        been called. `after`: the node has run, and its result is lost.
        """
        if moment not in get_args(Moment):
            raise InvalidValue('The moment of a crash is "before", "during" or "after".')
        self._crashes.append(_Crash(at, moment))

    async def advance(self, duration: Duration = 0) -> None:
        """Lets that much time pass, in which schedules fire and every run does all that it can."""
        if not 0 <= seconds(duration) <= limits.WAIT_SECONDS:
            raise InvalidValue("Time moves forward, by a hundred years at most.")
        end_ms = self._server.now_ms + round(seconds(duration) * 1000)
        self._wake_parked()
        async with self._moving:
            while await self._move() or self._skip(end_ms):
                pass
            self._server.pass_time(end_ms)

    async def gc(
        self, *, older_than: Duration | None = None, dry_run: bool = False, adopt: bool = False
    ) -> Collected:
        """The store is the harness's own, so there is no need to `adopt` it."""
        return await super().gc(older_than=older_than, dry_run=dry_run, adopt=True)

    def _connect(self, temporal: Temporal, store: Store | str | None) -> Connection:
        """Connects without the environment's keys or format, and uses the harness's clock."""
        return _Connection(
            temporal, open_blob_store(store, None), None, lambda: self._server.now_ms
        )

    def _program(self, strategy: Graph[Any, Any]) -> Program:
        if strategy.name not in self._workers:
            self.deploy(strategy)
        served = self._workers[strategy.name].programs
        return next((p for p in served if p.graphs[""] is strategy), None) or super()._program(
            strategy
        )

    async def _register(self) -> None:
        """Does what a worker does as it starts. `deploy` cannot, since it is not async."""
        while self._unregistered:
            manifests = [program.manifest for program in self._unregistered.popitem()[1]]
            if any(manifest.has_keys for manifest in manifests):
                salt = digest(self._server.seed, manifests[0].name)
                await registration.register(self.temporal, manifests, renew=True, salt=salt)

    def _wake_parked(self) -> None:
        for execution in self._server.latest.values():
            for activity in execution.activities.values():
                activity.dormant = False

    async def _idle(self, awaited: Execution) -> None:
        """Makes progress while a caller waits for a run's history to grow."""
        length = len(awaited.history)
        await asyncio.sleep(0)  # So that a timeout can end the wait, and other tasks get a turn.
        async with self._moving:
            if len(awaited.history) > length or await self._move():
                return
            due = min(self._alarms(awaited), default=None)
            if due is None or not self._skip(due):
                raise TimeoutError(self._why_for_ever(awaited))

    def _alarms(self, awaited: Execution, seen: tuple[Execution, ...] = ()) -> Iterator[int]:
        """The times at which the run may go on: its own, and those of whatever it waits for."""
        run, latest = awaited.machine.run, self._server.latest
        children = [each.child.id for each in run.all_progress() if each.child]
        # To look at an open child again and again would lead nowhere.
        looks = {
            time
            for each in run.all_progress()
            if each.child and each.child.since_ms and _is_open(latest.get(each.child.id))
            for time in (
                each.not_before_ms if each.trouble and not each.delays else None,
                getattr(each, "wake_ms", None),
            )
        }
        if not children or {*alarms(run, self._server.now_ms)} - looks:
            yield from awaited.timers
        others = [*children]
        for ticket in (each for each in run.tickets if not (each.granted or each.offered)):
            if isinstance(found := self._server.others.get(ticket.waitlist), WaitlistWorkflow):
                yield from found.timers
                others += [each.run for each in found.waitlist.waiters.values() if each.holds]
        for other in filter(None, map(latest.get, others)):
            if other not in seen:
                yield from self._alarms(other, (*seen, awaited))

    def _why_for_ever(self, awaited: Execution) -> str:
        run, opening = awaited.machine.run, f"Run {awaited.run_id} would keep you waiting for ever"
        if awaited.strategy not in self._workers:
            return f"{opening}: nothing serves '{awaited.strategy}'. Give it to `deploy`."
        for activity in awaited.activities.values():
            if isinstance(call := activity.job.task, Call):
                return f"{opening}: give the harness `activities={{{call.activity.name!r}: ...}}`."
        return (
            f"{opening}: it is {status_of(run)[0]} at {', '.join(positions(run))}. Use `wait()`, "
            "and then give it the decision, message or command that it needs."
        )

    def _skip(self, limit_ms: int) -> bool:
        """Moves the clock to the next timer, unless that lies past the limit."""
        due = min(self._server.timers(), default=None)
        if due is None or due > limit_ms:
            return False
        self._server.pass_time(due)
        return True

    async def _move(self) -> bool:
        """Runs one workflow task or one job, or fires a schedule. False if there is none."""
        if await self._server.scheduler.work():
            return True
        for waitlist in self._server.waitlists():
            moves = waitlist.moves(self._connection, self._server.latest)
            if waitlist.strategy in self._workers and (move := next(moves, None)):
                await move()
                return True
        runs = self._server.latest.values()
        served = [each for each in runs if each.open and each.strategy in self._workers]
        for execution in (each for each in served if each.arrived):
            self._server.work(execution)
            return True
        for execution in served:
            for activity in execution.activities.values():
                call = activity.job.task
                if isinstance(call, Call):
                    if function := self.activities.get(call.activity.name):
                        await serve_call(activity, call, function, self._fate(activity))
                        return True
                elif not activity.dormant:
                    await self._serve(activity, self._fate(activity))
                    return True
        return False

    def _fate(self, activity: Activity) -> Moment | None:
        place = activity.job.place
        for crash in self._crashes:
            possible = activity.acts or crash.moment != "during"
            spec = place and activity.execution.machine.run.graph.nodes.get(place.node)
            if spec and spec.activity and not isinstance(activity.job.task, Call):
                continue  # The crash is that of the worker which has the activity.
            if possible and place is not None and crash.at in (place.node, place.path):
                self._crashes.remove(crash)
                return crash.moment
        return None

    @property
    def _allows_riders(self) -> bool:
        """A crash at a block needs its entry to be a job of its own."""
        return not self._crashes

    async def _serve(self, activity: Activity, crash: Moment | None) -> None:
        worker, deps = self._workers[activity.execution.strategy], self._services.deps
        if self.deps is None:
            await open_lifespans(worker.programs, deps, self._stack)
        else:
            graphs = (graph for program in worker.programs for graph in program.graphs.values())
            deps.update(dict.fromkeys(graphs, self.deps))
        if not self._allows_riders:
            activity.job = activity.job.model_copy(update={"exits": None})
        try:
            async with self._until_interrupted(activity):
                await worker.serve(activity, crash)
        except BaseException:  # The wait was canceled, perhaps in the middle of an effect.
            activity.execution.time_out(activity)
            raise

    @asynccontextmanager
    async def _until_interrupted(self, activity: Activity) -> AsyncIterator[None]:
        """Other commands wait for the job in hand. An interrupt is taken at once, to end it."""
        execution, limit = activity.execution, asyncio.timeout(None)

        def take() -> None:
            self._server.work(execution)
            if not (activity.wanted or limit.expired()):
                limit.reschedule(0)

        try:
            async with limit:
                execution.on_interrupt = take
                yield
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            execution.on_interrupt = None


class _Connection(Connection):
    def reader(self, run_id: str) -> Reader:
        return _Reader(self.temporal, self.blobs, run_id, self.clock)


class _Reader(Reader):
    async def _summary_says_working(self) -> bool:
        return False  # In the harness, a run advances only when its history is read.

    async def _soon(self, seconds: float) -> RunView:
        await cast(Server, self._temporal).idle_once(self._run_id)
        return await self.view()


def _is_open(execution: Execution | None) -> bool:
    return execution is not None and execution.open
