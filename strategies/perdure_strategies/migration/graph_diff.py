"""Compares two graphs, and guesses which nodes were renamed."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from perdure_protocol.manifest import END, START, Manifest, join, leaf, parent
from perdure_protocol.records import Record
from perdure_strategies.migration import field_diff
from perdure_strategies.migration.chain import Chain
from perdure_strategies.migration.field_diff import FieldChange

_LIKELY = 0.5
_MOST_PAIRS = 40_000  # Above this, only nodes whose leaf name is unchanged are paired.


class Edge(Record):
    source: str
    target: str
    on: str | None
    conditional: bool
    handoff: bool = False


class Changes(Record):
    """Nodes go by their names in the new graph, except those that were removed."""

    strategy: str
    from_version: int
    to_version: int
    added: list[str]
    removed: list[str]
    renamed: dict[str, str]
    """Declared by a migration, or else guessed. A renamed block's nodes are not listed."""
    kinds: dict[str, tuple[str, str]]
    children: dict[str, tuple[str | None, str | None]] = {}
    """The nodes that start another strategy than before."""
    edges_added: list[Edge]
    edges_removed: list[Edge]
    fields: list[FieldChange]


def compare(old: Manifest, chain: Chain) -> Changes:
    new, names = chain.program.manifest, counterparts(old, chain)
    was, now = _edges(old, names), _edges(new, {})
    found = []
    states, spellings = chain.program.comparable_states(old)
    for graph in old.graphs:
        name = names.get(graph) if graph else ""
        if name in new.graphs and old.home(graph) == graph and new.home(name) == name:
            ways = [field_diff.compare(states[graph], each[name], name) for each in spellings]
            found.extend(sorted(ways, key=len)[0])
    kinds = {to: (old.nodes[node].kind, new.nodes[to].kind) for node, to in names.items()}
    children = {to: (old.nodes[node].child, new.nodes[to].child) for node, to in names.items()}
    kept = set(names.values())
    return Changes(
        strategy=new.name,
        from_version=old.version,
        to_version=new.version,
        added=[node for node in new.nodes if node not in kept],
        removed=[node for node in old.nodes if node not in names],
        renamed={node: to for node, to in names.items() if to != _inherited(node, names)},
        kinds={node: (a, b) for node, (a, b) in kinds.items() if a != b},
        children={node: (a, b) for node, (a, b) in children.items() if a != b},
        edges_added=[edge for key, edge in now.items() if key not in was],
        edges_removed=[edge for key, edge in was.items() if key not in now],
        fields=found,
    )


def counterparts(old: Manifest, chain: Chain) -> dict[str, str]:
    """Maps old nodes to their new names, whether unchanged, declared or guessed."""
    new = chain.program.manifest
    leads = {node: chain.lead(node, {}) for node in old.nodes}
    names = {n: lead.name for n, lead in leads.items() if lead.name and lead.name in new.nodes}
    for depth in sorted({node.count("/") for node in old.nodes}):
        unknown = [n for n in old.nodes if n.count("/") == depth and n not in names]
        taken = set(names.values())
        free = {node for node in new.nodes if node not in taken}
        for node in unknown:
            if (inherited := _inherited(node, names)) in free:
                names[node] = inherited
                free.remove(inherited)
        lost = [node for node in unknown if node not in names and leads[node].name == node]
        for score, node, to in sorted(_scores(old, new, lost, free, names), reverse=True):
            if score >= _LIKELY and node not in names and to in free:
                names[node] = to
                free.remove(to)
    return names


def _inherited(node: str, names: dict[str, str]) -> str:
    return join(names.get(parent(node), parent(node)), leaf(node))


def _scores(
    old: Manifest, new: Manifest, lost: list[str], free: set[str], names: dict[str, str]
) -> Iterator[tuple[float, str, str]]:
    was, now = _surroundings(old, names), _surroundings(new, {})
    for node in lost:
        kind = _sort(old, node)
        alike = [to for to in free if _sort(new, to) == kind]
        # If one approval (or other non-plain node) went and one came, that is likely a rename.
        sole = kind != "node" and len(alike) == sum(_sort(old, n) == kind for n in lost) == 1
        for to in alike:
            if leaf(node) == leaf(to):
                yield 2.0, node, to
            elif len(lost) * len(free) <= _MOST_PAIRS:
                spelling = SequenceMatcher(None, leaf(node), leaf(to)).ratio()
                place = len(was[node] & now[to]) / max(len(was[node]), len(now[to]), 1)
                yield 0.7 * spelling + 0.5 * place + 0.3 * sole, node, to


def _sort(manifest: Manifest, node: str) -> str:
    """A node's kind. One that starts a run is like no other effect."""
    spec = manifest.nodes[node]
    return f"child {spec.child}" if spec.child else spec.kind


def _surroundings(manifest: Manifest, names: dict[str, str]) -> dict[str, set[tuple[str, str]]]:
    found: dict[str, set[tuple[str, str]]] = {node: set() for node in manifest.nodes}
    for node, spec in manifest.nodes.items():
        found.get(parent(node), set()).add(("holds", leaf(node)))
        for edge in spec.edges:
            found[node].add(("before", names.get(edge.to, edge.to)))
            found.get(edge.to, set()).add(("after", names.get(node, node)))
    for graph in manifest.graphs.values():
        for edge in graph.entry:
            found.get(edge.to, set()).add(("after", START))
    return found


def _edges(manifest: Manifest, names: dict[str, str]) -> dict[tuple[object, ...], Edge]:
    sources = {join(names.get(g, g), START): spec.entry for g, spec in manifest.graphs.items()}
    sources |= {names.get(node, node): spec.edges for node, spec in manifest.nodes.items()}
    edges = (
        Edge(
            source=source,
            target=END if spec.to == END else names.get(spec.to, spec.to),
            on=spec.on,
            conditional=spec.conditional,
            handoff=spec.handoff,
        )
        for source, specs in sources.items()
        for spec in specs
    )
    return {tuple(vars(edge).values()): edge for edge in edges}


def under_same_number(old: Manifest, chain: Chain) -> bool:
    """Whether the graph changed in a part for which no version was raised."""
    new = chain.program.manifest
    if old.version != new.version or chain.program.matches(old):
        return False
    if not any(chain.raised(graph) for graph in new.graphs):
        return True
    changes = compare(old, chain)
    nodes = [*changes.added, *changes.removed, *changes.renamed, *changes.kinds]
    nodes += changes.children
    nodes += [edge.source for edge in (*changes.edges_added, *changes.edges_removed)]
    # A nested strategy that shares the enclosing state may be what changed that state.
    homes = {chain.home(graph) for graph in new.graphs if graph and chain.raised(graph) == graph}
    graphs = [*map(parent, nodes), *(f.graph for f in changes.fields if f.graph not in homes)]
    return any(not chain.raised(graph) for graph in graphs if graph in new.graphs)
