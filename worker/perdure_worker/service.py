"""Serves strategies: one Temporal worker for each queue, and all that those workers share."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from typing import Any, TypedDict

from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker, WorkerConfig

from perdure_activities.attempt import Services
from perdure_activities.executor import NEEDS_FORMAT_2, Executor
from perdure_activities.lifespans import open_lifespans
from perdure_protocol import limits, stored_names
from perdure_protocol.errors import InvalidValue
from perdure_protocol.formats import configured_format, worker_identity
from perdure_protocol.records import Duration, seconds
from perdure_store.blob_store import BlobStore
from perdure_store.sql import replacements
from perdure_store.states import StateCache
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.compiler import programs_by_name
from perdure_worker import holders, queues, telemetry
from perdure_worker.activity import Runtime, job_activity
from perdure_worker.attempts import Journals
from perdure_worker.fleet import Fleet
from perdure_worker.heartbeats import Heartbeater
from perdure_worker.indexing import Index
from perdure_worker.registering import registered
from perdure_workflows.resets import ResetRunner
from perdure_workflows.temporal.store_binding import bind_store
from perdure_workflows.waitlists import names as waitlist_names
from perdure_workflows.waitlists.workflow import WaitlistWorkflow
from perdure_workflows.workflow import EagerControl, WorkflowObserver, workflow_class

logger = logging.getLogger("perdure.worker")


class WorkerOptions(TypedDict, total=False):
    heartbeat_timeout: Duration
    """How long a worker may be silent before its steps go to another. 20 s by default, and 2.5 s
    on the embedded server."""
    sticky_timeout: Duration
    """How long a run waits for the worker that has it in memory. 1 s by default."""
    graceful_timeout: Duration
    """How long running steps get to finish when the worker stops. 25 s by default."""
    migration_timeout: Duration
    """The time limit for one run's migration. 20 s by default."""
    max_concurrent_steps: int
    """The most steps that run at once, for each strategy and each named queue. 100 by default."""
    max_cached_runs: int
    """The most runs kept in memory, for each strategy. 500 by default."""
    segment_events: int
    """The results, commands and timers after which a run started here continues as new."""
    queues: Sequence[str]
    """Serve only these queues. A strategy's own has the strategy's name. By default, all."""


_DEFAULTS: WorkerOptions = {
    "heartbeat_timeout": 20,
    "sticky_timeout": 1,
    "graceful_timeout": 25,
    "migration_timeout": limits.MIGRATION_SECONDS,
    "max_concurrent_steps": 100,
    "max_cached_runs": 500,
    "segment_events": limits.SEGMENT_EVENTS,
}
EMBEDDED_DEFAULTS: WorkerOptions = {"heartbeat_timeout": 2.5}
"""With the server on the same machine, a crash is soon seen and a lost connection is rare."""
_LEAST = {"heartbeat_timeout": 1, "sticky_timeout": 1, "max_cached_runs": 2, "segment_events": 5}

# Settings for a Temporal worker that runs none of the user's own workflows.
_ALONE = WorkerConfig(
    # Debug mode runs the machine on the event loop, not in a thread with deadlock detection.
    # The machine is pure and quick, so switching threads would cost more than running it.
    debug_mode=True,
    # Keep many polls open: a task that finds none goes through the server's database.
    workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(16),
    nonsticky_to_sticky_poll_ratio=0.125,
)


class Service:
    def __init__(
        self, strategies: Sequence[Graph[Any, Any]], blobs: BlobStore | None, options: WorkerOptions
    ) -> None:
        self.options = checked_options(options)
        self.programs = programs_by_name(strategies)
        if not self.programs:
            raise InvalidValue("A worker needs at least one strategy.")
        if configured_format() == 1:
            for name in (n for n, all in self.programs.items() if all[-1].manifest.routing):
                raise InvalidValue(NEEDS_FORMAT_2.format(name=name))
        for name, versions in self.programs.items():
            if blobs is None and any(each.graphs[""]._record_prompts for each in versions):
                raise InvalidValue(
                    f"'{name}' has record_prompts=True, which needs a store. Set PERDURE_STORE "
                    "for every worker and client."
                )
        self.own_queues, named = queues.served(self.programs, self.options.get("queues"))
        self.named_queues = {stored_names.NAMED_QUEUE + queue.name: queue for queue in named}
        """By their task queues."""
        self.task_queues = [*self.own_queues, *self.named_queues]
        self._fleets = {name: Fleet(name, configured_format()) for name in self.own_queues}
        self._services = Services(
            blobs=blobs,
            segment_events=self.options["segment_events"],
            local_batch_seconds=limits.LOCAL_BATCH_SECONDS,
            migration_timeout=seconds(self.options["migration_timeout"]),
        )
        self._executors = {n: Executor(all, self._services) for n, all in self.programs.items()}
        self._index = Index(self._become_searchable)
        self._runtime: Runtime | None = None
        self._store_replacements = 0
        self._run_observer: Callable[[], WorkflowObserver | None] = lambda: None

    def config(self, name: str, *, versioned: bool = False) -> WorkerConfig:
        """The settings of the Temporal worker for one of `task_queues`."""
        if name in self.named_queues:
            return self._named_config(name)
        options = self.options
        heartbeat, fleet = _delta(options["heartbeat_timeout"]), self._fleets[name]
        return WorkerConfig(
            task_queue=name,
            workflows=[
                workflow_class(
                    heartbeat,
                    lambda: fleet.writes,
                    lambda: self._run_observer(),
                    searchable=lambda: self._services.searchable,
                    label_terms=self._index.label_terms,
                    versioned=versioned,
                )
            ],
            activities=[job_activity(self._executors, self._current_runtime)],
            interceptors=[EagerControl()],
            unsandboxed_workflow_runner=ResetRunner(),
            sticky_queue_schedule_to_start_timeout=_delta(options["sticky_timeout"]),
            graceful_shutdown_timeout=_delta(options["graceful_timeout"]),
            max_concurrent_activities=options["max_concurrent_steps"],
            max_cached_workflows=options["max_cached_runs"],
            # After a kill, many runs replay at once. More than this would starve each other.
            max_concurrent_workflow_tasks=min(32, options["max_cached_runs"]),
        )

    def _named_config(self, task_queue: str) -> WorkerConfig:
        return WorkerConfig(
            task_queue=task_queue,
            activities=[job_activity(self._executors, self._current_runtime)],
            graceful_shutdown_timeout=_delta(self.options["graceful_timeout"]),
            max_concurrent_activities=self.options["max_concurrent_steps"],
            max_task_queue_activities_per_second=self.named_queues[task_queue].per_second,
        )

    def _waitlists_config(self, name: str) -> WorkerConfig:
        return WorkerConfig(
            task_queue=waitlist_names.queue(name),
            workflows=[WaitlistWorkflow],
            activities=holders.activities(lambda: self._current_runtime().connection),
            sticky_queue_schedule_to_start_timeout=_delta(self.options["sticky_timeout"]),
            max_cached_workflows=self.options["max_cached_runs"],
            max_concurrent_workflow_tasks=min(32, self.options["max_cached_runs"]),
        )

    @asynccontextmanager
    async def serving(self, temporal: Client, names: Sequence[str]) -> AsyncIterator[None]:
        """Opens what the strategies need, and runs a Temporal worker for each of `names`."""
        services = self._services
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._index.watched(temporal))
            stack.push_async_callback(services.models.aclose)
            stack.push_async_callback(services.mcp.aclose)
            if services.blobs is not None:
                noting = asyncio.create_task(bind_store(temporal, services.blobs.store))
                stack.callback(noting.cancel)
            for fleet in self._fleets.values():
                stack.callback(asyncio.create_task(fleet.watch(temporal)).cancel)
            comparing = asyncio.create_task(queues.warn_of_other_rates(temporal, self.named_queues))
            stack.callback(comparing.cancel)
            for programs in self.programs.values():
                await open_lifespans(programs, services.deps, stack)
            if telemetry.in_use():
                await self._open_telemetry(stack, temporal)
            heartbeater = stack.enter_context(Heartbeater(temporal))
            journals = Journals(temporal, services.blobs)
            grace = seconds(self.options["graceful_timeout"])
            self._runtime = Runtime(temporal, heartbeater, journals, grace, services.blobs)
            configs = [*map(self.config, names)]
            for name in self.own_queues:
                if await stack.enter_async_context(registered(temporal, self.programs[name])):
                    configs.append(self._waitlists_config(name))
            workers = [_worker(temporal, config) for config in configs]
            for worker in workers:
                await stack.enter_async_context(worker)
            try:
                yield
            finally:  # All at once, so that they share one grace period.
                await asyncio.gather(*(worker.shutdown() for worker in workers))

    def _become_searchable(self) -> None:
        self._services.searchable = True

    async def _open_telemetry(self, stack: AsyncExitStack, temporal: Client) -> None:
        from perdure_worker.telemetry.recorder import Recorder

        services = self._services
        recorder = Recorder(temporal, list(self.programs))
        await stack.enter_async_context(recorder)
        services.observer = services.models.observer = recorder.observer
        self._run_observer = recorder.run_observer

    def _current_runtime(self) -> Runtime:
        """Each job begins here. If the store was replaced, it must load its state afresh.

        Otherwise a run would go on from memory, and close with a state that nobody can read.
        """
        assert self._runtime is not None
        blobs = self._services.blobs
        if blobs and (count := replacements(blobs.store)) != self._store_replacements:
            self._store_replacements, self._services.cache = count, StateCache()
            self._runtime.journals = Journals(self._runtime.temporal, blobs)
        return self._runtime


def _worker(temporal: Client, config: WorkerConfig) -> Worker:
    hook = sys.breakpointhook  # Debug mode replaces it, and a node's breakpoint() would misfire.
    try:
        named = WorkerConfig(identity=worker_identity(temporal.identity))
        return Worker(temporal, **config | _ALONE | named)  # type: ignore[misc]
    except RuntimeError as error:
        if "overlapping worker task types" not in str(error):
            raise
        name = config["task_queue"].removeprefix(stored_names.NAMED_QUEUE)
        raise InvalidValue(
            f"Another worker of this client already serves the queue '{name}'. Give one Worker all "
            "the strategies that share it."
        ) from None
    finally:
        sys.breakpointhook = hook


def checked_options(options: WorkerOptions) -> WorkerOptions:
    given: dict[str, Any] = dict(options)
    given.pop("queues", None)
    for name, value in given.items():
        if name not in _DEFAULTS:
            raise TypeError(
                f"A worker has no option '{name}'. It has: {', '.join(_DEFAULTS)}, queues."
            )
        least = _LEAST.get(name, 1 if name == "max_concurrent_steps" else 0)
        if not least <= seconds(value) <= limits.WAIT_SECONDS:
            raise InvalidValue(f"A worker's {name} must be at least {least}, and finite.")
    return _DEFAULTS | options


def _delta(duration: Duration) -> timedelta:
    return timedelta(seconds=seconds(duration))
