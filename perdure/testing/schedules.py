"""Fakes Temporal's schedules, under the virtual clock."""

import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from temporalio.api.workflowservice import v1 as api
from temporalio.service import RPCError, RPCStatusCode

from perdure.testing.execution import Execution
from perdure_protocol import wire
from perdure_workflows.runs.schedules import POLICIES
from perdure_workflows.temporal.schedule_times import next_ms

_WAITING = 1_000  # Temporal drops what would wait beyond this many.


@dataclass
class _Schedule:
    held: api.DescribeScheduleResponse
    due_ms: int | None = None
    waiting: list[int] = field(default_factory=list)
    """The times that have come, and whose runs wait for an earlier run to close."""
    running: str | None = None
    canceling: bool = False

    def plan(self, now_ms: int) -> None:
        schedule = self.held.schedule
        self.due_ms = None if schedule.state.paused else next_ms(schedule.spec, now_ms)

    def overlaps(self, *names: str) -> bool:
        policy = self.held.schedule.policies.overlap_policy
        return any(name in names for name, each in POLICIES.items() if each == policy)


class Scheduler:
    """`latest` has each run's newest execution, so a run is followed as it continues as new."""

    def __init__(
        self,
        latest: Mapping[str, Execution],
        start: Callable[[api.StartWorkflowExecutionRequest], Awaitable[None]],
        clock: Callable[[], int],
    ) -> None:
        self._latest, self._start, self._clock = latest, start, clock
        self._schedules: dict[str, _Schedule] = {}

    def timers(self) -> Iterator[int]:
        return (each.due_ms for each in self._schedules.values() if each.due_ms is not None)

    async def work(self) -> bool:
        """Takes one time that has come, or starts one run that may. False if there is neither."""
        for schedule in self._schedules.values():
            last = self._latest.get(schedule.running or "")
            if last is None or not last.open:
                last, schedule.running, schedule.canceling = None, None, False
            if schedule.waiting and last is None:
                await self._start_next(schedule)
                return True
            if (due_ms := schedule.due_ms) is not None and due_ms <= self._clock():
                schedule.plan(due_ms)
                _admit(schedule, due_ms, last)
                return True
        return False

    async def _start_next(self, schedule: _Schedule) -> None:
        if schedule.overlaps("cancel"):  # Each of the others would be canceled by the next.
            del schedule.waiting[:-1]
        time = datetime.fromtimestamp(schedule.waiting.pop(0) / 1000, UTC)
        action, info = schedule.held.schedule.action.start_workflow, schedule.held.info
        if schedule.held.schedule.state.paused:
            return
        request = api.StartWorkflowExecutionRequest(
            workflow_id=f"{action.workflow_id}-{time:%Y-%m-%dT%H:%M:%SZ}",
            workflow_type=action.workflow_type,
            task_queue=action.task_queue,
            input=action.input,
            memo=action.memo,
            priority=action.priority,
            request_id=str(uuid.uuid4()),
        )
        if request.workflow_id in self._latest:
            return
        await self._start(request)
        schedule.running = None if schedule.overlaps("allow") else request.workflow_id
        info.action_count += 1
        del info.recent_actions[:]
        info.recent_actions.add().start_workflow_result.workflow_id = request.workflow_id

    def _find(self, id: str) -> _Schedule:
        if id not in self._schedules:
            raise RPCError("not found", RPCStatusCode.NOT_FOUND, b"")
        return self._schedules[id]

    # Temporal's calls

    async def create_schedule(self, request: api.CreateScheduleRequest, **_: Any) -> None:
        if request.schedule_id in self._schedules:
            raise RPCError("already exists", RPCStatusCode.ALREADY_EXISTS, b"")
        made = _Schedule(api.DescribeScheduleResponse(schedule=request.schedule, memo=request.memo))
        made.plan(self._clock())
        self._schedules[request.schedule_id] = made

    async def describe_schedule(
        self, request: api.DescribeScheduleRequest, **_: Any
    ) -> api.DescribeScheduleResponse:
        schedule, described = self._find(request.schedule_id), api.DescribeScheduleResponse()
        described.CopyFrom(schedule.held)
        if schedule.due_ms is not None:
            described.info.future_action_times.add().FromMilliseconds(schedule.due_ms)
        return described

    async def update_schedule(self, request: api.UpdateScheduleRequest, **_: Any) -> None:
        schedule = self._find(request.schedule_id)
        schedule.held.schedule.CopyFrom(request.schedule)
        schedule.plan(self._clock())

    async def patch_schedule(self, request: api.PatchScheduleRequest, **_: Any) -> None:
        schedule = self._find(request.schedule_id)
        schedule.held.schedule.state.paused = bool(request.patch.pause)
        schedule.plan(self._clock())

    async def delete_schedule(self, request: api.DeleteScheduleRequest, **_: Any) -> None:
        self._find(request.schedule_id)
        del self._schedules[request.schedule_id]

    async def list_schedules(self, *_: Any, **__: Any) -> api.ListSchedulesResponse:
        page = api.ListSchedulesResponse()
        for id, schedule in self._schedules.items():
            page.schedules.add(schedule_id=id, memo=schedule.held.memo)
        return page


def _admit(schedule: _Schedule, due_ms: int, last: Execution | None) -> None:
    """Applies the overlap policy to a time that has come. `last` is the run that is still open."""
    if last is None or schedule.overlaps("allow"):
        schedule.running = None
    elif schedule.overlaps("skip") or (schedule.overlaps("wait") and schedule.waiting):
        schedule.held.info.overlap_skipped += 1
        return
    elif len(schedule.waiting) >= _WAITING:
        schedule.held.info.buffer_dropped += 1
        return
    elif schedule.overlaps("cancel") and not schedule.canceling:
        schedule.canceling = True
        last.signal(wire.CANCEL_REQUEST.name, [wire.encode(wire.CANCEL_REQUEST.body).payload])
    schedule.waiting.append(due_ms)
