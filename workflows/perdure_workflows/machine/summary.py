"""Writes a run's summary, from which it is listed, grouped and counted with no history read."""

from perdure_protocol import limits
from perdure_protocol.causes import Cause, CauseKind
from perdure_protocol.decisions import Brief
from perdure_protocol.events import Summary
from perdure_protocol.format1_rules import Rule
from perdure_protocol.position import node_at
from perdure_protocol.run import Run
from perdure_protocol.usage import beyond
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.machine.outputs import Publish
from perdure_workflows.machine.status import positions, status_of, troubled
from perdure_workflows.machine.turn import Turn


def publish(turn: Turn) -> None:
    """Publishes the summary if it has changed. Most steps of a working run do not change it."""
    run, summary = turn.run, summary_of(turn.run)
    text = summary.model_dump_json()
    if Rule.USAGE_IN_SUMMARY.applies(run):
        usage, working = run.usage, summary.status == "working"
        spent = [usage.requests, usage.tokens, usage.cost]
        text += str(usage.requests // limits.SUMMARY_REQUESTS if working else spent)
    if text != run.segment.published and (run.manifest or summary.status != "working"):
        run.segment.published = text
        if Rule.USAGE_IN_SUMMARY.applies(run):
            summary.usage = beyond(run.usage, run.others_usage)
        turn.outputs.append(Publish(summary, run.searchable))


def summary_of(run: Run) -> Summary:
    """All of the summary but its usage."""
    (status, reason), asked = status_of(run), open_requests(run)
    summary = Summary(
        status=status,
        version=run.manifest.version if run.manifest else None,
        asking=bool(asked),
        subject=run.subject,
        format=run.newest_format,
        labels=run.labels,
    )
    if status != "working":
        summary.at = positions(run)[: limits.SUMMARY_PATHS]
        summary.reason = reason and reason[: limits.SUMMARY_REASON_CHARS]
    if len(asked) <= limits.SUMMARY_APPROVALS and Rule.APPROVALS_IN_SUMMARY.applies(run):
        summary.approvals = [Brief.of(request) for _, request in asked]
    if status == "blocked" and Rule.CAUSES.applies(run):
        summary.cause = _cause(run, summary.at)
    return summary


def _cause(run: Run, at: list[str]) -> Cause | None:
    """None for work that was blocked before its run left format 1."""
    work = troubled(run)
    if work and work.blocked:
        return work.cause and work.cause.model_copy(update={"retrying": work.outage is not None})
    kind: CauseKind = "budget"
    if run.stall or (work and work.stalled):
        kind = "migration" if run.outdated else "stalled"
    elif run.reroute_warning:
        kind = "held"
    return Cause(kind=kind, node=node_at(at[0]) if at else None)
