"""Defines a line, the unit of migration: a frame and the subgraph frames nested inside it.

A line has one position, which a migration may move into or out of those subgraphs. Each child of a
map, parallel block or fan-out starts its own line, and no position can move between lines.
"""

from collections.abc import Callable
from dataclasses import dataclass

from perdure_protocol.manifest import END, Manifest, parent
from perdure_protocol.position import Block, Frame, Visit
from perdure_protocol.records import Json, digest
from perdure_protocol.values import Handle
from perdure_strategies.migration.chain import Converted, Unmovable

Load = Callable[[Handle], Json]
Save = Callable[[Json, Handle | None], Handle]
"""Saves a new value, given the handle of the value that it replaces."""

THIS_STEP = -1
"""A placeholder for `since` in a visit that the migration creates. The machine fills it in."""


@dataclass
class Level:
    """One frame of a line on the new graph."""

    frame: Frame
    scope: Converted
    position: str
    old: Frame | None = None

    @property
    def old_graph(self) -> str | None:
        return self.old.graph if self.old else None


def own_visit(frame: Frame) -> Visit | None:
    """The visit at a frame's position, beneath any detours. None at END."""
    return frame.stack[0] if frame.stack and frame.stack[0].detour is None else None


def position(frame: Frame) -> str:
    return visit.node if (visit := own_visit(frame)) else END


def line_from(top: Frame, manifest: Manifest) -> list[Frame]:
    frames = [top]
    while (visit := own_visit(frames[-1])) and (block := visit.block):
        if block.kind != "subgraph" or block.failing or block.error:
            break
        frames.append(child(visit, block, 0, manifest))
    return frames


def child(visit: Visit, block: Block, index: int, manifest: Manifest) -> Frame:
    """A block's child as a frame, even if it has finished or has yet to start."""
    if index in block.frames:
        return block.frames[index]
    frame = Frame(graph=visit.node, key_seed=digest(visit.key, index))
    if index not in block.results:
        first = block.first(index)
        frame.state = block.state(index)
        frame.stack = [] if first == END else [Visit(node=first, since=THIS_STEP)]
        return frame
    # A finished child's path is not kept. Assume that it ran every node it could, under other keys.
    way = [block.first(index)] if block.kind == "parallel" else manifest.before(END, visit.node)
    frame.state, frame.passed = block.results[index].state, dict.fromkeys(way, 1)
    frame.acted = [node for node in way if visit.acted and manifest.acts(node)]
    frame.key_seed = digest(frame.key_seed, manifest.version, manifest.fingerprint)
    return frame


def acted_beside(frame: Frame, manifest: Manifest) -> list[str]:
    """The nodes that have done an effect in the branches of a frame's parallel block."""
    visit = own_visit(frame)
    if not (visit and (block := visit.block) and block.kind == "parallel"):
        return []
    return [n for index in range(block.started) for n in child(visit, block, index, manifest).acted]


def has_begun(visit: Visit) -> bool:
    """Whether an effect was done, or may have been, by a visit or inside it."""
    inside = (each for f in visit.block.frames.values() for each in f.stack) if visit.block else ()
    return visit.acted or visit.doubt is not None or any(map(has_begun, inside))


def way_down(outer: str, inner: str) -> list[str]:
    """The nested graphs from `outer` down to `inner`, both included."""
    return [outer] if inner == outer else [*way_down(outer, parent(inner)), inner]


def refuse_to_drop(visit: Visit, successor: str) -> None:
    """Raises Unmovable if dropping the visit would lose a doubt, a block's work or a decision."""
    decision = visit.request.decision if visit.request else None
    waiting = [ballot.decision for ballot in visit.request.ballots] if visit.request else []
    if visit.doubt:
        cause = "its outcome is unknown. Settle that on its own version first"
    elif visit.awaited:
        cause = (
            f"it waits for its child, run {visit.awaited.id}. Keep the node until that has ended"
        )
    elif visit.block is not None:
        cause = "the work done inside it would be lost. Keep it until its runs have left it"
    elif decision is not None and not decision.approved:
        cause = f"it was {decision.outcome}, and that would be forgotten. Keep the approval"
    elif any(each.edit or each.answer is not None or not each.approved for each in waiting):
        cause = "a decision waits there, and would be forgotten. Keep the approval until it counts"
    else:
        return
    raise Unmovable(f"it cannot go from '{visit.node}' to {successor}: {cause}")
