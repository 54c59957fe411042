"""Rules on where a catch-up leads, in a graph of supersteps.

The catch-up guards the run's work that now lies behind it. If it leads to all of that, the run goes
on where it stood. If it leads to none, the run is turned away. Anything between would take a guess,
and blocks the run.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from perdure_protocol.errors import PermanentError
from perdure_protocol.manifest import END, START, EdgeSpec, Manifest, closure, join
from perdure_protocol.records import digest
from perdure_protocol.supersteps import APPROVAL, CatchUp, Plan, Task, Writes, task_name
from perdure_strategies.graph.framework import Values

MEND = "Roll the run back to before that, or cancel it"


@dataclass
class CaughtUp:
    stays: bool
    bypassed: list[str] = field(default_factory=list)
    warning: str | None = None
    """As in `Stepped`."""
    writes: Writes = field(default_factory=Writes)
    changed: Values = field(default_factory=dict)
    """The fields that its writes have changed, as they are now."""
    before: Values = field(default_factory=dict)
    """Those of them that had a value, as they were."""
    sent: set[str] = field(default_factory=set)
    """The subgraphs that have inputs of their own, and so no copy of those fields."""
    values: dict[str, tuple[Values, Values]] = field(default_factory=dict)
    """Of its own graph, and of each subgraph that has had its writes: before, and after."""

    def refuse_to_disturb(self, effect: str) -> None:
        """An effect in doubt must be looked up, retried or undone with the input that it had."""
        if self.before or not self.stays:
            what = f"changes '{min(self.before)}'" if self.before else "turns the run away"
            raise PermanentError(
                f"it {what}, while effect '{effect}' may or may not have happened. Settle that "
                "with `perdure resolve` first, unless that is done"
            )


@dataclass
class Ruling:
    """Every name here is that of a task. `task` is the catch-up, with its routes taken."""

    manifest: Manifest
    plan: Plan
    where: CatchUp
    task: Task

    @cached_property
    def tasks(self) -> list[Task]:
        """Those of the superstep in which the run stands."""
        return self.where.tasks if self.plan.fanned else self.plan.tasks

    @cached_property
    def _work(self) -> set[str]:
        return {each.node for each in (*self.tasks, *self.plan.pending(self.tasks))}

    @cached_property
    def done(self) -> set[str]:
        """The nodes that the run has been to since the catch-up's place, or is sure to come to."""
        return {*self._work, *self.where.due[self.task.node]}

    @cached_property
    def _others(self) -> set[str]:
        return self.where.due.keys() - {self.task.node}

    @cached_property
    def behind(self) -> set[str]:
        """The nodes to which only the catch-up leads, in this lap of any loop."""
        return self._reach(self._ways_out) - self._beside

    @cached_property
    def _ways_out(self) -> set[str]:
        writes, name = self.task.writes, self.task.node
        assert writes is not None
        chose = writes.chose or writes.routed is not None
        undeclared = chose and self.manifest.nodes[join(self.plan.graph, name)].undeclared
        return {*self._targets(name), *(self._work if undeclared else ())}

    def goes_on(self, led: list[Task]) -> bool:
        """Raises PermanentError if the run can neither go on nor be turned away."""
        self._require_same_inputs(led)
        stakes = {*self._work, *(name for each in self.plan.joins for name in each.arrived)}
        guarded = self._reach(self._ways_out, until=self._work) & stakes & self.behind
        known = (each.node for each in led if each.node in self.done | self._others)
        if not (left := guarded - self._reach(known, until=self._work)):
            return True
        running = {each.node for each in self.tasks if each.writes is None} - self.behind
        meeting = {name for name in self.unaffected() if self._reach([name]) & self.done}
        if beside := (guarded - left) | running | meeting:
            raise PermanentError(
                f"it turns the run away from '{min(left)}', while '{min(beside)}' is at work "
                f"beside that. {MEND}"
            )
        return False

    def bypassed(self, led: list[Task]) -> list[str]:
        """The other catch-ups, to which this one could have led and did not."""
        return sorted((self._others & self.behind) - self._reach(each.node for each in led))

    def unaffected(self) -> list[str]:
        """The first of the other catch-ups that do not lie behind this one."""
        others = self._others - self.behind
        return sorted(others - {to for name in others for to in self._targets(name)})

    def warning(self, led: list[Task]) -> str | None:
        """The inputs of an earlier superstep are not kept, so they cannot be compared."""
        passed = self.done - {each.node for each in self.tasks}
        if names := sorted({each.node for each in led if each.sent} & passed):
            return (
                f"The catch-up on '{self.task.node}' has tasks for '{names[0]}', which the run has "
                "passed. They did not run, and may differ from those that did."
            )
        return None

    def _require_same_inputs(self, led: list[Task]) -> None:
        for name in {each.node for each in led} & ({e.node for e in self.tasks} | self._others):
            if _inputs(led, name) != _inputs(self.tasks, name):
                raise PermanentError(f"it gives '{name}' other inputs than the run has. {MEND}")

    # The graph

    def _edges(self, name: str) -> list[EdgeSpec]:
        if name == START:
            return self.manifest.graphs[self.plan.graph].entry
        spec = self.manifest.nodes.get(join(self.plan.graph, name))
        return spec.edges if spec else []

    def _targets(self, name: str, *, plain: bool = False) -> Iterator[str]:
        for edge in self._edges(name):
            if edge.to != END and not (plain and (edge.conditional or edge.join)):
                yield task_name(edge.to)

    def _reach(self, starts: Iterable[str], *, until: Iterable[str] = ()) -> set[str]:
        def onward(name: str) -> Iterable[str]:
            if name in until:
                return ()
            spec = self.manifest.nodes.get(join(self.plan.graph, name))
            anywhere = name not in self._work and (self.plan.strayed or (spec and spec.undeclared))
            return [*self._targets(name), *(self._work if anywhere else ())]

        return closure(starts, onward, without=self._earlier)

    @cached_property
    def _earlier(self) -> set[str]:
        """The nodes by which a loop comes round to the catch-up again."""
        node = join(self.plan.graph, self.task.node)
        before = {*map(task_name, self.manifest.before(node, self.plan.graph))}
        return (before - self.done - self._others) | {self.task.node}

    @cached_property
    def _beside(self) -> set[str]:
        """The nodes to which plain edges lead from the same place as to the catch-up."""

        def plain(name: str) -> Iterator[str]:
            return self._targets(name, plain=True)

        def sources(name: str) -> Iterable[str]:
            known = (START, *self.where.passed, *self._others) if name in self.where.due else ()
            return (each for each in known if name in plain(each))

        places = closure([self.task.node], sources) - {self.task.node}
        starts = (to for name in places for to in plain(name))
        return closure(starts, plain, without={self.task.node})


def with_approvals(manifest: Manifest, graph: str, names: Iterable[str]) -> list[str]:
    nodes = (join(graph, name) + suffix for name in names for suffix in (APPROVAL, ""))
    return [node for node in nodes if node in manifest.nodes]


def _inputs(tasks: Iterable[Task], node: str) -> Counter[str]:
    return Counter(digest(each.input) for each in tasks if each.sent and each.node == node)
