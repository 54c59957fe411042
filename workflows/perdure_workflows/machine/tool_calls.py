"""Gives up some of an agent's tool calls, so that the results of the others can be gathered."""

from perdure_protocol.format1_rules import Rule
from perdure_protocol.position import DROPPED, Block, ChildResult, Location, NodeError, all_visits
from perdure_protocol.run import Run
from perdure_workflows.machine.turn import Turn


def open_calls(run: Run, loc: Location) -> Block | None:
    """The block of this visit, if that holds the calls of one reply."""
    block = loc.visit.block
    is_calls = block and block.kind == "map" and run.graph.is_agent(loc.frame.graph)
    return block if is_calls else None


def holds_effects(run: Run, loc: Location) -> bool:
    """Whether this visit holds calls that have acted, whose results no error edge may discard."""
    return Rule.CALLS_OUTLIVE_ERRORS.applies(run) and loc.visit.acted and bool(open_calls(run, loc))


def give_up(calls: Block, index: int, error: NodeError) -> None:
    """Call it for all the calls that have yet to start, or for none of them."""
    calls.frames.pop(index, None)
    calls.results[index], calls.started = ChildResult(error=error), calls.count


def salvage(turn: Turn, failed: Location, inside: list[Location]) -> Location | None:
    """Before a block takes its error edge: the calls in it whose results are yet to be gathered.

    Otherwise a refund that was made would be missing from the conversation, and from the state.
    """
    for loc in inside if Rule.CALLS_OUTLIVE_ERRORS.applies(turn.run) else ():
        calls = open_calls(turn.run, loc)
        if not calls or loc.owner.frame is not failed.owner.frame:
            continue
        if loc.visit.failures and not holds_effects(turn.run, loc):  # The gathering itself failed.
            continue
        ended = {i: frame.state for i, frame in calls.frames.items() if not frame.stack}
        if ended or any(result.state for result in calls.results.values()):
            for index in [*calls.frames, *range(calls.started, calls.count)]:
                turn.drop(all_visits(calls.frames.get(index), loc, index), "its block failed")
                give_up(calls, index, DROPPED)
            calls.results |= {index: ChildResult(state=state) for index, state in ended.items()}
            return loc
    return None
