"""Holds one attempt at a node's task: its state, its context and its retry decision."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from perdure_activities import tracebacks
from perdure_activities.attempt import Attempt, Services
from perdure_activities.error_text import described
from perdure_activities.node_services import NodeServices
from perdure_activities.user_code import call
from perdure_protocol import backoff, limits, supersteps
from perdure_protocol.decisions import Decision
from perdure_protocol.errors import InvalidValue, PermanentError, RetryAfter
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import Job, Place
from perdure_protocol.manifest import On, parent
from perdure_protocol.records import Json
from perdure_protocol.results import Ended, Fate, Faulted, Report, Stepped
from perdure_protocol.usage import Usage
from perdure_protocol.values import Handle
from perdure_protocol.waitlists import Published
from perdure_store.states import States
from perdure_strategies.context import Context
from perdure_strategies.graph.catching_up import MEND, CaughtUp
from perdure_strategies.graph.nodes import Effect, Function, Map, Node
from perdure_strategies.graph.program import Program
from perdure_strategies.state.model import Lent, StateModel
from perdure_strategies.state.paging import Spare

N = TypeVar("N", bound=Node, covariant=True)


@dataclass
class Work(Generic[N]):
    job: Job
    place: Place
    node: N
    program: Program
    attempt: Attempt
    services: Services
    states: States
    fate: Fate | None = None
    """What this attempt knows so far about whether its effect happened."""
    event: Published | None = None
    """The published event that it was given."""
    began: float = field(default_factory=time.monotonic)
    deadline: asyncio.Timeout = field(init=False)
    world: NodeServices = field(init=False)
    ctx: Context[Any] = field(init=False)
    _lent: Lent | None = None
    _caught_up: CaughtUp | None = None
    spare: Spare | None = None
    """The rows of the state that was last loaded or saved."""

    def __post_init__(self) -> None:
        place = self.place
        provider = self.program.provider(parent(place.node))
        self.world = NodeServices(
            self.services,
            self.program,
            self.attempt.run_id,
            self.job,
            lambda: self.ctx.node,
        )
        self.ctx = Context(
            deps=self.services.deps[provider] if provider else None,
            run_id=self.attempt.run_id,
            node=place.path or place.node,
            key=place.key,
            attempt=place.attempt,
            visit=place.visit,
            error=place.error,
            last_error=place.last_error,
            subject=self.job.subject,
            _world=self.world,
            _memory=self.world.memory,
            _answers=place.answers or (),
        )

    @property
    def model(self) -> StateModel[Any]:
        return self.program.model_at(self.place.node)

    @property
    def before(self) -> Json:
        return self.whole(self.place.state, self.place.base)

    def whole(self, state: Handle, base: Handle | None) -> Json:
        own = self.states.loaded(state)
        return own if base is None else supersteps.rebased(own, self.states.loaded(base))

    @property
    def partial(self) -> Report | None:
        """The last partial result saved, which is returned if the job gets no further."""
        mark = self.attempt.mark
        return mark if isinstance(mark, Report) else None

    @property
    def usage(self) -> Usage:
        return self.ctx._usage + Usage(seconds=time.monotonic() - self.began)

    def prepare(self) -> None:
        """Fills in the parts of the context that run the user's validators, and so may raise."""
        self.ctx.decision = self._typed(self.place.decision)
        if self.place.outer is not None:
            owner = self.program.manifest.owner(parent(self.place.node))
            model, value = self.program.model_at(owner), self.states.loaded(self.place.outer)
            self.ctx.outer, self.ctx._outer_source = model.load(value), (model, value)

    def _typed(self, decision: Decision | None) -> Decision | None:
        """The decision, with its answer as the type that its approval declares."""
        if decision and decision.answer is not None and decision.node in self.program.answers:
            model = self.program.answers[decision.node]
            answer = (model.load if decision.validated else model.validate)(decision.answer)
            return decision.model_copy(update={"answer": answer.root})
        return decision

    def state(self, value: Json = None) -> Any:
        """A copy of the state that is as good as fresh, so a failed attempt changes nothing.

        With `value`, the state is that instead, which has been validated.
        """
        value = self.before if value is None else value
        spare, self._lent = self.spare or self.states.spare(self.place.state), None
        try:
            state, self._lent = self.model.lend(value, spare)
        except InvalidValue as error:
            raise InvalidValue(f"its saved state no longer validates: {error}") from None
        self.spare = self._lent.spare
        self._leave_spare(self.place.state)
        return state

    def _leave_spare(self, handle: Handle) -> None:
        if self.spare is not None and self.spare.rows:
            self.states.leave_spare(handle, self.spare, replaces=self.place.state)

    def saved(self, state: Any, *, thrifty: bool = False) -> tuple[Json, Any]:
        """Validates what was changed in the state. Returns its JSON, and what that loads as.

        If `thrifty`, the second may be None, for the caller to load once it has let `state` go.
        """
        assert self._lent is not None
        value, state, self.spare = self.model.take_back(state, self._lent, thrifty=thrifty)
        return value, state

    async def change(self, function: Function, state: Any, *arguments: Any) -> None:
        with self.services.observer.node(self.ctx.node, state):
            returned = await call(function, state, *arguments, ctx=self.ctx)
        if returned is not None:
            kind = type(returned).__name__
            raise InvalidValue(f"it returned a {kind}. Change the state in place and return None")

    def stepped(self, state: Any, *, on: On | None = None, **more: Any) -> Stepped | None:
        """Checks and saves the state, and chooses the edge. None if no edge takes `on`."""
        value, state = self.saved(state)
        following = self.program.choose(self.place.node, state, on)
        return None if following is None else self.result(value, following, **more)

    def finished(self, state: Any, **more: Any) -> Stepped:
        result = self.stepped(state, **more)
        assert result is not None  # The compiler guarantees a plain edge.
        return result

    async def advance(self, state: Any) -> None:
        """In supersteps, takes the writes that the node has left, and plans what follows."""
        if planner := self.program.supersteps.get(parent(self.place.node)):
            acted = isinstance(self.node, Effect)
            self._caught_up = await planner.advance(self.place.node, state, self.ctx, acted=acted)
            if self._caught_up and self.place.doubted:
                self._caught_up.refuse_to_disturb(self.place.doubted)

    async def concluded(self, state: Any, **more: Any) -> Stepped:
        """Like `finished`, for a node whose own work is done."""
        await self.advance(state)
        return self.finished(state, **more)

    def turned_down(self, on: On, reason: str) -> Stepped | Ended:
        return self.stepped(self.state(), on=on) or Ended(status="rejected", reason=reason)

    def result(self, value: Json, following: str, **more: Any) -> Stepped:
        state, self._lent = self.changed(value), None  # Its references would count as a node's.
        result = Stepped(next=following, state=state, checkpoint=self.ctx._checkpoint, **more)
        if caught_up := self._caught_up:
            result.stays, result.bypassed = caught_up.stays, caught_up.bypassed
            result.warning = result.warning or caught_up.warning
            if caught_up.stays:
                result.copies = [*self._copies(caught_up)]
                for name in self.place.opened or ():
                    self._require_same_calls(name, caught_up)
        return result

    def _copies(self, caught_up: CaughtUp) -> Iterator[Handle]:
        for copy in self.place.copies or ():
            planner, value = self.program.supersteps[copy.graph], self.states.loaded(copy.state)
            value = planner.handed_down(caught_up, value)
            yield self.states.save(value, copy.state, lean=self.place.lean)

    def _require_same_calls(self, name: str, caught_up: CaughtUp) -> None:
        """An open map goes on with the calls that it has, whatever the state says by now."""
        node, model = self.program.nodes[name], self.program.model_at(name)
        assert isinstance(node, Map)

        def calls(values: Json) -> list[Json] | None:
            with suppress(Exception):  # It may have been sent its calls, which the state lacks.
                return [(call.id, call.gist({})) for call in node.over(model.lend(values)[0])]
            return None

        if (values := caught_up.values.get(parent(name))) and calls(values[0]) != calls(values[1]):
            raise PermanentError(f"it changes the calls that '{name}' has begun with. {MEND}")

    def changed(self, value: Json, *, whole: bool = False) -> Handle | None:
        """Saves the state and returns its handle, or None if it is unchanged.

        A branch saves its base's values only if `whole`.
        """
        place = self.place
        if place.base is not None and whole:
            return self.states.save(value, place.base, lean=place.lean)
        value = value if place.base is None else supersteps.bare(value)
        handle = self.states.save(value, place.state, lean=place.lean)
        self._leave_spare(handle)
        return None if handle is self.place.state else handle

    def fault(self, error: BaseException) -> Faulted:
        """Decides whether and when the node is tried again."""
        place, node = self.place, self.node
        counted = not isinstance(error, RetryAfter)
        wait: float | None = None
        if isinstance(error, RetryAfter):
            if place.delays < limits.WAITS:
                wait = min(max(0.0, error.seconds), limits.WAIT_SECONDS)
        elif place.failures < node.retries and not isinstance(error, PermanentError | InvalidValue):
            wait = backoff.after_failure_seconds(node.backoff, place.failures)
        fault = Faulted(error=described(error, self.ctx.node), retry_seconds=wait, counted=counted)
        if not self.ctx._usage.tokens:  # Each try of a model that does write would be paid for.
            fault.outage_seconds = self.world.outage_seconds
        if fault.outage_seconds and place.in_outage:
            fault.retry_seconds = None
        if fault.outage_seconds and isinstance(error, RetryAfter):
            fault.asked_seconds = error.seconds
        if Rule.TRACEBACKS.applies(self.job) and counted:
            fault.traceback = tracebacks.of(error)
        return fault
