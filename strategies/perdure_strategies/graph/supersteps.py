"""Plans a graph's supersteps: which nodes are due after these. See `protocol/supersteps`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from perdure_protocol import limits
from perdure_protocol.errors import Fail, InvalidValue, PermanentError
from perdure_protocol.manifest import END, FAN_OUT, START, EdgeSpec, Manifest, is_within, join, leaf
from perdure_protocol.patches import same
from perdure_protocol.records import Json
from perdure_protocol.supersteps import (
    APPROVAL,
    Arrivals,
    CatchUp,
    Plan,
    Task,
    Writes,
    plan_of,
    rebased,
    task_name,
    values_of,
)
from perdure_strategies.context import Context
from perdure_strategies.graph.catching_up import MEND, CaughtUp, Ruling, with_approvals
from perdure_strategies.graph.framework import Framework, SuperstepState, Values
from perdure_strategies.graph.laps import Lap
from perdure_strategies.graph.rehearsal import Rehearsal, TooManyWays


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

    @cached_property
    def lap(self) -> Lap:
        return Lap(self.manifest, self.graph)

    # After a node

    async def advance(
        self, node: str, state: SuperstepState, ctx: Context[Any], *, acted: bool
    ) -> CaughtUp | None:
        """Takes the writes that a node has left on its task.

        If it has `acted`, its writes are kept even though a router or a reducer fails. The run
        then goes to the fan-out node, which tries those again.
        """
        plan, task = state._plan, state._task(leaf(node))
        task.writes = task.writes or Writes()
        plan.graph, plan.last = self.graph, None
        caught_up = None
        if plan.catch_up and task.node in plan.catch_up.due:
            caught_up = await self._catch_up(state, plan.catch_up, task, ctx)
        elif not plan.catch_up:  # Otherwise this is an outcome that was recorded under a catch-up.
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
        done.sort(
            key=lambda task: (task.sent, "" if task.sent else self.framework.own_name(task.node))
        )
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
        plan.resumed = plan.step if any(each.resumed for each in writes) else plan.resumed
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
            declared = {task_name(e.to) for e in self.manifest.edges(join(self.graph, task.node))}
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
            due = deferred
        deferred = deferred - due  # A deploy may have taken a node's `defer` away.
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
        plan, writes, before = state._plan, task.writes, state._values
        assert writes is not None
        if writes.outward:
            plan.tasks = [task]
            await self.gather(state, ctx)
            return CaughtUp(stays=False)
        values = self.framework.apply(before, [writes], ends_step=False)
        await self._route(state, task, ctx, values)
        unchanged, state._values = before, values
        ruling = Ruling(self.manifest, plan, where, task)
        written = {name: each for name, each in values.items() if each is not before.get(name)}
        changed = {
            n: each for n, each in written.items() if n not in before or not same(each, before[n])
        }
        before = {name: before[name] for name in changed if name in before}
        self._refuse_to_be_overwritten(ruling.tasks, changed, before)

        targets = self._leads_to(task, plan, past=ruling.done)
        led = [*targets, *(Task(node=task_name(edge.to)) for edge in self._edges(task))]
        new = [each for each in targets if each.node not in ruling.done]
        if not ruling.goes_on(led):
            new += [Task(node=name) for name in ruling.unaffected()]
            await self._turn_away(state, ruling.tasks, new, ruling.behind, ctx)
            return CaughtUp(stays=False)
        if where.decided and (replaced := [n for n in before if not self.framework.accumulates(n)]):
            raise PermanentError(
                f"it changes '{replaced[0]}', and the run has gone on from an answer at "
                f"'{where.decided[0]}' that was given before that. {MEND}"
            )
        warning = ruling.warning(led)
        plan.carried += [each for each in new if each.node not in where.due]
        for name in (task.node, *(bypassed := ruling.bypassed(led))):
            del where.due[name]
        where.passed.append(task.node)
        plan.catch_up = where if where.due else None
        try:
            rehearsal = Rehearsal(self.lap, plan, ruling.tasks, where.passed)
            if plan.carried and (problem := rehearsal.problem()):
                raise PermanentError(problem)
        except TooManyWays as untold:
            warning = warning or f"The run has caught up on '{task.node}', and {untold}."
        if not (where.due or ruling.tasks):  # It stood at its end.
            await self.gather(state, ctx)
            return CaughtUp(stays=False, warning=warning)
        sent = {join(self.graph, each.node) for each in plan.tasks if each.sent}
        bypassed = with_approvals(self.manifest, self.graph, bypassed)
        values_by_graph = {self.graph: (unchanged, values)}
        return CaughtUp(True, bypassed, warning, writes, changed, before, sent, values_by_graph)

    def _refuse_to_be_overwritten(self, tasks: list[Task], changed: Values, before: Values) -> None:
        """A subgraph that has ended writes back each field as it was given it."""
        for task in tasks:
            spec = self.manifest.nodes.get(join(self.graph, task.node))
            ended = task.writes if spec and spec.kind == "subgraph" else None
            for name, value in ended.update if ended else ():
                stale = same(value, before.get(name)) and not same(value, changed.get(name, value))
                if stale and not self.framework.accumulates(name):
                    raise PermanentError(
                        f"it changes '{name}', which the subgraph '{task.node}' has ended with, "
                        f"and would write back. {MEND}"
                    )

    def handed_down(self, caught_up: CaughtUp, state: Json) -> Json:
        """This subgraph's state, or a branch's copy of a state, with what a catch-up has written.
        Give each state of the subgraphs around it first."""
        plan, framework = plan_of(state), self.framework
        if plan.branch:
            known = caught_up.values.get(self.graph)
            return rebased(state, known[1]) if known else state
        if any(is_within(self.graph, name) for name in caught_up.sent):
            return state
        caught_up.sent |= {join(self.graph, each.node) for each in plan.tasks if each.sent}
        taken = {name: each for name, each in caught_up.changed.items() if framework.takes(name)}
        added = [
            e for e in caught_up.writes.update if e[0] in taken and framework.accumulates(e[0])
        ]
        replaced = {name: each for name, each in taken.items() if name not in dict(added)}
        for name in replaced.keys() & state.keys():
            if not same(state[name], caught_up.before.get(name)):
                raise PermanentError(f"it changes '{name}', as '{self.graph}' has done too. {MEND}")
        writes = Writes(update=added, replaced=replaced)
        values = framework.apply(values_of(state), [writes], ends_step=False)
        caught_up.values[self.graph] = values_of(state), values
        return state | values

    async def _turn_away(
        self,
        state: SuperstepState,
        tasks: list[Task],
        targets: list[Task],
        left: set[str],
        ctx: Context[Any],
    ) -> None:
        """Ends the superstep without its positions. What has run in it keeps its writes."""
        plan = state._plan
        plan.tasks = [task for task in tasks if task.writes]
        for task in plan.tasks:
            assert task.writes is not None
            if task.node in left:
                task.writes.follows_edges, task.writes.goto, task.writes.routed = False, [], []
            task.writes.goto = [each for each in task.writes.goto if each.node not in left]
        plan.carried = [*(each for each in plan.carried if each.node not in left), *targets]
        plan.deferred = [name for name in plan.deferred if name not in left]
        for each in plan.joins:
            each.arrived = [name for name in each.arrived if name not in left]
        await self.gather(state, ctx)


def _with_arrival(
    joins: list[Arrivals], target: str, sources: list[str], source: str
) -> list[Arrivals]:
    own = [each for each in joins if (each.target, each.sources) == (target, sources)]
    arrived = sorted({source, *(name for each in own for name in each.arrived)})
    others = [each for each in joins if each not in own]
    return [*others, Arrivals(target=target, sources=sources, arrived=arrived)]
