"""Reads one segment of a run by feeding its events to the machine. It needs no worker."""

import copy
from collections.abc import Iterable, Iterator

from perdure_protocol.events import Event, JobEnded, Opening, ReportedLate, Started
from perdure_protocol.manifest import Manifest
from perdure_protocol.results import Rider
from perdure_protocol.run import Entry, Run
from perdure_protocol.values import StoredValue, refs_in
from perdure_workflows.machine.core import Machine
from perdure_workflows.machine.outputs import Output, Restart


class _Restated:
    """The values that an opening wrote out. A map has one for each finished item, so they are
    listed only for a reader that looks for a value."""

    def __init__(self, opening: Opening | None = None) -> None:
        self._opening = opening
        self._refs: set[str] | None = None

    def changes_of(self, ref: str) -> tuple[StoredValue, ...]:
        if self._opening is None or self._opening.changes is None:
            return ()
        if self._refs is None:
            self._refs = set(refs_in(self._opening))
        return (self._opening.changes,) if ref in self._refs else ()


class Fold:
    def __init__(self, run_id: str, events: Iterable[Event] = (), *, silent: bool = False) -> None:
        """`silent` is as in `Turn`."""
        self.machine = Machine(run_id, silent=silent)
        self.events: list[Event] = []
        """The events fed so far, except those that the machine ignored."""
        self.log: list[Entry] = []
        self.log_lengths: list[int] = []
        """For each of `events`, the length of the log after it."""
        self.changes_by_ref: dict[str, tuple[StoredValue, ...]] = {}
        """For each value reference in a report, the lists of changes that may define it."""
        self._restated = _Restated()
        self.steps: dict[int, int] = {}
        """For each step, how many events lead to it."""
        self.manifests: dict[str, Manifest] = {}
        """Every manifest that the run had in this segment, by its `options` digest."""
        self.manifests_by_step: dict[int, Manifest] = {}
        for event in events:
            self.feed(event)

    @property
    def run(self) -> Run:
        return self.machine.run

    def feed(self, event: Event) -> list[Output]:
        before, first = self.run.segment.events, self.run.step + bool(self.run.root)
        outputs = self.machine.handle(event)
        if not outputs and self.run.segment.events == before:
            return outputs
        self.events.append(event)
        if any(isinstance(output, Restart) for output in outputs):
            self.log, self.steps, self.manifests_by_step = [], {}, {}
        self.log += (output for output in outputs if isinstance(output, Entry))
        self.log_lengths.append(len(self.log))
        if self.run.manifest is not None:
            self.manifests[self.run.graph.options] = self.run.graph
        if self.run.root is not None:
            for step in range(first if _riders(event) else self.run.step, self.run.step + 1):
                self.steps.setdefault(step, len(self.events))
                self.manifests_by_step.setdefault(step, self.run.graph)
        if isinstance(event, Started):
            self._restated = _Restated(event.opening)
            for late in event.opening.run.late if event.opening.run else ():
                self._index(late.report.changes, late.report.result)
        elif isinstance(event, ReportedLate):
            self._index(event.late.report.changes, event.late.report.result)
        elif isinstance(event, JobEnded) and not self.machine.continued:
            self._index(event.report.changes, event.report.result)
            for rider in event.report.riders:
                self._index(rider.changes, rider.result)
        return outputs

    def _index(self, changes: StoredValue | None, source: object) -> None:
        if changes is not None:
            for ref in set(refs_in(source)):
                self.changes_by_ref[ref] = (*self.changes_by_ref.get(ref, ()), changes)

    def changes_of(self, ref: str) -> tuple[StoredValue, ...]:
        """The lists of changes in this segment that may define a value."""
        return *self._restated.changes_of(ref), *self.changes_by_ref.get(ref, ())

    def at(self, step: int) -> Run:
        """The run just after a step of this segment."""
        *earlier, last = self.events[: self.steps[step]]
        before = Fold(self.machine.id, earlier)
        runs = (before.then([event]).run for event in _with_more_and_more_riders(last))
        return next(run for run in runs if run.step >= step)

    def then(self, events: Iterable[Event]) -> "Fold":
        """A copy of this fold with `events` fed to it."""
        other = copy.copy(self)
        other.machine = copy.copy(self.machine)
        other.machine.run = self.run.clone()
        other.events, other.log, other.steps = list(self.events), list(self.log), dict(self.steps)
        other.log_lengths = list(self.log_lengths)
        other.manifests, other.manifests_by_step = (
            dict(self.manifests),
            dict(self.manifests_by_step),
        )
        other.changes_by_ref = dict(self.changes_by_ref)
        for event in events:
            other.feed(event)
        return other


def _riders(event: Event) -> list[Rider]:
    return event.report.riders if isinstance(event, JobEnded) else []


def _with_more_and_more_riders(event: Event) -> Iterator[Event]:
    """The event as it would be with none of its riders, with one, and so on. Each is a step."""
    if isinstance(event, JobEnded):
        for count in range(len(riders := event.report.riders)):
            report = event.report.model_copy(update={"riders": riders[:count]})
            yield event.model_copy(update={"report": report})
    yield event
