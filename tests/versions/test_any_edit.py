"""Random edits to random graphs, deployed before each job of a run in turn."""

import itertools
from collections import Counter

import pytest

from perdure.testing import Harness
from perdure.versions import documents
from perdure_strategies.compiler import compile_strategy
from tests.versions.shapes import Case


async def take(harness, run, jobs):
    """Lets a run finish that many jobs or approvals. Returns whether it is still open."""
    execution = harness._server.latest[run.id]
    for _ in range(jobs + 1):
        while execution.arrived and execution.open:
            await harness._move()
        if not execution.open or not jobs:
            break
        jobs -= 1
        if not await harness._move():
            await run.approve((await run.status()).approvals[0].id)
    return execution.open


async def finish(run):
    while (status := await run.wait()).approvals and status.status == "waiting":
        await run.approve(status.approvals[0].id)
    return status


async def migrate_from_every_position(seed):
    case, verdicts = Case(seed), Counter()
    first, second = case.first(), case.second()
    offline = documents.check([compile_strategy(second)], [compile_strategy(first).manifest])
    async with Harness() as harness:
        harness._services.vault = None  # These states need no store, and a disk is slow.
        for jobs in itertools.count(1):
            case.ran.clear()
            harness.deploy(first)
            run = await harness.start(first, {}, id=f"seed-{seed}-after-{jobs}")
            if not await take(harness, run, jobs):
                return verdicts
            before, state, ran = await run.status(), await run.state(), list(case.ran)
            [told] = (await harness.check(second)).runs
            context = f"{run.id}, at {before.at}, after {case.edits}: {told.reason}"
            assert case.ran == ran, context

            harness.deploy(second)
            status = await finish(run)
            verdicts[told.verdict] += 1
            if told.verdict == "blocked":
                assert (status.status, status.reason) == ("blocked", told.reason), context
                assert (status.version, status.step, status.at) == (1, before.step, before.at)
                assert (await run.state(), case.ran) == (state, ran), context
                assert not offline.ok, context
                await run.cancel()
                await run.wait()
            else:
                assert (status.status, status.version) == ("completed", 2), (context, status.reason)
                [trail] = (await harness.run(run.id).result()).values()
                assert Counter(trail) == Counter(case.ran), context
                check_counts(case, Counter(case.ran), context)


def check_counts(case, ran, context):
    for part, _, times in case.new.walk():
        if part.kind in ("node", "effect"):
            least = 0 if case.rulings.get(part.id) == "skip" else times
            # A plain node that was moved from behind the run to ahead of it runs again.
            most = 2 * times if part.id in case.swapped and part.kind == "node" else times
            assert least <= ran[part.id] <= most, (part.id, context)


@pytest.mark.parametrize(
    "seeds",
    [range(25), pytest.param(range(25, 600), marks=[pytest.mark.slow, pytest.mark.timeout(1800)])],
)
async def test_a_run_finishes_with_nothing_lost_or_is_blocked_untouched_as_check_said(seeds):
    verdicts = Counter()
    for seed in seeds:
        verdicts += await migrate_from_every_position(seed)
    assert verdicts["migrates"] > verdicts["blocked"] > 0
