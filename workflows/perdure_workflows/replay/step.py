"""One recorded job, set in the new graph. `checks` has what is compared for each kind of task."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from perdure_activities.work import Work
from perdure_protocol import results
from perdure_protocol.decisions import Terms
from perdure_protocol.jobs import Deliver, Place, RunNode
from perdure_protocol.manifest import NodeSpec, On, parent
from perdure_protocol.patches import overlay, pick
from perdure_protocol.position import NodeError
from perdure_protocol.recording import RecordedJob, Recording
from perdure_protocol.records import Json
from perdure_protocol.values import Handle
from perdure_strategies.graph import nodes
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Unmovable
from perdure_workflows.replay.findings import Differs, Judge
from perdure_workflows.replay.options import Options
from perdure_workflows.replay.rerun import Rerun, run_function
from perdure_workflows.replay.routes import Routes
from perdure_workflows.replay.translation import Translation
from perdure_workflows.replay.views import What

Action = Callable[[Work[Any]], Awaitable[Json]]


@dataclass
class Replay:
    """What the steps of one replay share."""

    recording: Recording
    program: Program
    options: Options
    rerun: Rerun
    carried: dict[str, Json] = field(default_factory=dict)
    """The new code's values of fields that are not compared, and that history does not have."""
    left: Json = None
    """The state that the new code last left."""
    approved: dict[str, Terms] = field(default_factory=dict)
    """By each recorded yes, what the new code would have shown the person."""

    @cached_property
    def spenders(self) -> set[str]:
        """The nodes that asked a model in some visit. In another, one may have failed to say so."""
        asked = (job for job in self.recording.jobs if job.asked_a_model)
        return {job.place.node for job in asked if isinstance(job.task, RunNode | Deliver)}


class Step:
    def __init__(self, replay: Replay, job: RecordedJob, translation: Translation) -> None:
        self.replay, self.job, self.translation = replay, job, translation
        self.program, self.options = replay.program, replay.options
        self.place = job.place
        """It is the place in the new graph, once `arrive` has been called."""
        self.blamed = job.path
        """The path of the node that a finding is about. A step may have several."""
        self._is_outermost = not translation.old.home(parent(job.place.node))
        self.judge = Judge(
            _failure(job),
            self.options.recorded_fields,
            unrecorded=[*replay.carried] if self._is_outermost else (),
            repeats=self.options.debugger is None,
        )
        self.routes = Routes(
            self.program, replay.rerun, translation, self.options, self.judge, self._through
        )

    @property
    def node(self) -> nodes.Node:
        return self.program.nodes[self.place.node]

    @property
    def reruns(self) -> bool:
        return not self.options.is_recorded(self.place.node)

    @property
    def is_converted(self) -> bool:
        """Whether a migration's function stands between the recorded state and the new one."""
        return bool(self.translation.chain.converters(parent(self.place.node)))

    async def arrive(self) -> None:
        name = self.counterpart(self.job.place.node)
        self.place = await self.replay.rerun.place(self.job, self.translation, name)
        self.place.state = Handle(value=self._with_carried(self.place.state.value))
        self.blamed = self.place.path or name

    def counterpart(self, old: str) -> str:
        """The new node for an old one. It is never one that would do another kind of thing."""
        if (name := self.translation.node(old)) is None:
            raise Differs(f"The new code has no node '{old}'. If it is renamed, add a migration.")
        was, now = (
            _kind(manifest.nodes[each])
            for manifest, each in ((self.translation.old, old), (self.program.manifest, name))
        )
        if was != now:
            raise Differs(f"'{old}' was {was}, and is now {now}.")
        if not self.translation.keeps_state(old, name):
            raise Unmovable(f"'{old}' has moved to a graph with another state")
        return name

    async def run(self, action: Action, place: Place | None = None) -> Json:
        return await self.replay.rerun.run(self.job, place or self.place, action)

    async def after(self, afresh: bool = False) -> Json:
        """The state that the job left, converted."""
        place = self.job.place
        handle, graph = getattr(self.job.result, "state", None) or place.state, parent(place.node)
        value = await self.translation.state(graph, handle, afresh=afresh, base=place.base)
        return self._with_carried(value)

    async def compare(self, what: What, action: Action, recorded: Json) -> None:
        async def expect(afresh: bool) -> Json:
            return recorded

        await self.judge.compare(what, lambda: self.run(action), expect)

    async def compare_action(self, action: Action) -> None:
        """Compares the state that it leaves, unless the node is taken from history."""
        if self.reruns:
            await self.compare_state(lambda: self.run(action))

    async def compare_state(self, produce: Callable[[], Awaitable[Json]]) -> None:
        async def noted() -> Json:
            self.replay.left = value = await produce()
            self._carry(value, [*self.judge.excused, *self.judge.unrecorded])
            return value

        await self.judge.compare("state", noted, self.after)

    async def compare_route(
        self, on: On | None = None, *, source: str | None = None, otherwise: str | None = None
    ) -> None:
        """Compares where the run went from here, or that it went nowhere."""
        result, source = self.job.result, source or self.place.node
        if isinstance(result, results.Stepped):
            on = "error" if result.error else on
            await self.routes.compare(source, await self.after(), result.next, on, otherwise)
        elif isinstance(result, results.Ended) and result.status == "rejected":
            await self.routes.compare(source, await self.after(), None, on)
        elif isinstance(result, results.Ended):
            self.routes.compare_handler(self.job.place.node, source, edges=False)
        elif isinstance(result, results.Faulted) and result.retry_seconds is None:
            if isinstance(self.node, nodes.Effect) and result.fate != "not_done":
                return  # It may be in doubt, and then takes no edge.
            await self.routes.compare(source, await self.after(), None, "error")
            self.routes.compare_handler(self.job.place.node, source, edges=True)

    async def compare_outcome(self, fields: Collection[str] | None = None) -> None:
        """Puts what came from history before the new validators. It goes into `fields` alone."""
        if not isinstance(self.job.result, results.Stepped) or self.judge.failure:
            return
        before, after = self.place.state.value, await self.after()
        kept = after if fields is None else overlay(before, {n: pick(after, n) for n in fields})

        async def validated(work: Work[Any]) -> Json:
            return work.model.store(work.model.recheck(kept, before))

        if before is not after:
            await self.judge.compare(
                "state", lambda: self.run(validated), self.after, doubts_chance=False
            )

    async def _through(self, added: str, value: Json) -> Json:
        """An added node that a replay does not run is taken to change nothing."""
        plain = isinstance(self.program.nodes[added], nodes.Plain)
        if not (plain and self.options.runs(self.program, added)):
            return value
        place, left = Place(node=added, key="", state=Handle(value=value)), value

        async def produce() -> Json:
            nonlocal left
            return (left := await self.run(run_function, place))

        async def unchanged(afresh: bool) -> Json:
            return value

        new = self._new_fields() if self._is_outermost else ()
        blamed, self.blamed = self.blamed, added
        await replace(self.judge, failure=None, unrecorded=new).compare("state", produce, unchanged)
        self.blamed = blamed
        self._carry(left, [name for name in left if left[name] != value.get(name)])
        return left

    def _new_fields(self) -> set[str]:
        """Those of the outermost state that the recorded graph lacks."""
        old, new = (each.graphs[""].state for each in (self.translation.old, self.program.manifest))
        return {*new.get("properties", ())} - {*old.get("properties", ())}

    def _carry(self, value: Json, names: Collection[str]) -> None:
        if self._is_outermost and names:
            new = self._new_fields().intersection(names)
            self.replay.carried |= {name: value[name] for name in new if name in value}

    def _with_carried(self, value: Json) -> Json:
        if not (self._is_outermost and self.replay.carried):
            return value
        new = self._new_fields()  # After a migration, history has them.
        return value | {name: each for name, each in self.replay.carried.items() if name in new}


def _failure(job: RecordedJob) -> NodeError | None:
    match job.result:
        case results.Faulted(error=error) | results.Stepped(error=error):
            return error
        case results.Ended(status="failed", reason=reason):
            return NodeError(node=job.path, type="Fail", message=reason)
    return None


def _kind(spec: NodeSpec) -> str:
    if spec.child:
        waits = "does not wait" if spec.detached else "waits"
        return f"a node that starts a run of '{spec.child}' and {waits} for it"
    kind = {"node": "a plain node", "effect": "an effect", "approval": "an approval"}
    called = f" that calls '{spec.activity.name}'" if spec.activity else ""
    return kind.get(spec.kind, f"a {spec.kind}") + called
