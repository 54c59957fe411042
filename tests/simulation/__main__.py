"""Tells the story of one schedule, or sweeps a range of them on every core.

Seeds from 1,000,000 also draw events, children and queues. Those from 2,000,000 draw several runs.
"""

import argparse
import asyncio
import gc
import logging
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.schedule import SCHEDULES_PER_SHAPE
from tests.simulation.seeds import simulate

BATCH = 5 * SCHEDULES_PER_SHAPE


def prepare():
    logging.getLogger("perdure").setLevel(logging.CRITICAL)
    gc.freeze()  # So that no collection scans all that was imported.


def failures_among(seeds):
    failures = 0
    with asyncio.Runner() as runner:
        for seed in seeds:
            try:
                runner.run(simulate(seed))
            except Exception as error:
                failures += 1
                print(seed, type(error).__name__, str(error)[:200].replace("\n", " "), flush=True)
    return failures


def sweep(seeds, processes):
    batches = [seeds[first : first + BATCH] for first in range(0, len(seeds), BATCH)]
    with ProcessPoolExecutor(processes, initializer=prepare) as pool:
        failures = sum(pool.map(failures_among, batches))
    print(f"{failures} of {len(seeds)} schedules failed")
    return bool(failures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("first", type=int, help="a seed")
    parser.add_argument("last", type=int, nargs="?", help="the last seed of a range")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    given = parser.parse_args()
    if given.last is not None:
        sys.exit(sweep(range(given.first, given.last + 1), given.processes))
    prepare()
    print("\n".join(asyncio.run(simulate(given.first)).story))
