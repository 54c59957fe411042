"""Random edits to random graphs, deployed before each job of a run in turn."""

from collections import Counter

import pytest

from perdure.testing import Harness
from perdure_protocol import wire
from perdure_strategies.graph.compiler import compile_strategy
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.machine.status import positions, status_of
from perdure_workflows.versions import offline_check
from tests.versions.shapes import Case


async def take(harness, execution, jobs):
    """Lets a run finish that many jobs or approvals, or as many as it can.

    It looks at the machine itself, since reading the history at each step would take most of the
    test's time.
    """
    for left in range(jobs, -1, -1):
        while execution.arrived and execution.open:
            await harness._move()
        if not left or not execution.open or status_of(execution.machine.run)[0] == "blocked":
            return
        if not await harness._move():
            _, request = open_requests(execution.machine.run)[0]
            execution.signal("approve", [wire.encode({"request": request.id}).payload])


def whereabouts(run):
    return run.graph.version, run.step, positions(run), run.root.state.value


def check_counts(case, ran, context):
    for part, _, times in case.new.walk():
        if part.kind in ("node", "effect"):
            least = 0 if case.rulings.get(part.id) == "skip" else times
            # A plain node that was moved from behind the run to ahead of it runs again.
            most = 2 * times if part.id in case.swapped and part.kind == "node" else times
            assert least <= ran[part.id] <= most, (part.id, context)


async def migrate_from_every_position(seed):
    case, verdicts = Case(seed), Counter()
    first, second = case.first(), case.second()
    offline = offline_check.check([compile_strategy(second)], [compile_strategy(first).manifest])
    async with Harness() as harness:
        harness._services.blobs = None  # These states need no store, and a disk is slow.
        for jobs in range(1, 1000):
            case.ran.clear()
            harness.deploy(first)
            run = await harness.start(first, {}, id=f"seed-{seed}-after-{jobs}")
            await take(harness, execution := harness._server.latest[run.id], jobs)
            if not execution.open:
                break
            before, ran = whereabouts(execution.machine.run), list(case.ran)
            [told] = (await harness.check(second)).runs
            context = f"{run.id}, at {told.at}, after {case.edits}: {told.reason}"

            harness.deploy(second)
            await take(harness, execution, 1000)
            after = execution.machine.run
            verdicts[told.verdict] += 1
            if told.verdict == "blocked":
                assert status_of(after) == ("blocked", told.reason), context
                assert (whereabouts(after), case.ran) == (before, ran), context
                assert not offline.ok, context
                execution.close("workflow_execution_terminated")
            else:
                assert (status_of(after), after.graph.version) == (("completed", None), 2), context
                [trail] = after.root.state.value.values()
                assert Counter(trail) == Counter(case.ran), context
                check_counts(case, Counter(case.ran), context)
    return verdicts


async def test_a_node_that_is_new_inside_a_finished_parallel_branch_needs_a_ruling():
    assert (await migrate_from_every_position(81))["blocked"]


async def test_a_parallel_block_that_is_wrapped_in_a_new_state_is_blocked_as_check_said():
    assert (await migrate_from_every_position(287))["blocked"]


@pytest.mark.parametrize(
    "seeds, most_steps",
    [(10, 10), pytest.param(300, 16, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])],
)
async def test_a_run_finishes_with_nothing_lost_or_is_blocked_untouched_as_check_said(
    seeds, most_steps
):
    verdicts = Counter()
    for seed in range(seeds):
        if sum(times for _, _, times in Case(seed).old.walk()) <= most_steps:
            verdicts += await migrate_from_every_position(seed)
    assert verdicts["migrates"] > verdicts["blocked"] > 0
