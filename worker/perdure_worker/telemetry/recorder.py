"""One worker's telemetry, written to the providers that its process has set."""

import asyncio
import contextvars
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Self

from opentelemetry.metrics import CallbackOptions, Observation
from temporalio.client import Client, WorkflowHistoryEventFilterType

from perdure_protocol.errors import PerdureError
from perdure_protocol.statuses import OPEN
from perdure_worker.telemetry import has_provider
from perdure_worker.telemetry.instruments import Instruments
from perdure_worker.telemetry.runs import LastTask, Note, RunObserver
from perdure_worker.telemetry.spans import Spans
from perdure_worker.telemetry.steps import StepObserver
from perdure_workflows.runs.listing import Filter
from perdure_workflows.temporal import visibility

logger = logging.getLogger("perdure.telemetry")

COUNT_SECONDS = 30.0
_CONFIRM_SECONDS = 60.0
_DRAIN_SECONDS = 5.0

# A meter keeps only the first callback under a name, so all the workers of a process share this.
_open_counts: dict[tuple[str, str], int] = {}


class Recorder:
    def __init__(self, temporal: Client, strategies: Sequence[str]) -> None:
        self._temporal, self._strategies = temporal, strategies
        self._spans, self._instruments = Spans(), Instruments()
        self.observer = StepObserver(self._spans, self._instruments)
        self._loop = asyncio.get_running_loop()
        self._writing: set[asyncio.Task[None]] = set()
        self._counting: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        if has_provider("metrics"):
            self._instruments.meter.create_observable_gauge(
                "perdure.runs.open", [_observe_open_counts], "{run}", "Open runs, by status."
            )
            self._counting = asyncio.create_task(self._keep_counting())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.sleep(0)  # Lets in the notes that a workflow's thread has just sent.
        if self._writing:
            await asyncio.wait(self._writing, timeout=_DRAIN_SECONDS)
        tasks = [*self._writing, *filter(None, [self._counting])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for name in self._strategies:
            _forget(name)

    def run_observer(self) -> RunObserver:
        return RunObserver(self._spans, self._instruments, self._deliver)

    def _deliver(self, notes: list[Note], last: LastTask | None) -> None:
        def begin() -> None:
            task = asyncio.create_task(self._write(notes, last))
            self._writing.add(task)
            task.add_done_callback(self._writing.discard)

        self._loop.call_soon_threadsafe(begin, context=contextvars.Context())

    async def _write(self, notes: list[Note], last: LastTask | None) -> None:
        try:
            if last is None or await self._took_effect(last):
                for note in notes:
                    note()
        except Exception:
            logger.exception("Some of a run's telemetry was not recorded")

    async def _took_effect(self, task: LastTask) -> bool:
        """Whether the task closed its execution. If not, it reruns and would report twice."""
        handle = self._temporal.get_workflow_handle(task.run_id, run_id=task.execution)
        closing = handle.fetch_history_events(
            wait_new_event=True, event_filter_type=WorkflowHistoryEventFilterType.CLOSE_EVENT
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONFIRM_SECONDS):
                async for event in closing:
                    attributes = getattr(event, event.WhichOneof("attributes") or "")
                    closer = getattr(attributes, "workflow_task_completed_event_id", None)
                    return closer == task.started_event + 1
        return False

    async def _keep_counting(self) -> None:
        """Counts open runs through Temporal, since no worker sees them all or survives restarts."""
        while True:
            for name in self._strategies:
                try:
                    for status in OPEN:
                        query = Filter(strategy=name, status=status).counting_query()
                        _open_counts[name, status] = await visibility.count(self._temporal, query)
                except PerdureError as error:
                    logger.debug("Could not count the runs of '%s': %s", name, error)
                    _forget(name)  # Report a gap rather than a stale count.
            await asyncio.sleep(COUNT_SECONDS)


def _forget(strategy: str) -> None:
    for status in OPEN:
        _open_counts.pop((strategy, status), None)


def _observe_open_counts(options: CallbackOptions) -> Iterator[Observation]:
    for (name, status), count in _open_counts.copy().items():
        yield Observation(count, {"perdure.strategy": name, "perdure.status": status})
