"""Predicts, from the graphs alone, the positions from which a run could not migrate.

It puts a run with no state at each position of the old graph, and applies the real migration rules.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from perdure_protocol.manifest import BLOCKS, END, Manifest, parent
from perdure_protocol.position import Block, Child, ChildResult, Frame, Visit, all_visits
from perdure_protocol.records import Json
from perdure_protocol.values import Handle
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Chain, Converted, Seen, Unmovable
from perdure_strategies.migration.lines import way_down
from perdure_strategies.migration.move import migrate

_UNKNOWN = Handle(value=[None])  # Stands for any state, and for a map's list of one item.


@dataclass(frozen=True)
class Obstacle:
    reason: str
    certain: bool
    """False if a mapping that depends on the state might avoid the obstacle."""


class _Stateless(Chain):
    """A chain that calls none of the user's functions."""

    def convert(
        self, graph: str, old: Json, seen: Seen, inner: Json = None, *, schema: Json = None
    ) -> Converted:
        return Converted()

    def enter(self, block: str, around: Converted) -> Converted:
        return around


def forecast(old: Manifest, program: Program) -> dict[str, Obstacle]:
    """The positions from which a run could not move. The end of a block is named `block/END`."""
    chain = _Stateless(old.versions, program)
    leads = {node: chain.lead(node, {}) for node in old.nodes}
    merged: defaultdict[tuple[str, str | None], set[str]] = defaultdict(set)
    for node, lead in leads.items():
        merged[parent(node), lead.name].add(node)

    @cache
    def past(graph: str, node: str) -> tuple[list[str], list[str]]:
        """The worst case at a position: the fewest nodes passed, and the most effects done."""
        if graph and old.nodes[graph].kind == "parallel":
            return [], []
        before = old.before(node, graph)
        passed = [n for n in before if not old.avoids(merged[graph, leads[n].name], node, graph)]
        return passed, before

    found = {}
    spots = [(parent(node), node) for node, spec in old.nodes.items() if spec.kind != "fan_out"]
    spots += [(g, END) for g in old.graphs if g and old.nodes[g].kind != "parallel"]
    for graph, node in spots:
        frame, behind, inside, at = None, [], graph, node
        while True:
            passed, before = past(inside, at)
            frame = _frame(old, inside, at, frame)
            frame.passed, frame.acted = dict.fromkeys(passed, 1), [*filter(old.acts, before)]
            behind += [name for each in before for name in old.within(each)]
            if not inside:
                break
            inside, at = parent(inside), inside
        owed = [name for name in behind if old.nodes[name].undo]
        try:
            migrate(old, chain, frame, owed=owed, load=lambda _: [None], save=lambda *_: _UNKNOWN)
        except Unmovable as error:
            involved = (
                leads[name] for name in (*behind, *way_down("", graph), node) if name in leads
            )
            certain = not any(lead.undecided for lead in involved)
            found[f"{graph}/{END}" if node == END else node] = Obstacle(str(error), certain)
    return found


def _frame(old: Manifest, graph: str, node: str, inner: Frame | None) -> Frame:
    frame = Frame(graph=graph, state=None if old.graphs[graph].state is None else _UNKNOWN)
    if node != END:
        frame.stack = [Visit(node=node, block=_block(old, node, inner) if inner else None)]
        if old.nodes[node].child and not old.nodes[node].detached:
            frame.stack[0].child = Child(id=f"{old.nodes[node].child}-...", since_ms=0)
    return frame


def _block(old: Manifest, node: str, inner: Frame) -> Block:
    kind = old.nodes[node].kind
    firsts = [edge.to for edge in old.graphs[node].entry] if kind == "parallel" else [END]
    index = firsts.index(inner.stack[0].node) if kind == "parallel" else 0
    return Block.model_validate(
        {
            "kind": kind,
            "source": inner.state,
            "firsts": firsts,
            "count": len(firsts),
            "started": len(firsts),
            "frames": {index: inner},
            "results": {i: ChildResult(state=_UNKNOWN) for i in range(len(firsts)) if i != index},
        }
    )


def still_to_come(manifest: Manifest, root: Frame | None) -> set[str]:
    """The positions that a run may yet reach on its own graph, named as in `forecast`."""
    found = set()
    for loc in all_visits(root):
        node, block = loc.visit.node, loc.visit.block
        found |= {name for later in manifest.after(node) for name in manifest.within(later)}
        if block is None or block.started < block.count:
            found |= set(manifest.within(node)) - {node}
        found.add(f"{node}/{END}")
    blocks = [name for name in found if name in manifest.nodes]
    return found | {f"{name}/{END}" for name in blocks if manifest.nodes[name].kind in BLOCKS}
