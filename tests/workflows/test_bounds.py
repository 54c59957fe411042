"""No run tries anything for ever. It parks while an outage lasts, and otherwise blocks."""

from itertools import count

import pytest

from perdure import END, START, Fail, Strategy, Unavailable
from perdure.testing.worker import LocalWorker
from perdure_activities import executor
from perdure_protocol import limits, results
from perdure_protocol.results import Report
from perdure_store.states import States
from perdure_store.stored_values import StoreTrouble
from tests.runs.helpers import Order, named, note
from tests.workflows.helpers import history_length, statuses, upgrade_workers, write_format
from tests.workflows.test_messages import Paid

HOUR = 3600


async def rests_blocked(harness, run):
    """Returns the reason, once it is sure that the history has stopped growing."""
    await harness.advance(HOUR)
    length = history_length(harness)
    await harness.advance(HOUR)
    status = await run.status()
    assert (status.status, history_length(harness)) == ("blocked", length)
    return status.reason


def hopeless(*, in_map):
    body = Strategy("body", Order)

    def look_up(state):
        raise Fail("no such account")

    @body.effect(reconcile=look_up)
    def pay(state):
        raise TimeoutError

    body.chain(START, pay, END)
    if not in_map:
        return body
    strategy = named()
    each = strategy.map("each", body, over=lambda _: [Order()], on_error="skip")
    strategy.chain(START, each, END)
    return strategy


@pytest.mark.parametrize("format", [1, 2])
async def test_a_reconcile_that_fails_an_item_in_doubt_blocks_it(harness, format):
    write_format(harness, format)
    run = await harness.start(hopeless(in_map=True), {})
    for _ in range(20):  # In format 1 it is spinning by now.
        await harness._move()
    upgrade_workers(harness)
    reason = await rests_blocked(harness, run)
    assert "no such account" in reason and "perdure resolve" in reason
    await run.resolve(done=True)
    assert ((await run.wait()).status, await statuses(run)) == ("completed", ["done"])


async def test_outside_such_a_map_the_run_fails(harness):
    run = await harness.start(hopeless(in_map=False), {})
    assert ((await run.wait()).status, await statuses(run)) == ("failed", ["unknown"])


@pytest.mark.parametrize("format", [1, 2])
async def test_an_undo_whose_state_is_missing_waits_for_it(harness, monkeypatch, format):
    strategy, undone, load = named(), [], States.load
    strategy.effect(name="pay", undo=undone.append)(lambda state: state.notes.append("x" * 5000))
    strategy.chain(START, "pay", strategy.approval("ship", question="Ship?"), END)
    write_format(harness, format)
    run = await harness.start(strategy, {})
    await run.wait()

    async def missing(states, handle):
        if handle.ref:
            raise Unavailable("The value is missing")
        return await load(states, handle)

    with monkeypatch.context() as outage:
        outage.setattr(States, "load", missing)
        await run.cancel(undo=True)
        for _ in range(20):
            await harness._move()
        upgrade_workers(harness)
        reason = await rests_blocked(harness, run)
        assert all(part in reason for part in ("undo of 'pay'", "is missing", "perdure cancel"))
    await harness.advance(60)
    assert ((await run.status()).status, len(undone)) == ("canceled", 1)


async def test_a_message_that_cannot_be_read_is_waited_for(harness, monkeypatch):
    strategy = named()
    strategy.receive(Paid, name="hear")(lambda state, message: None)
    strategy.chain(START, "hear", END)
    run = await harness.start(strategy, {})
    await run.send({"payment": "x" * 20_000})

    async def no_key(address):
        raise Unavailable("Its key is missing")

    with monkeypatch.context() as outage:
        outage.setattr(harness._services.blobs, "unpack", no_key)
        assert "key is missing" in await rests_blocked(harness, run)
    await harness.advance(60)
    assert (await run.status()).status == "completed"


async def test_a_step_that_stalls_though_every_probe_passes_blocks(harness):
    strategy, calls = named(), []

    @strategy.node
    async def recall(state):
        calls.append(1)
        if len(calls) <= limits.STALLS:
            raise StoreTrouble("The facts cannot be read")

    strategy.chain(START, recall, END)
    run = await harness.start(strategy, {})
    reason = await rests_blocked(harness, run)
    assert "facts cannot be read" in reason and "by itself" not in reason
    await run.resume()
    assert (await run.wait()).status == "completed"


def answer(monkeypatch, tag, result):
    """Every job of that task gets `result()`, if that is not None."""
    run = executor.Executor.run

    async def answering(self, job, attempt):
        given = result() if job.task.tag == tag else None
        return Report(format=job.format, result=given) if given else await run(self, job, attempt)

    monkeypatch.setattr(executor.Executor, "run", answering)


def one_node():
    strategy = named()
    strategy.chain(START, note(strategy, "only"), END)
    return strategy


@pytest.mark.parametrize(
    ("tag", "result"),
    [
        ("Act", results.Interrupted(reason="its worker was lost", crashed=True)),
        ("Act", results.Interrupted(reason="its worker was stopped", mark=results.BEGAN)),
        ("Act", results.Interrupted(reason="its worker could not read the job")),
        ("Act", results.HandedBack(reason="It is not for this worker.")),
        ("Act", results.Outdated()),
        ("Bind", results.Interrupted(reason="its worker was lost", crashed=True)),
    ],
)
async def test_a_job_that_always_comes_to_nothing_blocks(harness, monkeypatch, tag, result):
    with monkeypatch.context() as trouble:
        answer(trouble, tag, lambda: result)
        run = await harness.start(one_node(), {})
        assert f"came to nothing {limits.STALLS} times" in await rests_blocked(harness, run)
    await run.resume()
    assert (await run.result()).notes == ["only"]


async def test_workers_that_can_read_no_job_are_waited_for(harness, monkeypatch):
    async def unreadable(worker, activity, crash):
        activity.dormant = activity.job.parked is not None  # Temporal retries that one unseen.
        if not activity.dormant:
            result = results.Interrupted(reason="its worker could not read the job")
            activity.execution.complete(activity, Report(format=1, result=result))

    with monkeypatch.context() as outage:
        outage.setattr(LocalWorker, "serve", unreadable)
        run = await harness.start(one_node(), {})
        assert "could not read the job" in await rests_blocked(harness, run)
    await harness.advance(60)
    assert (await run.status()).status == "completed"


async def test_an_outage_whose_reason_keeps_changing_is_waited_for(harness, monkeypatch):
    numbers = count()
    with monkeypatch.context() as outage:
        answer(outage, "Bind", lambda: results.Stalled(reason=f"Request {next(numbers)} failed."))
        run = await harness.start(one_node(), {})
        await rests_blocked(harness, run)
    await harness.advance(60)
    assert (await run.status()).status == "completed"


def looping(kind, seconds):
    strategy = named(max_steps=5)
    if kind == "sleep":
        strategy.sleep("wait", seconds)
        strategy.edge("wait", "wait", when=lambda state: True)
    elif kind == "receive":
        strategy.receive(Paid, name="wait", timeout=seconds)(lambda state, message: None)
        strategy.edge("wait", "wait", on="expired")
    elif kind == "approval":
        strategy.approval("wait", question="?", expires=seconds)
        strategy.edge("wait", "wait", on="expired")
    else:
        strategy.approval("wait", question=lambda state: 1 / 0, retries=0)
        strategy.edge("wait", "wait", on="error")
    strategy.chain(START, "wait", END)
    return strategy


@pytest.mark.parametrize(
    ("kind", "seconds"), [("sleep", 0), ("receive", 0), ("approval", 0.001), ("error", None)]
)
async def test_a_loop_of_waits_that_take_no_time_blocks(harness, monkeypatch, kind, seconds):
    monkeypatch.setattr(limits, "SHORT_WAITS", 10)
    run = await harness.start(looping(kind, seconds), {})
    assert "endless loop at 'wait'" in await rests_blocked(harness, run)
    step = (await run.status()).step
    await run.resume()
    await rests_blocked(harness, run)
    assert (await run.status()).step >= step + 10


@pytest.mark.parametrize("kind", ["sleep", "receive", "approval"])
async def test_a_loop_of_real_waits_goes_on(harness, monkeypatch, kind):
    monkeypatch.setattr(limits, "SHORT_WAITS", 10)
    run = await harness.start(looping(kind, 1), {})
    await harness.advance(30)
    assert (await run.status()).step == 30


@pytest.mark.parametrize("pause", [False, True])
async def test_a_message_lifts_the_block_on_a_loop_of_short_waits(harness, monkeypatch, pause):
    monkeypatch.setattr(limits, "SHORT_WAITS", 11)
    strategy = named(max_steps=5)
    strategy.receive(Paid, name="wait", timeout=0.001)(lambda state, message: None)
    strategy.edge("wait", strategy.sleep("pause", 0) if pause else "wait", on="expired")
    strategy.chain(START, *["pause"] * pause, "wait", END)
    run = await harness.start(strategy, {})
    assert "endless loop" in await rests_blocked(harness, run)
    await run.send(Paid(payment="p"))
    assert (await run.wait()).status == "completed"
