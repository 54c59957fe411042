"""Describes a run's graph, marked with the path that the run has taken through it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import nsmallest

from perdure.api.conditions import RANK, Condition
from perdure.api.sent_tasks import Items
from perdure.api.trail import Move, Trail
from perdure_protocol.manifest import END, START, Kind, Manifest, On, join, parent
from perdure_protocol.position import active_visits, all_visits
from perdure_protocol.records import Json, Record
from perdure_protocol.run import Entry, Run
from perdure_protocol.state_schema import without_names

PATHS_NAMED = 5


class Tally(Record):
    """How many of a node's items are in one condition. Outside a map, that is one."""

    condition: Condition
    count: int
    paths: list[str]
    """The first few, such as `lines[17]/price`."""
    inside: bool = False
    """The node is a block, and the condition is that of a node inside it."""


class GraphNode(Record):
    name: str
    """Its path without indexes, so `research/fetch` lies inside the block `research`."""
    kind: Kind
    visits: int
    """Those that finished, and that no rollback went back past."""
    active: bool
    accepts: Json = None
    """The JSON schema of a message or a typed answer."""
    condition: Condition = "not_reached"
    """The most pressing of its tallies. If Temporal closed the run, this is how it stood then."""
    tallies: list[Tally] = []
    """What became of each item's latest visit, the most pressing first."""


class GraphEdge(Record):
    source: str
    """A node, or START inside a block: `research/START`."""
    target: str
    on: On | None
    conditional: bool
    taken: bool
    maybe_taken: bool = False
    """The run went from `source` to `target`, but the log does not tell by which of the edges."""


class Drawing(Record):
    nodes: list[GraphNode] = []
    edges: list[GraphEdge] = []


def draw(run: Run, log: Sequence[Entry]) -> Drawing:
    """The graph that the run is on now. It is empty until a worker has taken the run."""
    if (manifest := run.manifest) is None:
        return Drawing()
    trail = Trail(run, log)
    tallies, copied = _tallies(manifest, trail), _before_copy(run, log)
    active = set() if run.closed else {loc.visit.node for loc in active_visits(run.root)}
    return Drawing(
        nodes=[
            GraphNode(
                name=name,
                kind=node.kind,
                visits=trail.visits[name],
                active=name in active,
                accepts=without_names(node.accepts),
                condition=own[0].condition if own else copied.get(name, "not_reached"),
                tallies=own,
            )
            for name, node in manifest.nodes.items()
            if node.kind != "fan_out"
            for own in [tallies.get(name, [])]
        ],
        edges=list(_edges(manifest, trail.moves)),
    )


def _tallies(manifest: Manifest, trail: Trail) -> dict[str, list[Tally]]:
    groups: defaultdict[tuple[str, Condition, bool], list[Items]] = defaultdict(list)
    blocks = {node for _, node, _ in trail.from_inside}
    for place, condition in trail.outcomes.items():
        _, node, items = place
        groups[node, condition, node in blocks and place in trail.from_inside].append(items)
    tallies: defaultdict[str, list[Tally]] = defaultdict(list)
    for (node, condition, inside), found in sorted(groups.items(), key=lambda g: RANK[g[0][1]]):
        first = nsmallest(PATHS_NAMED, set(found))
        paths = [_path(manifest, node, items) for items in first]
        tallies[node].append(
            Tally(condition=condition, count=len(found), paths=paths, inside=inside)
        )
    return tallies


def _path(manifest: Manifest, node: str, items: Items) -> str:
    """Made anew, because the log has the names from before any migration."""
    block, _, name = node.rpartition("/")
    if not block:
        return node
    if items and block in manifest.nodes and manifest.nodes[block].kind == "map":
        return f"{_path(manifest, block, items[:-1])}[{items[-1]}]/{name}"
    return f"{_path(manifest, block, items)}/{name}"


def _before_copy(run: Run, log: Sequence[Entry]) -> dict[str, Condition]:
    """The log of a fork or an import begins midway. Its position tells what may lie before."""
    if run.root is None or not log or log[0].step == 0:
        return {}
    manifest, logged = run.graph, {entry.node for entry in log if entry.enters}
    visits = list(all_visits(run.root))
    passed = {node for frame in (run.root, *(loc.frame for loc in visits)) for node in frame.passed}
    blocks = passed | {loc.visit.node for loc in visits if loc.visit.block}
    found: dict[str, Condition] = {
        node: "unrecorded" for block in blocks - logged for node in manifest.within(block)
    }
    return found | {effect.node: "kept" for effect in run.kept}


def _edges(manifest: Manifest, moves: set[Move]) -> Iterator[GraphEdge]:
    outgoing = {join(name, START): graph.entry for name, graph in manifest.graphs.items()}
    outgoing |= {
        name: node.edges for name, node in manifest.nodes.items() if node.kind != "fan_out"
    }
    taken: set[tuple[str, int]] = set()
    maybe: set[tuple[str, int]] = set()
    for source, ways, target in moves:
        edges = enumerate(outgoing.get(source, []))
        fits = [(source, index) for index, edge in edges if edge.to == target and edge.on in ways]
        (taken if len(fits) == 1 else maybe).update(fits)
    maybe -= taken
    for source, specs in outgoing.items():
        for index, edge in enumerate(specs):
            yield GraphEdge(
                source=source,
                target=f"{parent(source)}/{END}".lstrip("/") if edge.to == END else edge.to,
                on=edge.on,
                conditional=edge.conditional,
                taken=(source, index) in taken,
                maybe_taken=(source, index) in maybe,
            )
    yield from _undeclared(manifest, moves)


def _undeclared(manifest: Manifest, moves: set[Move]) -> Iterator[GraphEdge]:
    """The routes that the run may have taken, though no edge declares them."""
    led_to = {(source, edge.to) for source, spec in manifest.nodes.items() for edge in spec.edges}
    went = {(source, target) for source, _, target in moves}
    explained = {target for _, target in went & led_to}
    for source, target in sorted(went - led_to):
        specs = [manifest.nodes.get(name) for name in (source, target)]
        is_node = specs[1] is not None and specs[1].kind != "fan_out"
        if specs[0] and specs[0].undeclared and is_node and target not in explained:
            sole = sum(each == target for _, each in went) == 1
            yield GraphEdge(
                source=source,
                target=target,
                on=None,
                conditional=True,
                taken=sole,
                maybe_taken=not sole,
            )
