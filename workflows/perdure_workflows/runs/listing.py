"""Lists runs from the summaries that Temporal indexes, without reading their histories."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.workflow.v1 import WorkflowExecutionInfo as Info
from temporalio.client import Client
from temporalio.converter import decode_search_attributes

from perdure_protocol import wire
from perdure_protocol.decisions import moment
from perdure_protocol.errors import Unavailable
from perdure_protocol.events import Summary
from perdure_protocol.statuses import OPEN, as_reported
from perdure_workflows.runs.views import RunSummary
from perdure_workflows.temporal import visibility
from perdure_workflows.temporal.search_attributes import has_search_attributes
from perdure_workflows.temporal.visibility import memo_value, quoted, search

LATEST = "ExecutionStatus != 'ContinuedAsNew'"
# A run that no worker has taken is not in the index yet.
_WORKING = "PerdureStatus = 'working' OR PerdureStatus IS NULL"


class Listed(Summary):
    """A run's summary plus Temporal's details. `status` allows for a close through Temporal."""

    id: str
    strategy: str
    started_ms: int

    def public(self) -> RunSummary:
        return RunSummary(**dict(self), started_at=moment(self.started_ms))


@dataclass(frozen=True)
class Filter:
    strategy: str | None = None
    status: str | None = None
    version: int | None = None
    prefix: str | None = None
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

    def admits(self, run: Listed) -> bool:
        return (
            self.status in (None, run.status)
            and self.version in (None, run.version)
            and (run.asking or not self.asking or (self.or_working and run.status == "working"))
        )


async def page(
    temporal: Client, wanted: Filter, query: str, size: int, token: bytes = b""
) -> tuple[list[Listed], bytes]:
    """The matching runs in one page of Temporal's list, and the token of the next page."""
    found = await visibility.page(temporal, query, size, token)
    runs = [await _listed(temporal, info) for info in await _latest(temporal, found.executions)]
    return [run for run in runs if wanted.admits(run)], found.next_page_token


async def summaries(temporal: Client, wanted: Filter) -> AsyncIterator[Listed]:
    # Use search attributes only for open runs: runs that closed before those existed lack them.
    indexed = (wanted.asking or wanted.status in OPEN) and await has_search_attributes(temporal)
    query, token, seen = wanted.query(indexed=indexed), None, set()
    while token != b"":
        runs, token = await page(temporal, wanted, query, visibility.PAGE_SIZE, token or b"")
        for run in runs:
            if run.id not in seen:  # A run that closes meanwhile reappears on a later page.
                seen.add(run.id)
                yield run


async def _latest(temporal: Client, infos: Sequence[Info]) -> list[Info]:
    """Drops other workflows, and closed executions that a rollback has since reopened."""
    ours = [info for info in infos if wire.MEMO in info.memo.fields]
    closed = {quoted(info.execution.workflow_id) for info in ours if info.HasField("close_time")}
    query = f"{LATEST} AND WorkflowId IN ({', '.join(closed)})"
    newest: dict[str, Info] = {}
    for info in [*ours, *([each async for each in search(temporal, query)] if closed else ())]:
        known = newest.setdefault(info.execution.workflow_id, info)
        if info.start_time.ToNanoseconds() > known.start_time.ToNanoseconds():
            newest[info.execution.workflow_id] = info
    return [info for info in ours if newest[info.execution.workflow_id] is info]


async def _listed(temporal: Client, info: Info) -> Listed:
    """Lists even a run that is encrypted with an unknown key, so that it cannot break the list."""
    try:
        given = await memo_value(temporal, info, wire.MEMO)
        given["started_ms"] = await started_ms(temporal, info)
    except Unavailable as error:
        plain = decode_search_attributes(info.search_attributes)
        [status] = plain.get("PerdureStatus", ["blocked"])
        [version] = plain.get("PerdureVersion", [None])
        given = {"status": status, "version": version, "reason": str(error), "asking": True}
        given["started_ms"] = info.start_time.ToMilliseconds()
    run = Listed(**given | {"id": info.execution.workflow_id, "strategy": info.type.name})
    closed = info.status != WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING
    if (reported := as_reported(run.status, closed_in_temporal=closed)) != run.status:
        run.status, run.at, run.reason = reported, [], "Closed through Temporal."
    return run


async def started_ms(temporal: Client, info: Info) -> int:
    """When the run began, which is before this execution if it was continued or reopened."""
    if wire.STARTED not in info.memo.fields:
        return info.start_time.ToMilliseconds()
    return int(await memo_value(temporal, info, wire.STARTED))
