"""Brings an open request under the rule that is deployed now: who decides, and how."""

from perdure_protocol.decisions import Request, Terms
from perdure_protocol.position import Location
from perdure_workflows.machine import approvals
from perdure_workflows.machine.turn import Turn, refused


def take_up(turn: Turn, loc: Location, request: Request, terms: Terms) -> None:
    """A looser rule keeps the request, with its id and its votes. Any other opens a new one."""
    old, terms = request.terms, approvals.terms_at(loc, terms)
    if terms.same_rule(old):
        return
    if not terms.admits_all_of(old):
        _ask_again(turn, loc, request, terms)
    elif len(request.votes) < terms.quorum:  # A deploy alone never completes a quorum.
        request.terms = terms.model_copy(update={"expires_seconds": old.expires_seconds})
        if (after_ms := terms.escalates_after_ms) != old.escalates_after_ms:
            request.escalates_ms = None if after_ms is None else request.opened_ms + after_ms
            request.escalated &= (request.escalates_ms or 0) <= turn.now_ms
        turn.log("request", f"request {request.id} has a looser rule now", loc)


def overrule(turn: Turn, loc: Location, request: Request, terms: Terms, objection: str) -> None:
    """Sets aside a yes that today's rule does not admit."""
    if request.ballots:
        reason = f"The rule of request {request.id} has changed: {objection}."
        turn.turn_down(loc, request.ballots.pop(0), refused(reason))
        approvals.recount(turn, loc, request)
        if request.ballots or request.decision:  # These go first, since a rejection stands.
            loc.visit.verify = True
            return
    elif request.decision:
        summary = f"approval of {request.id} set aside: its rule has changed"
        turn.log("request", summary, loc, by=request.decision.by, detail=f"Now {objection}.")
    _ask_again(turn, loc, request, terms)


def _ask_again(turn: Turn, loc: Location, request: Request, terms: Terms) -> None:
    turn.withdraw(loc, "its rule has changed")
    # The question and the values are the same, so a decision need not name the new request.
    loc.visit.reasked = request.supersedes
    approvals.ask(turn, loc, terms)
