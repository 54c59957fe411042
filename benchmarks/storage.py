"""What long runs store, and what their steps cost: `python -m benchmarks.storage`.

Each step of a growing run adds 20 KB of random text, so no two steps share anything. Text in JSON
always shrinks a little, so the ratio that is judged is to the content's size once compressed.
"Stored" is Temporal's count of each history's bytes, and the store's whole SQLite file.
"""

import argparse
import asyncio
import base64
import random
import resource
import sqlite3
import statistics
import sys
import time
import zlib
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from pydantic import BaseModel

import perdure
from benchmarks.scratch import scratch_server, worker_process
from perdure import END, START, Strategy

MB = 1024 * 1024
STEP_BYTES = 20 * 1024
UNARCHIVED_RATIO, ARCHIVED_RATIO = 1.25, 2.5
FLAT_RATIO = 1.5
COLD_SECONDS = 5


class Trial(BaseModel):
    diary: str
    steps: int
    grow: bool
    count: int = 0
    pages: list[str] = []


def page(number):
    return base64.b85encode(random.Random(number).randbytes(STEP_BYTES * 4 // 5)).decode()


def peak_bytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure starts at the parent's, which has held the earlier trials' states.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def note(state):
    with open(state.diary, "a") as diary:
        diary.write(f"{time.time()} {peak_bytes()}\n")


lasting = Strategy("lasting", Trial, max_steps=1_000_000)


@lasting.node
async def step(state: Trial) -> None:
    note(state)
    state.pages += [page(state.count)] if state.grow else []
    state.count += 1


@lasting.node
async def resumed(state: Trial) -> None:
    note(state)


lasting.chain(START, step, lasting.approval("hold", question="Go on?", show=[]), resumed, END)
lasting.edge(step, step, when=lambda state: state.count < state.steps)


async def history_sizes(client, run_id):
    sizes, execution = [], None
    while execution != "":
        handle = client.temporal.get_workflow_handle(run_id, run_id=execution)
        sizes.append((await handle.describe()).raw_info.history_size_bytes)
        first = await anext(handle.fetch_history_events(page_size=1))
        execution = first.workflow_execution_started_event_attributes.continued_execution_run_id
    return sizes


def store_size(file):
    with closing(sqlite3.connect(file)) as database:
        pages, size = (
            database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "page_size")
        )
    return pages * size


async def trial(steps, *, grow):
    """Runs the steps, kills the worker, and has a new one go on. Returns whether all was met."""
    async with scratch_server() as server:
        diary, kept = server.folder / "diary", server.folder / "kept.db"
        client = await perdure.embedded(server.folder, store=f"sqlite:///{kept}")
        environment = server.environment(PERDURE_STORE=f"sqlite:///{kept}")
        async with worker_process(__file__, environment):
            run = await client.start(lasting, Trial(diary=str(diary), steps=steps, grow=grow))
            if (status := await run.wait()).status != "waiting":
                sys.exit(f"The run is {status.status}: {status.reason}")
        histories, store = await history_sizes(client, run.id), store_size(kept)
        async with worker_process(__file__, environment):
            approved = time.time()
            await run.approve()
            assert len((await run.result()).pages) == steps * grow
        *lines, (woke, _) = [[*map(float, line.split())] for line in diary.read_text().splitlines()]

    times = [1000 * (later[0] - earlier[0]) for earlier, later in pairwise(lines)]
    tenth, cold = max(1, len(times) // 10), woke - approved
    first, last = statistics.median(times[:tenth]), statistics.median(times[-tenth:])
    print(f"{steps:,} steps of {'20 KB' if grow else 'a few bytes'}, in {len(histories)} histories")
    print(f"  a step: {first:.0f} ms in the first tenth, {last:.0f} ms in the last (medians)")
    print(f"  the worker's peak memory: {lines[-1][1] / MB:.0f} MB")
    print(f"  a cold worker reaches the next node in {cold:.1f} s")
    print(f"  stored: {sum(histories) / MB:.1f} MB of history, {store / MB:.1f} MB in the store")
    if not grow:
        return last <= FLAT_RATIO * first and cold < COLD_SECONDS
    stored, content = sum(histories) + store, steps * STEP_BYTES
    dense = sum(len(zlib.compress(page(number).encode(), 9)) for number in range(steps))
    most = ARCHIVED_RATIO if len(histories) > 1 else UNARCHIVED_RATIO
    print(
        f"  that is {stored / content:.2f} times the content of {content / MB:.1f} MB, and "
        f"{stored / dense:.2f} times its compressed size (target: {most})"
    )
    return stored / dense <= most


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--growing", type=int, nargs="*", default=[200, 2000], metavar="STEPS")
    parser.add_argument("--small", type=int, nargs="*", default=[10_000], metavar="STEPS")
    sizes = parser.parse_args()
    met = [await trial(steps, grow=True) for steps in sizes.growing]
    met += [await trial(steps, grow=False) for steps in sizes.small]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
