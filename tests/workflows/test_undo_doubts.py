"""An undo that raises may have got through, and only an outcome or a person says otherwise."""

import pytest
from pydantic import model_validator

from perdure import END, START, Fail, NotDone
from perdure_activities import effects
from perdure_activities.observer import Observer
from perdure_protocol.results import Stalled
from tests.runs.helpers import Order, named
from tests.workflows.helpers import machine_run, signal, statuses, upgrade_workers, write_format


def refunding(calls, error, state=Order, **options):
    def refund(state, ctx):
        calls.append(ctx.key)
        if len(calls) == 1:
            raise error

    strategy = named(state)
    strategy.effect(name="pay", undo=refund, **options)(lambda state: None)
    strategy.chain(START, "pay", strategy.approval("ship", question="Ship?"), END)
    return strategy


async def blocked_at_undo(harness, strategy):
    run = await harness.start(strategy, {})
    await run.wait()
    await run.rollback("pay")
    assert (await run.wait()).status == "blocked"
    return run


@pytest.mark.parametrize("error", [TimeoutError("no answer"), Fail("no"), SystemExit(1)])
async def test_it_is_reported_as_the_undo_with_its_own_key(harness, error):
    run = await blocked_at_undo(harness, refunding(calls := [], error))
    reason = (await run.status()).reason
    assert reason.startswith("The undo of 'pay' failed") and f"key {calls[0]}" in reason
    assert await statuses(run) == ["unknown"]


async def test_a_bare_resume_signal_does_not_try_it_again(harness):
    run = await blocked_at_undo(harness, refunding(calls := [], TimeoutError()))
    signal(harness, run, "resume")
    await harness.advance(600)
    [undo] = machine_run(harness, run).undos
    assert (len(calls), undo.blocked, undo.doubt.raised) == (1, True, True)


@pytest.mark.parametrize(("done", "count"), [(True, 1), (False, 2)])
async def test_a_person_settles_it(harness, done, count):
    run = await blocked_at_undo(harness, refunding(calls := [], TimeoutError()))
    await run.resolve(done=done)
    await run.wait()
    assert (len(calls), await statuses(run)) == (count, ["undone", "done"])


async def test_the_effect_stands_again_once_its_undo_is_said_not_to_have_happened(harness):
    run = await blocked_at_undo(harness, refunding([], TimeoutError()))
    await run.resolve(done=False)
    assert await statuses(run) == ["done"]


async def test_an_idempotent_one_is_retried_with_its_key(harness):
    run = await harness.start(refunding(calls := [], TimeoutError(), idempotent=True), {})
    await run.wait()
    await run.cancel(undo=True)
    assert (await run.wait()).status == "canceled"
    assert (calls, await statuses(run)) == ([calls[0]] * 2, ["undone"])


@pytest.mark.parametrize("upgrade", ["never", "before the cancel", "with the cancel", "after it"])
@pytest.mark.parametrize("raised", [True, False])
async def test_a_run_of_format_1_gets_the_doubt(harness, upgrade, raised):
    write_format(harness, 1)
    error = TimeoutError() if raised else NotDone()
    run = await blocked_at_undo(harness, refunding(calls := [], error, retries=0))
    if upgrade in ("before the cancel", "with the cancel"):
        upgrade_workers(harness)
    if upgrade == "before the cancel":
        signal(harness, run, "budget", budget={})
        await harness.advance()
        doubt = machine_run(harness, run).undos[0].doubt
        assert bool(doubt and doubt.raised) == raised
    await run.cancel()
    await run.wait()
    if upgrade == "after it":
        upgrade_workers(harness)
    assert await statuses(run) == ["unknown" if raised else "done"]
    assert (await run.rollback("pay")).accepted != raised
    await run.wait()
    assert len(calls) == (1 if raised else 2)


async def test_an_undo_that_never_began_is_not_recorded_as_done(harness):
    broken = []

    class Checked(Order):
        @model_validator(mode="after")
        def check(self):
            if broken:
                raise Fail("no")
            return self

    run = await harness.start(refunding([], TimeoutError(), Checked), {})
    await run.wait()
    broken.append(True)
    await run.cancel(undo=True)
    await harness.advance(600)
    assert (await run.status()).status == "blocked"
    assert "undone" not in await statuses(run)


def paying(pay):
    strategy = named()
    strategy.chain(START, strategy.effect(name="pay")(pay), END)
    return strategy


async def test_an_effect_that_raises_no_ordinary_exception_is_in_doubt(harness):
    class Odd(BaseException):
        pass

    async def pay(state):
        raise Odd

    run = await harness.start(paying(pay), {})
    assert ((await run.wait()).status, await statuses(run)) == ("blocked", ["unknown"])


async def test_the_machine_presumes_doubt_when_a_report_does_not_say(harness, monkeypatch):
    calls = []

    async def pay(state):
        calls.append(1)
        raise TimeoutError

    monkeypatch.setattr(effects, "fault_of", lambda work, error: Stalled(reason="No store."))
    run = await harness.start(paying(pay), {})
    await harness.advance(600)
    assert (calls, await statuses(run)) == ([1], ["unknown"])


async def test_an_observer_that_fails_afterwards_loses_no_outcome(harness):
    class Broken:
        def __enter__(self):
            pass

        def __exit__(self, *_):
            raise RuntimeError

    harness._services.observer = Observer()
    harness._services.observer.job = lambda current: Broken()
    run = await harness.start(paying(lambda state: None), {})
    assert ((await run.wait()).status, await statuses(run)) == ("completed", ["done"])


@pytest.mark.parametrize(("error", "doubted"), [(NotDone("no"), False), (TimeoutError(), True)])
async def test_only_one_in_doubt_is_said_to_have_perhaps_happened(harness, error, doubted):
    run = await blocked_at_undo(harness, refunding([], error, retries=0))
    assert ("may have happened" in (await run.status()).reason) == doubted
