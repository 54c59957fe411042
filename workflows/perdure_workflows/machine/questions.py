"""Keeps the answers of a node that asks from inside. Its visit, and so its key, stay the same."""

from perdure_protocol.decisions import Answer
from perdure_protocol.manifest import NodeSpec, is_within
from perdure_protocol.position import Location, Visit
from perdure_protocol.results import Asked, Stepped
from perdure_workflows.machine import doubts
from perdure_workflows.machine.turn import Turn


def is_due_again(visit: Visit, spec: NodeSpec) -> bool:
    """Whether to run the node while its request is open, to see if it still asks the same.

    A decision would cut that attempt short, so an effect is only checked once it has its answer.
    """
    decided = visit.request and (visit.request.decision or visit.request.ballots)
    return visit.verify and spec.kind == "node" and not decided


def asked(turn: Turn, loc: Location, result: Asked) -> None:
    """Call it before the request is opened."""
    visit, answers = loc.visit, loc.visit.answers or []
    doubts.note_outcome(turn, visit, loc, result.fate)
    if visit.intended:
        turn.account(loc, "not_done", "held back: it asks a person first")
        visit.intended = False
    for answer in answers[result.holding :]:
        summary = f"the answer to {answer.decision.request} is set aside"
        turn.log("request", summary, loc, detail="It does not fit what the node asks now.")
        visit.reasked = True
    visit.answers = answers[: result.holding] or None


def answered(loc: Location) -> None:
    visit, request = loc.visit, loc.visit.request
    assert request is not None and request.decision is not None
    answer = Answer(binding=request.terms.binding, decision=request.decision)
    visit.answers = [*(visit.answers or ()), answer]
    visit.request, visit.verify, visit.reasked = None, False, False


def left(turn: Turn, loc: Location, result: Stepped) -> None:
    """Notes a person's word that later effects may count on, for a rollback to ask about."""
    visit, frame = loc.visit, loc.frame
    if turn.run.graph.in_supersteps(frame.graph):
        own = bool(visit.answers) or (result.grant is not None and result.grant.guards == [])
    else:  # A tool's effect has used up its own yes.
        own = bool(visit.answers) and not visit.acted
    others = [node for node in frame.decided or () if not is_within(node, visit.node)]
    frame.decided = together(others, visit.decided, [visit.node] if own else None)


def together(*lists: list[str] | None) -> list[str] | None:
    return [*dict.fromkeys(node for each in lists for node in each or ())] or None
