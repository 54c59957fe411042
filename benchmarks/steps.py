"""What a step costs: `python -m benchmarks.steps [--peers] [--chart FILE]`.

Contenders take turns in this one process. For "A durable step" and "A LangGraph step" they do so at
each step, and a round is the mean time from one step to the next. Every other round is the time
from a run's start to its result, divided by the steps.
"""

import argparse
import asyncio
import base64
import os
import statistics
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from temporalio.service import GrpcCompression

from benchmarks import chart, contenders
from benchmarks.contenders import ADAPTED, HAND, HAND_PLAIN, OURS, PLUGIN
from benchmarks.relay import relay
from benchmarks.scratch import scratch_server, stock_server


@dataclass
class Work:
    title: str
    ours: str
    targets: dict[str, float | None]
    """For each rival, the most that our time may be as a multiple of theirs."""
    steps: int = 100
    runs: int = 1
    ballast: str = ""
    stepwise: bool = False
    """The contenders take turns at each step, and a run's start and end are not timed."""
    times_ms: dict[str, list[float]] = field(default_factory=dict)


def works():
    megabyte = base64.b64encode(os.urandom(750_000)).decode()
    return [
        Work(
            "A durable step",
            OURS,
            {HAND: 1.05, HAND_PLAIN: None, PLUGIN: 1},
            steps=200,
            stepwise=True,
        ),
        Work("A LangGraph step", ADAPTED, {PLUGIN: 1}, steps=200, stepwise=True),
        Work("LangGraph with 1 MB of state", ADAPTED, {PLUGIN: None}, steps=40, ballast=megabyte),
        Work("A whole run", OURS, {HAND: None, PLUGIN: None}),
        Work("With 1 MB of state", OURS, {PLUGIN: 1 / 3}, steps=40, ballast=megabyte),
        Work("Out of the box", OURS, {f"{PLUGIN}, stock server": 1 / 3}, steps=50),
        Work("30 runs at once", OURS, {HAND: 1 / 0.95}, steps=10, runs=30),
        Work("Local steps", "Perdure, local", {"LangGraph": 1 / 2, "DBOS": 1 / 2}, steps=500),
    ]


async def line_up(stack, *, with_peers):
    server = await stack.enter_async_context(scratch_server())
    address, folder = server.address, server.folder
    entrants = {
        OURS: contenders.ours(address, server.store_url),
        "Perdure, local": contenders.ours(address, server.store_url, local=True),
        HAND: contenders.hand_written(address),
        HAND_PLAIN: contenders.hand_written(
            address, HAND_PLAIN, grpc_compression=GrpcCompression.NONE
        ),
    }
    if with_peers:
        from benchmarks import peers

        stock = await stack.enter_async_context(stock_server())
        entrants |= {
            ADAPTED: peers.adapted_langgraph(address, server.store_url),
            PLUGIN: peers.temporal_langgraph(address),
            f"{PLUGIN}, stock server": peers.temporal_langgraph(stock.address),
            "LangGraph": peers.langgraph_on_sqlite(folder),
            "DBOS": peers.dbos_on_sqlite(folder),
        }
    return {name: await stack.enter_async_context(each) for name, each in entrants.items()}


async def measure(work, runners, rounds):
    names = [work.ours, *(name for name in work.targets if name in runners)]
    for name in names:
        await runners[name](3, work.ballast)  # To warm up.
    for turn in range(rounds):
        if work.stepwise:
            timed = await relay({name: runners[name] for name in names}, work.steps)
            for name, times in timed.items():
                work.times_ms.setdefault(name, []).append(statistics.mean(times))
            continue
        for name in names[::-1] if turn % 2 else names:
            began = time.perf_counter()
            counts = await asyncio.gather(
                *(runners[name](work.steps, work.ballast) for _ in range(work.runs))
            )
            assert counts == [work.steps] * work.runs
            elapsed_ms = 1000 * (time.perf_counter() - began)
            work.times_ms.setdefault(name, []).append(elapsed_ms / work.steps / work.runs)


def report(work):
    """Returns whether every target was met."""
    print(f"\n{work.title}: ms a step, median (least to most)")
    medians = {name: statistics.median(times) for name, times in work.times_ms.items()}
    met = True
    for name, times in work.times_ms.items():
        line = f"  {name:36} {medians[name]:6.1f} ({min(times):.1f} to {max(times):.1f})"
        if name in work.targets:
            ratio, target = medians[work.ours] / medians[name], work.targets[name]
            line += f"  ours is {ratio:.2f} times this"
            if target is not None:
                met &= ratio <= target
                line += f"; target {target:.2f}: {'met' if ratio <= target else 'MISSED'}"
        print(line, flush=True)
    return met


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="needs the `bench` extra")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, help="in each run, in place of each work's own")
    parser.add_argument("--only", default="", help="a part of a title")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    async with AsyncExitStack() as stack:
        runners = await line_up(stack, with_peers=options.peers)
        chosen = [
            w for w in works() if options.only in w.title and runners.keys() & w.targets.keys()
        ]
        met = True
        for work in chosen:
            work.steps = options.steps or work.steps
            await measure(work, runners, options.rounds)
            met &= report(work)
    if options.chart:
        options.chart.write_text(chart.bars({work.title: work.times_ms for work in chosen}))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
