"""How long `causes`, a search by label, `usage` and `replay` take, as real commands."""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from unittest.mock import patch

from pydantic import BaseModel

import perdure
from benchmarks.check import METER
from benchmarks.parking import park
from benchmarks.scratch import scratch_server, worker_process
from perdure import END, START, Strategy
from perdure_workflows.history.journal import Journal

RUNS, REPLAYED, STEPS = 5_000, 200, 20
ERRORS = [ConnectionError, KeyError, ValueError]


class Order(BaseModel):
    number: int
    notes: list[str] = []


order = Strategy("bench-order", Order, labels=lambda state: {"order": state.number})


@order.node(retries=0)
async def price(state, ctx):
    if state.number % 10 == 0:
        raise ERRORS[state.number // 10 % 3](f"order {state.number} of run {ctx.run_id}")


order.chain(START, price, END)


async def note(state, ctx):
    state.notes.append(f"{ctx.node}: {'looked at the order. ' * 10}")


long = Strategy("bench-long", Order)
for step in range(STEPS):
    (long.effect if step % 5 == 4 else long.node)(name=f"step{step}")(note)
long.chain(START, *(f"step{step}" for step in range(STEPS)), END)


def measure(env, *words):
    """What the command printed, and its seconds and peak megabytes, its start-up included."""
    command = [sys.executable, "-c", METER, sys.executable, "-m", "perdure", *words, "--json"]
    began = time.monotonic()
    done = subprocess.run(command, env=env, capture_output=True)
    seconds = time.monotonic() - began
    if done.returncode:
        sys.exit(done.stderr.decode())
    megabytes = float(done.stderr.split()[-2]) / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"{seconds:6.2f} s {megabytes:4.0f} MB  {' '.join(words).replace(__file__, 'app')}")
    return json.loads(done.stdout), seconds, megabytes


async def reads_no_history(client):
    with patch.object(Journal, "read") as read:
        await client.causes()
        await client.usage()
        found = [run async for run in client.runs(labels={"order": 1234})]
    return len(found) == 1 and not read.called


async def main(runs, replayed):
    async with scratch_server() as server:
        client, env = await perdure.connect(server.address), server.environment()
        async with worker_process(__file__, env):
            await park(client, order, range(runs), lambda number: {"number": number})
            await park(client, long, range(runs, runs + replayed), lambda n: {"number": n})
            settled = "PerdureStatus IN ('completed', 'blocked')"
            while (await client.temporal.count_workflows(settled)).count < runs + replayed:
                await asyncio.sleep(0.2)
            causes, grouping, _ = measure(env, "causes")
            found, finding, _ = measure(env, "list", "--label", "order=1234")
            measure(env, "usage")
            unread = await reads_no_history(client)
            measure(env, "replay", f"{__file__}:long", "--last", str(replayed // 10))
            report, replaying, megabytes = measure(
                env, "replay", f"{__file__}:long", "--last", str(replayed)
            )
            group = causes["causes"][0]
            resumed, _, _ = measure(env, "resume", "--all", "--cause", group["id"], "--yes")
    counts, scale = [cause["runs"] for cause in causes["causes"]], max(1, replayed / REPLAYED)
    targets = {
        "three causes, in under 5 s": (len(counts), sum(counts)) == (3, runs // 10)
        and grouping < 5,
        "a label finds its run in under 2 s": len(found) == 1 and finding < 2,
        "neither reads a history": unread,
        "one command resumes a group": [run["outcome"] for run in resumed["runs"]]
        == ["accepted"] * group["runs"],
        f"{replayed} runs replay the same, in under {30 * scale:g} s and 300 MB": (
            [run["verdict"] for run in report["runs"]] == ["same"] * replayed
            and replaying < 30 * scale
            and megabytes < 300
        ),
    }
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return all(targets.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=RUNS, help="a multiple of ten, from 1,240")
    parser.add_argument("--replayed", type=int, default=REPLAYED, help="at least ten")
    given = parser.parse_args()
    sys.exit(not asyncio.run(main(given.runs, given.replayed)))
