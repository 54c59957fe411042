"""Reads, pauses and removes the Temporal schedules that Perdure made, and never any other."""

import uuid
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, TypeVar

from temporalio.api.enums.v1 import ScheduleOverlapPolicy as Policy
from temporalio.api.schedule.v1 import SchedulePatch
from temporalio.api.workflow.v1 import NewWorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure_protocol import limits, stored_names, wire
from perdure_protocol.errors import InvalidValue
from perdure_protocol.events import Started
from perdure_protocol.records import View
from perdure_workflows.temporal.payloads import converter_for, decoding, unconverted
from perdure_workflows.temporal.requests import translated
from perdure_workflows.temporal.visibility import PAGE_SIZE

T = TypeVar("T")

Overlap = Literal["skip", "wait", "queue", "cancel", "allow"]
# Temporal can also terminate the earlier run, but that would leave an effect's outcome unrecorded.
POLICIES: dict[Overlap, Policy.ValueType] = {
    "skip": Policy.SCHEDULE_OVERLAP_POLICY_SKIP,
    "wait": Policy.SCHEDULE_OVERLAP_POLICY_BUFFER_ONE,
    "queue": Policy.SCHEDULE_OVERLAP_POLICY_BUFFER_ALL,
    "cancel": Policy.SCHEDULE_OVERLAP_POLICY_CANCEL_OTHER,
    "allow": Policy.SCHEDULE_OVERLAP_POLICY_ALLOW_ALL,
}


class Schedule(View):
    """A schedule that starts runs of a strategy."""

    id: str
    strategy: str
    cron: str | None
    every: int | None
    """In seconds."""
    timezone: str | None
    overlap: Overlap | None
    """None if Temporal's own tools have set a policy that Perdure does not offer."""
    paused: bool
    next_at: datetime | None
    """None while it is paused."""
    last_run: str | None
    started: int
    """How many runs it has started."""
    skipped: int
    """How many times it started none, because an earlier run was still open."""


@dataclass(frozen=True)
class Found:
    """What Temporal says of one schedule."""

    id: str
    described: api.DescribeScheduleResponse

    @property
    def action(self) -> NewWorkflowExecutionInfo:
        return self.described.schedule.action.start_workflow

    @property
    def strategy(self) -> str:
        return self.action.task_queue.name

    async def started(self, temporal: Client) -> Started:
        """The input and the opening that each of its runs gets."""
        converter = unconverted(converter_for(temporal, self.id))
        with decoding(self.id):
            return wire.started(await converter.decode(self.action.input.payloads))

    def public(self) -> Schedule:
        schedule, info = self.described.schedule, self.described.info
        spec, paused = schedule.spec, schedule.state.paused
        overlaps = {policy: name for name, policy in POLICIES.items()}
        coming = [] if paused else info.future_action_times
        runs = [each.start_workflow_result.workflow_id for each in info.recent_actions]
        return Schedule(
            id=self.id,
            strategy=self.strategy,
            cron=next((each.comment or None for each in spec.structured_calendar), None),
            every=next((each.interval.seconds for each in spec.interval), None),
            timezone=spec.timezone_name or None,
            overlap=overlaps.get(schedule.policies.overlap_policy),
            paused=paused,
            next_at=coming[0].ToDatetime(UTC) if coming else None,
            last_run=runs[-1] if runs else None,
            started=info.action_count,
            skipped=info.overlap_skipped + info.buffer_dropped,
        )


def checked_id(id: str) -> str:
    if not (
        isinstance(id, str) and 0 < len(id.encode(errors="replace")) <= limits.SCHEDULE_ID_BYTES
    ):
        raise InvalidValue(
            f"A schedule's id is text of 1 to {limits.SCHEDULE_ID_BYTES} bytes in UTF-8."
        )
    if not id.isprintable() or id != id.strip():
        raise InvalidValue("A schedule's id is printable, and has no space at either end.")
    return id


async def answer(call: Awaitable[T], *harmless: RPCStatusCode) -> T | None:
    """Temporal's answer, or None if it is one of those errors."""
    try:
        return await call
    except RPCError as error:
        if error.status in harmless:
            return None
        raise translated(error, "") from error


async def find(temporal: Client, id: str) -> Found | None:
    request = api.DescribeScheduleRequest(namespace=temporal.namespace, schedule_id=checked_id(id))
    call = temporal.workflow_service.describe_schedule(request, retry=True)
    if (described := await answer(call, RPCStatusCode.NOT_FOUND)) is None:
        return None
    if stored_names.SCHEDULE_MEMO not in described.memo.fields:
        raise InvalidValue(
            f"'{id}' is a Temporal schedule, but not one of Perdure's, so it is left as it is. "
            "Use another id, or `temporal schedule` for that one."
        )
    return Found(id, described)


async def require(temporal: Client, id: str) -> Found:
    if (found := await find(temporal, id)) is None:
        raise InvalidValue(f"There is no schedule '{id}'. See `perdure schedule list`.")
    return found


async def listed(temporal: Client, strategy: str | None = None) -> list[Found]:
    """By id. Temporal's list may lag by about a second, but each entry is read afresh."""
    ids = sorted({id async for id in _ids(temporal, strategy)})
    found = [await find(temporal, id) for id in ids]
    return [each for each in found if each and strategy in (None, each.strategy)]


async def _ids(temporal: Client, strategy: str | None) -> AsyncIterator[str]:
    request = api.ListSchedulesRequest(namespace=temporal.namespace, maximum_page_size=PAGE_SIZE)
    while page := await answer(temporal.workflow_service.list_schedules(request, retry=True)):
        for entry in page.schedules:
            kind = entry.info.workflow_type.name  # Empty for a moment after the schedule is made.
            if stored_names.SCHEDULE_MEMO in entry.memo.fields and (
                not kind or strategy in (None, kind)
            ):
                yield entry.schedule_id
        if not page.next_page_token:
            return
        request.next_page_token = page.next_page_token


async def set_paused(temporal: Client, id: str, *, paused: bool) -> Found:
    found = await require(temporal, id)
    if found.described.schedule.state.paused == paused:
        return found
    request = api.PatchScheduleRequest(
        namespace=temporal.namespace,
        schedule_id=id,
        patch=SchedulePatch(pause="Paused.") if paused else SchedulePatch(unpause="Resumed."),
        identity=temporal.identity,
        request_id=str(uuid.uuid4()),
    )
    call = temporal.workflow_service.patch_schedule(request, retry=True)
    await answer(call, RPCStatusCode.NOT_FOUND)
    return await require(temporal, id)


async def remove(temporal: Client, id: str) -> None:
    await require(temporal, id)
    request = api.DeleteScheduleRequest(
        namespace=temporal.namespace, schedule_id=id, identity=temporal.identity
    )
    call = temporal.workflow_service.delete_schedule(request, retry=True)
    await answer(call, RPCStatusCode.NOT_FOUND)
