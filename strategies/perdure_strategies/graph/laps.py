"""One lap of a graph of supersteps, and a play of it with no code.

Each loop is cut open: an edge back to `x` leads to `x/again`, which leads nowhere. So branches that
meet at a loop's head are seen to meet, and every play ends.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from perdure_protocol.manifest import END, Manifest, closure, join, leaf
from perdure_protocol.supersteps import task_name

AGAIN: Final = "/again"


class Join(NamedTuple):
    target: str
    sources: frozenset[str]


class Lap:
    """Every name here is that of a task."""

    def __init__(self, manifest: Manifest, graph: str) -> None:
        names = dict.fromkeys(map(task_name, manifest.in_order(graph)))
        self.graph = graph
        self.ranks = {name: rank for rank, name in enumerate(names)}
        self.entry = {task_name(e.to) for e in manifest.graphs[graph].entry if e.to != END}
        self.edges = defaultdict[str, set[str]](set)
        """Those that are taken whatever a node and its routers say."""
        self.routes = defaultdict[str, set[str]](set)
        self.joins = defaultdict[str, set[Join]](set)
        self.sources = defaultdict[str, set[str]](set)
        self.deferred = set[str]()
        self._manifest = manifest
        self._reach: dict[str, set[str]] = {}
        for name in names:
            self._add(name, manifest)

    def _add(self, name: str, manifest: Manifest) -> None:
        node = join(self.graph, name)
        if manifest.nodes[node].deferred:
            self.deferred |= {name, name + AGAIN}
        for edge in (edge for edge in manifest.edges(node) if edge.to != END):
            sources = [*map(leaf, edge.join or [name])]
            target = self.target(task_name(edge.to), sources)
            self.sources[target].add(name)
            if edge.join:
                self.joins[name].add(Join(target, frozenset(sources)))
            else:
                (self.routes if edge.conditional else self.edges)[name].add(target)

    def is_looped(self, name: str) -> bool:
        return self._manifest.may_come_back_to(join(self.graph, name))

    def target(self, name: str, sources: Iterable[str]) -> str:
        """Where in the lap a run is, once it has come to `name` from `sources`."""
        is_back = any(self.ranks.get(name, 0) <= self.ranks.get(each, -1) for each in sources)
        return name + AGAIN if is_back else name

    def reach(self, name: str) -> set[str]:
        """A node, and all that it may lead to."""

        def onward(each: str) -> Iterable[str]:
            return *self.edges[each], *self.routes[each], *(j.target for j in self.joins[each])

        if name not in self._reach:
            self._reach[name] = closure([name], onward)
        return self._reach[name]


@dataclass
class Play:
    """Where a run is in a lap. It moves as `Supersteps` would plan it."""

    lap: Lap
    due: set[str]
    deferred: set[str] = field(default_factory=set)
    arrived: dict[Join, set[str]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    """In how many supersteps each node has run."""

    def follow_edges(self, name: str, *, past: Collection[str] = ()) -> set[str]:
        """Also notes its arrival at each join, unless the target is `past`."""
        for each in self.lap.joins[name]:
            if each.target.removesuffix(AGAIN) not in past:
                self.arrived.setdefault(each, set()).add(name)
        return self.lap.edges[name]

    def step(self, targets: Iterable[str]) -> None:
        names = {*targets}
        full = [each for each, arrived in self.arrived.items() if arrived >= each.sources]
        names |= {each.target for each in full}
        self.counts.update(sorted(self.due))
        self.deferred = self.deferred | (names & self.lap.deferred)
        self.due = (names - self.lap.deferred) or self.deferred
        self.deferred = self.deferred - self.due
        for each in (each for each in full if each.target not in self.deferred):
            del self.arrived[each]

    @property
    def branches(self) -> list[set[str]]:
        """What each may yet come to. A join that waits counts as one."""
        waiting = (each.target for each in self.arrived)
        return [*map(self.lap.reach, (*self.due, *self.deferred, *waiting))]

    def may_come_to(self, names: Iterable[str]) -> bool:
        return bool(self.due) and not set[str]().union(*self.branches).isdisjoint(names)

    @property
    def may_meet(self) -> bool:
        """Whether a branch may come to where another will be, or has been."""
        ways = [*self.branches, {*self.counts}]
        return bool(self.due) and sum(map(len, ways)) > len(set[str]().union(*ways))
