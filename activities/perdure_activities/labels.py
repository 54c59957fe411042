"""Calls a strategy's `labels=` on each new state of a run. What it raises never fails a step."""

import asyncio
from collections.abc import Callable

from perdure_activities.error_text import described
from perdure_activities.user_code import in_thread
from perdure_protocol import limits, results
from perdure_protocol.errors import Fail, InvalidValue
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import Job, Place
from perdure_protocol.labels import DerivedLabels, LabelValues, checked_labels
from perdure_protocol.manifest import parent
from perdure_protocol.results import Result
from perdure_protocol.values import Handle
from perdure_store.states import States
from perdure_strategies.graph.program import Program


class Labeler:
    """Follows the results of one job: its own, and then its riders."""

    def __init__(self, job: Job, program: Program, states: States) -> None:
        self._program, self._states, self._mark = program, states, job.labels_mark
        self._function = program.graphs[""]._labels
        self._is_needed = Rule.DERIVED_LABELS.applies(job) and bool(self._function or self._mark)

    async def after(self, result: Result, place: Place | None) -> DerivedLabels | None:
        """The run's labels after a result, if they are other than before."""
        if not self._is_needed or (state := self._state_after(result, place)) is None:
            return None
        try:
            labels = await self._of(state)
        except asyncio.CancelledError:  # Even a stopping worker must return the result.
            return None
        before, self._mark = self._mark, labels.mark
        return None if before == self._mark else labels

    def _state_after(self, result: Result, place: Place | None) -> Handle | None:
        """The run's outermost state. None if the result is not about that."""
        match result:
            case results.Bound() | results.Validated():
                return result.state
            case results.Moved(root=root) | results.Planned(moved=results.Moved(root=root)):
                return root.state if root else None
            case results.Stepped() | results.Asked() | results.Opened() if place and not place.base:
                outermost = not self._program.manifest.owner(parent(place.node))
                return (result.state or place.state) if outermost else None
        return None

    async def _of(self, handle: Handle) -> DerivedLabels:
        if (function := self._function) is None:
            return DerivedLabels()
        try:
            value, spare = await self._states.load(handle), self._states.spare(handle)
            state, _ = self._program.models[""].lend(value, spare)
            return DerivedLabels(values=checked_labels(await _in_time(lambda: function(state))))
        except (Exception, Fail) as error:
            problem = str(error if isinstance(error, InvalidValue) else described(error))
            return DerivedLabels(problem=problem[: limits.SUMMARY_MESSAGE_CHARS])


async def _in_time(function: Callable[[], LabelValues]) -> LabelValues:
    """The result of the step waits for it, and that may be an effect's."""
    try:
        async with asyncio.timeout(limits.LABELS_SECONDS) as deadline:
            return await in_thread(function)
    except TimeoutError:
        if deadline.expired():
            raise InvalidValue(f"It took over {limits.LABELS_SECONDS:g} s.") from None
        raise
