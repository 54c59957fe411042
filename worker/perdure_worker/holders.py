"""A waitlist's activities: they make an offer to a run, and answer for a run that cannot."""

from collections.abc import Awaitable, Callable

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from perdure_protocol import formats, wire
from perdure_protocol.outbox import GiveUpPlace, Notice, Offer
from perdure_protocol.waitlists import TURN, Holding, Leave
from perdure_worker import stragglers
from perdure_workflows.runs import erasing, sending
from perdure_workflows.runs.connection import Connection
from perdure_workflows.temporal import stored_records
from perdure_workflows.waitlists import letters, names, workflow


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
    waiter = holding.waiter
    news = Offer(waitlist=holding.waitlist, ticket=holding.ticket, entry=waiter.entry)
    news.event = None if waiter.holds == TURN else waiter.holds
    notice = Notice(format=letters.FORMAT, news=news).to_json()
    while not await sending.signal(connection.temporal, waiter.run, wire.NOTICE, notice):
        if await answer_if_closed(connection, holding):  # Or it has just reopened.
            break


async def answer_if_closed(connection: Connection, holding: Holding) -> bool:
    """Gives up the ticket of a run that has closed or is gone. Returns False if the run is open."""
    waiter = holding.waiter
    answer = Leave(ticket=holding.ticket, entry=waiter.entry)
    found = await erasing.described(connection.temporal, waiter.run)
    if found is not None and found.workflow_execution_info.first_run_id == waiter.chain:
        if erasing.is_open(found):
            return False
        if waiter.holds == TURN:
            answer.busy = stragglers.begun(found, connection.clock())
        else:
            answer.took = await _taken(connection, holding)
    await leave(connection.temporal, holding.waitlist, answer)
    return True


async def leave(temporal: Client, waitlist: str, signal: Leave) -> None:
    await letters.send(temporal, waitlist, signal)
    if signal.took is not None:  # The run's history has the event now.
        await stored_records.remove(temporal, names.record(waitlist, signal.took))


async def _taken(connection: Connection, holding: Holding) -> str | None:
    """The event that the run had taken, though it was closed before it could say so."""
    outbox = (await connection.reader(holding.waiter.run).view()).run.outbox
    unsent = (each for each in (outbox.errands if outbox else ()) if isinstance(each, GiveUpPlace))
    return next((each.took for each in unsent if each.ticket == holding.ticket), None)
