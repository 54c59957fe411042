"""Lists runs a page at a time. The cursor is Temporal's own, so no process keeps anything."""

import base64
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Generic, TypeVar

from pydantic import BaseModel
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest
from temporalio.client import Client
from temporalio.service import RPCError

from perdure_protocol import wire
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Record
from perdure_workflows.runs.listing import LATEST, Filter, listed_as, summary_of
from perdure_workflows.runs.views import RunSummary
from perdure_workflows.temporal.requests import translated
from perdure_workflows.temporal.search_attributes import has_search_attributes
from perdure_workflows.temporal.visibility import quoted, search

T = TypeVar("T")

TALLIED_RUNS = 10_000
_FETCHES = 10  # For one page. Only what the index cannot filter makes it take more than one.


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None
    """The cursor of the next page. A page may be short, even empty, and still have one."""
    total: int
    """Of all pages. For runs it is Temporal's count, which may be too high."""


async def runs(
    temporal: Client, wanted: Filter, limit: int, cursor: str | None
) -> Page[RunSummary]:
    """Open runs first, and the newest first among them. It reads no history."""
    query = wanted.query(indexed=await has_search_attributes(temporal))
    request = ListWorkflowExecutionsRequest(
        namespace=temporal.namespace, query=query, next_page_token=_token(cursor)
    )
    found: list[RunSummary] = []
    try:
        total = (await temporal.count_workflows(query)).count
        for _ in range(_FETCHES):
            request.page_size = limit - len(found)
            page = await temporal.workflow_service.list_workflow_executions(request, retry=True)
            for info in await _current(temporal, page.executions):
                summary = await summary_of(temporal, info)
                if wanted.admits(run := listed_as(info, summary), summary):
                    found.append(run)
            request.next_page_token = page.next_page_token
            if len(found) >= limit or not page.next_page_token:
                break
    except RPCError as error:
        raise translated(error, "") from error
    return Page(items=found, next=_cursor(request.next_page_token), total=total)


async def _current(
    temporal: Client, infos: Sequence[WorkflowExecutionInfo]
) -> list[WorkflowExecutionInfo]:
    """Without other workflows, and without the closed executions that a rollback has reopened."""
    ours = [info for info in infos if wire.MEMO in info.memo.fields]
    closed = {quoted(info.execution.workflow_id) for info in ours if info.HasField("close_time")}
    newest: dict[str, int] = {}
    if closed:
        async for info in search(temporal, f"{LATEST} AND WorkflowId IN ({', '.join(closed)})"):
            run_id = info.execution.workflow_id
            newest[run_id] = max(newest.get(run_id, 0), info.start_time.ToNanoseconds())
    return [
        i for i in ours if i.start_time.ToNanoseconds() >= newest.get(i.execution.workflow_id, 0)
    ]


def _cursor(token: bytes) -> str | None:
    checked = (
        zlib.crc32(token).to_bytes(4) + token
    )  # Temporal takes a damaged one for its own fault.
    return base64.urlsafe_b64encode(checked).decode().rstrip("=") if token else None


def _token(cursor: str | None) -> bytes:
    try:
        token = base64.urlsafe_b64decode(f"{cursor or ''}==")[4:]
    except ValueError:
        token = b""
    if _cursor(token) != (cursor or None):
        raise InvalidValue("That is not a cursor. Pass on `next` as it came, or leave it out.")
    return token


class VersionCount(Record):
    strategy: str
    version: int | None
    runs: dict[str, int]
    """By status."""


class Tally(Record):
    items: list[VersionCount]
    complete: bool
    """False if there are more open runs than were counted."""


async def tally(temporal: Client) -> Tally:
    """The open runs, counted by strategy, version and status."""
    counts: dict[tuple[str, int], Counter[str]] = {}
    left = TALLIED_RUNS
    async for info in search(temporal, "ExecutionStatus = 'Running'", page_size=1_000):
        if (left := left - 1) < 0:
            break
        if wire.MEMO in info.memo.fields:
            run = await summary_of(temporal, info)
            counts.setdefault((info.type.name, -(run.version or 0)), Counter())[run.status] += 1
    items = [
        VersionCount(strategy=name, version=-negated or None, runs=dict(statuses))
        for (name, negated), statuses in sorted(counts.items())
    ]
    return Tally(items=items, complete=left >= 0)
