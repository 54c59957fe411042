"""How long the command takes to answer: `python -m benchmarks.startup`."""

import asyncio
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.parking import parked

HELP_SECONDS, STATUS_RATIO, ROUNDS = 0.3, 1.3, 15

BARE = """
import asyncio, os, sys
from temporalio.client import Client

async def main():
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    print((await client.get_workflow_handle(sys.argv[1]).describe()).status)

asyncio.run(main())
"""


async def main():
    perdure = Path(sys.executable).with_name("perdure")
    commands = {
        "perdure --help": [perdure, "--help"],
        "perdure status": [perdure, "status", "refund-0"],
        "a bare script": [sys.executable, "-c", BARE, "refund-0"],
    }
    times = {name: [] for name in commands}
    async with parked(1) as (environment, _):
        # An installed package has its bytecode, so a first round may write that of a checkout.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        subprocess.run(commands["perdure status"], env=environment, check=True, capture_output=True)
        for _ in range(ROUNDS):
            for name, command in commands.items():
                began = time.perf_counter()
                subprocess.run(command, env=environment, check=True, capture_output=True)
                times[name].append(time.perf_counter() - began)
    helping, status, bare = (statistics.median(each) for each in times.values())
    for name, each in times.items():
        print(f"{name}: {statistics.median(each):.2f} s ({min(each):.2f} to {max(each):.2f})")
    print(f"status takes {status / bare:.2f} times the bare script; target {STATUS_RATIO}")
    return 0 if helping <= HELP_SECONDS and status / bare <= STATUS_RATIO else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
