"""Stops a run's agents while a message that interrupts them is unread.

Nothing is stored but that message. What it stops is worked out from the position at each event, so
it holds through a crash, a pause, a migration and a rollback, and for an agent that begins later.

An agent's tool calls are dropped one by one, and the results of the rest are gathered as usual.
Then one task takes the run out of the agent. Whatever has begun to act is left to finish first.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from perdure_protocol import jobs, limits
from perdure_protocol.jobs import ACTING
from perdure_protocol.manifest import Manifest, parent
from perdure_protocol.position import (
    INTERRUPTED,
    Block,
    ChildResult,
    Location,
    active_visits,
    all_visits,
)
from perdure_protocol.run import Run
from perdure_protocol.usage import Usage
from perdure_workflows.machine.turn import ANY_NODE, Turn

_WHY = "a message interrupted it"


@dataclass(frozen=True)
class Stop:
    left: Location
    """The block that the run is to leave: an agent, or one around it."""
    tip: Location
    """The innermost visit that works on that block's state."""
    back: str | None
    """The receive node to go to, if no `interrupted` edge says otherwise."""

    @property
    def task(self) -> jobs.Interrupt:
        return jobs.Interrupt(at=self.tip.visit.node, key=self.tip.visit.key, back=self.back)


def halt(turn: Turn) -> dict[int, jobs.Interrupt]:
    """Drops the work that is interrupted. Returns the tasks that are due, by their visit's `id`."""
    due = {}
    for stop in _stops(turn.run):
        if calls := _open_calls(turn.run.graph, stop.tip):
            _drop_calls(turn, stop.tip, calls)
        elif not _must_finish(stop.tip):
            if stop.left.visit.doing != jobs.Interrupt.tag:
                turn.abandon(stop.left.visit)
            _drop(turn, _inside(stop.left))
            due[id(stop.left.visit)] = stop.task
    return due


def caveats(run: Run) -> str | None:
    """Tells the sender of an interrupt what goes on in spite of it."""
    stops = _stops(run)
    said = [
        f"Agent '{agent.path}' goes on, since no receive node for this message leads to it. Give "
        'it an edge with on="interrupted".'
        for agent in _agents_at_work(run)
        if not any(_is_in(agent, stop.left) for stop in stops)
    ]
    for stop in stops:
        calls = _open_calls(run.graph, stop.tip)
        begun = [stop.tip] if not calls and _must_finish(stop.tip) else []
        for index, frame in calls.frames.items() if calls else ():
            if frame.stack and _has_acted(visits := [*all_visits(frame, stop.tip, index)]):
                begun.append(visits[0])
        said += [f"'{loc.path}' is under way, and is left to finish." for loc in begun]
    return " ".join(said[: limits.SUMMARY_PATHS]) or None


def _stops(run: Run) -> list[Stop]:
    if run.ending or not any(message.interrupts for message in run.inbox):
        return []
    found = {id(s.left.visit): s for agent in _agents_at_work(run) if (s := _stop_of(run, agent))}
    return [
        stop
        for stop in found.values()
        if not any(id(loc.visit) in found for loc in [*stop.left.outwards()][1:])
    ]


def _agents_at_work(run: Run) -> Iterator[Location]:
    for loc in active_visits(run.root):
        block = loc.visit.block
        answered = block and block.started and not any(f.stack for f in block.frames.values())
        if run.graph.is_agent(loc.visit.node) and not answered:
            yield loc


def _stop_of(run: Run, agent: Location) -> Stop | None:
    """The nearest block, from the agent outwards, from which the run can get to the message."""
    takers = [message.takers for message in run.inbox if message.interrupts]
    for loc in agent.outwards():
        if loc.visit.detour:
            return None
        ways = run.graph.ways_to_listen(loc.visit.node, loc.frame.passed)
        back = next((way for way in ways if any(t is None or way in t for t in takers)), None)
        declared = any(edge.on == "interrupted" for edge in run.graph.edges(loc.visit.node))
        if back or (declared and None in takers):
            return Stop(loc, _tip(loc), back)
    return None


def _tip(loc: Location) -> Location:
    block = loc.visit.block
    shares_state = block and block.source is None and not (block.error or block.failing)
    frame = block.frames.get(0) if block and shares_state else None
    if frame is None or len(frame.stack) != 1:
        return loc
    return _tip(Location(frame.stack[0], frame, loc, 0))


def _open_calls(manifest: Manifest, loc: Location) -> Block | None:
    block = loc.visit.block
    is_calls = block and block.kind == "map" and manifest.is_agent(parent(loc.visit.node))
    return block if block and is_calls and not block.error else None


def _must_finish(tip: Location) -> bool:
    """Whether to leave a block now would lose an effect's outcome, an error or a detour."""
    if (block := tip.visit.block) is None:
        return False
    if block.error or block.failing:
        return True
    if block.source is None:
        return any(frame.stack for frame in block.frames.values())
    return _has_acted([tip, *_inside(tip)])


def _has_acted(visits: list[Location]) -> bool:
    """Whether one of these visits has done an effect, may have, or is doing one."""
    return any(
        (visit := loc.visit).acted or visit.doubt or visit.resolution or visit.doing in ACTING
        for loc in visits
    )


def _drop_calls(turn: Turn, loc: Location, calls: Block) -> None:
    dropped = [*range(calls.started, calls.count)]
    for index, frame in list(calls.frames.items()):
        visits = [*all_visits(frame, loc, index)]
        if visits and not _has_acted(visits):
            _drop(turn, visits)
            del calls.frames[index]
            dropped.append(index)
    calls.started = calls.count
    calls.results |= {index: ChildResult(error=INTERRUPTED) for index in dropped}
    if dropped:
        turn.log("try", f"{len(dropped)} of {calls.count} calls dropped: {_WHY}", loc)


def _drop(turn: Turn, dropped: list[Location]) -> None:
    run = turn.run
    for loc in dropped:
        visit = loc.visit
        if visit.request and not visit.request.decision:
            # Its reader's yes must not go to whatever the model asks next.
            run.withdrawn[ANY_NODE] = visit.request.terms.binding
        if visit.doing == jobs.RunNode.tag and run.graph.nodes[visit.node].metered:
            run.usage += (usage := Usage(requests=1))  # No report will count it.
            turn.log("try", f"stopped: {_WHY}", loc, usage=usage)
        visit.start_afresh()
    turn.drop(dropped, _WHY)


def _inside(loc: Location) -> list[Location]:
    frames = loc.visit.block.frames.items() if loc.visit.block else ()
    return [each for index, frame in frames for each in all_visits(frame, loc, index)]


def _is_in(loc: Location, block: Location) -> bool:
    return any(each.visit is block.visit for each in loc.outwards())
