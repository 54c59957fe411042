"""Runs the tasks of receive nodes and sleep nodes."""

from datetime import datetime

from pydantic_core import to_json

from perdure_activities.error_text import printable
from perdure_activities.work import Work
from perdure_protocol import jobs, limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.format1_rules import Rule
from perdure_protocol.records import Json, seconds
from perdure_protocol.results import NotTaken, NotYet, Refused, Result, Sleeping
from perdure_store.stored_values import unpack
from perdure_strategies.graph import nodes


async def deliver(work: Work[nodes.Receive], task: jobs.Deliver) -> Result:
    if task.message is None:
        if task.ticket and await work.attempt.peers.is_offered(*task.ticket):
            return NotYet()
        return work.turned_down("expired", f"No message came to '{work.ctx.node}' in time.")
    given = await unpack(task.message, work.attempt.run_id, work.services.blobs)
    try:
        message = work.program.take(work.place.node, given, task.type)
    except InvalidValue as error:
        takers, unsure = _other_takers(work, given, task.type)
        if takers or unsure:
            return NotTaken(takers=takers + unsure)
        return Refused(reason=printable(f"The message is {error}."))
    except Exception:  # A validator may raise anything at a message of another type.
        if takers := _other_takers(work, given, task.type)[0]:
            return NotTaken(takers=takers)
        raise
    state = work.state()
    await work.change(work.node.function, state, message)
    return work.finished(state)


def _other_takers(
    work: Work[nodes.Receive], message: Json, sent_as: str | None
) -> tuple[list[str], list[str]]:
    """The other nodes that take the message, and those whose validators broke on it."""
    takers: list[str] = []
    unsure: list[str] = []
    for name in work.program.receivers:
        if name != work.place.node and Rule.MESSAGES_WAIT_FOR_TAKERS.applies(work.job):
            try:
                work.program.take(name, message, sent_as)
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
