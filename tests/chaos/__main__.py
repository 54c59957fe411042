"""Real workers and servers on loopback, under faults, judged by the bank's count of their calls.

It exits 1 if a run is lost, a recorded step runs again, or an effect is doubled, missed, or cut
by a worker that was not killed.
"""

import argparse
import asyncio
import os
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import perdure
from benchmarks.outages import SlowLink
from perdure_workflows.temporal.embedded import EmbeddedServer
from tests.chaos.faults import FAULTS, Fleet
from tests.chaos.orders import CHECKPOINT_EVERY, SETTLE_SECONDS, TALLIES
from tests.conftest import ROOT, SETTINGS
from tests.support.bank import Bank
from tests.support.postgres import Postgres
from tests.support.processes import Project

STEPS, EFFECTS = ("draft", "stock", "fraud", "file"), ("pay", "ship", "mail")
WAVE, WAVE_SECONDS, LEAST_CALM_SECONDS = 10, 20, 4
"""Faults come in waves, with a calm before each in which the runs get on."""
LONGEST_EFFECT_SECONDS = 90
"""Far more than an effect takes, even on a worker that is frozen again and again."""
GAP_SECONDS = (0.2, 1.5)
"""Within a wave, from one fault to the next."""


class Operator:
    """Sees each run through, and does for it only what its status asks for."""

    def __init__(self, client, bank):
        self.client, self.bank = client, bank
        self.states, self.last_seen, self.helped = {}, {}, Counter()
        self.rescued = set()
        """The runs that went on from a lost worker's checkpoint."""
        self.doubted_at = {}
        """By run and effect, when a doubt was first seen."""

    async def see_through(self, run_id):
        while run_id not in self.states:
            try:
                await self.attend(run_id)
            except (perdure.Unavailable, TimeoutError):
                pass
            except perdure.RunNotFound as error:  # If it stays so, the run counts as lost.
                print(f"{run_id} was not found: {error.__cause__}", flush=True)
            await asyncio.sleep(1)

    async def attend(self, run_id):
        if run_id not in self.last_seen:
            await self.client.start("orders", {"prepaid": int(run_id[-1]) % 2 == 0}, id=run_id)
            self.last_seen[run_id] = "started"
        run = self.client.run(run_id)
        status = await run.wait(timeout=30)
        self.last_seen[run_id] = f"{status.status} at {status.at}: {status.reason}"
        if status.closed:
            if any("after a checkpoint" in entry.summary for entry in await run.log()):
                self.rescued.add(run_id)
            self.states[run_id] = await run.state() if status.status == "completed" else None
        elif status.approvals:
            await run.approve(status.approvals[0].id)
        elif "perdure resolve" in (status.reason or ""):
            await self.look_up(run, status)
        elif any(cause in (status.reason or "") for cause in ("lost its worker", "in a row.")):
            self.helped["resume"] += (await run.resume()).accepted

    async def look_up(self, run, status):
        """A call that the bank has not seen may yet come from a frozen worker, so this waits."""
        [name] = status.at
        done = any(call["run"] == run.id for call in self.bank.done(name))
        since = self.doubted_at.setdefault((run.id, name), time.monotonic())
        if done or time.monotonic() - since > SETTLE_SECONDS:
            self.helped["resolve"] += (await run.resolve(done=done)).accepted
            del self.doubted_at[run.id, name]


def violations(run_ids, operator, calls):
    by_run = defaultdict(list)
    for call in calls:
        by_run[call["run"], call["name"]].append(call)
    for run_id in run_ids:
        if (state := operator.states.get(run_id)) is None:
            yield f"{run_id} is lost: {operator.last_seen.get(run_id)}"
            continue
        if state["bulk"] != run_id * 3_000:
            yield f"{run_id} lost its stored value"
        for name in STEPS:
            last = max((call["attempt"] for call in by_run[run_id, name]), default=0)
            if last != state["attempts"].get(name):
                yield f"{run_id}: attempt {last} of {name} ran, and not as the one recorded"
        yield from _miscounted(run_id, state["tallies"], by_run[run_id, "tally"])
        for name in EFFECTS:
            if (times := sum(call["done"] for call in by_run[run_id, name])) != 1:
                yield f"{run_id}: {name} happened {times} times"


def _miscounted(run_id, tallies, calls):
    """Once the node after a checkpoint has begun, the result that it was given is final."""
    visits = {call["receipt"]: call["visit"] for call in calls}
    if [visits.get(receipt) for receipt in tallies] != list(range(1, TALLIES + 1)):
        yield f"{run_id}: a local node is lost or doubled in {tallies}"
    saved = {call["after"] for call in calls if (call["visit"] - 1) % CHECKPOINT_EVERY == 0}
    for receipt in saved - {None, *tallies}:
        yield f"{run_id}: local node {visits[receipt]} ran again after its checkpoint"


def unfinished(calls, killed_at):
    """Sorts the attempts at effects that never finished: those cut, and those of killed workers.

    One is cut if it was interrupted by an exception, or if its worker lived on long after it.
    """
    ended = {call["act"] for call in calls if call["name"] in ("finished", "cut")}
    cut, killed = [(call, call["by"]) for call in calls if call["name"] == "cut"], []
    for call in calls:
        if call["name"] in EFFECTS and call["act"] not in ended:
            if killed_at.get(call["pid"], time.time()) - call["at"] > LONGEST_EFFECT_SECONDS:
                cut.append((call, "it never ended"))
            elif call["pid"] in killed_at:
                killed.append(call)
    return cut, killed


def struck(calls, faults):
    """How many attempts at effects were in flight during a fault."""
    times = defaultdict(list)
    for call in calls:
        if "act" in call:
            times[call["act"]].append(call["at"])
    return sum(
        any(min(at) <= ended and began <= max(at) for _, began, ended in faults)
        for at in times.values()
    )


async def storm(options, fleet, operator, run_ids, faults):
    """Starts a share of the runs before each wave. Every kind of fault comes at least once."""
    rng = random.Random(options.seed)
    kinds = [*FAULTS, *rng.choices(list(FAULTS), FAULTS.values(), k=options.faults)]
    waves = [kinds[: options.faults][first:][:WAVE] for first in range(0, options.faults, WAVE)]

    async def inflict(kind):
        began = time.time()
        await getattr(fleet, kind)()
        faults.append((kind, began, time.time()))

    await fleet.start()
    async with asyncio.TaskGroup() as runs:
        due = time.monotonic()
        for number, wave in enumerate(waves):
            for run_id in run_ids[number :: len(waves)]:
                runs.create_task(operator.see_through(run_id))
            await asyncio.sleep(max(LEAST_CALM_SECONDS, due - time.monotonic()))
            due = time.monotonic() + WAVE_SECONDS
            async with asyncio.TaskGroup() as under_way:
                for kind in wave:
                    under_way.create_task(inflict(kind))
                    await asyncio.sleep(rng.uniform(*GAP_SECONDS))
            fleet.check()
            print(f"after {len(faults)} faults, {len(operator.states)} runs closed", flush=True)
    fleet.check()


async def main(options):
    async with AsyncExitStack() as stack:
        return await judge(options, stack)


async def judge(options, stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-")))
    postgres = Postgres(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pg-"))))
    postgres.start()
    stack.callback(_stop, postgres)
    temporal, bank = EmbeddedServer(folder / "temporal"), Bank()
    stack.callback(temporal.stop)
    stack.callback(bank.close)
    os.environ["BANK"] = bank.url
    address, store = (await temporal.ensure()).address, postgres.new_database()
    link = await stack.enter_async_context(SlowLink(address))
    env = {"TEMPORAL_ADDRESS": link.address, "PERDURE_STORE": store, "PYTHONFAULTHANDLER": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    project = Project(folder, env)
    stack.callback(lambda: [process.kill() for process in project.processes])

    fleet = Fleet(random.Random(options.seed), project, temporal, link, postgres)
    operator = Operator(await perdure.connect(address, store=store), bank)
    run_ids, faults = [f"order-{number}" for number in range(options.runs)], []
    began, problems = time.monotonic(), []
    try:
        async with asyncio.timeout(options.minutes * 60):
            await storm(options, fleet, operator, run_ids, faults)
    except* Exception as errors:
        problems += [f"stopped by {error!r}" for error in errors.exceptions]
    calls = bank.calls()
    problems += violations(run_ids, operator, calls)
    cut, killed = unfinished(calls, fleet.killed_at)
    problems += [f"{c['run']}: {c['effect']} was cut by a living worker ({how})" for c, how in cut]
    if not struck(calls, faults):
        problems.append("no fault met an effect in flight: try more --runs or --faults")
    if problems:
        project.close()  # It prints the workers' logs.
    print(
        f"{len(operator.states)} of {options.runs} runs closed in {time.monotonic() - began:.0f} s"
    )
    kinds = Counter(kind for kind, *_ in faults)
    print(f"faults: {dict(kinds)}; a person's help: {dict(operator.helped)}")
    needed = options.runs * (len(STEPS + EFFECTS) + TALLIES)
    made = sum(call["name"] in (*STEPS, *EFFECTS, "tally") for call in calls)
    print(f"calls made again after a fault: {made - needed}")
    print(f"effects in flight during a fault: {struck(calls, faults)}")
    print(f"effects cut by a living worker: {len(cut)}; ended by SIGKILL: {len(killed)}")
    print(f"runs that went on from a lost worker's checkpoint: {len(operator.rescued)}")
    print("\n".join(problems) or "no run lost, no recorded step repeated, no effect doubled or cut")
    return bool(problems)


def _stop(postgres):
    with suppress(AssertionError):  # Time ran out while it was down.
        postgres.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--runs", type=int, default=150)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--minutes", type=float, default=30, help="the most that it may take")
    parser.add_argument(
        "--seed", type=int, default=0, help="of the faults' order, not their timing"
    )
    given = parser.parse_args()
    if min(given.runs, given.faults) < 1:
        parser.error("--runs and --faults are at least 1")
    for name in [name for name in os.environ if name.startswith(SETTINGS)]:
        del os.environ[name]  # It must reach no server and no store but its own.
    os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull
    sys.exit(asyncio.run(main(given)))
