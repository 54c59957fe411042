"""Plans a graph's supersteps: which nodes are due after these. See `protocol/supersteps`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from perdure_protocol import limits
from perdure_protocol.errors import Fail, InvalidValue, PermanentError
from perdure_protocol.manifest import END, FAN_OUT, START, EdgeSpec, Manifest, join, leaf
from perdure_protocol.supersteps import APPROVAL, Arrivals, CatchUp, Plan, Task, Writes
from perdure_strategies.context import Context
from perdure_strategies.graph.framework import Framework, SuperstepState


def task_name(node: str) -> str:
    """The name of the task that a node of the manifest does, or is the approval of."""
    return leaf(node).removesuffix(APPROVAL)


def pending(plan: Plan, finished: Iterable[Task]) -> list[str]:
    """The nodes that are sure to be due in a later superstep."""
    chosen = (to for task in finished if task.writes for to in task.writes.goto)
    return [*plan.deferred, *(task.node for task in (*plan.carried, *chosen))]


@dataclass
class CaughtUp:
    """As in `Stepped`."""

    stays: bool | None = None
    bypassed: list[str] = field(default_factory=list)


@dataclass
class Supersteps:
    manifest: Manifest
    graph: str
    framework: Framework

    # Where the run goes

    def following(self, source: str, state: SuperstepState) -> str:
        plan = state._plan
        if source.endswith(APPROVAL):
            return source.removesuffix(APPROVAL)
        if plan.branch:
            return END
        tasks = self.entry if leaf(source) == START else plan.tasks
        if plan.fanned or len(tasks) > 1 or (tasks and tasks[0].writes):
            return join(self.graph, FAN_OUT)
        return self.first(tasks[0]) if tasks else END

    def first(self, task: Task) -> str:
        """The node at which a task begins, which may be its approval."""
        node = join(self.graph, task.node)
        return node + APPROVAL if node + APPROVAL in self.manifest.nodes else node

    @property
    def entry(self) -> list[Task]:
        edges = self.manifest.graphs[self.graph].entry
        return [Task(node=task_name(edge.to)) for edge in edges if edge.to != END]

    # After a node

    async def advance(
        self, node: str, state: SuperstepState, ctx: Context[Any], *, acted: bool
    ) -> CaughtUp:
        """Takes the writes that a node has left on its task.

        If it has `acted`, its writes are kept even though a router or a reducer fails. The run
        then goes to the fan-out node, which tries those again.
        """
        plan, task = state._plan, state._task(leaf(node))
        task.writes = task.writes or Writes()
        plan.graph, plan.last = self.graph, None
        caught_up = CaughtUp()
        if plan.catch_up and task.node in plan.catch_up.due:
            caught_up = await self._catch_up(state, plan.catch_up, task, ctx)
        else:
            plan.catch_up = None
            try:
                await (self._route(state, task, ctx) if plan.branch else self.gather(state, ctx))
            except (Exception, Fail):
                if not acted:
                    raise
        if acted and not any(each is task for each in state._plan.tasks):
            state._plan.last = task
        return caught_up

    async def gather(self, state: SuperstepState, ctx: Context[Any]) -> None:
        """Ends a superstep whose tasks have all run. If it raises, the state is as it was."""
        done = [task for task in state._plan.tasks if task.writes is not None]
        done.sort(key=lambda task: (task.sent, "" if task.sent else task.node))
        writes = [task.writes for task in done if task.writes is not None]
        plan = state._plan.model_copy(update={"fanned": False, "catch_up": None, "last": None})
        if outward := next((each.outward for each in writes if each.outward), None):
            state._plan = Plan(graph=self.graph, step=plan.step + 1, outward=outward)
            return
        counts = not any(each.starts for each in writes)
        values = self.framework.apply(state._values, writes, ends_step=counts)
        for task in done:
            await self._route(state, task, ctx, values if len(done) == 1 else None)
        self._plan_next(plan, [each for task in done for each in self._leads_to(task, plan)])
        plan.resumed = plan.step if any(each.answered for each in writes) else plan.resumed
        plan.step += counts
        state._values, state._plan = values, plan

    async def _route(
        self, state: SuperstepState, task: Task, ctx: Context[Any], values: Any = None
    ) -> None:
        """A router sees the writes of its own node, and not those of the rest of the superstep."""
        writes, framework = task.writes, self.framework
        assert writes is not None
        runs = writes.follows_edges and not writes.outward and framework.has_routers(task.node)
        if runs and writes.routed is None:
            if values is None:
                values = framework.apply(state._values, [writes], ends_step=True)
            writes.routed = await framework.route(values, state._plan, task, ctx)

    def _edges(self, task: Task) -> list[EdgeSpec]:
        """Those that are taken whatever the node and its routers say."""
        if task.writes is None or not task.writes.follows_edges:
            return []
        edges = self.manifest.edges(join(self.graph, task.node))
        return [edge for edge in edges if not edge.conditional and edge.to != END]

    def _leads_to(self, task: Task, plan: Plan, *, past: Iterable[str] = ()) -> list[Task]:
        """Also notes the task's arrival at each join, unless its target is `past`."""
        assert task.writes is not None
        found = [*task.writes.goto, *(task.writes.routed or ())]
        if found and not plan.strayed:
            declared = self._names(e.to for e in self.manifest.edges(join(self.graph, task.node)))
            plan.strayed = any(each.node not in declared for each in found)
        for edge in self._edges(task):
            if not edge.join:
                found.append(Task(node=task_name(edge.to)))
            elif (target := task_name(edge.to)) not in past:
                plan.joins = _with_arrival(plan.joins, target, [*map(leaf, edge.join)], task.node)
        return found

    def _plan_next(self, plan: Plan, targets: Sequence[Task]) -> None:
        targets = [*plan.carried, *targets]
        joined = [each for each in plan.joins if len(each.arrived) == len(each.sources)]
        names = {task.node for task in targets if not task.sent} | {e.target for e in joined}
        for name in sorted(names | {task.node for task in targets}):
            if join(self.graph, name) not in self.manifest.nodes:
                raise InvalidValue(f"it leads to '{name[:100]}', which is not a node of its graph")
        later = {name for name in names if self.manifest.nodes[join(self.graph, name)].deferred}
        sent, deferred = [task for task in targets if task.sent], later | {*plan.deferred}
        due = names - later
        if not due:  # As in LangGraph, a task that was sent holds no deferred node back.
            due, deferred = deferred, set()
        if len(due) + len(sent) > limits.MAP_ITEMS:
            raise InvalidValue(f"a superstep has at most {limits.MAP_ITEMS} tasks. Send batches")
        # A join whose target is deferred stays full until that runs.
        plan.joins = [each for each in plan.joins if each not in joined or each.target in deferred]
        plan.tasks = [*sent, *(Task(node=name) for name in sorted(due))]
        plan.deferred, plan.carried = sorted(deferred), []

    # After a catch-up

    async def _catch_up(
        self, state: SuperstepState, where: CatchUp, task: Task, ctx: Context[Any]
    ) -> CaughtUp:
        """The run stays where it is if the node leads there, or if it is only beside its way."""
        plan, writes = state._plan, task.writes
        assert writes is not None
        if writes.outward:
            plan.tasks = [task]
            await self.gather(state, ctx)
            return CaughtUp(stays=False)
        values = self.framework.apply(state._values, [writes], ends_step=False)
        await self._route(state, task, ctx, values)
        state._values, node = values, join(self.graph, task.node)
        where.due.remove(task.node)

        waiting = {*where.positions, *(each.node for each in where.finished)}
        waiting |= {*pending(plan, where.finished), *(n for e in plan.joins for n in e.arrived)}
        ahead = self._names(self.manifest.after(node))
        if self.manifest.nodes[node].undeclared and (writes.chose or writes.routed is not None):
            ahead |= waiting
        between = {*where.passed} - self._names(self.manifest.before(node, self.graph))
        known = waiting | between | {*where.due}
        targets = self._leads_to(task, plan, past=known - {*where.due})
        led = {each.node for each in targets if not each.sent}
        led |= {task_name(edge.to) for edge in self._edges(task)}
        new = [each for each in targets if each.sent or each.node not in known]
        guarded = ahead & waiting
        if led & known or not guarded:
            reached = self.manifest.reachable(self.first(Task(node=name)) for name in led)
            bypassed = [name for name in where.due if name in ahead - self._names(reached)]
            where.due = [name for name in where.due if name not in bypassed]
            plan.carried += new
            if where.due or where.positions or where.finished:
                return CaughtUp(True, [join(self.graph, name) for name in bypassed])
            new = []
        elif others := sorted({*where.positions} - guarded):
            raise PermanentError(
                f"it turns the run away from '{min(guarded)}', while '{others[0]}' is at work "
                "beside that. Roll the run back to before both, or cancel it"
            )
        await self._turn_away(state, where, new, ahead if guarded else set(), ctx)
        return CaughtUp(stays=False)

    async def _turn_away(
        self,
        state: SuperstepState,
        where: CatchUp,
        targets: list[Task],
        left: set[str],
        ctx: Context[Any],
    ) -> None:
        """Ends the superstep without its positions. What has run in it keeps its writes."""
        plan = state._plan
        for task in where.finished:
            assert task.writes is not None
            if task.node in left:
                task.writes.follows_edges, task.writes.goto = False, []
            task.writes.goto = [each for each in task.writes.goto if each.node not in left]
        plan.tasks = where.finished
        plan.carried = [*(each for each in plan.carried if each.node not in left), *targets]
        plan.deferred = [name for name in plan.deferred if name not in left]
        for each in plan.joins:
            each.arrived = [name for name in each.arrived if name not in left]
        await self.gather(state, ctx)

    def _names(self, nodes: Iterable[str]) -> set[str]:
        return {*map(task_name, nodes)}


def _with_arrival(
    joins: list[Arrivals], target: str, sources: list[str], source: str
) -> list[Arrivals]:
    same = [each for each in joins if (each.target, each.sources) == (target, sources)]
    arrived = sorted({source, *(name for each in same for name in each.arrived)})
    others = [each for each in joins if each not in same]
    return [*others, Arrivals(target=target, sources=sources, arrived=arrived)]
