"""Places the new nodes of a graph against the routes that a run took.

A node may come before the run's position and yet lie on another branch, as branches meet again. To
catch up on it would lead the run down that branch. And a node that closes a loop comes after the
position, though the run has come round by its place.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from perdure_protocol.manifest import END, START, EdgeSpec, Manifest, closure
from perdure_protocol.supersteps import APPROVAL
from perdure_strategies.migration.lines import Level
from perdure_strategies.migration.missed_nodes import MissedNodes, member


@dataclass
class Fork:
    """A node that the run has passed, and the ways out of it."""

    name: str
    visited: set[str]
    """Where the run has been since, or stands."""
    left_by: set[str]
    """The old routes by which it last left."""
    known: set[str]
    """`visited`, and the older nodes on which it is told to catch up."""
    taken: set[str] | None
    """The old routes that lead to `known`. None if that says nothing about the new ones."""
    ends: set[str]
    """`known`, and each old route."""
    ways: dict[str, set[str]] = field(default_factory=dict)
    """Each node that an edge now leads to, with the `ends` that it comes out at."""

    def has_another_way(self, first: str) -> bool:
        """Whether the route that the run took is still there without `first`."""
        return self.taken is not None and self.taken <= self.besides(first)

    def besides(self, first: str) -> set[str]:
        return {end for name, ends in self.ways.items() if name != first for end in ends}


class Trail:
    """Covers one frame. Names are the new ones."""

    def __init__(self, level: Level, missed: MissedNodes, here: set[str]) -> None:
        self.missed, self.here = missed, here
        self.graph, self._old_graph = level.frame.graph, level.old_graph
        self.frame = level.frame
        self.order = [*level.frame.passed]
        """The nodes that the run has passed. The latest comes last."""
        self._forks: dict[str, Fork] = {}

    def is_untaken(self, node: str) -> bool:
        """Whether the run has gone around a node, by a route that is still there."""
        if node in self._passed:
            return False
        if self._is_new_here(node):
            around = self._has_gone_around(node)
        else:  # It may have gained a way in, but it is where it was.
            is_unchanged = self._old_routes(node) == {*self.targets(node)}
            around = node not in self._listed and (is_unchanged or self._has_gone_around(node))
        if not all(self._new.avoids({node}, at, self.graph) for at in self.here or [END]):
            return False
        return around or bool((done := self.in_place_of(node)) and self._leads_on([done], {node}))

    def left_out(self, detours: Iterable[str]) -> list[str]:
        """The nodes under catch_up that lie on another branch."""
        known = {*detours, *self._passed, *self.here}
        routes = (
            to for name in (START, *self._passed & self._members) for to in self.targets(name)
        )
        beside = closure(routes, self.targets, without=known) - self._new.reachable(
            self.here - {END}
        )
        return sorted((self._listed & (self._way | beside)) - known)

    def in_place_of(self, node: str) -> str | None:
        """A done effect which no new run does together with an effect that `node` leads to."""
        alternatives = self.missed.chain.alternatives[self.graph]
        for done in self._acted:
            earlier = {*self.order} - {done, *self._since(done)}
            instead = alternatives.route(node, done, earlier=earlier, ends=self.here)
            # If the run has been on both routes, their router chose several.
            if self._passed.isdisjoint(instead) and any(map(self._new.acts, instead)):
                return done
        return None

    def has_other_routes(self, node: str) -> bool:
        return self._old_routes(node) not in (None, {*self.targets(node)})

    def is_cut_off_by(self, approval: str) -> bool:
        """Whether the run was turned down there, and no such run comes to its position now."""
        if self._in_supersteps or self._new.nodes[approval].kind != "approval":
            return False
        if (decision := self.frame.decision) and decision.node == approval:
            outcomes: set[str | None] = {decision.outcome}
        else:
            left_by, edges = self._fork(approval).left_by, self.old_edges(approval) or ()
            outcomes = {e.on for e in edges if self.missed.new_names.get(e.to) in left_by}
        if not outcomes or not outcomes <= {"rejected", "expired"}:
            return False
        routes = (edge.to for edge in self._new.edges(approval) if edge.on in outcomes)
        is_past = self.here.isdisjoint([approval, *self._new.before(approval, self.graph)])
        return is_past and not self._leads_on(routes, {approval})

    def came_round_by(self) -> list[str]:
        """The new nodes on the run's way from its last lap to this, if one is under catch_up."""
        if not (self._listed and self._new.reachable(self.here) & self._passed):
            return []

        def closes_the_lap(node: str) -> bool:
            ways_in = (way for way in self.ways_in(node) if not self.is_optional(*way))
            forks = (fork for fork, first in ways_in if self._has_gone(fork, first))
            return any(self._way & fork.known & self._comes_out_at(fork, node) for fork in forks)

        later = (node for node in self._new.in_order(self.graph) if node not in self._way)
        found = [node for node in later if self._is_new_here(node) and closes_the_lap(node)]
        return [] if self._listed.isdisjoint(found) else found

    def new_routes(self, catch_up: str) -> set[str]:
        """The passed nodes to which it may send the run, in place of letting it go on."""
        forks = [fork for fork, _ in self.ways_in(catch_up)]
        names = {fork.name for fork in forks}
        place = max((i for i, name in enumerate(self.order) if name in names), default=-1)
        earlier = {*self.order[: place + 1]}
        left_by = {to for fork in forks for to in fork.left_by}

        def leads_back(target: str) -> bool:
            """It is no short cut, as the run would then take its old route all over again."""
            onward = closure([target], self.targets, without={catch_up})
            return (
                target not in left_by
                and bool(left_by & onward)
                and not self._leads_on([target], left_by)
            )

        return {
            name
            for name in {*self.order} & {*self.targets(catch_up)} - self.here
            if (name in earlier or leads_back(name)) and self.has_way_around(catch_up, name)
        }

    def has_way_around(self, source: str, target: str) -> bool:
        """Whether `source` also leads to the run's position without `target`."""
        return self._leads_on(self.targets(source), {source, target})

    def _leads_on(self, starts: Iterable[str], without: set[str]) -> bool:
        return bool((self.here or {END}) & closure(starts, self.targets, without=without))

    # Forks

    def ways_in(self, node: str) -> Iterator[tuple[Fork, str]]:
        """Each edge by which a passed node leads towards this one."""

        def sources(name: str) -> list[str]:
            return self._sources.get(name, [])

        for name in sorted(closure([node], sources, without=(self._passed | self.here) - {node})):
            yield from ((self._fork(each), name) for each in sources(name) if each in self._passed)

    def _has_gone_around(self, node: str) -> bool:
        ways_in = [*self.ways_in(node)]
        is_led_to = bool(ways_in) or node in self._new.reachable(self.here)
        return is_led_to and not any(self._has_gone(*way) for way in ways_in)

    def _has_gone(self, fork: Fork, first: str) -> bool:
        """Whether the run may have left a fork by the way on which `first` now lies."""
        if self.is_always_taken(fork.name, first) or not fork.has_another_way(first):
            return True
        # A guard that has taken the place of a route to an effect may send others this run's way.
        replaced = fork.ways[first] - fork.besides(first)
        return bool(fork.ways[first] & fork.known) and not self.effect_beyond(fork, replaced)

    def is_optional(self, fork: Fork, first: str) -> bool:
        """Whether a fork has a choice, and could send the run its old way without `first`."""
        declined = (self._old_routes(fork.name) or set()) - fork.left_by
        others = closure(fork.ways.keys() - declined, self.targets, without={fork.name, first})
        return not self.is_always_taken(fork.name, first) and fork.left_by <= others

    def has_declined(self, fork: Fork, first: str) -> bool:
        """Whether the fork had that route, and the run took another."""
        return first in (self._old_routes(fork.name) or set()) - fork.left_by - fork.visited

    def has_gained_a_choice(self, node: str) -> bool:
        old = self.old_edges(node)
        return old is not None and self.choices(node) > max(1, self._choices(old))

    def choices(self, node: str) -> int:
        return self._choices(self._new.edges_from(node, self.graph))

    def _choices(self, edges: Iterable[EdgeSpec]) -> int:
        """How many routes there are to choose from, if all goes well."""
        return len({e.to for e in edges if (e.conditional if self._in_supersteps else not e.on)})

    def is_always_taken(self, source: str, target: str) -> bool:
        edges = self._new.edges_from(source, self.graph)
        if self._in_supersteps:
            return any(edge.to == target and not edge.conditional for edge in edges)
        return all(edge.to == target for edge in edges)

    def effect_beyond(self, fork: Fork, starts: set[str]) -> str | None:
        """An effect to which the run may come from `starts`, and not by its own way."""

        def onward(name: str) -> Iterator[str]:
            edges = self._new.edges(name)
            return (edge.to for edge in edges if fork.visited.isdisjoint(edge.join or ()))

        beyond = closure(starts, onward, without={END, fork.name, *fork.visited})
        return min(filter(self._new.acts, beyond), default=None)

    def _fork(self, name: str) -> Fork:
        if name not in self._forks:
            visited, had = self._visited(name), self._old_routes(name) or set()
            older = (node for node in self._listed if not self._is_new_here(node))
            known = visited | _and_their_approvals(older)
            # Only a router of supersteps can have led nowhere, and only if it was there.
            chose = any(edge.conditional for edge in self.old_edges(name) or ())
            is_known = chose if self._in_supersteps else bool(known & had)
            taken = known & had if is_known else None
            fork = Fork(name, visited, self._left_by(name, had), known, taken, {END, *known, *had})
            fork.ways = {to: self._comes_out_at(fork, to) for to in self.targets(name)}
            self._forks[name] = fork
        return self._forks[name]

    def _comes_out_at(self, fork: Fork, first: str) -> set[str]:
        def onward(name: str) -> Iterable[str]:
            return () if name in fork.ends or name == fork.name else self.targets(name)

        return closure([first], onward) & fork.ends

    def _visited(self, fork: str) -> set[str]:
        """Outside supersteps, a catch-up returns from a node that was passed in any lap."""
        passed = () if self._in_supersteps else self._passed
        return _and_their_approvals([*passed, *self._since(fork)])

    def _left_by(self, fork: str, routes: set[str]) -> set[str]:
        """A route does not count if an earlier one may have led to it."""

        def onward(node: str) -> Iterable[str]:
            return self._old_routes(node) or ()

        came, later = set[str](), set[str]()
        for name in self._since(fork):
            if found := (_and_their_approvals([name]) & routes) - later:
                came |= found
                later |= closure(found, onward, without={fork, END})
        return came

    def _since(self, fork: str) -> list[str]:
        start = self.order.index(fork) + 1 if fork in self.order else 0
        return [*self.order[start:], *sorted(self.here or [END])]

    # The graphs

    @property
    def _new(self) -> Manifest:
        return self.missed.new

    @property
    def _in_supersteps(self) -> bool:
        return self._new.in_supersteps(self.graph)

    @cached_property
    def _passed(self) -> set[str]:
        return {START, *(member(node, self.graph) for node in self.missed.passed)}

    @cached_property
    def _members(self) -> set[str]:
        return {*self._new.members(self.graph)}

    @cached_property
    def _acted(self) -> list[str]:
        acted = {member(node, self.graph) for node in self.missed.successors(self.missed.acted)}
        return sorted(acted & self._passed & self._members)

    @cached_property
    def _way(self) -> set[str]:
        return {name for at in self.here for name in (at, *self._new.before(at, self.graph))}

    @cached_property
    def _listed(self) -> set[str]:
        return self.missed.chain.listed("catch_up") & self._members

    def _is_new_here(self, node: str) -> bool:
        """It is new, or has been moved here from where the run has not been."""
        olds = self.missed.predecessors
        if node in self._passed or node not in olds:
            return node not in self._passed

        def through_new(name: str) -> list[str]:
            return [] if name in olds else self._sources.get(name, [])

        sources = closure(self._sources.get(node, []), through_new)
        return bool(sources) and not any(node in (self._old_routes(n) or ()) for n in sources)

    def old_edges(self, source: str) -> list[EdgeSpec] | None:
        """None if the old graph had no such node."""
        olds = [START] if source == START else self.missed.predecessors.get(source)
        if self._old_graph is None or olds is None:
            return None
        return [edge for node in olds for edge in self.missed.old.edges_from(node, self._old_graph)]

    def _old_routes(self, source: str) -> set[str] | None:
        """Where a node used to lead, looking through any node that is gone."""
        if (edges := self.old_edges(source)) is None:
            return None
        names = self.missed.new_names

        def through_gone(node: str) -> Iterable[str]:
            return () if node in names else (edge.to for edge in self.missed.old.edges(node))

        found = closure((edge.to for edge in edges), through_gone) & names.keys()
        return {member(names[node], self.graph) or END for node in found}

    def targets(self, source: str) -> list[str]:
        return [] if source == END else [e.to for e in self._new.edges_from(source, self.graph)]

    @cached_property
    def _sources(self) -> dict[str, list[str]]:
        sources: dict[str, list[str]] = {}
        for source in (START, *self._new.members(self.graph)):
            for target in self.targets(source):
                sources.setdefault(target, []).append(source)
        return sources


def _and_their_approvals(names: Iterable[str]) -> set[str]:
    tasks = {name.removesuffix(APPROVAL) for name in names}
    return {*tasks, *(name + APPROVAL for name in tasks)}
