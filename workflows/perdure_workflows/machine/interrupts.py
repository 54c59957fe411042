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
from perdure_protocol.manifest import END, is_within
from perdure_protocol.position import (
    DROPPED,
    INTERRUPTED,
    Block,
    Frame,
    Location,
    active_visits,
    all_visits,
)
from perdure_protocol.run import Run
from perdure_protocol.usage import Usage
from perdure_workflows.machine.tool_calls import give_up, open_calls
from perdure_workflows.machine.turn import ANY_NODE, Turn
from perdure_workflows.machine.way_back import way_back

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
        visit = self.tip.visit
        if visit.block and visit.block.source is None:  # It has ended, and has yet to be left.
            return jobs.Interrupt(at=f"{visit.node}/{END}", back=self.back)
        return jobs.Interrupt(at=visit.node, key=visit.key, back=self.back)


def halt(turn: Turn) -> dict[int, jobs.Interrupt]:
    """Drops the work that is interrupted. Returns the tasks that are due, by their visit's `id`."""
    run, due = turn.run, {}
    for stop in _stops(run):
        if calls := open_calls(run, stop.tip):
            _drop_calls(turn, stop.tip, calls)
        elif not _must_finish(run, stop.tip):
            if stop.left.visit.doing != jobs.Interrupt.tag:
                turn.abandon(stop.left.visit)
            _drop(turn, _inside(stop.left))
            due[id(stop.left.visit)] = stop.task
    return due


def caveats(run: Run) -> str | None:
    """Tells the sender of an interrupt what goes on in spite of it."""
    stops = _stops(run)
    said = [
        f"Agent '{agent.path}' goes on, since no way from it to this message is safe to assume. "
        'Give it an edge with on="interrupted".'
        for agent in _agents_at_work(run)
        if not any(_is_in(agent, stop.left) for stop in stops)
    ]
    for stop in stops:
        calls = open_calls(run, stop.tip)
        begun = [stop.tip] if not calls and _must_finish(run, stop.tip) else []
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
    """One that has answered counts until it is left, so that nothing acts on that answer."""
    return (loc for loc in active_visits(run.root) if run.graph.is_agent(loc.visit.node))


def _stop_of(run: Run, agent: Location) -> Stop | None:
    """The nearest block, from the agent outwards, from which the run can get to the message."""
    takers = [message.takers for message in run.inbox if message.interrupts]
    for loc in agent.outwards():
        if loc.visit.detour:
            return None
        back = way_back(run.graph, agent, loc)
        if not any(nodes is None or back in nodes for nodes in takers):
            back = None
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


def _must_finish(run: Run, tip: Location) -> bool:
    """Whether to leave a block now would lose an effect's outcome, an error or a detour."""
    if (block := tip.visit.block) is None:
        # Calls must be opened to tell which of them a rollback has kept.
        inside = (is_within(effect.node, tip.visit.node) for effect in run.kept)
        return run.graph.is_agent(tip.frame.graph) and any(inside)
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


def _holds_a_word(call: Frame) -> bool:
    """Whether a person has answered the call's question or refused it. The model must hear that."""
    request = call.stack[-1].request
    if request and request.terms.answer_schema and (request.ballots or request.decision):
        return True
    decision = request.decision if request else call.decision
    return decision is not None and not decision.approved


def _drop_calls(turn: Turn, loc: Location, calls: Block) -> None:
    dropped = [*range(calls.started, calls.count)]
    for index, frame in list(calls.frames.items()):
        visits = [*all_visits(frame, loc, index)]
        if visits and not (_has_acted(visits) or _holds_a_word(frame)):
            _drop(turn, visits)
            dropped.append(index)
    kept = [effect for effect in turn.run.kept if is_within(effect.node, loc.visit.node)]
    for index in dropped:
        ran_before = any(calls.mark(index) in effect.items for effect in kept)
        give_up(calls, index, DROPPED if ran_before else INTERRUPTED)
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
