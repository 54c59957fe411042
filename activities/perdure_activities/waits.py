"""Runs the tasks of receive nodes and sleep nodes."""

from datetime import datetime

from pydantic_core import to_json

from perdure_activities.work import Work
from perdure_protocol import jobs, limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import seconds
from perdure_protocol.results import Refused, Result, Sleeping
from perdure_store.stored_values import unpack
from perdure_strategies.graph import nodes
from perdure_strategies.state.model import StateModel


async def deliver(work: Work[nodes.Receive], task: jobs.Deliver) -> Result:
    if task.message is None:
        return work.turned_down("expired", f"No message came to '{work.ctx.node}' in time.")
    given = await unpack(task.message, work.attempt.run_id, work.services.blobs)
    model = StateModel(work.node.message)
    try:
        model.accept(given)
    except InvalidValue as error:
        return Refused(reason=f"The message is not a valid {model.cls.__name__}: {error}.")
    state = work.state()
    await work.change(work.node.function, state, model.load(given))
    return work.finished(state)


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
