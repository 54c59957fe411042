"""The unit of a migration is a line: a frame, and those of the subgraphs it is inside, in turn.

A line has one position, which may move up or down the line. Each child of a map or parallel block
starts a line of its own, which nothing can leave or enter.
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
"""Takes a new value, and the handle of the one that it replaces."""

THIS_STEP = -1
"""When a visit that the migration makes began. The machine fills in the number."""


@dataclass
class Level:
    """One frame of a line on the new graph."""

    frame: Frame
    scope: Converted
    position: str
    old: Frame | None = None


def own_visit(frame: Frame) -> Visit | None:
    """The visit at a frame's position, beneath any errands. None at END."""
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
    frame = Frame(graph=visit.node, trail=digest(visit.key, index))
    if index not in block.results:
        first = block.first(index)
        frame.state = block.state(index)
        frame.stack = [] if first == END else [Visit(node=first, since=THIS_STEP)]
        return frame
    # Its way was not kept, so it is taken to have done all that it could have, under other keys.
    way = [block.first(index)] if block.kind == "parallel" else manifest.before(END, visit.node)
    frame.state, frame.passed = block.results[index].state, dict.fromkeys(way, 1)
    frame.acted = [node for node in way if visit.acted and manifest.acts(node)]
    frame.trail = digest(frame.trail, manifest.version, manifest.fingerprint)
    return frame


def way_down(outer: str, inner: str) -> list[str]:
    """The graphs from one down to another inside it."""
    return [outer] if inner == outer else [*way_down(outer, parent(inner)), inner]


def refuse_to_drop(visit: Visit, successor: str) -> None:
    """Raises Unmovable if a visit holds something that must not be forgotten."""
    decision = visit.request.decision if visit.request else None
    if visit.doubt:
        cause = "its outcome is unknown. Settle that on its own version first"
    elif visit.block is not None:
        cause = "the work done inside it would be lost. Keep it until its runs have left it"
    elif decision is not None and not decision.approved:
        cause = f"it was {decision.outcome}, and that would be forgotten. Keep the approval"
    else:
        return
    raise Unmovable(f"it cannot go from '{visit.node}' to {successor}: {cause}")
