"""Says what has become of a request or of a command, for someone who follows it."""

import math
from typing import Literal

from perdure_protocol.decisions import ApprovalRequest
from perdure_protocol.records import Record
from perdure_protocol.run import Verdict
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.machine.turn import refused
from perdure_workflows.runs.reading import RunView

_REFUSALS = 5


class TurnedDown(Record):
    """A decision that waited for a worker, and was refused."""

    by: str | None
    reason: str | None


class RequestFate(Record):
    outcome: Literal["open", "approved", "rejected", "expired", "withdrawn", "closed"]
    """`closed`: its run is ending, or no longer remembers it."""
    request: ApprovalRequest | None = None
    """While it is open."""
    by: list[str] = []
    detail: str | None = None
    """The edit, the answer and the comment that it was decided with."""
    refused: list[TurnedDown] = []
    """The latest few."""


def of_request(view: RunView, request_id: str) -> RequestFate:
    log = [entry for entry in view.fold.log if f" {request_id} " in f"{entry.summary} "]
    turned_down = [e for e in log if e.kind == "command" and e.summary.endswith(" refused")]
    fate = RequestFate(
        outcome="closed",
        refused=[TurnedDown(by=each.by, reason=each.detail) for each in turned_down[-_REFUSALS:]],
    )
    fate.request = next((each for each in view.status().approvals if each.id == request_id), None)
    if fate.request is not None:
        fate.outcome = "open"
    elif (past := view.run.past.get(request_id)) and (decision := past.decision):
        fate.outcome = decision.outcome
        fate.by = decision.approvers or [*filter(None, [decision.by])]
        decided = f"request {request_id} {decision.outcome}"
        fate.detail = next((e.detail for e in log if e.summary.startswith(decided)), None)
    elif past:
        fate.outcome = "withdrawn"
    elif _is_overdue(view, request_id):
        fate.outcome = "expired"
    return fate


def _is_overdue(view: RunView, request_id: str) -> bool:
    """It takes no decision, though no worker has yet let it expire."""
    ends = (each.expires_ms for _, each in open_requests(view.run) if each.id == request_id)
    return (next(ends, None) or math.inf) <= view.at_ms


def of_command(view: RunView, command: str) -> Verdict | None:
    verdict = view.verdict(command)
    if verdict and verdict.outcome == "pending" and view.journal.history.closed:
        return refused(f"Run {view.journal.run_id} closed before it could answer.")
    return verdict
