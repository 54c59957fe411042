"""Runs a plain node and, if it is local, the local nodes that follow it, all in one job.

Along the way, the job saves a partial result in a heartbeat, which costs the server much less than
an activity. If the worker is lost, the run uses the last partial result.
"""

import asyncio
from collections import Counter
from dataclasses import replace

from pydantic_core import to_json

from perdure_activities import calls
from perdure_activities.work import Work
from perdure_protocol import jobs, limits
from perdure_protocol.errors import Fail
from perdure_protocol.manifest import leaf, parent
from perdure_protocol.records import Json, digest
from perdure_protocol.results import Report, Result, Stepped
from perdure_protocol.values import StoredValue
from perdure_strategies.graph import nodes


async def run_node(work: Work[nodes.Plain], task: jobs.RunNode) -> Result:
    if isinstance(work.node, nodes.Activity):
        return await calls.run(work, work.node, task.call_end)
    batch = _LocalBatch(work, task)
    await batch.run(work.place.node, work.node)
    while len(batch.ran) < task.room and (node := batch.next_local()) is not None:
        if len(batch.ran) % batch.checkpoint_every == 0 and not await batch.save_partial_result():
            break
        if not await batch.follow(node):
            break
    return batch.result()


class _LocalBatch:
    def __init__(self, work: Work[nodes.Plain], task: jobs.RunNode) -> None:
        self.work = work
        self.checkpoint_every = work.program.graphs[parent(work.place.node)]._checkpoint_every
        self.ran: list[str] = []
        self.passed = Counter(task.passed)
        self.value: Json = None
        self.following = ""

    async def run(self, name: str, node: nodes.Plain) -> None:
        state = self.work.state(self.value)
        await self.work.change(node.function, state)
        await self.work.advance(state)
        value, state = self.work.saved(state, thrifty=True)
        state = self.work.state(value) if state is None else state
        self.following, self.value = self.work.program.choose(name, state) or "", value
        self.ran.append(name)
        self.passed[name] += 1

    def next_local(self) -> nodes.Plain | None:
        node = self.work.program.nodes.get(self.following)
        if not isinstance(node, nodes.Plain) or self.work.ctx._checkpoint is not None:
            return None
        return node if node.local and not (node.metered or node.outer) else None

    async def follow(self, node: nodes.Plain) -> bool:
        """Runs the next node. False if it fails: it is pure, so it can rerun as its own step."""
        work, last = self.work, self.work.ctx
        work.ctx = replace(
            last,
            node=last.node.removesuffix(leaf(self.ran[-1])) + node.name,
            key=digest(work.place.key, len(self.ran)),
            attempt=1,
            visit=self.passed[self.following] + 1,
            error=None,
            last_error=None,
        )
        work.ctx.spend(last._usage)
        work.deadline.reschedule(None)  # That deadline was the first node's.
        work.attempt.expect(node.timeout)
        try:
            with work.world.forgetting_on_error():
                async with asyncio.timeout(node.timeout):
                    await self.run(self.following, node)
        except (Exception, Fail):
            work.ctx = last
            return False
        return True

    async def save_partial_result(self) -> bool:
        """Returns False if the job should end instead: to let the run handle commands, or because
        memories and live output are saved per job, and cannot be saved in part."""
        work = self.work
        overtime = work.usage.seconds >= work.services.local_batch_seconds
        if overtime or len(self.ran) >= limits.LOCAL_BATCH_NODES or work.world.touched:
            return False
        result, changes = self.result(), work.states.pending()
        work.states.discard()
        if len(to_json(changes)) >= limits.STORE_FROM_BYTES:
            return False
        partial = Report(
            format=work.job.format,
            result=result,
            changes=StoredValue(value=changes) if changes else None,
            usage=work.usage,
        )
        await work.attempt.fence(partial)
        return True

    def result(self) -> Stepped:
        return self.work.result(self.value, self.following, also=self.ran[1:])
