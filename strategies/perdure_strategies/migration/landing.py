"""Finds the position and the states of a line of frames on the new graph. See `lines`."""

from dataclasses import dataclass

from perdure_protocol.manifest import END, Manifest, is_within, parent
from perdure_protocol.patches import same
from perdure_protocol.position import Frame
from perdure_protocol.records import digest
from perdure_protocol.supersteps import bare, is_bare, is_branch
from perdure_strategies.migration import lines
from perdure_strategies.migration.chain import Chain, Converted, Seen, Unmovable
from perdure_strategies.migration.missed_nodes import MissedNodes


@dataclass
class _Survivor:
    """An old frame whose graph still exists in the new version."""

    frame: Frame
    scope: Converted | None
    """None unless the frame has its own state in both the old graph and the new."""


@dataclass
class Landing:
    old: Manifest
    chain: Chain
    load: lines.Load
    save: lines.Save

    @property
    def new(self) -> Manifest:
        return self.chain.program.manifest

    def land(
        self, frames: list[Frame], graph: str, around: Converted
    ) -> tuple[list[lines.Level], MissedNodes]:
        """Builds the new line, starting in `graph`. Its frames have states, but no visits yet."""
        survivors, seen = self._convert(frames, graph, around, inside=None)
        missed = MissedNodes(self.old, self.chain, frames, seen)
        inside, node = self._target(graph, missed)
        if not all(is_within(inside, name) for name in survivors):
            # The run turns out to leave a subgraph. Convert again, passing that state as `inner`.
            survivors, _ = self._convert(frames, graph, around, inside=inside)
        self._refuse_lost_states(frames, survivors)

        way = lines.way_down(graph, inside)
        levels: list[lines.Level] = []
        for name, at in zip(way, [*way[1:], node], strict=True):
            outer = levels[-1].scope if levels else around
            old, scope = (
                (found.frame, found.scope) if (found := survivors.get(name)) else (None, None)
            )
            frame = Frame(graph=name)
            if old is not None:
                frame.key_seed, frame.keyed, frame.steps = old.key_seed, dict(old.keyed), old.steps
            else:
                frame.key_seed = digest(
                    levels[-1].frame.key_seed, name, self.new.versions, self.new.fingerprint
                )
            if old is not None and scope is not None:
                stays_bare = old.state is not None and is_bare(self.load(old.state))
                frame.state = self.save(bare(scope.new) if stays_bare else scope.new, old.state)
                self._refuse_stale_copy(name, old, scope, outer)
            elif self.new.graphs[name].state is not None:
                scope = self.chain.enter(name, outer)
                frame.state = self.save(scope.new, None)
            scope = scope or outer
            levels.append(lines.Level(frame, Converted(scope.old, scope.new, seen), at, old))
        return levels, missed

    def _convert(
        self, frames: list[Frame], graph: str, around: Converted, *, inside: str | None
    ) -> tuple[dict[str, _Survivor], Seen]:
        """Converts surviving frames, by new graph name. With `inside`, only those enclosing it."""

        def survives(frame: Frame, seen: Seen) -> str | None:
            if frame is frames[0]:
                return graph
            name = self.chain.rename(frame.graph, seen) or ""
            spec = self.new.nodes.get(name)
            left = inside is not None and not is_within(inside, name)
            return name if spec and spec.kind == "subgraph" and not left else None

        def keeps_state(name: str | None) -> bool:
            return name is not None and self.new.graphs[name].state is not None

        survivors, seen = {}, around.seen
        for depth, frame in enumerate(frames):
            if (name := survives(frame, seen)) is None or name in survivors:
                continue
            scope = None
            if frame.state is not None and keeps_state(name):
                below = next((each for each in frames[depth + 1 :] if each.state), None)
                left = below.state if below and not keeps_state(survives(below, seen)) else None
                inner = self.load(left) if left else None
                value, schema = self.load(frame.state), self.old.graphs[frame.graph].state
                if frame is frames[0] and is_branch(value):
                    scope = self.chain.convert_branch(name, value, around, schema)
                else:
                    scope = self.chain.convert(name, value, seen, inner, schema=schema)
                seen = scope.seen
            survivors[name] = _Survivor(frame, scope)
        return survivors, seen

    def _refuse_stale_copy(
        self, graph: str, old: Frame, inner: Converted, outer: Converted
    ) -> None:
        """In supersteps, a subgraph writes back each field that it shares with the graph around."""
        nested = graph and parent(graph) in self.chain.program.supersteps
        if not (nested and graph in self.chain.program.supersteps and inner.old and outer.old):
            return
        if self.chain.converters(graph) or is_branch(inner.old):
            return
        for field in self.old.graphs[old.graph].state.get("properties", ()):
            if field in outer.old and not same(outer.old[field], outer.new.get(field)):
                raise Unmovable(
                    f"field '{field}' is converted, but '{graph}' has a copy of it, and would "
                    f"write that back. Convert it in {self.chain.where(graph, state=True)} too"
                )

    def _refuse_lost_states(self, frames: list[Frame], survivors: dict[str, _Survivor]) -> None:
        kept = {id(each.frame): name for name, each in survivors.items() if each.scope}
        taker = None  # The graph whose converter would get the next state as `inner`.
        for frame in (each for each in frames if each.state is not None):
            if id(frame) not in kept and (taker is None or not self.chain.takes_inner(taker)):
                mend = (
                    "Move it out of one subgraph a version"
                    if taker is None
                    else "Take that state as a second argument, (old, inner), in "
                    + self.chain.where(self.chain.home(taker), state=True)
                )
                raise Unmovable(f"it leaves '{frame.graph}', whose state would be lost. {mend}")
            taker = kept.get(id(frame))

    def _target(self, graph: str, missed: MissedNodes) -> tuple[str, str]:
        """The graph and the node of the line's new position."""
        top, last = missed.frames[0], missed.frames[-1]
        inside, node = last.graph, lines.position(last)
        name = END if node == END else missed.lead(node).name
        if name is None and last is top and self.chain.generated(graph):
            name = END  # The call's tool was mapped to None. Its agent tells the model.
        if name == END and (visit := lines.own_visit(last)):
            lines.refuse_to_drop(visit, END)
        while name == END and inside != top.graph and not self._is_subgraph(inside, missed):
            inside, node = parent(inside), self._after_dissolved(inside)
            name = END if node == END else missed.lead(node).name
        if name == END:
            into = graph if inside == top.graph else missed.lead(inside).name or ""
        elif name in self.new.nodes:
            into = parent(name)
        else:
            raise Unmovable(
                f"it stands at '{node}', and version {self.new.version} has no such node. Map it "
                f"with nodes= in {self.chain.where(self._nearest(node, missed))}"
            )
        blocks = lines.way_down(graph, into)[1:] if is_within(into, graph) else None
        if blocks is None or any(self.new.nodes[block].kind != "subgraph" for block in blocks):
            raise Unmovable(
                f"it cannot go from '{node}' to '{name}', into or out of a map or parallel block. "
                "Map the position to the block itself, or keep the block until its runs have left"
            )
        return into, name

    def _is_subgraph(self, block: str, missed: MissedNodes) -> bool:
        spec = self.new.nodes.get(missed.lead(block).name or "")
        return spec is not None and spec.kind == "subgraph"

    def _after_dissolved(self, block: str) -> str:
        """The next node after a finished subgraph that the new graph lacks."""
        ways = {edge.to for edge in self.old.edges(block) if edge.on is None}
        if len(ways) > 1:
            raise Unmovable(
                f"it has finished '{block}', which is gone, and has yet to choose an edge out of "
                "it. Let a worker of its own version take that step first"
            )
        return ways.pop()

    def _nearest(self, node: str, missed: MissedNodes) -> str:
        """The innermost graph that encloses an old node and still exists in the new version."""
        while (node := parent(node)) and missed.lead(node).name not in self.new.graphs:
            pass
        return (node and missed.lead(node).name) or ""
