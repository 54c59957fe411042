"""Takes a run to where a test needs it, and across a deploy."""

from tests.support.waiting import eventually


async def parked(harness, strategy, input=None, **options):
    harness.deploy(strategy)
    run = await harness.start(strategy, input or {}, **options)
    assert (await run.wait()).status == "waiting"
    return harness.run(run.id)


async def finished(run):
    """Approves whatever is asked, and returns the final state."""
    while (status := await run.wait()).status == "waiting":
        await run.approve(status.approvals[0].id)
    return await run.result()


async def refusal(harness, strategy):
    """Why the one open run cannot move."""
    [checked] = (await harness.check(strategy)).runs
    assert checked.verdict == "blocked", checked
    return checked.reason


async def reason(harness, strategy):
    """What `check` says of the one open run, which can move."""
    [checked] = (await harness.check(strategy)).runs
    assert checked.verdict == "migrates", checked
    return checked.reason or ""


async def moved(harness, strategy):
    harness.deploy(strategy)
    report = await harness.migrate(strategy)
    assert {run.outcome for run in report.runs} == {"moved"}, report


async def reaches(run, status, timeout=60):
    """Unlike `wait`, this waits through a block, which a deploy may be about to mend."""

    async def check():
        found = await run.wait(timeout)
        return found if found.status == status else None

    return await eventually(check, timeout)
