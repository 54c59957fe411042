"""`python -m tests.simulation SEED` tells one schedule's story; `FIRST LAST` sweeps a range."""

import asyncio
import gc
import logging
import sys

from tests.simulation.schedule import simulate


async def sweep(seeds):
    failures = 0
    for seed in seeds:
        try:
            await simulate(seed)
        except Exception as error:
            failures += 1
            print(seed, type(error).__name__, str(error)[:200].replace("\n", " "), flush=True)
    print(f"{failures} of {len(seeds)} schedules failed")
    return bool(failures)


if __name__ == "__main__":
    logging.getLogger("perdure").setLevel(logging.ERROR)
    gc.freeze()  # So that no collection scans all that was imported.
    first, *last = map(int, sys.argv[1:])
    if last:
        sys.exit(asyncio.run(sweep(range(first, last[0] + 1))))
    print("\n".join(asyncio.run(simulate(first)).story))
