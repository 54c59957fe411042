"""A waitlist's activities: they make an offer to a run, and answer for a run that cannot."""

from collections.abc import Awaitable, Callable

from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from perdure_protocol import formats, wire
from perdure_protocol.outbox import GiveUpPlace, Notice, Offer
from perdure_protocol.waitlists import TURN, Drop, Envelope, Holding, Leave, Published
from perdure_worker import stragglers
from perdure_workflows.runs import erasing, listing, sending
from perdure_workflows.runs.connection import Connection
from perdure_workflows.temporal import stored_records
from perdure_workflows.temporal.requests import RunNotFound
from perdure_workflows.waitlists import letters, names, workflow

_NS_PER_MS = 1_000_000


def activities(connection: Callable[[], Connection]) -> list[Callable[..., Awaitable[None]]]:
    def read(argument: RawValue) -> Holding:
        return formats.read(Holding, wire.decode(argument.payload), "The waitlist")

    @activity.defn(name=workflow.OFFER)
    async def offering(argument: RawValue) -> None:
        await offer(connection(), read(argument))

    @activity.defn(name=workflow.WATCH)
    async def watching(argument: RawValue) -> None:
        if not await answer_if_closed(connection(), read(argument)):
            raise ApplicationError("Its run is open.", category=ApplicationErrorCategory.BENIGN)

    return [offering, watching]


async def offer(connection: Connection, holding: Holding) -> None:
    temporal, held = connection.temporal, holding.waiter.holds
    news = Offer(waitlist=holding.waitlist, ticket=holding.ticket)
    if held and held != TURN:
        try:
            news.event = await _event(connection, holding.waitlist, held)
        except RunNotFound:  # It was erased.
            return await letters.send(temporal, holding.waitlist, Drop(event=held))
    notice = Notice(format=letters.FORMAT, news=news).to_json()
    if not await sending.signal(temporal, holding.waiter.run, wire.NOTICE, notice):
        await answer_if_closed(connection, holding, reached=False)
    return None


async def _event(connection: Connection, waitlist: str, name: str) -> Published:
    record = await stored_records.get(connection.temporal, names.record(waitlist, name))
    if record is None or record.status == "removed":
        raise RunNotFound
    envelope = formats.read(Envelope, record.memo, "An event")
    message = await stored_records.body_of(connection.temporal, record)
    return Published(name=name, id=envelope.id, message=message, type=envelope.type, by=envelope.by)


async def answer_if_closed(
    connection: Connection, holding: Holding, *, reached: bool = True
) -> bool:
    """Gives up the ticket of a run that Temporal has closed. Returns False if the run is open."""
    temporal, waiter = connection.temporal, holding.waiter
    leave = Leave(ticket=holding.ticket, offer=waiter.offer)
    found = await erasing.described(temporal, waiter.run)
    if found is not None:
        started_ms = await listing.started_ms(temporal, found.workflow_execution_info)
        found = (
            found if (started_ms - 1) * _NS_PER_MS <= waiter.started_ns else None
        )  # Another run.
    if found is not None and erasing.is_open(found):
        return False
    if waiter.holds == TURN:
        leave.busy = stragglers.begun(found, connection.clock()) if found else {}
    elif found is None:  # Nobody can tell if it took the event, and none may be taken twice.
        leave.took = waiter.holds if reached or waiter.offer > 1 else None
    else:
        leave.took = await _taken(connection, holding)
    await letters.send(temporal, holding.waitlist, leave)
    if leave.took is not None:
        record = names.record(holding.waitlist, leave.took)
        await stored_records.remove(temporal, WorkflowExecution(workflow_id=record))
    return True


async def _taken(connection: Connection, holding: Holding) -> str | None:
    """The event that the run had taken, though it was closed before it could say so."""
    outbox = (await connection.reader(holding.waiter.run).view()).run.outbox
    unsent = (each for each in (outbox.errands if outbox else ()) if isinstance(each, GiveUpPlace))
    return next((each.took for each in unsent if each.ticket == holding.ticket), None)
