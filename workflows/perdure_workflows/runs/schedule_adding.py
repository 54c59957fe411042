"""Adds a schedule, or finds that it is there already, or replaces it.

Temporal starts each run with the arguments that the schedule holds, under the schedule's id plus
the time. So nothing in them may belong to one run, as a value in the store does.
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from pydantic_core import to_json
from temporalio.api.common.v1 import Priority
from temporalio.api.schedule.v1 import Schedule, ScheduleSpec
from temporalio.api.workflow.v1 import NewWorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client
from temporalio.service import RPCStatusCode

from perdure_protocol import limits, stored_names, wire
from perdure_protocol.errors import InvalidValue, Unavailable
from perdure_protocol.events import Opening, Started
from perdure_protocol.jobs import Bind
from perdure_protocol.records import Json, digest
from perdure_protocol.usage import Budget
from perdure_protocol.values import StoredValue
from perdure_workflows.runs import schedules, sending, starting
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.known import is_known
from perdure_workflows.runs.schedules import POLICIES, Found, Overlap
from perdure_workflows.temporal.payloads import decoded
from perdure_workflows.temporal.priority import priority_for

if TYPE_CHECKING:
    from perdure_strategies.graph.program import Program


_TRIES = 5


@dataclass(frozen=True)
class Order:
    """A schedule as its caller gave it, but for the strategy and the input."""

    id: str
    spec: ScheduleSpec
    overlap: Overlap
    budget: Budget | None
    priority: int | None
    fairness_key: str | None
    replace: bool


async def add(
    connection: Connection,
    strategy: "Program | str",
    given: BaseModel | Mapping[str, Any],
    order: Order,
) -> Found:
    temporal, input = connection.temporal, _checked(strategy, given, order)
    priority = priority_for(order.priority, order.fairness_key, connection.keys)
    found = await schedules.find(temporal, order.id)
    if input.program is None and not (found and found.strategy == input.strategy):
        await _require_known(temporal, input.strategy)
    opening = await starting.opening_for(connection, input, budget=order.budget)
    # Of the input as it was written, since a default that validation adds may differ each time.
    opening.origin, opening.written = input.written or opening.origin, None
    wanted = await _schedule(temporal, order, input.strategy, input.value, opening, priority)
    await _require_readable(temporal, order.id, wanted)
    # Temporal drops an update without a word if another change came first. So look, until it holds.
    sent = None
    for _ in range(_TRIES):
        if found is None:
            await _create(temporal, order.id, sent := wanted)
        elif sent is not None and _is(found, sent):
            return found
        else:
            sent = wanted
            if not order.replace:
                value, kept = await _require_same(connection, found, order, input, opening)
                sent = await _schedule(temporal, order, input.strategy, value, kept, priority)
            if _is(found, sent):
                return found
            await _update(temporal, found, sent)
        found = await schedules.find(temporal, order.id)
    raise Unavailable(f"Schedule {order.id} keeps being changed by someone else. Try again.")


def _checked(
    strategy: "Program | str", given: BaseModel | Mapping[str, Any], order: Order
) -> starting.Input:
    if order.overlap not in list(POLICIES):
        raise InvalidValue(f"A schedule's overlap is one of {', '.join(POLICIES)}.")
    input = starting.checked_input(strategy, given)
    if len(to_json(input.value)) > limits.SCHEDULE_INPUT_BYTES:
        raise InvalidValue(
            f"A schedule's input holds at most {limits.SCHEDULE_INPUT_BYTES // limits.KB} KB. "
            "Have the strategy's first node load the rest."
        )
    return input


async def _require_known(temporal: Client, strategy: str) -> None:
    if not await is_known(temporal, strategy):
        raise InvalidValue(
            f"No worker serves a strategy '{strategy[: limits.NAME_CHARS]}', and Temporal lists "
            "no run of it. Check the name, start a worker, or give the TARGET in its place: "
            "file.py or module:name, or in Python the Strategy."
        )


async def _schedule(
    temporal: Client,
    order: Order,
    strategy: str,
    value: Json,
    opening: Opening,
    priority: Priority | None,
) -> Schedule:
    start = await sending.start_request(temporal, strategy, order.id, value, opening)
    made = Schedule(spec=order.spec)
    made.policies.overlap_policy = POLICIES[order.overlap]
    made.action.start_workflow.CopyFrom(
        NewWorkflowExecutionInfo(
            workflow_id=order.id,
            workflow_type=start.workflow_type,
            task_queue=start.task_queue,
            input=start.input,
            memo=start.memo,
            priority=priority,
        )
    )
    return made


async def _require_readable(temporal: Client, id: str, schedule: Schedule) -> None:
    """A user's codec may tie a payload to its workflow's id, which is another for each run."""
    payloads = schedule.action.start_workflow.input.payloads
    try:
        await decoded(temporal, f"{id}-2000-01-01T00:00:00Z", payloads)
    except Unavailable as error:
        raise InvalidValue(
            f"Schedule {id} was not added, since its runs could not read their input. Each has "
            "an id of its own, and this client's codec does not decode a payload under another "
            "workflow's id. Have the codec go by the namespace instead."
        ) from error


def _is(found: Found, schedule: Schedule) -> bool:
    held, action = found.described.schedule, schedule.action.start_workflow
    return (
        held.spec == schedule.spec
        and held.policies.overlap_policy == schedule.policies.overlap_policy
        and found.strategy == action.task_queue.name
        and found.action.input == action.input
        and found.action.priority == action.priority
    )


async def _require_same(
    connection: Connection, found: Found, order: Order, input: starting.Input, opening: Opening
) -> tuple[Json, Opening]:
    """The input and opening to keep. They are written again, in today's version, format and key."""
    held, was = found.described.schedule, await found.started(connection.temporal)
    kept = await _same_input(was, input, opening) if found.strategy == input.strategy else None
    keys = connection.keys
    # A key may have been added since, or encryption turned on.
    rings = [(None, None), *((keys, key_id) for key_id in (keys.ids if keys else ()))]
    priorities = [priority_for(order.priority, order.fairness_key, *ring) for ring in rings]
    same = {
        "strategy": found.strategy == input.strategy,
        "times": _times(held.spec) == _times(order.spec),
        "overlap": held.policies.overlap_policy == POLICIES[order.overlap],
        "budget": was.opening.budget == opening.budget,
        "priority or fairness key": found.action.priority in (p or Priority() for p in priorities),
        "input": kept is not None or found.strategy != input.strategy,
    }
    if kept is None or not all(same.values()):
        differing = ", ".join(what for what, equal in same.items() if not equal)
        raise InvalidValue(
            f"There already is a schedule {order.id}, which differs in its {differing}. Choose "
            "another id, or add --replace (in Python, replace=True)."
        )
    return kept


def _times(spec: ScheduleSpec) -> ScheduleSpec:
    """Without the cron line's own spelling."""
    bare = ScheduleSpec()
    bare.CopyFrom(spec)
    for calendar in bare.structured_calendar:
        calendar.comment = ""
    return bare


async def _same_input(
    was: Started, input: starting.Input, opening: Opening
) -> tuple[Json, Opening] | None:
    """None unless a run would begin in the same state with the old input as with the new."""
    from perdure_activities.migrating import first_state
    from perdure_strategies.migration.chain import Unmovable

    same_words = was.opening.origin == opening.origin
    if same_words and opening.versions in (None, was.opening.versions):
        final = opening.format > 1 and (was.opening.final or opening.final)
        return was.input, was.opening.model_copy(update={"format": opening.format, "final": final})
    if input.program is None:
        return None
    if same_words and was.opening.versions is None:
        return input.value, opening
    try:
        state = await first_state(input.program, bind_of(was), was.input, limits.MIGRATION_SECONDS)
    except (Unmovable, InvalidValue):
        return None
    return (input.value, opening) if digest(state) == digest(input.value) else None


def bind_of(started: Started) -> Bind:
    opening = started.opening
    return Bind(
        input=StoredValue(value=started.input), versions=opening.versions, final=opening.final
    )


async def _create(temporal: Client, id: str, schedule: Schedule) -> None:
    request = api.CreateScheduleRequest(
        namespace=temporal.namespace,
        schedule_id=id,
        schedule=schedule,
        identity=temporal.identity,
        request_id=str(uuid.uuid4()),
    )
    request.memo.fields[stored_names.SCHEDULE_MEMO].CopyFrom(wire.encode(True).payload)
    call = temporal.workflow_service.create_schedule(request, retry=True)
    await schedules.answer(call, RPCStatusCode.ALREADY_EXISTS)


async def _update(temporal: Client, found: Found, schedule: Schedule) -> None:
    request = api.UpdateScheduleRequest(
        namespace=temporal.namespace,
        schedule_id=found.id,
        schedule=schedule,
        conflict_token=found.described.conflict_token,
        identity=temporal.identity,
        request_id=str(uuid.uuid4()),
    )
    request.schedule.state.CopyFrom(found.described.schedule.state)  # A paused one stays paused.
    call = temporal.workflow_service.update_schedule(request, retry=True)
    await schedules.answer(call, RPCStatusCode.NOT_FOUND, RPCStatusCode.FAILED_PRECONDITION)
