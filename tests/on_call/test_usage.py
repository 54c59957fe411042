"""Usage is added up from the runs' summaries."""

from datetime import datetime, timedelta

import pytest

from perdure import END, START, InvalidValue, Strategy, Usage
from tests.on_call.support import Job, line, started


def spend(job, ctx):
    ctx.spend(Usage(requests=1, input_tokens=10, cost=job.number))


async def costs(harness, **asked):
    return [(g.name, g.runs, g.usage.cost) for g in (await harness.usage(**asked)).groups]


async def test_runs_are_grouped_in_each_way(harness):
    first = harness.now
    await started(harness, line(spend), [1, 2], labels={"tenant": "acme"})
    await harness.advance(timedelta(days=2))
    harness.deploy(newer := line(spend, version=2))
    await started(harness, newer, [4])
    await started(harness, line(spend, name="other"), [8], labels={"tenant": "bolt"})
    assert await costs(harness) == [("other", 1, 8), ("job", 3, 7)]
    assert await costs(harness, by="version", strategy="job") == [("job 2", 1, 4), ("job 1", 2, 3)]
    assert await costs(harness, by="label:tenant") == [("bolt", 1, 8), (None, 1, 4), ("acme", 2, 3)]
    days = await costs(harness, by="day")
    assert (days[0][0], sum(cost for _, _, cost in days)) == (str(first.date()), 15)
    for since in (timedelta(days=1), harness.now - timedelta(hours=1)):
        assert (await harness.usage(since=since)).total.cost == 12


async def test_nothing_counts_twice(harness):
    parent = Strategy("parent", Job)
    child = parent.child("go", line(spend, name="child"), input=lambda job: Job(number=10))
    parent.chain(START, child, parent.node(spend), parent.approval("review", question="?"), END)
    [run] = await started(harness, parent, [1])
    await (await run.fork("review", id="fork")).wait()
    await (await harness.import_checkpoint(await run.export(), id="copy")).wait()
    await run.approve()
    await run.wait()
    await run.rollback("spend")
    assert (await run.wait()).usage.cost == 12
    assert await costs(harness) == [("child", 1, 10), ("parent", 3, 2)]


async def test_a_run_that_never_rests_writes_its_usage_now_and_then(harness):
    seen, looping = [], Strategy("looping", Job)

    async def look(job):
        job.notes.append("")
        seen.append((await harness.usage()).total.requests)

    looping.chain(START, looping.node(spend), looping.node(look), END)
    looping.edge(look, spend, when=lambda job: len(job.notes) < 21)
    await started(harness, looping, [1])
    assert sorted(set(seen)) == [0, 10, 20] and (await harness.usage()).total.requests == 21


@pytest.mark.parametrize(
    "asked", [{"by": "tenant"}, {"by": "label:"}, {"since": datetime(2026, 1, 1)}, {"since": -1}]
)
async def test_a_bad_question_is_refused(harness, asked):
    with pytest.raises(InvalidValue):
        await harness.usage(**asked)
