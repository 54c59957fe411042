"""Finds the routes of a graph on which a run would do another effect in place of a given one."""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import permutations

from perdure_protocol.manifest import END, START, Manifest, closure


@dataclass
class Alternatives:
    """Covers one graph, whatever the run."""

    manifest: Manifest
    graph: str

    def __post_init__(self) -> None:
        self._lap, self._beside = cache(self._find_lap), cache(self._find_beside)

    def route(
        self, first: str, effect: str, *, earlier: Collection[str] = (), ends: Collection[str] = ()
    ) -> set[str]:
        """The nodes from `first` to `ends` that never run in a lap with `effect`, unless a router
        chooses both. A way from `effect` through an `earlier` node is another lap."""
        is_parallel = bool(self.graph) and self.manifest.nodes[self.graph].kind == "parallel"
        if is_parallel or effect in self._lap(first):
            return set()
        route = self._onward(first, {*ends, *self._dominators[first].intersection(earlier)})
        together = self._onward(effect, {*earlier, *ends}) | self._beside(effect)
        return set() if effect in route or first in together else route - together

    def _find_lap(self, first: str) -> set[str]:
        """`first`, and the nodes to which it may lead before a run could come to it anew."""
        return self._onward(first, self._dominators[first] - {first})

    def _onward(self, first: str, without: Iterable[str]) -> set[str]:
        return closure([first], self.manifest.may_lead_to, without={END, *without})

    def _find_beside(self, node: str) -> set[str]:
        """In supersteps, a plain edge is taken together with any other out of the same node."""
        found = set[str]()
        for source in self._dominators if self.manifest.in_supersteps(self.graph) else ():
            edges = self.manifest.edges_from(source, self.graph)
            if len(edges) < 2 or all(edge.conditional for edge in edges):
                continue
            ways = [(edge, self._onward(edge.to, {source})) for edge in edges]
            for (own, way), (other, beside) in permutations(ways, 2):
                if node in way and not (own.conditional and other.conditional):
                    found |= beside
        return found

    @cached_property
    def _dominators(self) -> dict[str, set[str]]:
        """For each node, those that every declared way to it passes."""
        found = {START: {START}}
        pending = deque([START])
        while pending:
            source = pending.popleft()
            for name in {edge.to for edge in self.manifest.edges_from(source, self.graph)} - {END}:
                way = found[source] | {name}
                if name not in found or not found[name] <= way:
                    found[name] = found.get(name, way) & way
                    pending.append(name)
        return {name: {name} for name in self.manifest.members(self.graph)} | found
