import asyncio
from datetime import timedelta

import pytest
from pydantic import BaseModel

from perdure import END, START, InvalidValue, RunBlocked, Strategy
from perdure.testing import Harness, crash_everywhere, migrate_everywhere


class Job(BaseModel):
    text: str = ""


def one(kind, function, version=1, **options):
    strategy = Strategy("job", Job, version=version)
    strategy.chain(START, getattr(strategy, kind)(name="work", **options)(function), END)
    return strategy


def asking():
    strategy = Strategy("asking", Job)
    strategy.chain(START, strategy.approval("ok", question="Go?"), END)
    return strategy


@pytest.mark.parametrize(
    ("moment", "calls", "status"),
    [("before", 1, "completed"), ("during", 0, "blocked"), ("after", 1, "blocked")],
)
async def test_a_crash_strikes_an_effect_at_the_moment_named(harness, moment, calls, status):
    made = []
    harness.crash(at="work", moment=moment)
    run = await harness.start(one("effect", lambda job: made.append(job)), Job())
    assert ((await run.wait()).status, len(made)) == (status, calls)


@pytest.mark.parametrize(("at", "moment"), [("wrok", "after"), ("work", "during")])
async def test_a_crash_that_never_happens_fails_the_test(at, moment):
    with pytest.raises(AssertionError, match=f"{moment} '{at}' never happened"):
        async with Harness() as harness:
            harness.crash(at, moment)
            await (await harness.start(one("node", lambda job: None), Job())).result()


async def test_a_bad_moment_or_length_of_time_is_refused(harness):
    with pytest.raises(InvalidValue, match="moment"):
        harness.crash(at="work", moment="later")
    with pytest.raises(InvalidValue, match="forward"):
        await harness.advance(-1)


async def test_time_passes_as_far_as_it_is_told_or_waited_for(harness):
    strategy, began = Strategy("nap", Job), harness.now
    strategy.chain(START, strategy.sleep("nap", timedelta(days=30)), END)
    run = await harness.start(strategy, Job())
    await harness.advance(timedelta(days=29))
    assert (await run.status()).at == ["nap"]
    await run.result()
    assert abs(harness.now - began - timedelta(days=30)) < timedelta(milliseconds=1)


async def test_a_wait_that_could_never_end_says_why(harness):
    with pytest.raises(TimeoutError, match="it is waiting at ok"):
        await (await harness.start(asking(), Job())).result()
    with pytest.raises(TimeoutError, match="nothing serves 'other'"):
        await (await harness.start("other", {})).wait()


async def test_a_wait_that_is_cut_short_in_an_effect_does_not_repeat_it(harness):
    began = asyncio.Event()

    async def hang(job):
        assert not began.is_set()
        began.set()
        await asyncio.Event().wait()

    run = await harness.start(one("effect", hang), Job())
    waiting = asyncio.create_task(run.wait())
    await began.wait()
    waiting.cancel()
    assert "OutcomeUnknown" in (await run.wait()).reason


async def test_runs_and_their_requests_are_listed(harness):
    strategy = asking()
    runs = [await harness.start(strategy, Job(), id=id) for id in ("it's", "b")]
    await asyncio.gather(*(run.wait() for run in runs))
    await runs[1].approve()
    await harness.advance()
    assert [request.run async for request in harness.approvals()] == ["it's"]
    assert [run.id async for run in harness.runs(status="completed")] == ["b"]


async def test_runs_are_erased_and_collected_and_their_ids_are_free_again(harness):
    strategy = asking()
    for id in ("open", "ann's", "closed"):
        await harness.start(strategy, Job(text=id * 100_000), id=id, subject=id)
    await harness.run("closed").wait()
    await harness.run("closed").approve()
    await harness.advance()
    assert (await harness.erase("open", end=True)).ended == ["open"]
    assert (await harness.erase_subject("ann's", end=True)).runs == ["ann's"]
    again = await harness.start(strategy, Job(), id="open")
    assert (await harness.gc(older_than=3_600)).expired == []
    assert (await harness.gc(older_than=0)).released == ["closed"]
    assert [run.id async for run in harness.runs()] == ["open"]
    assert (await again.wait()).status == "waiting"


async def test_a_run_that_cannot_move_goes_on_once_it_can(harness):
    old, new = asking(), Strategy("asking", Job, version=2)
    new.chain(START, new.approval("fine", question="Go?"), END)
    run = await harness.start(old, Job())
    await run.wait()
    harness.deploy(new)
    await run.approve()
    assert (await run.wait()).status == "blocked"
    harness.deploy(old)
    await harness.advance()
    assert (await run.status()).status == "completed"


async def test_the_environments_model_and_store_are_left_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("PERDURE_STORE", f"sqlite:///{tmp_path}/real.db")
    strategy = Strategy("ask", Job)
    strategy.chain(START, strategy.llm("ask", model="any", prompt="Hi", output="text"), END)
    async with Harness() as harness:
        run = await harness.start(strategy, Job(text="x" * 2_000_000))
        with pytest.raises(RunBlocked, match="asks no real model"):
            await run.result()
    assert not list(tmp_path.iterdir())


def counting(kind):
    async def scenario(harness):
        made = []
        run = await harness.start(one(kind, lambda job: made.append("sent")), Job())
        await run.result()
        return made

    return scenario


async def test_the_crash_drill_finds_a_plain_node_that_acts_on_the_world():
    with pytest.raises(AssertionError, match=r"1 of 4 trials:\s+- crash after work: it returned"):
        await crash_everywhere(counting("node"))


async def test_the_crash_drill_lists_the_crashes_that_need_a_person():
    drill = await crash_everywhere(counting("effect"))
    assert drill.in_doubt == ["crash during work", "crash after work"]
    assert "crash before work" in drill.passed


async def test_a_drill_that_could_disturb_nothing_does_not_pass():
    with pytest.raises(AssertionError, match="runs no job"):
        await crash_everywhere(lambda harness: harness.start(asking(), Job()))


async def test_the_migration_drill_refuses_a_strategy_that_nothing_runs():
    with pytest.raises(AssertionError, match="starts no run of 'asking'"):
        await migrate_everywhere(counting("node"), to=asking())
