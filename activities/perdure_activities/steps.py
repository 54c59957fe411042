"""The tasks of plain nodes, receives and sleeps."""

import asyncio
from dataclasses import replace
from datetime import datetime

from pydantic_core import to_json

from perdure_activities.states import unpack
from perdure_activities.work import Work
from perdure_strategies import jobs, limits, nodes
from perdure_strategies.answers import Answer, Dozing, Refused
from perdure_strategies.errors import Fail, InvalidValue
from perdure_strategies.manifest import leaf, parent
from perdure_strategies.records import digest, seconds
from perdure_strategies.state import StateModel


async def act(work: Work[nodes.Plain], task: jobs.Act) -> Answer:
    """Runs a node, and then the local nodes that follow a local one, under one checkpoint."""
    name, state = work.place.node, work.state()
    await work.change(work.node.function, state)
    value, state = work.model.save(state)
    following = work.program.choose(name, state) or ""
    ran, most = [name], min(task.room, work.program.graphs[parent(name)]._checkpoint_every)
    while len(ran) < most and work.ctx._checkpoint is None:
        node = work.program.nodes.get(following)
        if not (isinstance(node, nodes.Plain) and node.local) or node.metered or node.outer:
            break
        first, usage = work.ctx, work.ctx._usage
        work.ctx = replace(
            first,
            node=first.node.removesuffix(leaf(ran[-1])) + node.name,
            key=digest(work.place.key, len(ran)),
            attempt=1,
            visit=task.passed.get(following, 0) + ran.count(following) + 1,
            error=None,
            last_error=None,
        )
        work.ctx.spend(usage)
        try:
            async with asyncio.timeout(node.timeout):
                await work.change(node.function, state)
            saved, state = work.model.save(state)
            after = work.program.choose(following, state) or ""
        except (Exception, Fail):  # It is pure, so it can fail again as a step of its own.
            work.ctx = first
            break
        ran.append(following)
        value, following = saved, after
    return work.answer(value, following, also=ran[1:])


async def deliver(work: Work[nodes.Receive], task: jobs.Deliver) -> Answer:
    if task.message is None:
        return work.turned_down("expired", f"No message came to '{work.ctx.node}' in time.")
    given = await unpack(task.message, work.attempt.run_id, work.services.vault)
    model = StateModel(work.node.message)
    try:
        model.accept(given)
    except InvalidValue as error:
        return Refused(reason=f"The message is not a valid {model.cls.__name__}: {error}.")
    state = work.state()
    await work.change(work.node.function, state, model.load(given))
    return work.finished(state)


async def doze(work: Work[nodes.Sleep], task: jobs.Doze) -> Answer:
    duration = work.node.duration
    length = duration(work.state()) if callable(duration) else duration
    if isinstance(length, datetime):
        if length.tzinfo is None:
            raise InvalidValue(f"the time {to_json(length).decode()} needs a time zone")
        length = length.timestamp() - work.job.now_ms / 1000
    if not seconds(length) <= limits.WAIT_SECONDS:
        raise InvalidValue("a sleep lasts at most a hundred years")
    return Dozing(until_ms=work.job.now_ms + round(max(0, seconds(length)) * 1000))


async def wake(work: Work[nodes.Sleep], task: jobs.Wake) -> Answer:
    return work.finished(work.state())
