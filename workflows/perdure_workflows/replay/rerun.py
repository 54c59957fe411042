"""Runs the new code for a recorded job, with no model, store, memory or server behind it."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, NoReturn, TypeVar, cast

from perdure_activities import prompts
from perdure_activities.attempt import Attempt, Services
from perdure_activities.lifespans import open_lifespans
from perdure_activities.models.gateway import ModelGateway
from perdure_activities.observer import Observer
from perdure_activities.user_code import takes_ctx
from perdure_activities.work import Work
from perdure_protocol.errors import PerdureError
from perdure_protocol.formats import FORMAT
from perdure_protocol.jobs import Job, Place
from perdure_protocol.manifest import parent
from perdure_protocol.prompts import Parts
from perdure_protocol.recording import RecordedJob, Recording
from perdure_protocol.records import Json
from perdure_protocol.values import Handle
from perdure_store.states import StateCache, States
from perdure_strategies.agents.calls import Call
from perdure_strategies.agents.models import ContextOverflow, ModelRequest
from perdure_strategies.graph import nodes
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.program import Program
from perdure_strategies.memory import Memory
from perdure_strategies.state.paging import Spare
from perdure_workflows.replay.translation import Translation

T = TypeVar("T")


class AsksModel(BaseException):
    """Stops a node at its request. Like the next, no `except Exception` can swallow it."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts


class ReadsMemory(BaseException):
    """Stops a node that recalls facts. What memory held at the time is not recorded."""


class NoDependencies(PerdureError):
    """Ends the command, since that says nothing about any run."""


def is_tool(program: Program, node: str) -> bool:
    return issubclass(program.model_at(node).cls, Call) and isinstance(
        program.nodes[node], nodes.Plain
    )


def is_built_in(program: Program, node: str) -> bool:
    generated = program.graphs[parent(node)]._generated and not is_tool(program, node)
    return generated or getattr(program.nodes[node], "built_in", False)


class Dependencies:
    """Opens a program's lifespans, but only once a function that takes `ctx` is about to run."""

    def __init__(self, stack: AsyncExitStack, given: object = None) -> None:
        self._stack, self._given = stack, given
        self._opened: dict[Graph[Any, Any], object] = {}

    async def at(self, program: Program, name: str) -> dict[Graph[Any, Any], object]:
        node = program.nodes[name]
        function = getattr(node, "input" if isinstance(node, nodes.Activity) else "function", None)
        runs = isinstance(node, nodes.Plain | nodes.Receive | nodes.Activity) and function
        arguments = 2 if isinstance(node, nodes.Receive) else 1
        needed = runs and not is_built_in(program, name) and takes_ctx(runs, arguments)
        if needed and self._given is None:
            try:
                await open_lifespans([program], self._opened, self._stack)
            except PerdureError as error:
                mend = f"Mend that, or give --recorded-node {name}."
                raise NoDependencies(f"{str(error).rstrip('.')}. {mend}") from error
        return defaultdict(lambda: self._given, self._opened)


class Rerun:
    def __init__(
        self,
        recording: Recording,
        program: Program,
        dependencies: Dependencies,
        debugger: Observer | None = None,
    ) -> None:
        self._recording, self._program, self._dependencies = recording, program, dependencies
        self._debugger = debugger
        self._spares: dict[type, Spare | None] = {}
        """By its class, the rows of the last state, which the next need not build again."""

    def load(self, graph: str, value: Json) -> Any:
        """A state for a condition to read."""
        model = self._program.models[graph]
        state, lent = model.lend(value, self._spares.get(model.cls))
        self._spares[model.cls] = lent.spare
        return state

    async def place(self, job: RecordedJob, translation: Translation, node: str) -> Place:
        """The job's place in the new graph, with its states converted. Raises Unmovable."""
        old, graph = job.place, parent(job.place.node)
        state = Handle(value=await translation.state(graph, old.state, base=old.base))
        place = old.model_copy(update={"node": node, "state": state, "lean": False})
        place.base = place.copies = None
        if node != old.node:
            place.path = None
        if old.outer is not None:
            around = parent(translation.old.owner(graph))
            place.outer = Handle(value=await translation.state(around, old.outer))
        if old.decision is not None:
            renamed = translation.node(old.decision.node) or old.decision.node
            place.decision = old.decision.model_copy(update={"node": renamed})
        return place

    async def run(
        self, job: RecordedJob, place: Place, action: Callable[[Work[Any]], Awaitable[T]]
    ) -> T:
        """Raises what the action raises, or AsksModel or ReadsMemory."""
        recording, program = self._recording, self._program
        services = Services(
            deps=await self._dependencies.at(program, place.node),
            models=_NoModel(job.prompt.overflows if job.prompt else 0),
            observer=self._debugger or Observer(),
            offline=True,
        )
        again = Job(
            number=0, task=job.task, subject=recording.subject, now_ms=job.now_ms, format=FORMAT
        )
        attempt = cast(Attempt, _NoAttempt(recording.id))
        states = States(recording.id, attempt.value, StateCache(), None)
        work = Work(again, place, program.nodes[place.node], program, attempt, services, states)
        work.spare = self._spares.get(work.model.cls)
        work.ctx._memory = Memory(recording.subject, _no_memory)
        try:
            async with asyncio.timeout(None if self._debugger else work.node.timeout):
                work.prepare()
                return await action(work)
        finally:
            work.world.close(failed=False)
            self._spares[work.model.cls] = work.spare


async def run_function(work: Work[nodes.Plain]) -> Json:
    """Runs a plain node, and gives the state that it leaves."""
    state = work.state()
    await work.change(work.node.function, state)
    await work.advance(state)
    return work.saved(state)[0]


class _NoModel(ModelGateway):
    def __init__(self, overflows: int) -> None:
        self._overflows = overflows

    async def complete(self, request: ModelRequest, *_: object, **__: object) -> NoReturn:
        if self._overflows:
            self._overflows -= 1
            raise ContextOverflow("The recorded request was too long for its model.")
        raise AsksModel(prompts.parts_of(request))


class _NoAttempt:
    """The little of an attempt that a rerun touches. Every state is given whole."""

    mark = None

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id

    async def value(self, handle: Handle) -> Json:
        return handle.value


async def _no_memory(topic: object) -> NoReturn:
    raise ReadsMemory
