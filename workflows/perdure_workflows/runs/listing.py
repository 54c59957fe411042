"""Lists runs from the summaries that Temporal indexes, without reading their histories."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from temporalio.api.workflow.v1 import WorkflowExecutionInfo as Info
from temporalio.client import Client
from temporalio.converter import decode_search_attributes

from perdure_protocol import format1_causes, stored_names, wire
from perdure_protocol.causes import Cause
from perdure_protocol.decisions import moment
from perdure_protocol.errors import Unavailable
from perdure_protocol.events import Summary
from perdure_protocol.statuses import OPEN, as_reported, paused_in_temporal
from perdure_store.keys import Keyring
from perdure_workflows.runs.views import RunSummary
from perdure_workflows.temporal import visibility
from perdure_workflows.temporal.requests import is_closed, is_paused, strategy_of
from perdure_workflows.temporal.search_attributes import (
    OF_LABELS,
    UNKEYED,
    has_search_attributes,
    label_term,
)
from perdure_workflows.temporal.visibility import memo_value, quoted, search

LATEST = "ExecutionStatus != 'ContinuedAsNew'"
# No worker has taken the run, or none has since the search attributes were registered.
_UNINDEXED = "PerdureStatus IS NULL"
_NOT_RUNS = (stored_names.WAITLIST_TYPE, stored_names.EVENT_TYPE, stored_names.CLAIM_TYPE)
_WORKING = f"PerdureStatus = 'working' OR {_UNINDEXED}"
_BY_STATUS = {
    "working": f"({_WORKING})",
    "paused": f"(PerdureStatus = 'paused'{visibility.OR_PAUSED})",
    "canceled": "(PerdureStatus = 'canceled' OR ExecutionStatus IN ('Terminated', 'TimedOut'))",
}


class Listed(Summary):
    """A run's summary plus Temporal's details. `status` allows for a close through Temporal."""

    id: str
    strategy: str
    started_ms: int

    def public(self) -> RunSummary:
        fields: dict[str, Any] = dict(self) | {"cause": self.cause_id}
        return RunSummary(**fields, started_at=moment(self.started_ms))

    @property
    def blocked_by(self) -> Cause | None:
        if self.status != "blocked":
            return None
        return self.cause or format1_causes.cause_in(self, self.id)

    @property
    def cause_id(self) -> str | None:
        return cause.id(self.strategy) if (cause := self.blocked_by) else None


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
    only_closed: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    keys: Keyring | None = None
    """Those with which the labels may have been indexed."""
    cause: str | None = None
    since_ms: int | None = None

    @property
    def _open(self) -> bool:
        return self.only_open or self.asking or self._status in OPEN

    @property
    def _status(self) -> str | None:
        return self.status or (self.cause and "blocked")

    async def query_for(self, temporal: Client) -> str:
        """The narrowest query that the server's attributes allow."""
        narrows = self._index_terms() or self.labels
        indexed = bool(narrows) and await has_search_attributes(temporal)
        labeled = indexed and bool(self.labels) and await has_search_attributes(temporal, OF_LABELS)
        return self.query(indexed=indexed, labeled=labeled)

    def query(self, *, indexed: bool, labeled: bool = False) -> str:
        """Finds every run that `admits` takes. That includes any that is not indexed yet."""
        terms, narrower = self._terms(), self._index_terms() if indexed else []
        narrower += self._label_terms() if labeled else []
        if narrower:
            terms.append(f"(({' AND '.join(narrower)}) OR {_UNINDEXED})")
        return " AND ".join(terms)

    def counting_query(self) -> str:
        """Finds each run under one status only. One that is not in the index counts as working."""
        return " AND ".join([*self._terms(), *self._index_terms()])

    def _terms(self) -> list[str]:
        terms = [visibility.OPEN if self._open else LATEST]
        terms += [visibility.of_strategy(self.strategy)] if self.strategy else []
        terms += ["ExecutionStatus != 'Running'"] if self.only_closed else []
        if self.labels or self.since_ms is not None:
            terms.append(f"WorkflowType NOT IN ({', '.join(map(quoted, _NOT_RUNS))})")
        if self.since_ms is not None:  # A run's latest execution began no earlier than the run.
            terms.append(f"StartTime >= '{moment(self.since_ms).isoformat()}'")
        return terms + ([f"WorkflowId STARTS_WITH {quoted(self.prefix)}"] if self.prefix else [])

    def _index_terms(self) -> list[str]:
        terms = [f"PerdureVersion = {self.version}"] if self.version else []
        if self.asking:
            terms.append(f"(PerdureAsking = true{f' OR {_WORKING}' if self.or_working else ''})")
        if status := self._status:
            terms.append(_BY_STATUS.get(status) or f"PerdureStatus = {quoted(status)}")
        if status in OPEN and status != "paused":
            terms.append(visibility.RUNNING)
        return terms

    def _label_terms(self) -> list[str]:
        """A run may have been indexed under an earlier key, or before there was any."""
        keys = self.keys
        spellings = (
            [UNKEYED, *(label_term(*label, keys, id) for id in keys.ids)]
            if keys
            else [label_term(*label, None)]
            for label in self.labels.items()
        )
        return [f"PerdureLabels IN ({', '.join(map(quoted, terms))})" for terms in spellings]

    def admits(self, run: Listed) -> bool:
        return (
            self.status in (None, run.status)
            and self.version in (None, run.version)
            and (run.asking or not self.asking or (self.or_working and run.status == "working"))
            and self.labels.items() <= run.labels.items()
            and (self.cause is None or self.cause == run.cause_id)
            and run.started_ms >= (self.since_ms or 0)
            and not (self.only_closed and run.status in OPEN)
        )


async def page(
    temporal: Client, wanted: Filter, query: str, size: int, token: bytes = b""
) -> tuple[list[Listed], bytes]:
    """The matching runs in one page of Temporal's list, and the token of the next page."""
    found = await visibility.page(temporal, query, size, token)
    ours = [info for info in found.executions if is_run(info, wanted.strategy)]
    runs = [await _listed(temporal, info) for info in await _latest(temporal, ours)]
    return [run for run in runs if wanted.admits(run)], found.next_page_token


async def summaries(
    temporal: Client, wanted: Filter, page_size: int = visibility.PAGE_SIZE
) -> AsyncIterator[Listed]:
    query, token, seen = await wanted.query_for(temporal), None, set()
    while token != b"":
        runs, token = await page(temporal, wanted, query, page_size, token or b"")
        for run in runs:
            if run.id not in seen:  # A run that closes meanwhile reappears on a later page.
                seen.add(run.id)
                yield run


def is_run(info: Info, strategy: str | None) -> bool:
    """A run that Temporal's own tools started has no summary until a worker has taken it."""
    untaken = strategy == info.type.name == strategy_of(info) and not is_closed(info)
    return untaken or wire.MEMO in info.memo.fields


async def _latest(temporal: Client, ours: Sequence[Info]) -> list[Info]:
    """Drops the closed executions that a rollback has since reopened."""
    closed = {quoted(info.execution.workflow_id) for info in ours if is_closed(info)}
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
        taken = wire.MEMO in info.memo.fields
        given = await memo_value(temporal, info, wire.MEMO) if taken else {"status": "working"}
        given["started_ms"] = await started_ms(temporal, info)
    except Unavailable as error:
        plain = decode_search_attributes(info.search_attributes)
        [status] = plain.get("PerdureStatus", ["blocked"])
        [version] = plain.get("PerdureVersion", [None])
        given = {"status": status, "version": version, "reason": str(error), "asking": True}
        given["started_ms"] = info.start_time.ToMilliseconds()
    run = Listed(**given | {"id": info.execution.workflow_id, "strategy": strategy_of(info)})
    if (reported := as_reported(run.status, closed_in_temporal=is_closed(info))) != run.status:
        run.status, run.at, run.reason = reported, [], "Closed through Temporal."
    elif is_paused(info):
        run.status, run.reason = "paused", paused_in_temporal(run.id)
    return run


async def started_ms(temporal: Client, info: Info) -> int:
    """When the run began, which is before this execution if it was continued or reopened."""
    if wire.STARTED not in info.memo.fields:
        return info.start_time.ToMilliseconds()
    return int(await memo_value(temporal, info, wire.STARTED))
