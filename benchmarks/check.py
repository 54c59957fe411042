"""How long `perdure check` takes over parked runs, and how much memory.

It parks a quarter of the runs and times the real command, then parks the rest and times it again.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time

from pydantic import BaseModel

import perdure
from benchmarks.parking import park
from benchmarks.scratch import scratch_server
from perdure import END, START, Strategy

MOST_SECONDS, MOST_MB, AT_RUNS = 60, 300, 2_000
NOISE = 1.25  # Four times the runs may cost this much more than four times as much.

# A child's peak memory starts from its parent's, so a small process stands in between.
METER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_maxrss, used.ru_utime + used.ru_stime, file=sys.stderr)
sys.exit(code)
"""


class Dollars(BaseModel):
    amount: float
    notes: list[str] = []


class Cents(BaseModel):
    amount_cents: int
    notes: list[str] = []


async def note(state, ctx):
    state.notes.append(f"{ctx.node}: {'looked at the order. ' * 20}")


def refund(version, state, *steps):
    """The last step is an approval, which an effect follows."""
    strategy = Strategy("bench-check", state, version=version)
    for name in steps[:-1]:
        strategy.node(name=name)(note)
    strategy.approval(steps[-1], question="Refund?", show=[next(iter(state.model_fields))])
    strategy.effect(name="pay")(note)
    strategy.chain(START, *steps, "pay", END)
    return strategy


old = refund(1, Dollars, "lookup", "price", "approve")
new = refund(2, Cents, "lookup", "price", "fraud_check", "review")


@new.migration(from_version=1, nodes={"approve": "review"}, catch_up=["fraud_check"])
def to_cents(state):
    state["amount_cents"] = round(state.pop("amount") * 100)
    return state


async def fill(client, numbers):
    async with perdure.Worker(client, [old]):
        await park(client, old, numbers, lambda number: {"amount": number})
    while len([run async for run in client.runs(only_open=True)]) < numbers.stop:
        await asyncio.sleep(0.5)


def measure(env, runs):
    """Seconds and peak megabytes of the command, its start-up included."""
    command = [sys.executable, "-m", "perdure", "check", f"{__file__}:new", "--json"]
    began = time.monotonic()
    done = subprocess.run([sys.executable, "-c", METER, *command], env=env, capture_output=True)
    seconds = time.monotonic() - began
    if done.returncode:
        sys.exit(done.stderr.decode())
    printed, (peak, cpu) = done.stdout, map(float, done.stderr.split()[-2:])
    verdicts = [run["verdict"] for run in json.loads(printed)["runs"]]
    if verdicts != ["migrates"] * runs:
        sys.exit(f"Of {runs} runs, check said that {verdicts.count('migrates')} migrate.")
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    print(
        f"{runs:>6} runs  {seconds:6.1f} s  ({cpu:.1f} s of CPU)  {megabytes:4.0f} MB", flush=True
    )
    return seconds, megabytes


async def main(runs):
    async with scratch_server() as server:
        client, few = await perdure.connect(server.address), runs // 4
        await fill(client, range(few))
        small = measure(server.environment(), few)
        await fill(client, range(few, runs))
        large = measure(server.environment(), runs)
    scale = max(1, runs / AT_RUNS)
    targets = {
        f"under {MOST_SECONDS * scale:g} s": large[0] < MOST_SECONDS * scale,
        f"under {MOST_MB * scale:g} MB": large[1] < MOST_MB * scale,
        "grows no faster than the number of runs": all(
            b / a <= NOISE * runs / few for a, b in zip(small, large, strict=True)
        ),
    }
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return all(targets.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=AT_RUNS, help="at least 4")
    sys.exit(not asyncio.run(main(max(4, parser.parse_args().runs))))
