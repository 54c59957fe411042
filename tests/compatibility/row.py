"""Nine visits to a local node. As a program, a worker that is killed in one of them."""

import asyncio
import math
import os
import signal
import sys

from pydantic import BaseModel
from temporalio.client import Client

import perdure
from perdure import END, START, Strategy
from perdure_protocol import limits


class Ticks(BaseModel):
    visits: list[int] = []
    ballast: str = ""


def row(fatal_visit=None):
    strategy = Strategy("row", Ticks, checkpoint_every=3)

    @strategy.node(local=True)
    def tick(state, ctx):
        if ctx.visit == fatal_visit:
            os.kill(os.getpid(), signal.SIGKILL)
        state.visits.append(ctx.visit)
        if ctx.visit == 4:  # The first checkpoint holds a whole state, and the second a patch.
            state.ballast = "x" * limits.INLINE_STATE_BYTES

    strategy.chain(START, tick, tick)
    strategy.edge(tick, END, when=lambda state: len(state.visits) == 9)
    return strategy


async def serve(address, fatal_visit):
    limits.LOCAL_BATCH_SECONDS = math.inf  # However slow the machine, a checkpoint ends no job.
    client = perdure.Client(await Client.connect(address, identity="recorder"))
    async with perdure.Worker(client, [row(fatal_visit)]):
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], int(sys.argv[2])))
