"""Finds the new nodes that lie on a branch which a run did not take.

Such a node may well come before the run's position, as branches meet again. But the run has not
missed it, and to catch up on it would lead the run down that branch.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from perdure_protocol.manifest import END, START, EdgeSpec, Manifest, closure
from perdure_protocol.supersteps import APPROVAL
from perdure_strategies.migration.chain import Unmovable
from perdure_strategies.migration.missed_nodes import MissedNodes, member


@dataclass
class Untaken:
    """Covers one frame. Names are the new ones."""

    missed: MissedNodes
    graph: str
    old_graph: str | None
    here: set[str]
    since: Callable[[str], Iterable[str]]
    """The nodes that the run may have passed since it last left this one."""

    def covers(self, node: str) -> bool:
        new = self.missed.new
        if not all(new.avoids({node}, at, self.graph) for at in self.here or [END]):
            return False
        ways_in = [*self._ways_in(node)] if self._is_new_here(node) else []
        return bool(ways_in) and not any(self._has_gone(*way) for way in ways_in)

    def doubt(self, catch_up: str) -> None:
        """Of one that leads both to where the run has been, and down a route that it did not take.

        A graph of Perdure's own has always been let through with that.
        """
        new, chain = self.missed.new, self.missed.chain
        for source, first in self._ways_in(catch_up) if self._is_new_here(catch_up) else ():
            went, had = self._went(source), self._old_routes(source)
            if not (had and went & had & {edge.to for edge in self._edges(source)}):
                continue  # The run's own route now leads through it.
            others = self._comes_out_at(source, first) - went - {END}
            beyond = closure(others, self._targets, without={END, source, *went})
            for effect in sorted(filter(new.acts, beyond))[:1]:
                doubt = (
                    f"the catch-up on '{catch_up}' may lead it to '{effect}', on a route that "
                    f"'{source}' did not take. List it under skip in {chain.where(self.graph)}, or "
                    "let the run finish on its own version"
                )
                if new.in_supersteps(self.graph):
                    raise Unmovable(doubt)
                chain.warnings[doubt] = None

    def _ways_in(self, node: str) -> Iterator[tuple[str, str]]:
        """Each edge by which older nodes lead to the new ones that lead to this."""

        def newer(name: str) -> Iterable[str]:
            return filter(self._is_new_here, self._sources(name))

        for name in sorted(closure([node], newer)):
            yield from ((each, name) for each in self._sources(name) if not self._is_new_here(each))

    def _has_gone(self, source: str, first: str) -> bool:
        """Whether the run has left `source` by the way on which `first` now lies."""
        if source != START and source not in self._passed:
            return source in self._listed
        edges = self._edges(source)
        in_supersteps = self.missed.new.in_supersteps(self.graph)
        sure = [e for e in edges if not e.conditional] if in_supersteps or len(edges) == 1 else []
        if any(edge.to == first for edge in sure) or self._old_routes(source) is None:
            return True
        return not self._went(source).isdisjoint(self._comes_out_at(source, first))

    def _comes_out_at(self, source: str, first: str) -> set[str]:
        """The first nodes after `first` that the run has been to, or that `source` led to."""
        ends = {END, *self._went(source), *(self._old_routes(source) or ())}

        def onward(name: str) -> Iterable[str]:
            return () if name in ends or name == source else self._targets(name)

        return closure([first], onward) & ends

    def _went(self, source: str) -> set[str]:
        """With the older nodes that the run is told to catch up on, and with each approval."""
        nodes = {*self.since(source), *(self.here or [END]), *self._listed}
        tasks = {member(node, self.graph).removesuffix(APPROVAL) or node for node in nodes}
        return {*tasks, *(node + APPROVAL for node in tasks)}

    def _is_new_here(self, node: str) -> bool:
        """It is new, or has been moved here from where the run has not been."""
        if node == START or node in self._passed:
            return False
        if node not in self._olds:
            return True
        sources = closure(
            self._sources(node), lambda n: () if n in self._olds else self._sources(n)
        )
        return bool(sources) and not any(node in (self._old_routes(n) or ()) for n in sources)

    @cached_property
    def _passed(self) -> set[str]:
        return {member(node, self.graph) for node in self.missed.passed}

    @cached_property
    def _listed(self) -> set[str]:
        names = self.missed.chain.listed("catch_up") & {*self.missed.new.members(self.graph)}
        return {name for name in names if not self._is_new_here(name)}

    # The graphs

    @cached_property
    def _olds(self) -> dict[str | None, list[str]]:
        olds: dict[str | None, list[str]] = {}
        for node in self.missed.old.nodes:
            olds.setdefault(self.missed.successor(node), []).append(node)
        return olds

    def old_edges(self, source: str) -> list[EdgeSpec] | None:
        """None if the old graph had no such node."""
        olds = [START] if source == START else self._olds.get(source)
        if self.old_graph is None or olds is None:
            return None
        return [edge for node in olds for edge in edges_of(self.missed.old, self.old_graph, node)]

    def _old_routes(self, source: str) -> set[str] | None:
        if (edges := self.old_edges(source)) is None:
            return None
        return {member(self.missed.successor(e.to) or END, self.graph) or END for e in edges}

    def _edges(self, source: str) -> list[EdgeSpec]:
        return edges_of(self.missed.new, self.graph, source)

    def _targets(self, source: str) -> list[str]:
        return [edge.to for edge in self._edges(source)]

    def _sources(self, node: str) -> list[str]:
        return self._all_sources.get(node, [])

    @cached_property
    def _all_sources(self) -> dict[str, list[str]]:
        sources: dict[str, list[str]] = {}
        for source in (START, *self.missed.new.members(self.graph)):
            for target in self._targets(source):
                sources.setdefault(target, []).append(source)
        return sources


def edges_of(manifest: Manifest, graph: str, source: str) -> list[EdgeSpec]:
    return manifest.graphs[graph].entry if source == START else manifest.edges(source)
