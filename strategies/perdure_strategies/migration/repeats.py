"""Finds the done effects that a run would do again on the new graph, under any name."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from perdure_protocol.manifest import END, leaf, parent
from perdure_strategies.migration.chain import Unmovable
from perdure_strategies.migration.lines import position
from perdure_strategies.migration.missed_nodes import MissedNodes, member

Names = tuple[str, str]
"""A node's name in the old graph, and in the new."""


class Repeats:
    """Covers one line of frames."""

    def __init__(self, missed: MissedNodes) -> None:
        self._missed, self._old, self._new = missed, missed.old, missed.new
        self._graph, self._where = missed.frames[-1].graph, missed.chain.where("")

    def weigh(self, acted: Iterable[str], to_run: Iterable[str]) -> None:
        """Raises Unmovable if a done effect lies ahead in the new graph, but not in the old.
        Warns if another one there may be the same."""
        done = [n for node in acted for n in self._effects(node)]
        ahead = {name for node in to_run for name in self._new.within(node)} if done else set()
        for effect in done:
            if self._missed.lead(effect).name is None:
                self._weigh_namesake(effect, ahead)
            elif self._was_ahead(effect):
                self._weigh_short_cut(effect)
            elif (new := self._missed.successor(effect) or self._namesake(effect, ahead)) in ahead:
                raise Unmovable(
                    f"effect '{effect}' is done, and the new graph would do it again as '{new}'. "
                    f"Map the run's position past it with nodes= in {self._where}"
                )
            elif new is None:
                self._weigh_renaming(effect, ahead)

    def to_remember(self, acted: Iterable[str]) -> list[str]:
        """The done effects that the new graph lacks. Those of a loop were meant to come again."""
        done = (n for node in acted for n in self._effects(node))
        once = (n for n in done if n not in self._old.nodes or not self._old.is_in_a_loop(n))
        names = ((node, self._missed.lead(node).name) for node in once)
        gone = (node if name in (None, END) else name or node for node, name in names)
        return [*dict.fromkeys(name for name in gone if name not in self._new.nodes)]

    def _effects(self, node: str) -> list[str]:
        return self._old.effects(node) if node in self._old.nodes else [node]

    def _weigh_namesake(self, effect: str, ahead: set[str]) -> None:
        """None may only have been meant to give up its undo, or its branch."""
        is_back = effect in ahead and self._new.acts(effect) and effect not in self._old_ahead
        if new := effect if is_back else self._namesake(effect, ahead):
            self._missed.refuse_or_warn(
                self._graph,
                f"effect '{effect}' is done and mapped to None, and '{new}' lies ahead. If that is "
                "the same effect, let the run finish on its own version. If not, rename it",
            )

    def _was_ahead(self, effect: str) -> bool:
        """In a loop every node lies ahead. That does not count for one that has been moved from
        before the run's position in a lap to after it, or out of the loop."""
        if effect not in self._old_ahead:
            return False
        new = self._missed.successor(effect)
        if new and self._old.is_in_a_loop(effect) and not self._new.is_in_a_loop(new):
            return False
        for graph, (node, new), (_, new_at) in self._before_the_run(effect):
            if new != new_at and parent(new) == parent(new_at):
                moved = new not in self._new.before(new_at, parent(new))
                if moved and new_at not in self._missed.successors(self._old.before(node, graph)):
                    return False
        return True

    def _before_the_run(self, effect: str) -> Iterator[tuple[str, Names, Names]]:
        """Each graph in which it came before the run, with its node and the run's position."""
        for frame in self._missed.frames:
            at, node = position(frame), member(effect, frame.graph)
            new, new_at = self._missed.successor(node), self._missed.successor(at)
            if new and new_at and node in self._old.before(at, frame.graph):
                yield frame.graph, (node, new), (at, new_at)

    def _weigh_short_cut(self, effect: str) -> None:
        """A done effect lay ahead only in the next lap, and a new way leads to it in this one."""
        for graph, (node, new), (at, new_at) in self._before_the_run(effect):
            heads = {*self._old.before(node, graph)} & self._old.after(at)
            if not heads or node in self._old.after(at, without=heads):
                continue
            new_heads = self._missed.successors(heads) or (
                {*self._new.before(new, parent(new))} & self._new.after(new_at) - {new_at}
            )
            if new_heads and new in self._new.after(new_at, without=new_heads):
                self._missed.refuse_or_warn(
                    graph,
                    f"effect '{effect}' is done, and a new way leads to '{new}' before its loop "
                    "has come round. Let the run finish on its own version",
                )

    def _weigh_renaming(self, effect: str, ahead: set[str]) -> None:
        """A done effect is gone, and one lies ahead that this run was not to meet."""
        missed, lead = self._missed, self._missed.lead(effect)
        if effect in self._old.nodes:
            ends_a_branch = lead.name == END and self._old.in_supersteps(parent(effect))
            is_ruled_on = (lead.declared and not ends_a_branch) or self._old.nodes[effect].outer
        else:
            is_ruled_on = lead.declared or missed.chain.was_dropped(effect)
        if is_ruled_on:
            return
        known = missed.passed | missed.successors({*self._old_ahead, *self._positions})
        for new in sorted(ahead - known):
            if self._new.nodes[new].kind == "effect" and not missed.chain.generated(parent(new)):
                missed.refuse_or_warn(
                    self._graph,
                    f"effect '{effect}' is done and gone, and '{new}' lies ahead, which may be the "
                    f"same. Map it with nodes= in {self._where}: to '{new}', or to None if it is "
                    "not",
                )
                break

    def _namesake(self, effect: str, ahead: set[str]) -> str | None:
        """Finds an effect that moved into or out of a block with no migration to say so."""
        if effect not in self._old.nodes:
            return None
        new = (n for n in sorted(ahead) if n not in self._old.nodes and leaf(n) == leaf(effect))
        return next((name for name in new if self._new.nodes[name].kind == "effect"), None)

    @cached_property
    def _positions(self) -> set[str]:
        return {*map(position, self._missed.frames)} - {END}

    @cached_property
    def _old_ahead(self) -> set[str]:
        after = {name for node in self._positions for name in self._old.after(node)}
        return {name for node in after for name in self._old.within(node)}
