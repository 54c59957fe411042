"""What lies under a catch-up in supersteps: copies of its state, open maps, and doubts."""

from collections.abc import Iterator

from perdure_protocol.jobs import Copy
from perdure_protocol.manifest import Manifest
from perdure_protocol.position import ChildResult, Frame, Location, all_visits
from perdure_protocol.values import Handle


def copies(manifest: Manifest, loc: Location) -> list[Copy] | None:
    held = _holders(manifest, loc)
    return [Copy(graph=graph, state=each.state) for graph, each in held if each.state] or None


def replace_copies(manifest: Manifest, loc: Location, states: list[Handle]) -> None:
    """Call it while the catch-up is on its stack. Nothing under it has moved since `copies`."""
    held = [each for _, each in _holders(manifest, loc) if each.state]
    for each, state in zip(held, states, strict=False):
        each.state = state


def opened(manifest: Manifest, loc: Location) -> list[str] | None:
    return sorted({each.visit.node for each in _under(manifest, loc) if _is_open_map(each)}) or None


def doubts(manifest: Manifest, loc: Location) -> list[Location]:
    return [each for each in _under(manifest, loc) if each.visit.doubt]


def doubted(manifest: Manifest, loc: Location) -> str | None:
    return next((each.path for each in doubts(manifest, loc)), None)


def _under(manifest: Manifest, loc: Location) -> Iterator[Location]:
    if loc.visit.detour == "catch_up" and manifest.in_supersteps(loc.frame.graph):
        yield from all_visits(loc.frame.model_copy(update={"stack": loc.frame.stack[:-1]}))


def _holders(manifest: Manifest, loc: Location) -> Iterator[tuple[str, Frame | ChildResult]]:
    for each in _under(manifest, loc):
        block = each.visit.block
        if block and block.kind == "subgraph" and block.started and not each.items:
            yield each.visit.node, block.frames.get(0) or block.results[0]
        elif each.is_branch and _is_open_map(each) and each.above and not each.above.items:
            yield each.frame.graph, each.frame


def _is_open_map(loc: Location) -> bool:
    return loc.visit.block is not None and loc.visit.block.kind == "map"
