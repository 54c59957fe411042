"""Says what has become of a request or of a command, for someone who follows it."""

from typing import Literal

from perdure_protocol.decisions import ApprovalRequest, Brief
from perdure_protocol.records import Record
from perdure_protocol.run import Verdict
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.machine.turn import refused
from perdure_workflows.runs.reading import RunView
from perdure_workflows.runs.resolving import retry_ids

_REFUSALS = 5


class TurnedDown(Record):
    """A decision that waited for a worker, and was refused."""

    by: str | None
    reason: str | None


class RequestOutcome(Record):
    outcome: Literal["open", "approved", "rejected", "expired", "withdrawn", "closed"]
    """`closed`: its run is ending, or no longer remembers it."""
    request: ApprovalRequest | None = None
    """While it is open."""
    by: list[str] = []
    detail: str | None = None
    """The edit, the answer and the comment that it was decided with."""
    refused: list[TurnedDown] = []
    """The latest few."""


def of_request(view: RunView, request_id: str) -> RequestOutcome:
    log = [entry for entry in view.fold.log if f" {request_id} " in f"{entry.summary} "]
    turned_down = [e for e in log if e.kind == "command" and e.summary.endswith(" refused")]
    found = RequestOutcome(
        outcome="closed",
        refused=[TurnedDown(by=each.by, reason=each.detail) for each in turned_down[-_REFUSALS:]],
    )
    asked = (request for _, request in open_requests(view.run))
    found.request = next((each for each in view.status().approvals if each.id == request_id), None)
    if found.request is not None:
        found.outcome = "open"
    elif (past := view.run.past.get(request_id)) and (decision := past.decision):
        found.outcome = decision.outcome
        found.by = decision.approvers or [*filter(None, [decision.by])]
        decided = f"request {request_id} {decision.outcome}"
        found.detail = next((e.detail for e in log if e.summary.startswith(decided)), None)
    elif past:
        found.outcome = "withdrawn"
    elif any(Brief.of(each).is_overdue(view.at_ms) for each in asked if each.id == request_id):
        found.outcome = "expired"
    return found


def of_command(view: RunView, command: str) -> Verdict | None:
    verdict = next(filter(None, map(view.verdict, [*retry_ids(command), command])), None)
    if verdict and verdict.outcome == "pending" and view.journal.history.closed:
        return refused(f"Run {view.journal.run_id} closed before it could answer.")
    return verdict
