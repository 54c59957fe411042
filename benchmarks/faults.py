"""What a fault does to the work of a worker that never dies: `python -m benchmarks.faults`.

Each case has a server and a worker of its own, with 20 effects and 40 other nodes in flight. A
fifth of them finish during the fault, and the rest after it. Nobody resolves or resumes a run.
"""

import argparse
import asyncio
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import perdure
from benchmarks import diary, heartbeats, outages
from benchmarks.in_flight import Task, in_flight
from benchmarks.scratch import scratch_server, worker_process
from perdure_workflows.temporal.embedded import EmbeddedServer

NODES = {"effect": 10, "async_effect": 10, "node": 20, "async_node": 20}
EARLY_SECONDS = 1
"""How far into the fault the first nodes finish."""
AFTERMATH_SECONDS = 7
"""How long the rest work on after it, which gives their worker time to cut them."""
PATIENCE_SECONDS = 30
"""Runs are given up on once no node has begun or finished, and no run closed, for this long."""
COLUMNS = ("effects cut", "effects done twice", "runs left blocked", "other nodes begun twice")


class Trial:
    def __init__(self, server, link, client):
        self.temporal, self.link, self.client = EmbeddedServer(server.folder), link, client
        self.diary, self.early, self.late = (server.folder / n for n in ("diary", "early", "late"))
        self.runs, self.closed = {}, {}

    async def start(self, node, number=0, until=None):
        task, run_id = Task(node=node, diary=self.diary, until=until), f"{node}-{number}"
        self.runs[run_id] = await self.client.start(in_flight, task, id=run_id)
        return self.runs[run_id]

    async def load(self, numbers_by_node):
        for node, numbers in numbers_by_node.items():
            for number in numbers:
                await self.start(node, number, self.early if number % 5 == 4 else self.late)
        async with asyncio.timeout(120):
            while len(self.counts("begun")) < len(self.runs):
                await asyncio.sleep(0.1)

    def counts(self, what):
        return Counter(entry.who for entry in diary.read(self.diary) if entry.what == what)

    async def settle(self):
        progress, since = None, time.monotonic()
        while time.monotonic() - since < PATIENCE_SECONDS:
            for run_id in self.runs.keys() - self.closed.keys():
                with suppress(perdure.Unavailable):
                    if (status := await self.runs[run_id].status()).closed:
                        self.closed[run_id] = status.status
            if len(self.closed) == len(self.runs):
                return
            if progress != (now := (len(self.closed), self.diary.stat().st_size)):
                progress, since = now, time.monotonic()
            await asyncio.sleep(2)

    def harm(self):
        """A figure for each of `COLUMNS`. A run that closed without its work counts as blocked."""
        begun, finished = self.counts("begun"), self.counts("finished")
        effects = {who for who in begun if "effect" in who}
        return (
            sum(finished[who] < begun[who] for who in effects),
            sum(begun[who] > 1 for who in effects),
            sum(self.closed.get(who) != "completed" or not finished[who] for who in self.runs),
            sum(begun[who] > 1 for who in begun.keys() - effects),
        )


async def stall(seconds, trial):
    await outages.stall(trial.temporal.info().pid, seconds)


async def restart(trial):
    await outages.restart(trial.temporal)


async def latency(trial):
    """It lasts until the runs have closed. It is hardest on a node's start, so more nodes start."""
    trial.link.delay_seconds = 1
    await trial.load({node: range(count, count + 2) for node, count in NODES.items()})


async def beside(node, trial):
    """Adds a run whose own work is the fault."""
    with suppress(TimeoutError):
        await (await trial.start(node)).wait(timeout=120)


FAULTS = {
    "stall of 8 s": partial(stall, 8),
    "restart": restart,
    "latency of 1 s": latency,
    "GIL held for 5 s": partial(beside, "gil"),
    "state of 40 MB": partial(beside, "fill"),
}


@dataclass
class Case:
    title: str
    fault: Callable
    flags: tuple[str, ...] = ()
    may_repeat_nodes: bool = True
    """Whether the fault may outlast the heartbeat timeout, after which a node is run again."""


def lanes():
    """Two lists of cases, which run side by side. Those of the second are mostly waiting."""
    short = outages.SHORT_TIMEOUT
    cases = [Case(f"default: {n}", fault, may_repeat_nodes=False) for n, fault in FAULTS.items()]
    cases += [Case(f"short: {name}", fault, short) for name, fault in FAULTS.items()]
    waiting = [case for case in cases if case.fault is latency] + [
        Case("default: stall of 60 s", partial(stall, 60)),
        Case("short: stall of 60 s", partial(stall, 60), short),
    ]
    return [case for case in cases if case not in waiting], waiting


async def measure(case):
    """Prints the case's row, and returns whether it met its target."""
    async with scratch_server() as server, outages.SlowLink(server.address) as link:
        trial = Trial(server, link, await perdure.connect(server.address, store=server.store_url))
        address = link.address if case.fault is latency else server.address
        environment = server.remote_environment(TEMPORAL_ADDRESS=address)
        async with worker_process("benchmarks.in_flight", environment, *case.flags) as worker:
            await trial.load({node: range(count) for node, count in NODES.items()})
            asyncio.get_running_loop().call_later(EARLY_SECONDS, trial.early.touch)
            await case.fault(trial)
            await asyncio.sleep(AFTERMATH_SECONDS)
            trial.late.touch()
            await trial.settle()
            assert worker.returncode is None, f"The worker died in '{case.title}'."
            harm = trial.harm()
    met = not any(harm[:-1] if case.may_repeat_nodes else harm)
    figures = "  ".join(f"{n:{len(column)}}" for n, column in zip(harm, COLUMNS, strict=True))
    print(f"{case.title:26}{figures}  {'met' if met else 'MISSED'}", flush=True)
    return met


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        help="parts of titles, such as 'default', 'short: GIL' or 'heartbeats'",
    )
    only = parser.parse_args().only

    def chosen(title):
        return any(part in title for part in only)

    async def in_turn(cases):
        return all([await measure(case) for case in cases])

    cases = [[case for case in lane if chosen(case.title)] for lane in lanes()]
    if not (any(cases) or chosen("heartbeats")):
        parser.error("--only matches no case")
    met = await heartbeats.measure() if chosen("heartbeats") else True
    if any(cases):
        print(f"{'timeout: fault':26}{'  '.join(COLUMNS)}", flush=True)
    return 0 if all(await asyncio.gather(*map(in_turn, cases))) and met else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
