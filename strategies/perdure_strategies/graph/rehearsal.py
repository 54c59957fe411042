"""Plays the rest of a run's lap, to see whether its branches are out of step.

A node that two branches reach in the same superstep runs once, and otherwise twice. A migration can
leave the branches otherwise than any new run would have them. So each way that the routers may
choose is played from where the run stands and, if that repeats a node, from the start as well.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from perdure_protocol import limits
from perdure_protocol.supersteps import Plan, Task, Writes
from perdure_strategies.graph.laps import AGAIN, Join, Lap, Play

Choices = dict[str, frozenset[str]]
"""Where each node's routers, or its own command, lead."""


class TooManyWays(Exception):
    def __str__(self) -> str:
        return "its routers have too many ways to tell whether its branches stay in step"


class _Unchosen(Exception):
    def __init__(self, node: str) -> None:
        self.node = node


class _Superstep(NamedTuple):
    choosing: set[str]
    """The nodes that have yet to choose."""
    following: set[str]
    """Those that have, and follow their edges too."""
    chosen: dict[str, set[str]]


@dataclass
class Rehearsal:
    """Every name here is that of a task. `tasks` are those of the run's superstep."""

    lap: Lap
    plan: Plan
    tasks: list[Task]
    passed: Collection[str]
    acted: Collection[str] = ()
    """The effects that it has done in earlier supersteps."""

    def problem(self) -> str | None:
        """What is wrong, and its mend. Raises TooManyWays."""
        if (name := self._repeated()) is None:
            return None
        fault = f"its branches would be out of step, and run '{name}' more often than a new run"
        join_them = "Let them meet by a join, as in add_edge([a, b], c)"
        if name in self._done_once:
            return f"{fault}. It is done already. {join_them}"
        for gate in (each for each in self.lap.ranks if each in self.lap.deferred):
            for due in sorted((self.lap.reach(gate) - {gate}) & self._deferred):
                if not due.endswith(AGAIN):
                    return f"{fault}. '{due}' is due, and now follows '{gate}': map it to that node"
        return f"{fault}. {join_them}, or by defer=True"

    def _repeated(self) -> str | None:
        """The first node that the run may come to more often than a new run would."""
        waiting = [Choices()]
        for _ in range(limits.REHEARSALS):
            choices = waiting.pop()
            try:
                if name := self._repeated_by(choices):
                    return name.removesuffix(AGAIN)
            except _Unchosen as unchosen:
                waiting += (choices | {unchosen.node: way} for way in self._ways(unchosen.node))
            if not waiting:
                return None
        raise TooManyWays

    def _repeated_by(self, choices: Choices) -> str | None:
        own = self._play_on(choices)
        if not (repeated := [name for name in own if own[name] > 1]):
            return None
        fresh = Play(self.lap, self.lap.entry)
        while fresh.may_come_to([*repeated, *self._position]):
            fresh.step(self._onward(fresh, fresh.due, choices))
        if not fresh.counts.keys() >= self._position:
            return None  # By these choices, no run comes to where this one is.
        more = (name for name in repeated if own[name] > fresh.counts[name] > 0)
        return next(more, None)

    def _play_on(self, choices: Choices) -> Counter[str]:
        """How often the run comes to each node, until its branches can meet no more."""
        play = Play(self.lap, self._nodes, self._deferred, counts=Counter(sorted(self._done_once)))
        for each in self.plan.joins:
            target = self.lap.target(each.target, each.sources)
            play.arrived[Join(target, frozenset(each.sources))] = {*each.arrived}
        if (carried := self._catch_up(play, choices)) is None:
            return Counter()
        choosing, following, chosen = self._superstep
        targets = [to for name in following for to in play.follow_edges(name)]
        targets += (to for names in chosen.values() for to in names)
        play.step([*carried, *targets, *self._onward(play, choosing, choices)])
        while play.may_meet:
            play.step(self._onward(play, play.due, choices))
        return play.counts

    def _catch_up(self, play: Play, choices: Choices) -> set[str] | None:
        """Where the catch-ups lead, besides to the run's work. None if they may turn it away."""
        carried, led_to = {*self._carried}, set[str]()
        for name in (name for name in self.lap.ranks if name in self._due):
            sources = self.lap.sources[name]
            if sources and sources <= self._due.keys() and name not in led_to | self.lap.entry:
                continue  # Another has gone around it.
            done = self._done_since(name)
            led = play.follow_edges(name, past=done) | self._chosen(name, choices)
            known = {*done, *self._due} - {name}
            new = {to for to in led if to.removesuffix(AGAIN) not in {name, *known}}
            guards = any(to.removesuffix(AGAIN) in known for to in self.lap.reach(name))
            if new == led and self.lap.routes[name] and guards:
                return None
            if not self.lap.is_looped(name):  # Otherwise it may be for the last lap.
                play.counts[name] += 1
            carried |= new
            led_to |= led
        return carried

    def _onward(self, play: Play, names: Iterable[str], choices: Choices) -> list[str]:
        led = (play.follow_edges(name) | self._chosen(name, choices) for name in sorted(names))
        return [to for targets in led for to in targets]

    # What the routers may choose

    def _chosen(self, node: str, choices: Choices) -> frozenset[str]:
        if self.lap.routes[node] and node not in choices:
            raise _Unchosen(node)
        return choices.get(node, frozenset())

    def _ways(self, node: str) -> list[frozenset[str]]:
        """None of its routes, any one, or all. If a catch-up also leads to more than the run has,
        that is rehearsed once it does."""
        routes, taken = self.lap.routes[node], frozenset(self._taken(node))
        every = routes & {*self._due, *self._done_since(node)} if node in self._due else routes
        ways = (taken, taken | every, *(taken | {name} for name in (every if taken else routes)))
        return sorted({*ways}, key=sorted)

    def _taken(self, node: str) -> set[str]:
        """The routes that it is known to have taken in this lap."""
        lap, ahead = self.lap, {name for at in self._nodes for name in self.lap.reach(at)}
        passed = (lap.routes[node] & {*self.passed}) - lap.entry
        only = {to for to in passed if lap.sources[to] - ahead == {node} and not lap.is_looped(to)}
        return only | (lap.routes[node] & self._superstep.chosen.get(node, set()))

    # Where the run is in the lap

    @cached_property
    def _nodes(self) -> set[str]:
        return {task.node for task in self.tasks} & self.lap.ranks.keys()

    @cached_property
    def _superstep(self) -> _Superstep:
        choosing, following, chosen = set[str](), set[str](), dict[str, set[str]]()
        for task in (task for task in self.tasks if task.node in self._nodes):
            writes = task.writes or Writes()
            if writes.follows_edges:
                has_chosen = writes.chose or writes.routed is not None
                (following if has_chosen else choosing).add(task.node)
            names = {each.node for each in (*writes.goto, *(writes.routed or ()))}
            targets = (self.lap.target(to, [task.node]) for to in names & self.lap.ranks.keys())
            chosen.setdefault(task.node, set()).update(targets)
        return _Superstep(choosing, following, chosen)

    def _placed(self, names: Iterable[str]) -> set[str]:
        """The head of a loop that the run is in can only be due for the next lap."""
        known = {*names} & self.lap.ranks.keys()
        heads = {
            n for n in known if self.lap.sources[n + AGAIN] and self.lap.reach(n) & self._nodes
        }
        return {name + AGAIN if name in heads else name for name in known}

    @cached_property
    def _deferred(self) -> set[str]:
        return self._placed(self.plan.deferred)

    @cached_property
    def _carried(self) -> set[str]:
        return self._placed(each.node for each in self.plan.carried)

    @cached_property
    def _position(self) -> set[str]:
        """What a new run must come to, to be like this one."""
        arrived = {
            name for each in self.plan.joins for name in each.arrived
        } & self.lap.ranks.keys()
        return self._nodes | self._deferred | self._carried | arrived

    @cached_property
    def _done_once(self) -> set[str]:
        return {name for name in self.acted if not self.lap.is_looped(name)}

    @cached_property
    def _due(self) -> dict[str, list[str]]:
        return self.plan.catch_up.due if self.plan.catch_up else {}

    @cached_property
    def _work(self) -> set[str]:
        return {each.node for each in (*self.tasks, *self.plan.pending(self.tasks))}

    def _done_since(self, catch_up: str) -> set[str]:
        return {*self._work, *self._due[catch_up]}
