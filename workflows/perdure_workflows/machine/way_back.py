"""Finds the receive node to which an interrupted run goes, if no edge says where.

It is an edge that nobody declared. So it is taken only where it can neither skip a guard, nor lead
the run through an effect that its next message would not have reached anyway.
"""

from perdure_protocol.manifest import END, Manifest
from perdure_protocol.position import Location


def way_back(manifest: Manifest, loc: Location) -> str | None:
    node = loc.visit.node
    receivers = {name for name, spec in manifest.nodes.items() if spec.kind == "receive"}

    def leads(source: str, target: str) -> bool:
        return target in _in_one_turn(manifest, source, receivers)

    began = next((name for name in reversed(loc.frame.passed) if name in receivers), None)
    if began and leads(began, node) and leads(node, began):
        return began  # The conversation's loop.
    onward = [edge for edge in manifest.edges(node) if not (edge.on or edge.handoff)]
    if len(onward) == 1 and onward[0].to in receivers and leads(onward[0].to, node):
        return onward[0].to  # The first turn of such a loop, which skips nothing.
    if began and receivers == {began} and leads(began, node):
        between = _in_one_turn(manifest, began, {began, node}) - {node}
        if not any(manifest.acts(name) and leads(name, node) for name in between):
            return began  # The run's one turn, which begins again.
    return None


def _in_one_turn(manifest: Manifest, source: str, stops: set[str]) -> set[str]:
    """The nodes that may follow `source`, up to and including any of `stops`."""
    found, pending = set(), [source]
    while pending:
        for edge in manifest.edges(pending.pop()):
            if edge.to != END and edge.to not in found:
                found.add(edge.to)
                pending += [] if edge.to in stops else [edge.to]
    return found
