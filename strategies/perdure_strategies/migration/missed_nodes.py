"""Finds the nodes that a run would miss at its new position, by their names alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from perdure_protocol.manifest import BLOCKS, END, Manifest, is_within, join, leaf, parent
from perdure_protocol.position import Frame
from perdure_strategies.migration.chain import Chain, Lead, Seen, Unmovable
from perdure_strategies.migration.lines import position


@dataclass
class MissedNodes:
    """Covers one line of frames of the old graph."""

    old: Manifest
    chain: Chain
    frames: list[Frame]
    seen: Seen
    _leads: dict[str, Lead] = field(default_factory=dict)

    @property
    def new(self) -> Manifest:
        return self.chain.program.manifest

    def lead(self, node: str) -> Lead:
        """A function under nodes= may fail on a run that has not come as far as its node."""
        if node not in self._leads:
            try:
                self._leads[node] = self.chain.lead(node, self.seen)
            except Unmovable:
                if self._has_come_to(node):
                    raise
                self._leads[node] = Lead(node, undecided=True)
        return self._leads[node]

    def _has_come_to(self, node: str) -> bool:
        stands = (visit.node for frame in self.frames for visit in frame.stack)
        around = (frame.graph for frame in self.frames)
        passed = (name for frame in self.frames for name in frame.passed)
        return any(is_within(name, node) for name in (*stands, *around)) or any(
            is_within(node, name) for name in (*passed, *self.acted, *self._before)
        )

    def successor(self, node: str) -> str | None:
        """The node of the new graph that replaces an old node, if any."""
        name, declared, _ = self.lead(node)
        if name is None or name not in self.new.nodes:
            return None
        if node not in self.old.nodes:
            return name if node in self.retired and self.new.acts(name) else None
        return name if declared or self.new.nodes[name].kind == self.old.nodes[node].kind else None

    @cached_property
    def acted(self) -> list[str]:
        return [node for frame in self.frames for node in frame.acted]

    @cached_property
    def retired(self) -> list[str]:
        """The done effects that an earlier version removed. This one may bring them back."""
        return [node for node in self.acted if node not in self.old.nodes]

    @cached_property
    def new_names(self) -> dict[str, str]:
        """Of END, and of each old node that has a successor."""
        return {END: END} | {node: new for node in self.old.nodes if (new := self.successor(node))}

    @cached_property
    def predecessors(self) -> dict[str, list[str]]:
        olds: dict[str, list[str]] = {}
        for node, name in self.new_names.items():
            olds.setdefault(name, []).append(node)
        return olds

    def successors(self, nodes: Iterable[str]) -> set[str]:
        """Of these nodes, and of those inside them."""
        inside = {name for node in nodes for name in (node, *self.old.within(node))}
        return {new for name in inside if (new := self.successor(name))}

    @cached_property
    def passed(self) -> set[str]:
        """The nodes that the run went through, or is about to catch up on."""
        detours = (visit.node for frame in self.frames for visit in frame.stack if visit.detour)
        passed = (node for frame in self.frames for node in frame.passed)
        return self.successors({*detours, *passed, *self.retired})

    def renamed(self, nodes: list[str] | None) -> list[str] | None:
        return [*filter(None, map(self.successor, nodes or ()))] or None

    @cached_property
    def _before(self) -> set[str]:
        return {n for frame in self.frames for n in self.old.before(position(frame), frame.graph)}

    @cached_property
    def came_before(self) -> set[str]:
        """The nodes that came before the run's position in the old graph, by their new names."""
        return self.successors(self._before)

    @cached_property
    def _behind(self) -> set[str]:
        """The nodes in `passed`, and those that the run bypassed on a branch of the old graph."""
        return self.came_before | self.passed

    @cached_property
    def _of_earlier_laps(self) -> set[str]:
        """The nodes that followed the run's position in a loop, and that it has not passed since
        it left one that now leads to them."""
        passed = [node for frame in self.frames for node in frame.passed]
        stands = {*map(position, self.frames)}
        later = {name for node in stands & {*passed} for name in self.old.after(node)}
        detours = {visit.node for frame in self.frames for visit in frame.stack if visit.detour}
        moved = self.successors(later) - self.successors(self._before | stands | detours)
        order = [*filter(None, map(self.successor, passed))] if moved else []
        return {
            edge.to
            for index, source in enumerate(order)
            for edge in self.new.edges(source)
            if edge.to in moved and edge.to in order[:index] and edge.to not in order[index:]
        }

    def way_to(self, node: str, graph: str) -> dict[str, bool]:
        """The nodes before a new position, each with whether it is insisted on."""
        way = self.new.before(node, graph)
        if graph and self.new.nodes[graph].kind == "parallel":  # Other branches do not count.
            way = [name for name in way if name in self.passed]
        return {name: self.is_insisted(name, node) for name in way}

    def is_insisted(self, name: str, position: str) -> bool:
        """A bypassed node counts as missed if it is under catch_up, or is now unavoidable.
        So does one that has moved from after the position in a lap to before it."""
        if name in self._of_earlier_laps and position != END:
            order = self.new.in_order(parent(name))
            return position in order[order.index(name) :]
        return self.passed.isdisjoint(self.new.within(name)) and (
            name in self._listed or not self.new.avoids({name}, position, parent(name))
        )

    @cached_property
    def _listed(self) -> set[str]:
        return self.chain.listed("catch_up")

    def rule_on(self, graph: str, way: Mapping[str, bool]) -> tuple[list[str], list[str]]:
        """The missed nodes of a way: those to catch up on, and those to skip."""
        catch_up, skip = self._listed, self.chain.listed("skip")
        detours, skipped = [], []
        for name, insisted in way.items():
            missed = [name] if insisted else self._missed(name)
            if missed and name in catch_up:
                detours.append(name)
                continue
            if name in catch_up:
                self._warn_if_mapped(name, graph)
            for each in missed:
                if not any(is_within(each, ruled) for ruled in skip):
                    raise Unmovable(self._unruled(each, name, graph))
            skipped += missed
        return detours, skipped

    def _warn_if_mapped(self, name: str, graph: str) -> None:
        """A node under catch_up counts as passed if the run passed one that is mapped to it."""
        olds = self.predecessors.get(name, [])
        passed = [node for node in olds if any(node in frame.passed for frame in self.frames)]
        if passed and leaf(name) not in map(leaf, passed):
            warning = (
                f"it does not catch up on '{name}', as it has passed '{passed[0]}', which is "
                f"mapped to that. If they are different steps, map '{passed[0]}' to the node after "
                f"'{name}' in {self.chain.where(graph)}"
            )
            self.chain.warnings[warning] = None

    def _missed(self, name: str) -> list[str]:
        if self.new.nodes[name].kind not in BLOCKS:
            return [] if name in self._behind else [name]
        if name in self._behind and self.chain.generated(name):
            return []  # A tool added to an agent that has finished does not count as missed.
        if self._behind.isdisjoint(self.new.within(name)):
            return [name]
        inside = (node for node in self.new.within(name) if parent(node) == name)
        return [missed for node in inside for missed in self._missed(node)]

    def _unruled(self, missed: str, holder: str, graph: str) -> str:
        fault = f"'{missed}' now comes before its position, and it did not pass that node"
        if missed == holder:
            return f"{fault}. List it under catch_up or skip in {self.chain.where(graph)}"
        return (
            f"{fault}. List it under skip in {self.chain.where(parent(missed))}; or all of "
            f"'{holder}' under catch_up in {self.chain.where(graph)}"
        )

    def warn_of_new_routers(self, detours: list[str], position: str) -> None:
        """A catch-up may only set a flag, on which an older node is now to choose the route."""
        olds = {self.successor(node): spec for node, spec in self.old.nodes.items() if detours}
        for detour in detours:
            way = {*self.new.before(position, parent(detour))} & self.new.after(detour)
            for name in sorted(way & self.passed & olds.keys()):
                was, now = (
                    sum(e.conditional for e in s.edges) for s in (olds[name], self.new.nodes[name])
                )
                if now > was:
                    warning = (
                        f"'{name}' has a new route to choose, and does not choose again after the "
                        f"catch-up on '{detour}'. Only a catch-up's own edges can turn a run away"
                    )
                    self.chain.warnings[warning] = None

    def refuse_or_warn(self, graph: str, risk: str) -> None:
        """Refuses a run for a risk. One on a graph of Perdure's own has always been let through."""
        if self.old.in_supersteps(graph) or self.new.in_supersteps(graph):
            raise Unmovable(risk)
        self.chain.warnings[risk] = None


def member(node: str, graph: str) -> str:
    """The node of `graph` that is `node`, or has it inside."""
    inside = node.removeprefix(join(graph, ""))
    return join(graph, inside.partition("/")[0]) if is_within(node, graph) else ""
