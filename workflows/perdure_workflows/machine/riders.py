"""Lets a block's entry and exit ride with the step before them, which saves a job for each.

A worker only offers a rider. The machine walks on as it would without one, so a pause, a budget or
a grant stops the run just the same, and a rider that is not due in the same turn is dropped.
"""

from collections.abc import Iterator

from perdure_protocol import jobs, limits
from perdure_protocol.jobs import Exit, NodeTask, Place
from perdure_protocol.manifest import END
from perdure_protocol.position import Location
from perdure_protocol.results import Rider
from perdure_protocol.values import Handle
from perdure_workflows.machine import catch_ups
from perdure_workflows.machine.outputs import Rode
from perdure_workflows.machine.turn import Turn


def has_done(turn: Turn, loc: Location, task: NodeTask) -> bool:
    """Whether a rider has done this task already. If so, it is put in `turn.due`."""
    if not (turn.riders and isinstance(task, jobs.Open | jobs.Join)):
        return False
    if rider := turn.riders.pop(Rider.name(loc.visit.node, loc.state, task), None):
        turn.due.append((loc, rider))
        place = Place(node=loc.visit.node, path=loc.path, key="", state=loc.state, base=loc.base)
        turn.outputs.append(Rode(place, task, rider))
    return rider is not None


def exits(turn: Turn, loc: Location) -> Iterator[Exit]:
    """The blocks around `loc` that would end, one after another, if its visit led to END."""
    for inner in loc.outwards():
        outer, block = inner.above, inner.block
        if outer is None or block is None or len(inner.frame.stack) > 1:
            return
        last = len(block.results) == block.count - 1 <= limits.INLINE_ITEMS
        if not (last and (inner.is_branch or END in turn.run.graph.may_lead_to(inner.visit.node))):
            return
        place = Place(
            node=outer.visit.node,
            key="",
            state=outer.state if block.source else Handle(),
            lean=outer.lean,
            guarded=outer.guarded,
            base=outer.base,
            copies=catch_ups.copies(turn.run.graph, outer),
            doubted=catch_ups.doubted(turn.run.graph, outer),
        )
        others = [block.results[index] for index in sorted(block.results)]
        yield Exit(place=place, source=block.source, others=others, index=inner.index)
