"""Describes a run's graph, marked with the path that the run has taken through it."""

from collections import Counter
from collections.abc import Sequence

from perdure_protocol.manifest import BLOCKS, END, START, Kind, Manifest, On, join, parent
from perdure_protocol.position import active_visits
from perdure_protocol.records import Json, Record
from perdure_protocol.run import Entry, Run
from perdure_protocol.state_schema import without_names
from perdure_workflows.history.rollback_plan import abandoned_entries


class GraphNode(Record):
    name: str
    """Its path without indexes, so `research/fetch` lies inside the block `research`."""
    kind: Kind
    visits: int
    """Those that finished, and that no rollback went back past."""
    active: bool
    accepts: Json = None
    """The JSON schema of a message or a typed answer."""


class GraphEdge(Record):
    source: str
    """A node, or START inside a block: `research/START`."""
    target: str
    on: On | None
    conditional: bool
    taken: bool


class Drawing(Record):
    nodes: list[GraphNode] = []
    edges: list[GraphEdge] = []


def draw(run: Run, log: Sequence[Entry]) -> Drawing:
    """The graph that the run is on now. It is empty until a worker has taken the run."""
    if (manifest := run.manifest) is None:
        return Drawing()
    edges = {join(name, START): graph.entry for name, graph in manifest.graphs.items()}
    edges |= {name: node.edges for name, node in manifest.nodes.items()}
    walk = _Walk(manifest)
    for node, frame, entry in _steps(log):
        # The start of an awaited child is a step that changes no state, within the same visit.
        if node in manifest.nodes and not (manifest.nodes[node].child and entry.after is None):
            walk.step(node, frame, entering=entry.enters)
    current = [] if run.closed else list(active_visits(run.root))
    for loc in current:
        if loc.visit.block is None:
            walk.arrive(loc.visit.node, parent(loc.path))
    if run.closed and run.ending and run.ending.status == "completed":
        walk.leave("")
    active = {loc.visit.node for loc in current}
    return Drawing(
        nodes=[
            GraphNode(
                name=name,
                kind=node.kind,
                visits=walk.visits[name],
                active=name in active,
                accepts=without_names(node.accepts),
            )
            for name, node in manifest.nodes.items()
        ],
        edges=[
            GraphEdge(
                source=source,
                target=f"{parent(source)}/{END}".lstrip("/") if edge.to == END else edge.to,
                on=edge.on,
                conditional=edge.conditional,
                taken=(source, edge.to) in walk.taken,
            )
            for source, outgoing in edges.items()
            for edge in outgoing
        ],
    )


def _steps(log: Sequence[Entry]) -> list[tuple[str, str, Entry]]:
    """Each step not rolled back: its node, by the newest name, and the frame that it ran in."""
    abandoned = abandoned_entries(log)
    steps: list[tuple[str, str, Entry]] = []
    for index, entry in enumerate(log):
        if renames := entry.renames:
            steps = [(renames.get(node, node) or "", frame, e) for node, frame, e in steps]
        if entry.kind == "step" and entry.node and index not in abandoned:
            steps += [(node, parent(entry.path or ""), entry) for node in (entry.node, *entry.also)]
    return steps


class _Walk:
    """Infers the edges taken from consecutive steps of a frame, since the log names only nodes."""

    def __init__(self, manifest: Manifest) -> None:
        self.visits: Counter[str] = Counter()
        self.taken: set[tuple[str, str]] = set()
        self._manifest = manifest
        self._last: dict[str, str] = {}

    def step(self, node: str, frame: str, *, entering: bool) -> None:
        if self._manifest.nodes[node].kind in BLOCKS and not entering:
            if self._last.get(frame) != node:
                self.arrive(node, frame)
            for inner in [f for f, last in self._last.items() if parent(last) == node]:
                if parent(inner) == frame:
                    self.leave(inner)
        else:
            self.arrive(node, frame)
        self.visits[node] += not entering

    def arrive(self, node: str, frame: str) -> None:
        block = parent(node)
        if block and self._manifest.nodes[block].kind == "parallel":
            self.taken |= {(join(block, START), node), (node, END)}
        else:
            self.taken.add((self._last.get(frame, join(block, START)), node))
            self._last[frame] = node

    def leave(self, frame: str) -> None:
        if frame in self._last:
            self.taken.add((self._last.pop(frame), END))
