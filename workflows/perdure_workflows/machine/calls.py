"""Calls someone else's activity in three jobs: its arguments, the call itself, and its outcome.

The first and the last run the user's code. To the rest of the machine they are one attempt.
"""

from perdure_protocol.jobs import ACTING
from perdure_protocol.position import CallEnd, Doubt, Location
from perdure_protocol.results import Prepared
from perdure_workflows.machine import doubts
from perdure_workflows.machine.turn import Turn


def prepared(turn: Turn, loc: Location, result: Prepared) -> None:
    """The call starts in this turn or not at all, so its arguments and its yes cannot go stale."""
    doubts.note_outcome(turn, loc.visit, loc, result.fate)
    loc.visit.attempts -= 1
    turn.prepared[loc.visit.key] = result.arguments


def ended(turn: Turn, loc: Location, doing: str, end: CallEnd) -> None:
    """An effect is in doubt until its end is recorded, so that nothing drops or repeats it."""
    visit = loc.visit
    visit.attempts -= 1
    visit.call_end = end.model_copy(update={"doubted": visit.doubt is not None})
    if doing in ACTING:
        safe = turn.run.graph.nodes[visit.node].idempotent
        safe &= visit.doubt is None or visit.doubt.idempotent
        visit.doubt = Doubt(since_ms=turn.now_ms, idempotent=safe)


def forget_error(loc: Location | None) -> None:
    """After a failed attempt, the call is made anew. But an effect's result is kept, so that an
    `output=` that raised can be mended and given it again."""
    visit = loc and loc.visit
    if visit and visit.call_end and (visit.call_end.error or visit.doubt is None):
        visit.call_end = None
