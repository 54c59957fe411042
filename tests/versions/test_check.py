"""`check`, `migrate` and `versions`, as the client has them."""

import asyncio
import time

import pytest

import perdure
from perdure import InvalidValue
from tests.support.waiting import eventually
from tests.versions import refunds
from tests.versions.building import Cents, own, to_cents
from tests.versions.driving import finished, moved, parked


async def test_runs_are_grouped_by_verdict_and_cause_and_nothing_is_written(harness, world):
    old = world.graph(1, "ask?", "pay!")
    for amount in (1, 2, -1, -2):
        await parked(harness, old, {"amount": amount}, id=f"old{amount}")
    new = world.graph(2, "fraud", "ask?", "pay!")

    @new.migration(from_version=1, catch_up=["fraud"])
    def convert(old):
        return old if old["amount"] > 0 else {**old, "trail": [*"x" * -old["amount"], None]}

    await parked(harness, new, id="new")
    await finished(await parked(harness, new, id="closed"))
    lengths, did = [len(e.history) for e in harness._server.latest.values()], list(world.did)

    report = await harness.check(new)
    assert [(g.verdict, g.version, g.runs) for g in report.groups] == [
        ("blocked", 1, ["old-1", "old-2"]),
        ("migrates", 1, ["old1", "old2"]),
        ("current", 2, ["new"]),
    ]
    assert (report.ok, report.groups[1].cause) == (False, "catches up on fraud")
    assert report.runs[1].reason.startswith("Run old-1 cannot move from version 1 to 2: ")
    assert ([len(e.history) for e in harness._server.latest.values()], world.did) == (lengths, did)


async def test_a_position_that_an_old_worker_may_yet_reach_is_a_warning(harness, world):
    await parked(harness, world.graph(1, "lookup", "ask?", "note", "pay!"))
    report = await harness.check(world.graph(2, "ask?", "pay!"))
    assert (report.ok, report.runs[0].verdict) == (True, "migrates")
    assert [(f.level, f.at, f.runs) for f in report.findings] == [("warning", ["note"], 1)]


@pytest.mark.parametrize(
    "outer, inner, extra, flagged",
    [(1, 1, [], True), (2, 1, [], False), (1, 2, [], False), (1, 2, ["more"], True)],
)
async def test_a_change_for_which_no_version_was_raised_is_flagged(
    harness, world, outer, inner, extra, flagged
):
    await parked(harness, world.graph(1, own("sub", world.graph(1, "ask?", name="sub"))))
    body = world.graph(inner, "ask?", "note", name="sub")
    report = await harness.check(world.graph(outer, own("sub", body), *extra))
    assert ("same_number" in [finding.kind for finding in report.findings]) == flagged


async def test_a_hanging_migration_is_not_waited_for_once_for_each_run(harness, world):
    old, new, tried = world.graph(1, "ask?"), world.graph(2, "ask?"), []
    for number in range(30):
        await harness.start(old, {}, id=f"run-{number}")
    await harness.advance()

    @new.migration(from_version=1)
    def hang(old):
        tried.append(old)
        while True:
            time.sleep(0.01)

    report = await harness.check(new, migration_timeout=0.5)
    assert {run.verdict for run in report.runs} == {"blocked"}
    assert {group.cause.partition(". ")[0]: len(group.runs) for group in report.groups} == {
        "its migration did not finish in 0.5 s": 1,
        "its migration did not finish in 0.05 s": 10,
        "its migration was not tried, as it hung on 11 other runs": 19,
    }
    assert 0 < len(tried) <= 11


async def test_a_run_whose_state_cannot_be_read_is_blocked_and_not_passed_over(harness, world):
    await parked(harness, world.graph(1, "ask?"), {"trail": ["x" * 20_000]})
    harness._connection.blobs = None
    [run] = (await harness.check(world.graph(2, "ask?"))).runs
    assert (run.verdict, "PERDURE_STORE" in run.reason) == ("blocked", True)


async def test_migrate_takes_a_filter_reports_progress_and_spares_what_it_would_block(
    harness, world
):
    old, new = world.graph(1, "ask?", "again?"), world.graph(2, "ask?", "again?")
    new.migration(from_version=1)(lambda old: {**old, "amount": 10 // old["amount"]})
    runs = {id: await parked(harness, old, id=id) for id in ("eu-1", "eu-2", "eu-3", "us-1")}
    spared = await parked(harness, old, {"amount": 0}, id="eu-0")
    await runs["eu-3"].approve()
    await runs["eu-3"].wait()
    harness.deploy(new)

    async def outcomes(**options):
        return {run.id: run.outcome for run in (await harness.migrate(new, **options)).runs}

    told = []
    found = await outcomes(ids="eu-*", at="ask", batch=3, progress=lambda *n: told.append(n))
    assert (found, told) == (
        {"eu-0": "blocked", "eu-1": "moved", "eu-2": "moved"},
        [(3, 4), (4, 4)],
    )
    assert (await spared.status()).status == "waiting"
    assert await outcomes(from_version=1) == {"eu-0": "blocked", "eu-3": "moved", "us-1": "moved"}
    assert set((await outcomes(from_version=2)).values()) == {"current"}


async def test_migrate_stops_after_one_batch_if_the_workers_lack_the_graph(harness, world):
    old = world.graph(1, "ask?")
    runs = [await parked(harness, old, id=f"run-{number}") for number in range(3)]
    report = await harness.migrate(world.graph(2, "ask?"), batch=1)
    assert ([run.outcome for run in report.runs], report.ok) == (["blocked", "left", "left"], False)
    assert "perdure resume run-0" in report.runs[0].reason
    assert [(await run.wait()).status for run in runs] == ["blocked", "waiting", "waiting"]
    await moved(harness, world.graph(2, "ask?"))


@pytest.mark.parametrize("options", [{"batch": 0}, {"batch": 501}, {"wait": float("nan")}])
async def test_migrate_refuses_options_past_their_limits(harness, world, options):
    with pytest.raises(InvalidValue):
        await harness.migrate(world.graph(1, "ask?"), **options)


async def test_migrate_with_no_worker_is_pending_and_may_be_interrupted_and_repeated(
    client, project, listed
):
    old = refunds.refund(1, "approve pay")
    new = refunds.refund(2, "approve pay", refunds.Cents)
    new.migration(from_version=1)(refunds.to_cents)
    async with perdure.Worker(client, [old]):
        runs = [await client.start(old, {}) for _ in range(4)]
        await asyncio.gather(*(run.wait() for run in runs))
    await listed(4)

    task = asyncio.create_task(
        client.migrate(new, batch=2, wait=1, progress=lambda *_: task.cancel())
    )
    with pytest.raises(asyncio.CancelledError):
        await task
    report = await client.migrate(new, wait=1)
    assert {run.outcome for run in report.runs} == {"pending"}
    assert {(await run.status()).version for run in runs} == {1}

    async def all_moved():
        return {(await run.status()).version for run in runs} == {2}

    async with perdure.Worker(client, [new]):
        await eventually(all_moved)
    for run in runs:
        lines = [each.kind for each in await run.log() if each.kind in ("command", "migration")]
        assert lines == ["command", "migration"]


async def test_versions_keeps_a_migration_while_a_run_or_an_undo_needs_it(harness, world):
    run = await parked(harness, world.graph(1, "pay!!", "ask?"))
    new = world.graph(3, "pay!!", "review?", state=Cents)
    new.migration(from_version=1)(to_cents)
    new.migration(from_version=2, nodes={"ask": "review"})

    async def counted():
        report = await harness.versions(new)
        return (
            {row.version: row.runs for row in report.versions},
            [(use.runs, use.undos, use.deletable) for use in report.migrations],
        )

    assert await counted() == ({1: 1, 3: 0}, [(1, 0, False), (1, 0, False)])
    await moved(harness, new)
    assert await counted() == ({3: 1}, [(0, 1, False), (0, 0, True)])
    await finished(run)
    assert await counted() == ({3: 0}, [(0, 0, True), (0, 0, True)])
