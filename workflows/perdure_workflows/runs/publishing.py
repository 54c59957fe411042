"""Publishes an event for a key, and lists the events that no run has taken."""

from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from pydantic import BaseModel
from pydantic_core import to_json
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.client import Client

from perdure_protocol import formats, limits, schema_checks, stored_names
from perdure_protocol.decisions import moment
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Duration, Json, deeper_than, seconds
from perdure_protocol.unicode_text import check_text
from perdure_protocol.waitlists import Add, Envelope, Registration, key_text
from perdure_strategies.memory import checked_subject
from perdure_strategies.migration.schemas import Part
from perdure_workflows.runs import sending
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.known import is_known
from perdure_workflows.runs.outgoing import outgoing
from perdure_workflows.runs.views import Receipt, UntakenEvent
from perdure_workflows.temporal import stored_records
from perdure_workflows.temporal.requests import RunNotFound
from perdure_workflows.temporal.visibility import quoted, search
from perdure_workflows.waitlists import letters, names, registration, rules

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
    temporal, value = connection.temporal, _checked_message(message)
    connection.require_format(letters.FORMAT, "An event")
    if not (isinstance(keep, int | Duration) and 1 <= seconds(keep) <= limits.LONGEST_KEEP_SECONDS):
        raise InvalidValue(
            "keep is seconds or a timedelta, of at least a second and at most a year."
        )
    envelope = Envelope(
        format=letters.FORMAT,
        id=_checked_name(sending.new_id() if id is None else id, "An event's id"),
        strategy=strategy if isinstance(strategy, str) else strategy.manifest.name,
        key=key_text(key),
        by=None if by is None else _checked_name(by, "The publisher's name"),
        subject=checked_subject(subject),
        keep_ms=round(seconds(keep) * 1000),
    )
    salt, envelope.type = await _if_it_fits(temporal, strategy, message, value)
    waitlist = names.waitlist(envelope.strategy, salt, envelope.key)
    event = names.event(salt, envelope.id)
    before, _ = await letters.read(temporal, waitlist, connection.clock())
    if (until_ms := rules.known_until(before, event) or 0) > connection.clock():
        return Receipt(id=envelope.id, duplicate=True, expires_at=moment(until_ms))
    if len(before.events) + len(before.taken) >= limits.EVENTS_PER_KEY:
        raise InvalidValue(
            f"The key {envelope.key!r} has had {limits.EVENTS_PER_KEY} events within the time for "
            "which they are kept. Use narrower keys, or keep events for less time."
        )
    record, kept = names.record(waitlist, event), timedelta(seconds=seconds(keep))
    memo = envelope.to_json()
    new = await stored_records.put(temporal, stored_names.EVENT_TYPE, record, memo, kept, value)
    stored = await stored_records.get(temporal, record)
    until_ms = _until_ms(stored) if stored else connection.clock()  # Or a twin was just taken.
    await letters.send(temporal, waitlist, Add(event=event, until_ms=until_ms))
    # A twin of this event may have been taken since the first look, and its record removed.
    if new and event in (await letters.read(temporal, waitlist, connection.clock())).waitlist.taken:
        await stored_records.remove(temporal, record)
    return Receipt(id=envelope.id, duplicate=not new, expires_at=moment(until_ms))


def _until_ms(record: stored_records.StoredRecord) -> int:
    """By Temporal's clock, since a publisher's may be wrong."""
    return record.at_ms + formats.read(Envelope, record.memo, "An event").keep_ms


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


async def _if_it_fits(
    temporal: Client, strategy: "Program | str", message: object, value: Json
) -> tuple[str, str | None]:
    """The strategy's salt, and the name of the event's class if it is an instance."""
    if isinstance(strategy, str):
        found = await registered(temporal, strategy)
        return found.salt, _class_that_fits(strategy, found.accepts, message, value)
    accepts = [strategy.manifest.nodes[name].accepts for name in strategy.keyed]
    sent_as, problems = _class_that_fits(strategy.manifest.name, accepts, message, value), []
    for name in strategy.keyed:
        try:
            strategy.receivers[name].take(value, sent_as)
        except InvalidValue as error:
            problems.append(str(error))
        else:
            return await registration.salt_of(temporal, strategy.manifest), sent_as
    raise InvalidValue(f"The event is {'; and '.join(dict.fromkeys(problems))}.")


def _class_that_fits(
    strategy: str, accepts: list[Json], message: object, value: Json
) -> str | None:
    """An instance counts by its class, or a `PaymentFailed` could be taken for a `Paid`."""
    if not accepts:
        raise _takes_no_events(strategy)
    sent_as = None
    if isinstance(message, BaseModel):
        declared = [name for schema in accepts for name in Part(schema).names if name]
        own = [cls.__name__ for cls in type(message).__mro__]
        if (sent_as := next((name for name in own if name in declared), None)) is None:
            raise InvalidValue(
                f"The event is a {own[0]}, and {strategy!r} takes only "
                f"{', '.join(dict.fromkeys(declared))}. To go by its fields alone, publish a dict."
            )
    schema_checks.check_any(value, accepts, "The event")
    return sent_as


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
    async for info in records(temporal, await prefix_for(temporal, strategy, key)):
        record = await stored_records.listed(temporal, info)
        id, event = names.of_record(record.execution.workflow_id)
        if id not in read:
            read = {} if len(read) >= _WAITLISTS_HELD else read
            read[id] = await letters.read(temporal, id, connection.clock())
        envelope = formats.read(Envelope, record.memo, "An event")
        expired = _until_ms(record) <= connection.clock()
        waitlist, complete = read[id]
        kept = event in waitlist.events or not (complete or event in waitlist.taken)
        holder = next((w.run for w in waitlist.waiters.values() if w.holds == event), None)
        if record.status == "removed" or not (holder or expired or kept):
            continue
        with suppress(RunNotFound):
            yield UntakenEvent(
                id=envelope.id,
                strategy=envelope.strategy,
                key=envelope.key,
                message=await stored_records.body_of(temporal, record),
                type=envelope.type,
                by=envelope.by,
                at=moment(record.at_ms),
                expires_at=moment(_until_ms(record)),
                status="offered"
                if holder
                else "expired"
                if expired and event not in waitlist.events
                else "kept",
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


async def records(temporal: Client, prefix: str) -> AsyncIterator[WorkflowExecutionInfo]:
    query = (
        f"WorkflowType = '{stored_names.EVENT_TYPE}' AND WorkflowId STARTS_WITH {quoted(prefix)}"
    )
    async for info in search(temporal, query):
        if info.execution.workflow_id.startswith(prefix):  # Some databases ignore case.
            yield info
