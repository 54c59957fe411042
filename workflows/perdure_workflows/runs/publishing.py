"""Publishes an event for a key, and lists the events that no run has taken."""

from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from pydantic import BaseModel
from pydantic_core import to_json
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.client import Client

from perdure_protocol import formats, limits, stored_names
from perdure_protocol.decisions import moment
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Duration, Json, deeper_than, seconds
from perdure_protocol.unicode_text import check_text
from perdure_protocol.waitlists import Add, Envelope, Registration, key_text
from perdure_strategies.memory import checked_subject
from perdure_workflows.runs import early_checks, sending
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.known import is_known
from perdure_workflows.runs.outgoing import outgoing
from perdure_workflows.runs.views import Receipt, UntakenEvent
from perdure_workflows.temporal import stored_records
from perdure_workflows.temporal.requests import RunNotFound
from perdure_workflows.temporal.visibility import quoted, search
from perdure_workflows.waitlists import letters, names, registration

if TYPE_CHECKING:
    from perdure_strategies.graph.program import Program

_WAITLISTS_HELD = 100


async def publish(
    connection: Connection,
    strategy: "Program | str",
    message: object,
    *,
    key: object,
    id: str | None,
    keep: Duration,
    by: str | None,
    subject: str | None,
) -> Receipt:
    """Stores the event, and then tells its waitlist. To repeat either does no harm."""
    temporal, now_ms, value = connection.temporal, connection.clock(), _checked_message(message)
    connection.require_format(letters.FORMAT, "An event")
    if not 1 <= seconds(keep) <= limits.LONGEST_KEEP_SECONDS:
        raise InvalidValue("An event is kept for at least a second, and for at most a year.")
    envelope = Envelope(
        format=letters.FORMAT,
        id=_checked_name(sending.new_id() if id is None else id, "An event's id"),
        strategy=strategy if isinstance(strategy, str) else strategy.manifest.name,
        key=key_text(key),
        type=type(message).__name__ if isinstance(message, BaseModel) else None,
        by=None if by is None else _checked_name(by, "The publisher's name"),
        subject=checked_subject(subject),
        at_ms=now_ms,
        until_ms=now_ms + round(seconds(keep) * 1000),
    )
    salt = await _salt_if_it_fits(temporal, strategy, value, envelope.type)
    waitlist = names.waitlist(envelope.strategy, salt, envelope.key)
    event = names.event(salt, envelope.id)
    before = await letters.read(temporal, waitlist, now_ms)
    if until_ms := before.events.get(event) or before.taken.get(event):
        return Receipt(id=envelope.id, duplicate=True, expires_at=moment(until_ms))
    if len(before.events) + len(before.taken) >= limits.EVENTS_PER_KEY:
        raise InvalidValue(
            f"The key {envelope.key!r} has had {limits.EVENTS_PER_KEY} events within the time for "
            "which they are kept. Use narrower keys, or keep events for less time."
        )
    record, kept = names.record(waitlist, event), timedelta(seconds=seconds(keep))
    memo = envelope.to_json()
    new = await stored_records.put(temporal, stored_names.EVENT_TYPE, record, memo, kept, value)
    add = Add(event=event, at_ms=now_ms, until_ms=envelope.until_ms)
    await letters.send(temporal, waitlist, add)
    # A twin of this event may have been taken since the first look, and its record removed.
    if new and event in (await letters.read(temporal, waitlist, now_ms)).taken:
        await stored_records.remove(temporal, WorkflowExecution(workflow_id=record))
    return Receipt(id=envelope.id, duplicate=not new, expires_at=moment(envelope.until_ms))


def _checked_message(message: object) -> Json:
    value = outgoing(message)
    if deeper_than(value, limits.JSON_DEPTH) or len(to_json(value)) > limits.PUBLISHED_BYTES:
        raise InvalidValue(
            f"An event holds at most {limits.PUBLISHED_BYTES // limits.KB} KB, nested at most "
            f"{limits.JSON_DEPTH} deep. Publish a link to the rest."
        )
    return value


def _checked_name(name: object, what: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= limits.ID_CHARS):
        raise InvalidValue(f"{what} is text of 1 to {limits.ID_CHARS} characters.")
    check_text(name, what)
    return name


async def _salt_if_it_fits(
    temporal: Client, strategy: "Program | str", value: Json, sent_as: str | None
) -> str:
    if isinstance(strategy, str):
        found = await registered(temporal, strategy)
        _check_fit(strategy, found.accepts, value)
        return found.salt
    keyed = {name: spec.accepts for name, spec in strategy.manifest.nodes.items() if spec.keyed}
    _check_fit(strategy.manifest.name, list(keyed.values()), value)
    problems = []
    for name in keyed:
        try:
            strategy.take(name, value, sent_as)
        except InvalidValue as error:
            problems.append(str(error))
        else:
            return await registration.salt_of(temporal, strategy.manifest)
    raise InvalidValue(f"The event is {'; and '.join(dict.fromkeys(problems))}.")


def _check_fit(strategy: str, accepts: list[Json], value: Json) -> None:
    if not accepts:
        raise _takes_no_events(strategy)
    early_checks.check_any(value, accepts, "The event")


async def registered(temporal: Client, strategy: str) -> Registration:
    _checked_name(strategy, "A strategy's name")
    if (found := await registration.find(temporal, strategy)) is not None:
        return found
    if await is_known(temporal, strategy):
        raise _takes_no_events(strategy)
    raise InvalidValue(
        f"There is no strategy {strategy!r} here: no worker has ever served it. Check the name, or "
        "start a worker once, or give the strategy itself in place of its name."
    )


def _takes_no_events(strategy: str) -> InvalidValue:
    return InvalidValue(
        f"Strategy {strategy!r} takes no events: none of its receive nodes has a key=. Add one and "
        "deploy it, or send the message to a run by its id."
    )


async def untaken(
    connection: Connection, strategy: str | None, key: object
) -> AsyncIterator[UntakenEvent]:
    """Temporal's list may lag, so each event that is still kept is looked up on its waitlist."""
    temporal, read = connection.temporal, dict[str, letters.Reading]()
    async for record in records(temporal, await prefix_for(temporal, strategy, key)):
        id, event = names.of_record(record.execution.workflow_id)
        if id not in read:
            read = {} if len(read) >= _WAITLISTS_HELD else read
            read[id] = await letters.reading(temporal, id, connection.clock())
        envelope = formats.read(Envelope, record.memo, "An event")
        expired = envelope.until_ms <= connection.clock()
        waitlist, whole = read[id]
        kept = event in waitlist.events or not (whole or event in waitlist.taken)
        holder = next((w.run for w in waitlist.waiters.values() if w.holds == event), None)
        if record.status == "removed" or not (holder or expired or kept):
            continue
        with suppress(RunNotFound):
            yield UntakenEvent(
                id=envelope.id,
                strategy=envelope.strategy,
                key=envelope.key,
                message=await stored_records.body_of(temporal, record),
                by=envelope.by,
                at=moment(envelope.at_ms),
                expires_at=moment(envelope.until_ms),
                status="offered" if holder else "expired" if expired else "kept",
                run=holder,
            )


async def prefix_for(temporal: Client, strategy: str | None, key: object) -> str:
    """What the ids of the records of these events begin with."""
    if strategy is None:
        if key is not None:
            raise InvalidValue("A key belongs to one strategy. Name that too.")
        return names.records_of(None)
    salt = (await registered(temporal, strategy)).salt
    if key is None:
        return names.records_of(strategy)
    return names.record(names.waitlist(strategy, salt, key_text(key)), "")


async def records(temporal: Client, prefix: str) -> AsyncIterator[stored_records.Record]:
    query = (
        f"WorkflowType = '{stored_names.EVENT_TYPE}' AND WorkflowId STARTS_WITH {quoted(prefix)}"
    )
    async for info in search(temporal, query):
        if info.execution.workflow_id.startswith(prefix):  # Some databases ignore case.
            yield await stored_records.listed(temporal, info)
