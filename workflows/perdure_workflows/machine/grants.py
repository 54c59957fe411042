"""Tracks grants: which effects an approval's yes guards, and when that yes is used up.

A grant is kept in the frame whose state was approved. Before an effect, it is checked against that
state, or against a parallel branch's copy of it. A block with a state of its own is checked once,
on entry, since its first state is made from what was approved.
"""

from perdure_protocol.decisions import Grant
from perdure_protocol.manifest import Manifest, is_within, parent
from perdure_protocol.position import Location, Visit
from perdure_workflows.machine.turn import Turn


def guarding(manifest: Manifest, loc: Location) -> list[Grant]:
    """The grants that must still hold when the visit at `loc` begins."""
    node = loc.visit.node
    if not loc.home.frame.grants or not manifest.checks_on_entry(node):
        return []
    return _covering(manifest, loc)


def give(loc: Location, grant: Grant | None) -> None:
    """Replaces all earlier grants of the approval at `loc` with `grant`."""
    frame = loc.home.frame
    others = [each for each in frame.grants if each.node != loc.visit.node]
    frame.grants = [*others, grant] if grant else others


def route(loc: Location) -> str | None:
    """The node to which the last yes of the approval at `loc` led."""
    return next((g.route for g in loc.home.frame.grants if g.node == loc.visit.node), None)


def spend(manifest: Manifest, loc: Location) -> None:
    """Uses up the grants of a finished visit that did an effect. A yes counts once."""
    node, grants = loc.visit.node, loc.home.frame.grants
    for grant in _covering(manifest, loc):
        if grant.guards is None:
            if _is_next(manifest, grant, node):
                grants.remove(grant)
        elif used := [name for name in grant.guards if is_within(name, node)]:
            # Leave a void grant, so that the run asks again if it returns to these effects.
            grants.remove(grant)
            grants.append(grant.void().model_copy(update={"guards": used}))
            if rest := [name for name in grant.guards if name not in used]:
                grants.append(grant.model_copy(update={"guards": rest}))


def ask_again(turn: Turn, loc: Location, approval: str, *, supersedes: bool) -> None:
    detour = Visit(node=approval, since=turn.run.step, detour="ask_again", reasked=supersedes)
    loc.frame.stack.append(detour)


def _covering(manifest: Manifest, loc: Location) -> list[Grant]:
    node = loc.visit.node

    def covers(grant: Grant) -> bool:
        if grant.guards is not None:
            return any(is_within(node, name) or is_within(name, node) for name in grant.guards)
        # An approval in one parallel branch does not guard the effects of another.
        common = next(block for block in _blocks(node) if is_within(grant.node, block))
        return not common or manifest.nodes[common].kind != "parallel"

    return [grant for grant in loc.home.frame.grants if covers(grant)]


def _is_next(manifest: Manifest, grant: Grant, node: str) -> bool:
    """Whether `node` is the next effect after the yes. All of a parallel block counts as one."""
    entered = (block for block in _blocks(node) if not is_within(grant.node, block))
    if any(manifest.nodes[block].kind == "parallel" for block in entered):
        return False
    if manifest.nodes[node].kind == "parallel":
        return not is_within(grant.node, node)
    return not manifest.is_open_to_grants(node)


def _blocks(node: str) -> list[str]:
    """The blocks around a node, innermost first, and then the outermost graph."""
    return [parent(node), *_blocks(parent(node))] if node else []
