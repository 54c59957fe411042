"""Moves the plan in the state of a graph that runs in supersteps. No converter sees a plan.

It holds names of nodes, the inputs of tasks, and writes that have yet to be applied.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from perdure_protocol.errors import InvalidValue, PerdureError
from perdure_protocol.manifest import END, is_within, join
from perdure_protocol.normal_form import entry
from perdure_protocol.patches import same
from perdure_protocol.records import Json
from perdure_protocol.supersteps import Arrivals, Plan, Task, Writes
from perdure_strategies.graph.framework import Values
from perdure_strategies.graph.supersteps import Supersteps
from perdure_strategies.migration.conversions import Conversion
from perdure_strategies.migration.schemas import has_valid_fields

_FINISH = "Let that superstep finish on its own version, or roll the run back to before it"


@dataclass
class PlanMove:
    """Each method raises InvalidValue, whose message has the fix."""

    new: Supersteps
    rename: Callable[[str], str | None]
    values: Conversion
    where: str
    """The migration in which to map nodes."""

    def __call__(self, plan: Plan) -> Plan:
        self._old_graph = plan.graph
        tasks = plan.tasks
        # A sole task is the run's position, which the frame's own move maps or refuses.
        sole = len(tasks) == 1 and tasks[0].writes is None
        moved = {
            "graph": self.new.graph,
            "tasks": [self._sole(tasks[0])] if sole else self._tasks(tasks),
            "carried": self._tasks(plan.carried),
            "deferred": [*filter(None, map(self._due, plan.deferred))],
            "joins": [*filter(None, map(self._arrivals, plan.joins))],
            "catch_up": None,
            "last": plan.last and self._last(plan.last),
        }
        if plan.outward and not same(self.values.before, self.values.after):
            raise InvalidValue(f"it has a command for the graph around it. {_FINISH}")
        return plan.model_copy(update=moved)

    def name(self, old: str) -> str | None:
        """The new name of a node, if it is in this graph. For one inside a block, the block's."""
        name, graph = self.rename(join(self._old_graph, old)), self.new.graph
        if name not in self.new.manifest.nodes or name == graph or not is_within(name or "", graph):
            return None
        return (name or "").removeprefix(join(graph, "")).partition("/")[0]

    def _due(self, old: str, *, has_run: bool = False) -> str | None:
        """None if a migration has removed the node."""
        path = join(self._old_graph, old)
        if (name := self.name(old)) is None and self.rename(path) not in (None, END):
            raise InvalidValue(
                f"it has {'just' if has_run else 'yet to'} run '{path}', and version "
                f"{self.new.manifest.version} has no such node there. Map it with nodes= in "
                f"{self.where}"
            )
        return name

    def _arrivals(self, old: Arrivals) -> Arrivals | None:
        target, arrived = self._due(old.target), [*filter(None, map(self.name, old.arrived))]
        return Arrivals(target=target, sources=[], arrived=arrived) if target else None

    def _sole(self, task: Task) -> Task:
        return self._as(task, self.name(task.node) or task.node)

    def _tasks(self, tasks: Iterable[Task]) -> list[Task]:
        moved = []
        for task in tasks:
            if (name := self._due(task.node, has_run=task.writes is not None)) is not None:
                moved.append(self._as(task, name))
            elif task.writes is not None:  # It has run, so its writes stand.
                moved.append(self._as(task, task.node))
                assert moved[-1].writes is not None
                moved[-1].writes.follows_edges = False
        return moved

    def _last(self, task: Task) -> Task:
        """It may never be needed again, so it does not hold up the move."""
        try:
            return self._sole(task)
        except PerdureError:
            return Task(node=task.node, sent=task.sent, outdated=True)

    def _as(self, task: Task, node: str) -> Task:
        given = task.input if task.sent and isinstance(task.input, dict) else {}
        for field in (field for field in given if field in self.values.before):
            if self.values.written(field, given[field]) != [(field, given[field])]:
                raise InvalidValue(
                    f"'{task.node}' was sent an input of its own, which no converter sees, and "
                    f"which holds the changed field '{field}'. {_FINISH}"
                )
        for value in self.values.replaced_in(task.input) if task.sent else ():
            raise InvalidValue(
                f"'{task.node}' was sent an input of its own, which no converter sees, and which "
                f"holds {value!r:.100}, a value that is converted in the state. {_FINISH}"
            )
        writes = task.writes and self._writes(task.node, task.writes)
        return task.model_copy(update={"node": node, "writes": writes})

    def _writes(self, node: str, writes: Writes) -> Writes:
        update = []
        for field, value in writes.update:
            update += (written := self.values.written(field, value))
            # A write that equals its field's value does not show where that field has gone.
            heirs = (
                self.values.after.keys() - self.values.before.keys()
                if field not in self.values.after
                else ()
            )
            names = [name for name, _ in written] or heirs
            if written != [(field, value)] and any(map(self.new.framework.accumulates, names)):
                raise InvalidValue(
                    f"what '{node}' wrote to '{field}' has yet to meet its reducer, and cannot be "
                    f"converted. {_FINISH}"
                )
        replaced = (each for item in writes.replaced.items() for each in self.values.written(*item))
        routed = writes.routed and self._tasks(e for e in writes.routed if self.name(e.node))
        moved = {"update": update, "replaced": dict(replaced), "routed": routed}
        return writes.model_copy(update=moved | {"goto": self._tasks(writes.goto)})


def retyped_fields(old: Values, new: Values, was: Json, now: Json) -> list[str]:
    """The fields whose values fitted their old types, and do not fit the new.

    A framework does not hold a value to its declared type. One that never fitted is let through.
    """
    return [
        name
        for name, value in new.items()
        if value is not None
        and name in entry(now, "properties", dict)
        and not has_valid_fields({name: value}, now)
        and (old.get(name) is None or has_valid_fields({name: old[name]}, was))
        and not (name in old and same(old[name], value) and not was)
    ]
