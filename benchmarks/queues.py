"""How closely two workers together keep to a queue's rate: `python -m benchmarks.queues`.

Each step notes its time in a file. The queue has a backlog throughout. The rate is taken from after
the first seconds, in which Temporal lets a burst through, until the backlog runs low.
"""

import argparse
import asyncio
import os
import sys
import time
from bisect import bisect_left
from collections import Counter
from pathlib import Path

from pydantic import BaseModel

import perdure
from benchmarks.scratch import scratch_server, stock_server, worker_process
from perdure import END, START, Queue, Strategy

TOLERANCE = 0.1
BURST_SECONDS = 3
BACKLOG_SECONDS = 10


class Load(BaseModel):
    items: int = 0


item = Strategy("item", Load)


@item.node(queue=Queue("limited", per_second=float(os.environ.get("RATE", 1))))
async def request(state: Load) -> None:
    with open(os.environ["TIMES"], "a") as file:
        print(time.time(), os.getpid(), file=file)


item.chain(START, request, END)
load = Strategy("load", Load)
each = load.map("each", item, over=lambda state: [Load()] * state.items, concurrency=100)
load.chain(START, each, END)


def noted(file):
    lines = [line.split() for line in file.read_text().splitlines()] if file.exists() else []
    return sorted((float(at), worker) for at, worker in lines)


async def measure(name, server, rate, seconds):
    file = Path(server.folder) / "times"
    environment = server.remote_environment(RATE=str(rate), TIMES=str(file))
    client = await perdure.connect(server.address, store=server.store_url)
    steps = round(rate * (BURST_SECONDS + seconds + BACKLOG_SECONDS))
    async with worker_process(__file__, environment), worker_process(__file__, environment):
        # In several runs, so that the queue does not drain while one continues as new.
        runs = [await client.start("load", {"items": -(-steps // 4)}) for _ in range(4)]
        await asyncio.gather(*(run.result() for run in runs))
    times = [at for at, _ in noted(file)]
    begin = times[0] + BURST_SECONDS
    measured = (bisect_left(times, begin + seconds) - bisect_left(times, begin)) / seconds
    busiest = max(bisect_left(times, at + 1) - index for index, at in enumerate(times))
    shares = " and ".join(map(str, Counter(worker for _, worker in noted(file)).values()))
    print(
        f"{name}, {rate:g} a second: {measured:.2f} ({measured / rate - 1:+.1%}) over {seconds} s. "
        f"Busiest second: {busiest}. The workers did {shares} steps."
    )
    return abs(measured / rate - 1) <= TOLERANCE


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[2, 10])
    parser.add_argument("--seconds", type=int, default=30)
    options, met = parser.parse_args(), []
    for name, serving in {"Embedded": scratch_server, "Stock": stock_server}.items():
        for rate in options.rates:
            async with serving() as server:
                met.append(await measure(name, server, rate, options.seconds))
    sys.exit(0 if all(met) else f"A rate was missed by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    asyncio.run(main())
