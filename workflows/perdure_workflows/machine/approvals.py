"""Opens approval requests, counts their votes, escalates them, and decides each exactly once."""

from pydantic_core import to_json

from perdure_protocol import format1_rules, limits, sizes
from perdure_protocol.commands import Approve, Reject
from perdure_protocol.decisions import Ballot, Decision, Request, Terms, person, time_text
from perdure_protocol.format1_rules import Rule
from perdure_protocol.manifest import leaf
from perdure_protocol.position import Location, all_visits
from perdure_protocol.records import digest
from perdure_protocol.run import Past, Run, Verdict
from perdure_workflows.machine import budget
from perdure_workflows.machine.turn import ACCEPTED, ANY_NODE, PENDING, Turn, refused


def open_requests(run: Run) -> list[tuple[Location, Request]]:
    found = ((loc, loc.visit.request) for loc in all_visits(run.root))
    return [(loc, request) for loc, request in found if request and not request.decision]


def terms_at(loc: Location, terms: Terms) -> Terms:
    if any(visit.block for visit in loc.frame.stack):  # Too late to edit a started block's input.
        return terms.model_copy(update={"editable": []})
    return terms


def ask(turn: Turn, loc: Location, terms: Terms) -> Request:
    turn.withdraw(loc, "its question or values changed")
    turn.run.requests += 1
    withdrawn = {turn.run.withdrawn.pop(node, terms.binding) for node in (loc.visit.node, ANY_NODE)}
    terms = terms_at(loc, terms)

    def after(seconds: float | None) -> int | None:
        return None if seconds is None else turn.now_ms + round(seconds * 1000)

    request = loc.visit.request = Request(
        id=f"{leaf(loc.visit.node)}-{digest(turn.id, turn.run.uid, turn.run.requests)[:8]}",
        terms=terms,
        opened_ms=turn.now_ms,
        expires_ms=after(terms.expires_seconds),
        escalates_ms=after(terms.escalate_seconds),
        notice_due=terms.notify,
        supersedes=loc.visit.reasked or withdrawn != {terms.binding},
    )
    budget.note_wait(turn, loc, request.expires_ms)
    shown = f" {to_json(terms.shown).decode()}" if terms.shown else ""
    turn.log("request", f"asked, as request {request.id}", loc, detail=terms.question + shown)
    return request


def decide(turn: Turn, command: Reject) -> Verdict:
    run = turn.run
    found = [
        (s, request) for s, request in open_requests(run) if command.request in (None, request.id)
    ]
    if not found:
        wanted = command.request or next(reversed(run.past), "")
        if wanted in run.past:
            return too_late(wanted, run.past[wanted])
        named = f" {command.request}" if command.request else ""
        return refused(f"Run {turn.id} has no open request{named}. See `perdure status {turn.id}`.")
    if run.ending or run.rollback:
        return refused(f"Run {turn.id} is {'ending' if run.ending else 'being rolled back'}.")
    if command.request is None and (len(found) > 1 or found[0][1].supersedes):
        why = "Several requests are open" if len(found) > 1 else "An earlier request was superseded"
        names = ", ".join(request.id for _, request in found[:10])
        return refused(
            f"{why}. Read `perdure status {turn.id}`, then name one with --request: {names}."
        )
    loc, request = found[0]
    built = command.built if isinstance(command, Approve) else []
    decision = Decision(
        outcome="approved" if isinstance(command, Approve) else "rejected",
        request=request.id,
        node=loc.visit.node,
        at_ms=turn.now_ms if command.at_ms is None else command.at_ms,
        by=command.by,
        comment=command.comment,
        edit=(command.edit or None) if isinstance(command, Approve) else None,
        answer=command.answer if isinstance(command, Approve) else None,
        validated=isinstance(command, Approve) and command.validated,
    )
    ballot = Ballot(command=command.id or "", decision=decision, built=built)
    verdict = _count(turn, loc, request, ballot)
    if verdict.outcome == "pending" and Rule.BALLOTS_LOGGED.applies(run):
        summary = f"{ballot.kind} of {request.id} queued for a worker"
        turn.log("decision", summary, loc, by=decision.by, detail=_said(decision))
    return verdict


def too_late(request: str, past: Past) -> Verdict:
    decision = past.decision
    if decision is None:
        return refused(f"Request {request} was superseded or withdrawn, so it takes no decision.")
    when = time_text(decision.at_ms)
    if decision.outcome == "expired":
        return refused(f"Request {request} expired at {when}.")
    who = " and ".join(decision.approvers) or decision.by or "someone who gave no name"
    return refused(
        f"Request {request} was already {decision.outcome} by {who} at {when}.", decision.by
    )


def _count(turn: Turn, loc: Location, request: Request, ballot: Ballot) -> Verdict:
    decision = ballot.decision
    if request.decision is not None:
        return too_late(request.id, Past(decision=request.decision))
    if objection := _objection(request, decision) or _counted_before(turn, request, decision):
        return refused(objection)
    if request.ballots or decision.edit or decision.answer is not None:
        size = sizes.of if Rule.FIXED_SIZES.applies(turn.run) else format1_rules.ballots_size
        if size([*request.ballots, ballot]) > limits.QUEUED_BYTES:
            return refused("Too many decisions already wait for a worker to check them.")
        if not request.ballots:
            _attend(turn, loc)
        request.ballots.append(ballot)
        return PENDING
    if decision.approved and len(request.votes) + 1 < request.terms.quorum:
        return vote(turn, loc, request, decision)
    conclude(turn, loc, request, decision)
    return ACCEPTED


def _objection(request: Request, decision: Decision) -> str | None:
    terms, allowed = request.terms, request.allowed(decision.at_ms)
    if request.expires_ms is not None and decision.at_ms >= request.expires_ms:
        return f"Request {request.id} expired at {time_text(request.expires_ms)}."
    if allowed is not None and decision.by not in allowed:
        return (
            f"Only {', '.join(allowed)} may decide request {request.id}. Say who you are with --by."
        )
    if not decision.approved:
        return None
    if terms.quorum > 1 and decision.by is None:
        return f"Request {request.id} needs {terms.quorum} people. Say who you are with --by."
    if decision.by in request.votes:
        return _voted(request, decision.by)
    for name in decision.edit or {}:
        if not terms.lets_edit(name):
            fields = ", ".join(terms.editable) or "none"
            return f"Field '{name[:100]}' may not be edited. The editable fields are: {fields}."
    if terms.answer_schema is None and decision.answer is not None:
        return f"Request {request.id} takes no answer, only a yes or a no."
    if terms.answer_schema is not None and decision.answer is None:
        return f"Request {request.id} needs an answer. Give one with --answer."
    return None


def _counted_before(turn: Turn, request: Request, decision: Decision) -> str | None:
    """Objects to a second yes from one person, under another spelling of their name."""
    if not (decision.approved and decision.by and Rule.VOTERS_BY_PERSON.applies(turn.run)):
        return None
    same = (name for name in request.votes if person(name) == person(decision.by or ""))
    return next((_voted(request, name) for name in same), None)


def _voted(request: Request, name: str | None) -> str:
    return f"{name} has already approved request {request.id}. It needs another person."


def vote(turn: Turn, loc: Location, request: Request, decision: Decision) -> Verdict:
    request.votes.append(decision.by or "")
    tally = f"{len(request.votes)} of {request.terms.quorum} approvals"
    turn.log("decision", f"{tally} for {request.id}", loc, by=decision.by, detail=_said(decision))
    return Verdict(outcome="accepted", reason=f"Request {request.id} has {tally}.")


def conclude(turn: Turn, loc: Location, request: Request, decision: Decision) -> None:
    if decision.approved and request.terms.quorum > 1:
        decision = decision.model_copy(update={"approvers": [*request.votes, decision.by or ""]})
    request.decision = decision
    _attend(turn, loc)
    turn.retire(request.id, decision)
    for each in loc.outwards():
        each.frame.steps = 0
        if decision.outcome != "expired":
            each.frame.short_waits = 0
    edited = " with an edit" if decision.edit else ""
    summary = f"request {request.id} {decision.outcome}{edited}"
    turn.log("decision", summary, loc, by=decision.by, detail=_said(decision))
    recount(turn, loc, request)


def recount(turn: Turn, loc: Location, request: Request) -> None:
    """Counts the ballots that were queued behind one which is now settled."""
    waiting, request.ballots = request.ballots, []
    for ballot in waiting:
        if (verdict := _count(turn, loc, request, ballot)).outcome == "refused":
            turn.turn_down(loc, ballot, verdict)
        else:
            turn.settle(ballot.command, verdict)


def tick(turn: Turn, loc: Location, request: Request) -> bool:
    """Expires or escalates a request whose time has come. Returns whether it did."""
    due = deadline(request)
    if due is None or due > turn.now_ms:
        return False
    if request.expires_ms is not None and request.expires_ms <= turn.now_ms:
        expiry = Decision(
            outcome="expired", request=request.id, node=loc.visit.node, at_ms=request.expires_ms
        )
        conclude(turn, loc, request, expiry)
    else:
        request.escalated, request.notice_due = True, request.terms.notify
        _attend(turn, loc)
        to = ", ".join(request.terms.escalate_to) or None
        turn.log("request", f"request {request.id} escalated", loc, detail=to and f"to {to}")
    return True


def deadline(request: Request) -> int | None:
    if request.ballots:  # A decision came in time, however long a worker takes to validate it.
        return None
    times = [request.expires_ms, None if request.escalated else request.escalates_ms]
    return min((time for time in times if time is not None), default=None)


def _attend(turn: Turn, loc: Location) -> None:
    """Drops any notification still being attempted, so that the request's new event goes first."""
    turn.abandon(loc.visit)
    loc.visit.start_afresh()


def _said(decision: Decision) -> str | None:
    parts = {"edit": decision.edit, "answer": decision.answer, "comment": decision.comment}
    said = [f"{name}: {to_json(v).decode()}" for name, v in parts.items() if v is not None]
    return ", ".join(said) or None
