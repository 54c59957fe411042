"""What a run would miss or repeat at its new position. This looks at names alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from perdure_strategies.manifest import BLOCKS, END, Manifest, is_within, parent
from perdure_strategies.migration.chain import Chain, Unmovable
from perdure_strategies.nodes import Migration
from perdure_strategies.records import Json

Spot = tuple[str, str]
"""A graph, and a node of it or END."""


@dataclass
class Rulings:
    """For one line of nested frames, which stood at `spots` in the old graph."""

    old: Manifest
    chain: Chain
    spots: list[Spot]
    passed: Iterable[str]
    seen: Mapping[Migration, Json]

    @property
    def new(self) -> Manifest:
        return self.chain.program.manifest

    def successor(self, node: str) -> str | None:
        """The node of the new graph that stands for an old one, if any does."""
        name = self.chain.rename(node, self.seen)
        if name is None or name not in self.new.nodes:
            return None
        alike = self.new.nodes[name].kind == self.old.nodes[node].kind
        return name if alike or self.chain.mapped(name) else None

    def _successors(self, nodes: Iterable[str]) -> set[str]:
        inside = {name for node in nodes if node != END for name in self.old.within(node)}
        return {new for name in inside if (new := self.successor(name))}

    @cached_property
    def _behind(self) -> set[str]:
        """The nodes that the run went through, or had its chance to."""
        before = (name for graph, node in self.spots for name in self.old.before(node, graph))
        return self._successors({*before, *self.passed})

    def catch_ups(self, graph: str, node: str) -> tuple[list[str], list[str]]:
        """The nodes before a new position that must be caught up on, and those to skip."""
        catch_up, skip = self.chain.listed("catch_up"), self.chain.listed("skip")
        errands, skipped = [], []
        for name in self.new.before(node, graph):
            missed = self._missed(name)
            if missed and name in catch_up:
                errands.append(name)
                continue
            for each in missed:
                if not any(is_within(each, ruled) for ruled in skip):
                    raise Unmovable(self._unruled(each, name, node, graph))
            skipped += missed
        return errands, skipped

    def _missed(self, name: str) -> list[str]:
        if self.new.nodes[name].kind not in BLOCKS:
            return [] if name in self._behind else [name]
        if name in self._behind and self.chain.program.graphs[name]._generated:
            return []  # A tool added to an agent that has finished was not skipped.
        if self._behind.isdisjoint(self.new.within(name)):
            return [name]
        inside = (node for node in self.new.nodes if parent(node) == name)
        return [missed for node in inside for missed in self._missed(node)]

    def _unruled(self, missed: str, holder: str, node: str, graph: str) -> str:
        fault = f"'{missed}' now comes before '{node}', and the run did not pass it"
        where = self.chain.where(graph)
        if missed == holder:
            return f"{fault}. List it under catch_up or skip in {where}"
        return f"{fault}. List it under skip, or all of '{holder}' under catch_up, in {where}"

    def refuse_repeats(self, acted: Iterable[str], to_run: set[str]) -> None:
        """An effect that is done must not come to lie ahead, unless it did in the old graph."""
        for node in acted:
            effects = (n for n in self.old.within(node) if self.old.nodes[n].kind == "effect")
            for effect in effects:
                new = self.successor(effect)
                could_recur = any(is_within(effect, n) for n in self._old_ahead())
                if new and not could_recur and any(is_within(new, n) for n in to_run):
                    raise Unmovable(
                        f"effect '{effect}' is done, and the new graph would do it again as "
                        f"'{new}'. Map the run's position past it with nodes= in "
                        f"{self.chain.where(parent(new))}"
                    )

    def _old_ahead(self) -> set[str]:
        return {name for _, node in self.spots if node != END for name in self.old.after(node)}
