"""How long a run stands still after SIGKILL: `python -m benchmarks.recovery`.

A second worker is up, as in a fleet. The figure is the time from the kill to the start of the step
after the one that was running, with default settings. Kills fall at random moments: during a
node, and anywhere in a quick run of steps, which finds the worst point.
"""

import argparse
import asyncio
import os
import random
import signal
import statistics
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

from pydantic import BaseModel

import perdure
from benchmarks.scratch import scratch_server, worker_process
from perdure import END, START, Strategy

TARGET_SECONDS = 5


class Trial(BaseModel):
    diary: str
    hang: bool
    count: int = 0


recovering = Strategy("recovering", Trial, max_steps=1_000_000)


@recovering.node
async def step(state: Trial) -> None:
    first = state.count == 0 and not os.path.exists(state.diary)
    with open(state.diary, "a") as diary:
        diary.write(f"{state.count} {os.getpid()} {time.time()}\n")
    if first and state.hang:
        await asyncio.Event().wait()
    state.count += 1


recovering.chain(START, step, step)
recovering.edge(step, END, when=lambda state: os.path.exists(f"{state.diary}.stop"))


async def entries(diary, wanted):
    """Waits for the diary to hold some entries for which `wanted` is true."""
    while True:
        lines = diary.read_text().splitlines() if diary.exists() else []
        found = [(int(n), int(pid), float(at)) for n, pid, at in map(str.split, lines)]
        if found := [entry for entry in found if wanted(*entry)]:
            return found
        await asyncio.sleep(0.02)


async def trial(client, diary, workers, dice, *, hang):
    run = await client.start(recovering, Trial(diary=str(diary), hang=hang))
    await entries(diary, lambda *_: True)
    await asyncio.sleep(dice.uniform(0.2, 1.5))
    victim = workers.pop((await entries(diary, lambda *_: True))[-1][1])
    victim.send_signal(signal.SIGKILL)
    killed = time.time()
    await victim.wait()
    last = (await entries(diary, lambda n, pid, at: pid == victim.pid))[-1][0]
    resumed = (await entries(diary, lambda n, pid, at: n > last))[0][2]
    Path(f"{diary}.stop").touch()
    await run.result()
    return resumed - killed


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=8, help="of each kind")
    kills, dice, workers = parser.parse_args().kills, random.Random(1), {}
    times = {"during a node": [], "anywhere": []}
    async with scratch_server() as server, AsyncExitStack() as fleet:
        client = await perdure.embedded(server.folder)
        environment = server.environment(PERDURE_HOME=str(server.folder))
        for kind, found in times.items():
            for number in range(kills):
                while len(workers) < 2:
                    worker = await fleet.enter_async_context(worker_process(__file__, environment))
                    workers[worker.pid] = worker
                diary = server.folder / f"{kind}-{number}"
                found.append(await trial(client, diary, workers, dice, hang=kind != "anywhere"))
    for kind, found in times.items():
        spread = f"{min(found):.1f} to {max(found):.1f}"
        print(f"SIGKILL {kind}: {statistics.median(found):.1f} s to the next step ({spread})")
    return 0 if max(times["during a node"]) <= TARGET_SECONDS else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
