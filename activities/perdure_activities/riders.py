"""Works out the entries to blocks and the exits from them that follow a job's own task.

They ride in its report. One that fails is left out, and then fails in a job of its own. If the
run would then complete, its final state comes along too.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from perdure_activities import blocks
from perdure_activities.labels import Labeler
from perdure_activities.work import Work
from perdure_protocol import jobs, limits
from perdure_protocol.errors import Fail
from perdure_protocol.jobs import Exit, Job, Place
from perdure_protocol.manifest import END, parent
from perdure_protocol.results import Bound, Opened, Report, Result, Rider, Stepped
from perdure_protocol.values import Handle, refs_in
from perdure_store.states import States
from perdure_strategies.graph import nodes
from perdure_strategies.graph.program import Program

Due = tuple[Place, jobs.Open | jobs.Join]

_HAVE_BRANCHES = (nodes.Parallel, nodes.FanOut)


async def add_to(
    report: Report,
    job: Job,
    program: Program,
    states: States,
    work_at: Callable[[Place], Work[Any]],
    labeler: Labeler,
) -> None:
    if job.exits is None:
        return
    place, exits = job.place or Place(node="", key="", state=Handle()), iter(job.exits)
    result, room = report.result, limits.RIDER_BYTES // (place.crowd + 1)
    # Even a stopping worker must return the job's own result, since an effect may have happened.
    with suppress(Exception, Fail, SystemExit, asyncio.CancelledError):
        while due := _next(program, place, result, exits):
            place, task = due
            # An effect's outcome does not wait for more of the user's code.
            if job.task.tag in jobs.ACTING and not _is_ours(program, place, task):
                return
            rider = await _ride(work := work_at(place), task)
            report.usage += work.usage
            if rider is None or (room := room - len(to_json(rider.to_json()))) < 0:
                return
            rider.labels = await labeler.after(rider.result, place)
            report.riders.append(rider)
            result = rider.result
        if (
            isinstance(result, Stepped)
            and result.next == END
            and not (parent(place.node) or place.base)
        ):
            state = result.state or place.state
            if state.ref and 0 < states.size(state.ref) <= limits.RESULT_STATE_BYTES:
                report.final = {state.ref: states.loaded(state)}


def _is_ours(program: Program, place: Place, task: jobs.Open | jobs.Join) -> bool:
    if isinstance(program.nodes[place.node], nodes.FanOut):
        return isinstance(task, jobs.Open)
    return program.graphs[place.node]._generated


def _next(program: Program, place: Place, result: Result, exits: Iterator[Exit]) -> Due | None:
    """The entry or exit that follows this result at `place`, if one does."""
    base = None
    match result:
        case Stepped(next=next_node) if next_node == END:
            if (way_out := next(exits, None)) is None:
                return None
            state = result.state or place.state
            shared = {} if way_out.source else {"state": state}
            return way_out.place.model_copy(update=shared), way_out.join(state)
        case Stepped():
            guarded = place.guarded or result.grant is not None
            node, state, base = result.next, result.state or place.state, place.base
        case Bound():
            guarded, node, state = False, result.next, result.state
        case Opened(count=1) if not isinstance(program.nodes[place.node], _HAVE_BRANCHES):
            guarded, node = place.guarded and result.source is None, result.firsts[0]
            state = result.source.item(0) if result.source else result.state or place.state
        case _:
            return None
    if not isinstance(program.nodes.get(node), blocks.Block):
        return None
    if guarded and program.manifest.checks_on_entry(node):
        return None
    there = Place(node=node, key="", state=state, lean=place.lean, guarded=guarded, base=base)
    return there, jobs.Open()


async def _ride(work: Work[Any], task: jobs.Open | jobs.Join) -> Rider | None:
    place, states = work.place, work.states
    try:
        states.discard()  # The changes so far have been packed.
        for ref in set(refs_in([place, task])):
            await states.load(Handle(ref=ref))
        work.attempt.expect(work.node.timeout)
        if isinstance(task, jobs.Open):
            result = await blocks.open_block(work, task)
        else:
            result = await blocks.join_block(work, task)
    finally:
        work.world.close(failed=False)
    if not isinstance(result, Opened | Stepped):
        return None
    name = Rider.name(place.node, place.state, task)
    return Rider(task=name, result=result, changes=await states.changes())
