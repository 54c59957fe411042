"""Serves strategies: one Temporal worker for each name, and all that those workers share."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import Worker, WorkerConfig

from perdure_activities.attempt import Services, Superseded
from perdure_activities.executor import Executor
from perdure_activities.store.vault import Vault
from perdure_strategies import answers, limits
from perdure_strategies.answers import Report
from perdure_strategies.compiler import compile_strategy
from perdure_strategies.errors import InvalidValue, PerdureError
from perdure_strategies.graph import Graph
from perdure_strategies.jobs import Job
from perdure_strategies.program import Program
from perdure_strategies.records import FORMAT, Duration, seconds
from perdure_worker import telemetry
from perdure_worker.attempts import Journals, TemporalAttempt
from perdure_worker.heartbeats import Heart, Pulse
from perdure_worker.search_attributes import ensure_search_attributes
from perdure_workflows import wire
from perdure_workflows.workflow import EagerControl, Witness, workflow_class

logger = logging.getLogger("perdure.worker")

_QUIET_TRIES = 8  # A parked job looks this often for a better worker before it reports.


class WorkerOptions(TypedDict, total=False):
    heartbeat_timeout: Duration
    """How long a worker may be silent before its steps go to another. 2.5 s by default."""
    sticky_timeout: Duration
    """How long a run waits for the worker that has it in memory. 1 s by default."""
    graceful_timeout: Duration
    """How long running steps get to finish when the worker stops. 25 s by default."""
    migration_timeout: Duration
    """For the migration of one run. 20 s by default."""
    max_concurrent_steps: int
    """For each strategy. 100 by default."""
    max_cached_runs: int
    """For each strategy. 500 by default."""
    segment_events: int
    """How many answers, commands and timers fill a history of the runs that start here."""


_DEFAULTS: WorkerOptions = {
    "heartbeat_timeout": 2.5,
    "sticky_timeout": 1,
    "graceful_timeout": 25,
    "migration_timeout": limits.MIGRATION_SECONDS,
    "max_concurrent_steps": 100,
    "max_cached_runs": 500,
    "segment_events": limits.SEGMENT_EVENTS,
}
_LEAST = {"heartbeat_timeout": 1, "sticky_timeout": 1, "max_cached_runs": 2, "segment_events": 5}


@dataclass
class _Running:
    temporal: Client
    heart: Heart
    journals: Journals


class Service:
    def __init__(
        self, strategies: Sequence[Graph[Any, Any]], vault: Vault | None, options: WorkerOptions
    ) -> None:
        self.options = _checked(options)
        self.programs: dict[str, list[Program]] = {}
        for strategy in dict.fromkeys(strategies):
            versions = self.programs.setdefault(strategy.name, [])
            if any(program.manifest.version == strategy.version for program in versions):
                raise InvalidValue(
                    f"Two strategies are both version {strategy.version} of '{strategy.name}'. "
                    "Give one another name or version."
                )
            versions.append(compile_strategy(strategy))
        if not self.programs:
            raise InvalidValue("A worker needs at least one strategy.")
        self._services = Services(
            vault=vault,
            segment_events=self.options["segment_events"],
            migration_timeout=seconds(self.options["migration_timeout"]),
        )
        self._running: _Running | None = None
        self._witness: Callable[[], Witness | None] = lambda: None

    def config(self, name: str) -> WorkerConfig:
        """The settings of the Temporal worker for one strategy."""
        options = self.options
        return WorkerConfig(
            task_queue=name,
            workflows=[
                workflow_class(_delta(options["heartbeat_timeout"]), lambda: self._witness())
            ],
            activities=[self._activity(Executor(self.programs[name], self._services))],
            interceptors=[EagerControl()],
            sticky_queue_schedule_to_start_timeout=_delta(options["sticky_timeout"]),
            graceful_shutdown_timeout=_delta(options["graceful_timeout"]),
            max_concurrent_activities=options["max_concurrent_steps"],
            max_cached_workflows=options["max_cached_runs"],
        )

    @asynccontextmanager
    async def serving(self, temporal: Client, names: Sequence[str]) -> AsyncIterator[None]:
        """Opens what the strategies need, and runs Temporal workers for those of these names."""
        services = self._services
        async with AsyncExitStack() as stack:
            services.searchable = await ensure_search_attributes(temporal)
            stack.push_async_callback(services.models.aclose)
            stack.push_async_callback(services.mcp.aclose)
            await self._open_lifespans(stack)
            if telemetry.in_use():
                await self._open_telemetry(stack, temporal)
            heart = stack.enter_context(Heart(temporal))
            self._running = _Running(temporal, heart, Journals(temporal, services.vault))
            workers = [Worker(temporal, **self.config(name)) for name in names]  # type: ignore[misc]
            for worker in workers:
                await stack.enter_async_context(worker)
            try:
                yield
            finally:  # All at once, so that they share one grace period.
                await asyncio.gather(*(worker.shutdown() for worker in workers))

    async def _open_telemetry(self, stack: AsyncExitStack, temporal: Client) -> None:
        from perdure_worker.telemetry.recorder import Recorder

        services = self._services
        recorder = Recorder(temporal, list(self.programs), searchable=services.searchable)
        await stack.enter_async_context(recorder)
        services.observer = services.models.observer = recorder.observer
        self._witness = recorder.witness

    async def _open_lifespans(self, stack: AsyncExitStack) -> None:
        programs = (program for versions in self.programs.values() for program in versions)
        for graph in dict.fromkeys(g for program in programs for g in program.graphs.values()):
            if graph._lifespan is not None:
                try:
                    deps = await stack.enter_async_context(asynccontextmanager(graph._lifespan)())
                except Exception as error:
                    raise PerdureError(
                        f"The lifespan of '{graph.name}' raised {type(error).__name__}: {error}"
                    ) from error
                self._services.deps[graph] = deps

    def _activity(self, executor: Executor) -> Callable[[Sequence[RawValue]], Awaitable[RawValue]]:
        # It is dynamic, so that it can also answer for a node that this graph no longer has.
        @activity.defn(dynamic=True)
        async def run_job(arguments: Sequence[RawValue]) -> RawValue:
            given = wire.decode(arguments[0].payload)
            if given["format"] > FORMAT:
                reason = f"The run is in format {given['format']}. Upgrade Perdure on its workers."
                report = Report(format=FORMAT, answer=answers.HandedBack(reason=reason))
            else:
                report = await self._attempt(executor, Job.model_validate(given))
            if keeps_waiting(given.get("parked"), report, activity.info().attempt):
                raise ApplicationError(
                    "The run is parked: see `perdure status`.",
                    category=ApplicationErrorCategory.BENIGN,
                )
            return wire.encode(report.to_json())

        return run_job

    async def _attempt(self, executor: Executor, job: Job) -> Report:
        running, info = self._running, activity.info()
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert running and task and info.workflow_id and info.workflow_run_id
        timeout = seconds(info.heartbeat_timeout or self.options["heartbeat_timeout"])
        context = contextvars.copy_context()
        pulse = Pulse(
            info.task_token,
            timeout,
            stop=lambda: loop.call_soon_threadsafe(task.cancel),
            # Never bare: the SDK sends it in its own time, and could erase a later mark.
            nudge=lambda: context.run(activity.heartbeat, attempt.mark or answers.BEGAN),
        )
        attempt: TemporalAttempt = TemporalAttempt(
            info.workflow_id,
            info.workflow_run_id,
            job.number,
            running.temporal,
            running.journals,
            running.heart,
            pulse,
        )
        running.heart.pulses.add(pulse)
        try:
            # A worker that was frozen or blocked wakes to attempts that others have since made.
            if (datetime.now(UTC) - info.started_time).total_seconds() > timeout / 2:
                await attempt.fence(None)
            return await executor.run(job, attempt)
        except (Superseded, asyncio.CancelledError):
            stopping = activity.is_worker_shutdown()
            reason = "its worker was stopped" if stopping else "it was interrupted"
            answer = answers.Interrupted(reason=reason, mark=attempt.mark, crashed=not stopping)
            return Report(format=job.format, answer=answer)
        finally:
            running.heart.pulses.discard(pulse)


def keeps_waiting(parked: str | None, report: Report, attempt: int) -> bool:
    answer = report.answer
    if parked is None or not isinstance(answer, answers.HandedBack | answers.Stalled):
        return False
    return answer.reason == parked or attempt < _QUIET_TRIES


def _checked(options: WorkerOptions) -> WorkerOptions:
    given: dict[str, Any] = dict(options)
    for name, value in given.items():
        if name not in _DEFAULTS:
            raise TypeError(f"A worker has no option '{name}'. It has: {', '.join(_DEFAULTS)}.")
        least = _LEAST.get(name, 1 if name == "max_concurrent_steps" else 0)
        if not least <= seconds(value) <= limits.WAIT_SECONDS:
            raise InvalidValue(f"A worker's {name} must be at least {least}, and finite.")
    return _DEFAULTS | options


def _delta(duration: Duration) -> timedelta:
    return timedelta(seconds=seconds(duration))
