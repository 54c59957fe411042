"""Finds the receive node to which an interrupted run goes, if no edge says where.

It is an edge that nobody declared. So it is taken only where it can neither skip a guard, nor lead
the run through an effect that its next message would not have reached anyway.
"""

from perdure_protocol.manifest import END, Manifest
from perdure_protocol.position import Location


def way_back(manifest: Manifest, agent: Location, left: Location) -> str | None:
    """`left` is the block to be left: the agent, or one around it."""
    node = left.visit.node
    receivers = {name for name, spec in manifest.nodes.items() if spec.kind == "receive"}

    def leads(source: str, target: str) -> bool:
        return target in _in_one_turn(manifest, source, receivers)

    began = next((name for name in reversed(left.frame.passed) if name in receivers), None)
    if began and leads(node, began):
        return began  # The conversation's loop.
    onward = [edge for edge in manifest.edges(node) if not (edge.on or edge.handoff)]
    if len(onward) == 1 and onward[0].to in receivers and leads(onward[0].to, node):
        return onward[0].to  # The first turn of such a loop, which skips nothing.
    if began and receivers == {began}:
        again = {inner for name in manifest.after(began) for inner in manifest.within(name)}
        acted = (name for loc in agent.outwards() for name in loc.frame.acted)
        # An agent's own effects are in its conversation, so its model knows of them.
        if all(manifest.is_agent(name) for name in acted if name in again):
            return began  # The run's one turn, which begins again.
    return None


def _in_one_turn(manifest: Manifest, source: str, receivers: set[str]) -> set[str]:
    """The nodes that follow `source` when all goes well, up to the next receive nodes."""
    found, pending = set(), [source]
    while pending:
        for edge in manifest.edges(pending.pop()):
            if edge.on is None and edge.to != END and edge.to not in found:
                found.add(edge.to)
                pending += [] if edge.to in receivers else [edge.to]
    return found
