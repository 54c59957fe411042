"""The conditions that a graph shows, and which one a visit or an undo is in right now."""

from typing import Literal, get_args

from perdure_protocol.jobs import ACTING
from perdure_protocol.ledger import Undoing
from perdure_protocol.position import Location
from perdure_protocol.run import Run

Condition = Literal[
    "undo_failed",
    "undo_in_doubt",
    "in_doubt",
    "blocked",
    "failed",  # It ended the run.
    "undoing",
    "retrying",
    "waiting",  # For a decision, a message or a child.
    "working",
    "sleeping",
    "paused",
    "undo_due",
    "held",  # Something else must come first, such as a migration or an undo.
    "rejected",
    "expired",
    "canceled",
    "not_undone",
    "skipped",  # It failed, and its map went on without the item.
    "handled",  # It failed, and the run took its error edge or that of a block around it.
    "interrupted",
    "stopped",  # It was given up because of what happened elsewhere.
    "undone",
    "kept",
    "done",
    "unrecorded",  # The run is a copy, and only its source's log can tell.
    "not_reached",
]
"""The most pressing comes first."""

RANK: dict[Condition, int] = {name: rank for rank, name in enumerate(get_args(Condition))}


def most_pressing(*conditions: Condition) -> Condition:
    return min(conditions, key=RANK.__getitem__)


def of_visit(run: Run, loc: Location) -> Condition | None:
    """None if the visit will never go on, since the run or a block around it has ended."""
    visit = loc.visit
    if visit.doubt and not (visit.did_happen or visit.resolution):
        return "in_doubt"
    if run.ending or loc.is_failing:
        return "working" if visit.doing in ACTING and not run.closed else None
    if visit.blocked or visit.stalled:
        return "blocked"
    request, kind = visit.request, run.graph.nodes[visit.node].kind
    asking = request is not None and not (request.decision or request.ballots)
    if visit.job is not None and not (asking or visit.awaited):
        return "retrying" if visit.trouble else "working"
    if run.paused:
        return "paused"
    if asking or visit.awaited:
        return "waiting"
    if run.undos or run.rollback or any(loc.detours()):
        return "held"
    if run.spent and kind not in ("approval", "receive", "sleep"):
        return "blocked"
    if visit.trouble:
        return "retrying"
    if kind == "receive":
        return "waiting"
    return "sleeping" if kind == "sleep" and visit.wake_ms else "held"


def of_undo(undo: Undoing) -> Condition:
    if undo.doubt and not (undo.doubt.raised or undo.did_happen):
        return "undo_in_doubt"
    if undo.blocked or undo.stalled:
        return "undo_failed"
    return "undoing" if undo.job is not None or undo.attempts or undo.child else "undo_due"
