"""A scratch server with many runs that wait for an approval, and no worker."""

import asyncio
import subprocess
from contextlib import asynccontextmanager

from pydantic import BaseModel

import perdure
from benchmarks.scratch import scratch_server, worker_process
from perdure import END, START, Strategy

AT_ONCE = 20


class Refund(BaseModel):
    order_id: str
    amount_cents: int = 0


refund = Strategy("refund", Refund)


@refund.node
async def lookup(state: Refund) -> None:
    state.amount_cents = 4_200


review = refund.approval("review", question="Refund this order?", show=["order_id", "amount_cents"])


@refund.effect(idempotent=True)
async def pay(state: Refund) -> None:
    pass


refund.chain(START, lookup, review, pay, END)


@asynccontextmanager
async def parked(runs):
    """Gives the environment in which the `perdure` command finds that many parked refunds, and the
    megabytes that their worker held after each quarter of them."""
    async with scratch_server() as server:
        client = await perdure.embedded(server.folder)
        environment = server.environment(PERDURE_HOME=str(server.folder))
        memory = []
        async with worker_process(__file__, environment) as worker:
            for quarter in range(4):
                numbers = range(runs * quarter // 4, runs * (quarter + 1) // 4)
                await park(client, refund, numbers, lambda number: {"order_id": f"A{number}"})
                held = subprocess.check_output(["ps", "-o", "rss=", "-p", str(worker.pid)])
                memory.append(int(held) / 1024)
            worker.terminate()  # In good order, so that it holds no task.
            await worker.wait()
        while (await client.temporal.count_workflows("PerdureAsking = true")).count < runs:
            await asyncio.sleep(0.1)
        yield environment, memory


async def park(client, strategy, numbers, input_of):
    """Starts a run for each number, and waits until each has come to rest."""
    pending = iter(numbers)

    async def one_by_one():
        for number in pending:
            await (await client.start(strategy, input_of(number), id=f"refund-{number}")).wait()

    await asyncio.gather(*(one_by_one() for _ in range(AT_ONCE)))
