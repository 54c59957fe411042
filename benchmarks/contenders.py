"""The same work in Perdure and in a hand-written workflow: a counter goes up, one step at a time.

A contender is an async context manager that yields `run(steps, ballast)`, which returns the count.
"""

import uuid
from contextlib import asynccontextmanager
from datetime import timedelta

from pydantic import BaseModel
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

import perdure
from benchmarks.relay import between_steps
from perdure import END, START, Strategy

OURS, HAND, PLUGIN = "Perdure", "hand-written workflow", "temporalio-langgraph"
ADAPTED = "Perdure, from_langgraph"
HAND_PLAIN = f"{HAND}, no gzip"


def unique():
    return f"bench-{uuid.uuid4().hex[:12]}"


class Counter(BaseModel):
    goal: int
    count: int = 0
    ballast: str = ""


@asynccontextmanager
async def ours(address, store, *, local=False):
    strategy = Strategy(unique(), Counter, max_steps=100_000, checkpoint_every=10)

    @strategy.node(local=local)
    async def step(state):
        await between_steps(OURS)
        state.count += 1

    strategy.chain(START, step, step)
    strategy.edge(step, END, when=lambda state: state.count >= state.goal)
    client = await perdure.connect(address, store=store)

    async def run(steps, ballast):
        started = await client.start(strategy, Counter(goal=steps, ballast=ballast))
        return (await started.result()).count

    async with perdure.Worker(client, [strategy]):
        yield run


@workflow.defn(sandboxed=False)
class Count:
    @workflow.run
    async def run(self, goal: int) -> int:
        count = 0
        while count < goal:
            count = await workflow.execute_activity(
                "add_one", count, start_to_close_timeout=timedelta(minutes=1)
            )
        return count


@asynccontextmanager
async def hand_written(address, name=HAND, **connecting):
    client, queue = await Client.connect(address, **connecting), unique()

    @activity.defn
    async def add_one(count: int) -> int:
        await between_steps(name)
        return count + 1

    async def run(steps, ballast):
        return await client.execute_workflow(Count.run, steps, id=unique(), task_queue=queue)

    async with Worker(client, task_queue=queue, workflows=[Count], activities=[add_one]):
        yield run
