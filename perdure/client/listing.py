"""Lists runs from the summaries that Temporal indexes, without reading their histories."""

from collections.abc import AsyncIterator
from datetime import UTC

from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.client import Client

from perdure.client.views import RunSummary
from perdure_worker.search_attributes import has_search_attributes
from perdure_worker.visibility import quoted, search
from perdure_workflows import wire
from perdure_workflows.machine.events import Summary

OPEN = ("working", "waiting", "paused", "blocked")


async def summaries(
    temporal: Client,
    *,
    strategy: str | None = None,
    status: str | None = None,
    only_open: bool = False,
    asking: bool = False,
) -> AsyncIterator[RunSummary]:
    """With `asking`, only the runs that may have an open request."""
    only_open = only_open or asking or status in OPEN
    terms = ["ExecutionStatus = 'Running'" if only_open else "ExecutionStatus != 'ContinuedAsNew'"]
    if strategy is not None:
        terms.append(f"WorkflowType = {quoted(strategy)}")
    if (asking or status in OPEN) and await has_search_attributes(temporal):
        # A run that is working by the index may have begun to ask since.
        maybe_asking = "PerdureAsking = true OR PerdureStatus = 'working'"
        wanted = f"PerdureStatus = {quoted(status)}" if status else maybe_asking
        terms.append(f"({wanted} OR PerdureStatus IS NULL)")
    seen: set[str] = set()
    async for info in search(temporal, " AND ".join(terms)):
        # The newest execution comes first. Those of a run that was reopened share its id.
        if wire.MEMO in info.memo.fields and info.execution.workflow_id not in seen:
            seen.add(info.execution.workflow_id)
            [given] = await temporal.data_converter.decode([info.memo.fields[wire.MEMO]])
            summary = Summary.model_validate(given)
            listed = listed_as(info, summary)
            if status in (None, listed.status) and (
                not asking or summary.asking or summary.status == "working"
            ):
                yield listed


def listed_as(info: WorkflowExecutionInfo, summary: Summary) -> RunSummary:
    fields = summary.model_dump(exclude={"asking", "subject"})
    running = info.status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING
    if not running and summary.status in OPEN:
        fields |= {"status": "canceled", "at": [], "reason": "Closed through Temporal."}
    return RunSummary(
        id=info.execution.workflow_id,
        strategy=info.type.name,
        started_at=info.start_time.ToDatetime(UTC),
        **fields,
    )
