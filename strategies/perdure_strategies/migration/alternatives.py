"""Finds the nodes of which a run passes one or the other, on its way to a position."""

from dataclasses import dataclass, field

from perdure_protocol.manifest import END, START, Manifest, closure


@dataclass
class Alternatives:
    manifest: Manifest
    graph: str
    positions: set[str]
    _onward: dict[str, set[str]] = field(default_factory=dict)

    def of(self, node: str, *, among: set[str]) -> set[str]:
        """Those that never run with `node`, unless a router chooses several routes."""
        apart = {name for name in among - self.onward(node) if node not in self.onward(name)}
        return apart - self._beside(node) if apart else apart

    def onward(self, node: str) -> set[str]:
        """`node`, and those to which it may lead before a position."""
        if node not in self._onward:
            ends = {END, *self.positions}
            self._onward[node] = closure([node], self.manifest.may_lead_to, without=ends)
        return self._onward[node]

    def _beside(self, node: str) -> set[str]:
        """In supersteps, a plain edge is taken together with any other out of the same node."""
        found = set[str]()
        if not self.manifest.in_supersteps(self.graph):
            return found
        for source in (START, *self.manifest.members(self.graph)):
            edges = self.manifest.edges_from(source, self.graph)
            for own in (edge for edge in edges if node in self.onward(edge.to)):
                for other in edges:
                    if other is not own and not (other.conditional and own.conditional):
                        found |= self.onward(other.to)
        return found
