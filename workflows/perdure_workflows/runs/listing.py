"""Lists runs from the summaries that Temporal indexes, without reading their histories."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, datetime

from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.client import Client
from temporalio.converter import decode_search_attributes

from perdure_protocol import wire
from perdure_protocol.errors import Unavailable
from perdure_protocol.events import Summary
from perdure_protocol.statuses import OPEN
from perdure_workflows.runs.views import RunSummary
from perdure_workflows.temporal.search_attributes import has_search_attributes
from perdure_workflows.temporal.visibility import quoted, search

LATEST = "ExecutionStatus != 'ContinuedAsNew'"
# A run that no worker has taken is not in the index yet.
_WORKING = "PerdureStatus = 'working' OR PerdureStatus IS NULL"


class Listed(Summary):
    started_ms: int


@dataclass(frozen=True)
class Filter:
    strategy: str | None = None
    status: str | None = None
    version: int | None = None
    prefix: str | None = None
    """What a run's id begins with."""
    asking: bool = False
    or_working: bool = False
    """With `asking`: also the runs that may have begun to ask since the index was written."""
    only_open: bool = False

    def query(self, *, indexed: bool) -> str:
        only_open = self.only_open or self.asking or self.status in OPEN
        terms = ["ExecutionStatus = 'Running'" if only_open else LATEST]
        terms += [f"WorkflowType = {quoted(self.strategy)}"] if self.strategy else []
        terms += [f"WorkflowId STARTS_WITH {quoted(self.prefix)}"] if self.prefix else []
        if not indexed:
            return " AND ".join(terms)
        if self.asking:
            terms.append(
                f"(PerdureAsking = true OR {_WORKING})"
                if self.or_working
                else "PerdureAsking = true"
            )
        terms += [f"PerdureVersion = {self.version}"] if self.version else []
        if self.status == "working":
            terms.append(f"({_WORKING})")
        elif self.status == "canceled":
            terms.append("(PerdureStatus = 'canceled' OR ExecutionStatus = 'Terminated')")
        elif self.status:
            terms.append(f"PerdureStatus = {quoted(self.status)}")
        return " AND ".join(terms)

    def admits(self, run: RunSummary, summary: Summary) -> bool:
        return (
            self.status in (None, run.status)
            and self.version in (None, run.version)
            and (summary.asking or not self.asking or (self.or_working and run.status == "working"))
        )


async def summaries(temporal: Client, wanted: Filter) -> AsyncIterator[RunSummary]:
    # An index of closed runs would turn up the old executions of those that were reopened.
    indexed = (wanted.asking or wanted.status in OPEN) and await has_search_attributes(temporal)
    seen: set[str] = set()
    async for info in search(temporal, wanted.query(indexed=indexed)):
        # The newest execution comes first. Those of a run that was reopened share its id.
        if wire.MEMO in info.memo.fields and info.execution.workflow_id not in seen:
            seen.add(info.execution.workflow_id)
            summary = await summary_of(temporal, info)
            if wanted.admits(run := listed_as(info, summary), summary):
                yield run


async def summary_of(temporal: Client, info: WorkflowExecutionInfo) -> Listed:
    """One run that is sealed with another key must not hide the rest, nor be hidden itself."""
    try:
        [given] = await temporal.data_converter.decode([info.memo.fields[wire.MEMO]])
        given["started_ms"] = await started_ms(temporal, info)
    except Unavailable as error:
        plain = decode_search_attributes(info.search_attributes)
        [status], [version] = (
            plain.get("PerdureStatus", ["blocked"]),
            plain.get("PerdureVersion", [None]),
        )
        given = {"status": status, "version": version, "reason": str(error), "asking": True}
        given["started_ms"] = info.start_time.ToMilliseconds()
    return Listed.model_validate(given)


async def started_ms(temporal: Client, info: WorkflowExecutionInfo) -> int:
    """When the run began, which is before this execution if it was continued or reopened."""
    if wire.STARTED not in info.memo.fields:
        return info.start_time.ToMilliseconds()
    [noted] = await temporal.data_converter.decode([info.memo.fields[wire.STARTED]])
    return int(noted)


def listed_as(info: WorkflowExecutionInfo, summary: Listed) -> RunSummary:
    fields = summary.model_dump(exclude={"asking", "subject", "format", "started_ms"})
    running = info.status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING
    if not running and summary.status in OPEN:
        fields |= {"status": "canceled", "at": [], "reason": "Closed through Temporal."}
    return RunSummary(
        id=info.execution.workflow_id,
        strategy=info.type.name,
        started_at=datetime.fromtimestamp(summary.started_ms / 1000, UTC),
        **fields,
    )
