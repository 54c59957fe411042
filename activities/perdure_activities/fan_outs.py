"""The tasks of a graph that runs in supersteps: to open the branches of one, and to gather them."""

from typing import Any

from perdure_activities.work import Work
from perdure_protocol import jobs, limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import END, join, leaf, parent
from perdure_protocol.patches import same
from perdure_protocol.records import Json, digest
from perdure_protocol.results import Opened, Stepped
from perdure_protocol.supersteps import PLAN, Plan, Task, plan_of
from perdure_strategies.graph.framework import SuperstepState
from perdure_strategies.graph.supersteps import Supersteps


def in_supersteps(work: Work[Any]) -> bool:
    return parent(work.place.node) in work.program.supersteps


def _planner(work: Work[Any]) -> Supersteps:
    return work.program.supersteps[parent(work.place.node)]


def open_branches(work: Work[Any]) -> Opened:
    """The tasks move to their branches, so that no branch has to read those of the others."""
    planner, state = _planner(work), work.state()
    plan: Plan = state._plan
    tasks = plan.tasks or (planner.entry if plan.step == 1 else [])
    shared: dict[str, Any] = {"graph": planner.graph, "step": plan.step, "resumed": plan.resumed}
    own = (Plan(**shared, context=plan.context, tasks=[task], branch=True) for task in tasks)
    items = [{PLAN: each.to_json()} for each in own]
    plan.graph, plan.tasks, plan.fanned, plan.last = planner.graph, [], True, None
    firsts = [END if task.writes else planner.first(task) for task in tasks]
    lean = work.place.lean or len(tasks) > limits.INLINE_ITEMS
    return Opened(
        state=work.changed(work.saved(state)[0]),
        source=work.states.save(items, None, lean=lean),
        count=len(tasks),
        firsts=firsts if len(set(firsts)) > 1 else firsts[:1] or [END],
        marks=[_mark(planner, task) for task in tasks],
    )


def _mark(planner: Supersteps, task: Task) -> str:
    """The calls of a map have marks of their own, which leave out their ids."""
    spec = planner.manifest.nodes.get(join(planner.graph, task.node))
    given = None if spec and spec.kind == "map" else task.input
    return digest(given)[: limits.ITEM_MARK_CHARS] if task.sent else ""


async def gather(work: Work[Any], task: jobs.Join) -> Stepped:
    state: SuperstepState = work.state()
    ends = (work.states.loaded(result.state) for result in task.results if result.state)
    state._plan.tasks = [each for end in ends for each in plan_of(end).tasks]
    await _planner(work).gather(state, work.ctx)
    return work.finished(state)


def as_resolved(work: Work[Any], changes: dict[str, Json]) -> SuperstepState:
    """The state as if the effect had run, and had returned these changes."""
    state: SuperstepState = work.state()
    node = leaf(work.place.node)
    state._task(node).writes = _planner(work).framework.resolved(state._values, node, changes)
    return state


def require_same_input(work: Work[Any], after: Json) -> None:
    """Among several tasks, a kept outcome is matched by its mark. A sole task has none."""
    was, now = plan_of(after), plan_of(work.before)
    inputs = [task.input for task in (effect_in(was), *now.tasks[:1]) if task.sent]
    if not (was.branch or now.branch) and inputs and not same(inputs, inputs[:1] * 2):
        raise InvalidValue("it was kept, but for another input. Roll back again with --repeat")


def as_recorded(work: Work[Any], after: Json) -> SuperstepState:
    """The state as if the effect had run, and had returned what it did when it left `after`."""
    state: SuperstepState = work.state()
    writes = effect_in(plan_of(after)).writes
    state._task(leaf(work.place.node)).writes = writes and writes.model_copy(
        update={"routed": None}
    )
    return state


def effect_in(plan: Plan) -> Task:
    """The task of the effect that left this plan."""
    task = plan.last or next((each for each in plan.tasks if each.writes), None)
    if task is None or task.outdated:
        raise InvalidValue(
            "what it was given or returned is of an older version, and cannot be converted. "
            "Settle it by hand"
        )
    return task
