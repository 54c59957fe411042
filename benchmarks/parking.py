"""A scratch server with many runs that wait for an approval, and no worker."""

import asyncio
import os
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from pydantic import BaseModel

import perdure
from perdure import END, START, Strategy
from perdure_worker.embedded import EmbeddedServer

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
    with tempfile.TemporaryDirectory() as folder:
        try:
            client = await perdure.embedded(folder)
            address = client.temporal.service_client.config.target_host
            environment = {**os.environ, "PERDURE_HOME": folder, "TEMPORAL_ADDRESS": address}
            command = [sys.executable, "-m", "perdure", "worker", __file__]
            worker = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
            memory = []
            try:
                for quarter in range(4):
                    numbers = range(runs * quarter // 4, runs * (quarter + 1) // 4)
                    await park(client, refund, numbers, lambda number: {"order_id": f"A{number}"})
                    held = subprocess.check_output(["ps", "-o", "rss=", "-p", str(worker.pid)])
                    memory.append(int(held) / 1024)
            finally:
                worker.terminate()
                worker.wait()
            while (await client.temporal.count_workflows("PerdureAsking = true")).count < runs:
                await asyncio.sleep(0.1)
            yield environment, memory
        finally:
            EmbeddedServer(Path(folder)).stop()


async def park(client, strategy, numbers, input_of):
    """Starts a run for each number, and waits until each has come to rest."""
    pending = iter(numbers)

    async def one_by_one():
        for number in pending:
            await (await client.start(strategy, input_of(number), id=f"refund-{number}")).wait()

    await asyncio.gather(*(one_by_one() for _ in range(AT_ONCE)))
