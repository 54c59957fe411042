"""Finds the nodes that a run would have passed in place of one that it did."""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

from perdure_protocol.manifest import END, START, Manifest, closure, parent


@dataclass
class Alternatives:
    manifest: Manifest
    node: str
    earlier: set[str]
    """The nodes that the run passed before it, and not since."""
    positions: set[str]

    def starting_at(self, first: str) -> set[str]:
        """The nodes of a route that never runs in the node's lap, unless a router chooses both."""
        if first in self._later:
            return set()
        graph = parent(self.node)
        heads = {name for name in self.earlier if not self.manifest.avoids({name}, first, graph)}
        route = self._onward(first, without=heads)
        if self.node in route or first in self._beside:
            return set()
        return route - self._later - self._beside

    @cached_property
    def _later(self) -> set[str]:
        return self._onward(self.node, without=self.earlier)

    def _onward(self, first: str, *, without: set[str]) -> set[str]:
        return closure([first], self.manifest.may_lead_to, without={END, *self.positions, *without})

    @cached_property
    def _beside(self) -> set[str]:
        """In supersteps, a plain edge is taken together with any other out of the same node."""
        graph, found = parent(self.node), set[str]()
        sources = [START, *self.manifest.members(graph)]
        for source in sources if self.manifest.in_supersteps(graph) else ():
            edges = self.manifest.edges_from(source, graph)
            if len(edges) < 2 or all(edge.conditional for edge in edges):
                continue
            ways = [(edge, self._onward(edge.to, without={source})) for edge in edges]
            for (own, way), (other, beside) in permutations(ways, 2):
                if self.node in way and not (own.conditional and other.conditional):
                    found |= beside
        return found
