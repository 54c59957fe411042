"""Runs the tasks of receive nodes and sleep nodes."""

from collections.abc import Callable, Iterable
from datetime import datetime

from pydantic import BaseModel
from pydantic_core import to_json

from perdure_activities.error_text import printable
from perdure_activities.work import Work
from perdure_protocol import jobs, limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.format1_rules import Rule
from perdure_protocol.records import seconds
from perdure_protocol.results import NotTaken, NotYet, Refused, Result, Sleeping
from perdure_store.stored_values import unpack
from perdure_strategies.graph import nodes

Take = Callable[[str], BaseModel]
"""Gives a message as the receive node of that name gets it. Raises InvalidValue."""


async def deliver(work: Work[nodes.Receive], task: jobs.Deliver) -> Result:
    program = work.program
    if task.event is not None:
        return await _deliver_event(work, *task.event)
    if task.message is None:
        if task.ticket and await work.attempt.peers.is_offered(*task.ticket):
            return NotYet()
        return work.turned_down("expired", f"No message came to '{work.ctx.node}' in time.")
    given = await unpack(task.message, work.attempt.run_id, work.services.blobs)
    others = program.receivers if Rule.MESSAGES_WAIT_FOR_TAKERS.applies(work.job) else ()
    return await _offer(
        work, lambda at: program.take(at, given, task.type), others, "The message is"
    )


async def _deliver_event(work: Work[nodes.Receive], waitlist: str, name: str) -> Result:
    program, node = work.program, work.ctx.node
    if (event := await work.attempt.peers.event(waitlist, name)) is None:
        return Refused(reason=f"An event for '{node}' was erased or expired before it was read.")
    work.event, refusal = event, f"Event {event.id!r} was not taken at '{node}'. It is"

    def take(at: str) -> BaseModel:
        return program.receivers[at].take(event.message, event.type)

    return await _offer(work, take, program.keyed, refusal)


async def _offer(
    work: Work[nodes.Receive], take: Take, others: Iterable[str], refusal: str
) -> Result:
    others = [name for name in others if name != work.place.node]
    try:
        message = take(work.place.node)
    except InvalidValue as error:
        takers, unsure = _takers(take, others)
        if takers or unsure:
            return NotTaken(takers=takers + unsure)
        return Refused(reason=printable(f"{refusal} {error}."))
    except Exception:  # A validator may raise anything at a message of another type.
        if takers := _takers(take, others)[0]:
            return NotTaken(takers=takers)
        raise
    state = work.state()
    await work.change(work.node.function, state, message)
    return work.finished(state)


def _takers(take: Take, names: list[str]) -> tuple[list[str], list[str]]:
    """The nodes that take the message, and those whose validators broke on it."""
    takers: list[str] = []
    unsure: list[str] = []
    for name in names:
        try:
            take(name)
        except InvalidValue:
            continue
        except Exception:
            unsure.append(name)
        else:
            takers.append(name)
    return takers, unsure


async def start_sleep(work: Work[nodes.Sleep], task: jobs.StartSleep) -> Result:
    duration = work.node.duration
    length = duration(work.state()) if callable(duration) else duration
    if isinstance(length, datetime):
        if length.tzinfo is None:
            raise InvalidValue(f"the time {to_json(length).decode()} needs a time zone")
        length = length.timestamp() - work.job.now_ms / 1000
    if not seconds(length) <= limits.WAIT_SECONDS:
        raise InvalidValue("a sleep lasts at most a hundred years")
    return Sleeping(until_ms=work.job.now_ms + round(max(0, seconds(length)) * 1000))


async def end_sleep(work: Work[nodes.Sleep], task: jobs.EndSleep) -> Result:
    return work.finished(work.state())
