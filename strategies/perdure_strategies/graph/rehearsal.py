"""Plays a graph's supersteps with no code, to see whether a run's branches are out of step.

A node that two branches reach in the same superstep runs once, and otherwise twice. A migration can
leave the branches otherwise than any new run would have them. So each way that the routers may
choose is played both from the start and from where the run stands, for one lap of any loop.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from perdure_protocol import limits
from perdure_protocol.manifest import END, Manifest, join
from perdure_protocol.supersteps import Plan, Task, Writes, task_name

Choices = dict[str, tuple[str, ...]]
"""Where each node's routers, or its own command, lead."""


class Planner(Protocol):
    manifest: Manifest
    graph: str

    @property
    def entry(self) -> list[Task]: ...

    def leads_to(self, task: Task, plan: Plan, *, past: Iterable[str] = ()) -> list[Task]: ...

    def plan_next(self, plan: Plan, targets: Sequence[Task]) -> None: ...


class TooManyWays(Exception):
    """The routers can choose in more ways than are tried."""


class _Unchosen(Exception):
    def __init__(self, node: str) -> None:
        self.node = node


@dataclass
class Rehearsal:
    """Every name here is that of a task. `tasks` are those of the run's superstep."""

    planner: Planner
    plan: Plan
    tasks: list[Task]
    acted: Collection[str] = ()
    """The effects outside any loop that it has done in earlier supersteps."""

    @property
    def has_branches(self) -> bool:
        return sum(map(len, (self._work, self._due, self.plan.joins, self.acted))) > 1

    def problem(self) -> str | None:
        """What is wrong, and its mend. Raises TooManyWays."""
        if (name := self._repeated()) is None:
            return None
        fault = f"its branches would be out of step, and run '{name}' more often than a new run"
        join_them = "Let them meet by a join, as in add_edge([a, b], c)"
        manifest, graph = self.planner.manifest, self.planner.graph
        if name in self.acted:
            return f"{fault}. It is done already. {join_them}"
        for gate in (each for each in self._ranks if manifest.nodes[join(graph, each)].deferred):
            behind = {*map(task_name, manifest.after(join(graph, gate)))} - {gate}
            for due in sorted(behind & {*self.plan.deferred}):
                return f"{fault}. '{due}' is due, and now follows '{gate}': map it to that node"
        return f"{fault}. {join_them}, or by defer=True"

    def _repeated(self) -> str | None:
        """The first node that the run may come to more often than a new run would."""
        waiting, tried = [Choices()], 0
        while waiting:
            choices = waiting.pop()
            try:
                if name := self._repeated_by(choices):
                    return name
            except _Unchosen as open:
                waiting += (choices | {open.node: way} for way in self._ways(open.node))
            if (tried := tried + 1) > limits.REHEARSALS:
                raise TooManyWays
        return None

    def _repeated_by(self, choices: Choices) -> str | None:
        fresh = self._play(Plan(tasks=self.planner.entry), choices)
        arrived = (name for each in self.plan.joins for name in each.arrived)
        if not fresh.keys() >= {*self._work, *arrived} & self._ranks.keys():
            return None  # By these choices, no run comes to where this one is.
        plan = Plan(tasks=self._distinct, deferred=self.plan.deferred, carried=[*self.plan.carried])
        plan.joins = self.plan.joins
        caught_up = [name for name in self._ranks if name in self._due and name in fresh]
        for name in caught_up:
            done = {*self._work, *self._due[name]}
            led = self._onward(Task(node=name), plan, choices, past=done)
            new = [each for each in led if each.node not in {*done, *self._due}]
            if new == led and self._routes(name):
                return None  # It may turn the run away.
            plan.carried += new
        own = Counter([*self.acted, *caught_up]) + self._play(plan, choices)
        return next((name for name in self._ranks if own[name] > fresh[name] > 0), None)

    def _play(self, plan: Plan, choices: Choices) -> Counter[str]:
        """In how many supersteps each node runs."""
        counts = Counter[str]()
        for _ in range(2 * len(self._ranks) + 1):  # Only a join can still lead round a loop.
            counts.update({task.node for task in plan.tasks})
            led = [each for task in plan.tasks for each in self._onward(task, plan, choices)]
            self.planner.plan_next(plan, [each for each in led if each.node in self._ranks])
            if not plan.tasks:
                break
        return counts

    def _onward(
        self, task: Task, plan: Plan, choices: Choices, past: Iterable[str] = ()
    ) -> list[Task]:
        writes = task.writes or Writes()
        if writes.follows_edges and not (writes.chose or writes.routed is not None):
            if self._routes(task.node) and task.node not in choices:
                raise _Unchosen(task.node)
            writes = Writes(routed=[Task(node=name) for name in choices.get(task.node, ())])
        led = self.planner.leads_to(Task(node=task.node, writes=writes), plan, past=past)
        return [*filter(self._lies_after(task.node), led)]

    def _ways(self, node: str) -> list[tuple[str, ...]]:
        """None of its routes, any one, or all. If a catch-up also leads to more than the run has,
        that is rehearsed once it does."""
        routes = self._routes(node)
        done = {*self._work, *self._due, *self._due[node]} if node in self._due else routes
        return sorted({(), *((name,) for name in routes), tuple(n for n in routes if n in done)})

    def _routes(self, node: str) -> list[str]:
        edges = self.planner.manifest.edges(join(self.planner.graph, node))
        led = (Task(node=task_name(e.to)) for e in edges if e.conditional and e.to != END)
        return [each.node for each in filter(self._lies_after(node), led)]

    def _lies_after(self, node: str) -> Callable[[Task], bool]:
        return lambda task: self._ranks.get(task.node, -1) > self._ranks[node]

    @cached_property
    def _ranks(self) -> dict[str, int]:
        order = self.planner.manifest.in_order(self.planner.graph)
        return {name: rank for rank, name in enumerate(dict.fromkeys(map(task_name, order)))}

    @cached_property
    def _distinct(self) -> list[Task]:
        return [*{task.node: task for task in self.tasks if task.node in self._ranks}.values()]

    @cached_property
    def _work(self) -> set[str]:
        return {each.node for each in (*self.tasks, *self.plan.pending(self.tasks))}

    @cached_property
    def _due(self) -> dict[str, list[str]]:
        return self.plan.catch_up.due if self.plan.catch_up else {}
