"""How long a run stands still after SIGKILL: `python -m benchmarks.recovery`.

A second worker is up, as in a fleet. The figure is the time from the kill to the start of the step
after the one that was running. Kills fall at random moments: during a node, and anywhere in a quick
run of steps, which finds the worst point. The default heartbeat timeout and the short one are
measured at the same time, each on a server that its workers do not take for their embedded one.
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
from benchmarks import diary
from benchmarks.outages import SHORT_TIMEOUT
from benchmarks.scratch import scratch_server, worker_process
from perdure import END, START, Strategy

DURING, ANYWHERE = "during a node", "anywhere"
TARGET_SECONDS = {
    (): {DURING: 25, ANYWHERE: 25},
    SHORT_TIMEOUT: {DURING: 5, ANYWHERE: None},  # A workflow task's own timeout is 10 s.
}
"""By the workers' flags, and then by the moment of the kill."""


class Trial(BaseModel):
    diary: str
    hang: bool
    count: int = 0


recovering = Strategy("recovering", Trial, max_steps=1_000_000)


@recovering.node
async def step(state: Trial) -> None:
    first = state.count == 0 and not os.path.exists(state.diary)
    diary.note(state.diary, state.count, "begun")
    if first and state.hang:
        await asyncio.Event().wait()
    state.count += 1


recovering.chain(START, step, step)
recovering.edge(step, END, when=lambda state: os.path.exists(f"{state.diary}.stop"))


async def entries(path, wanted=lambda entry: True):
    """Waits for the diary to hold some entries for which `wanted` is true."""
    while not (found := [entry for entry in diary.read(path) if wanted(entry)]):
        await asyncio.sleep(0.05)
    return found


async def trial(client, path, workers, dice, *, hang):
    run = await client.start(recovering, Trial(diary=str(path), hang=hang))
    await entries(path)
    await asyncio.sleep(dice.uniform(0.2, 1.5))
    victim = workers.pop((await entries(path))[-1].pid)
    victim.send_signal(signal.SIGKILL)
    killed = time.time()
    await victim.wait()
    last = (await entries(path, lambda entry: entry.pid == victim.pid))[-1]
    resumed = (await entries(path, lambda entry: int(entry.who) > int(last.who)))[0]
    Path(f"{path}.stop").touch()
    await run.result()
    return resumed.at - killed


async def measure(flags, kills):
    """By the moment of the kill, the seconds that each recovery took."""
    dice, workers, times = random.Random(1), {}, {DURING: [], ANYWHERE: []}
    async with scratch_server() as server, AsyncExitStack() as fleet:
        client = await perdure.connect(server.address, store=server.store_url)
        for kind, found in times.items():
            for number in range(kills):
                while len(workers) < 2:
                    starting = worker_process(__file__, server.remote_environment(), *flags)
                    worker = await fleet.enter_async_context(starting)
                    workers[worker.pid] = worker
                path = server.folder / f"{kind}-{number}"
                async with asyncio.timeout(120):
                    found.append(await trial(client, path, workers, dice, hang=kind == DURING))
    return times


def report(flags, times):
    """Returns whether the slowest recovery of each kind met its target."""
    print(f"With {' '.join(flags) or 'default settings'}: seconds from SIGKILL to the next step")
    met = True
    for kind, found in times.items():
        line = f"  {kind:14} {statistics.median(found):5.1f} ({min(found):.1f} to {max(found):.1f})"
        if target := TARGET_SECONDS[flags][kind]:
            met &= max(found) <= target
            line += f"; target {target}: {'met' if max(found) <= target else 'MISSED'}"
        print(line)
    return met


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=4, help="of each kind")
    kills = parser.parse_args().kills
    measured = await asyncio.gather(*(measure(flags, kills) for flags in TARGET_SECONDS))
    return 0 if all(list(map(report, TARGET_SECONDS, measured))) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
