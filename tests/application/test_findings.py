"""Pins what the simulation found in events, turns and children. Most need a job held back."""

import pytest
from temporalio.service import RPCError, RPCStatusCode

from perdure import END, START, Strategy
from perdure_protocol import jobs, limits
from perdure_protocol.outbox import CancelChild, TakePlace
from perdure_protocol.results import LateResult
from perdure_protocol.waitlists import Enter, Leave
from perdure_worker.peers import TemporalPeers
from perdure_workflows.runs import late_results, reopening
from perdure_workflows.waitlists import letters
from tests.application.orders import Order, Paid, awaiting_payment, listed
from tests.application.test_children import Parcel, family, ledger, order, shipping
from tests.application.test_turns import desk, start


async def until(harness, condition):
    while not (found := condition()):
        assert await harness._move(), "it never came to that"
    return found


async def job_of(harness, run_id, kind):
    """Goes on until the run has scheduled a job with a task or an errand of that kind."""

    def scheduled():
        for activity in harness._server.latest[run_id].activities.values():
            task = activity.job.task
            if any(isinstance(each, kind) for each in (task, *getattr(task, "errands", ()))):
                return activity
        return None

    return await until(harness, scheduled)


def worker_of(harness, activity):
    return harness._workers[activity.execution.strategy]


def terminate(harness, run_id):
    harness._server.latest[run_id].close("workflow_execution_terminated")


def rejected_beside_its_child():
    strategy = Strategy("order", Order)
    ship = strategy.child("ship", shipping([], asks=True), input=lambda s: Parcel(order_id="1"))
    both = strategy.parallel("both", strategy.approval("ok", question="?"), ship)
    strategy.chain(START, both, END)
    return strategy


# Children


@pytest.mark.parametrize("end", ["canceled", "terminated"])
async def test_a_child_whose_undo_its_parent_does_not_see_out_is_in_doubt(harness, end):
    parent, child = await family(harness, order(shipping(done := [], asks=True)))
    await parent.cancel(undo=True)
    await job_of(harness, child.id, jobs.Plan)
    await parent.cancel() if end == "canceled" else terminate(harness, "p")
    await harness.advance()
    assert done == ["book 1", "unbook 1"] and await ledger(parent) == [("ship", "unknown")]


async def test_a_childs_usage_counts_once_through_a_cancel_and_a_rollback_that_keeps_it(harness):
    parent, child = await family(harness, order(shipping([], asks=True)))
    await harness.advance(60)
    await parent.cancel()
    await harness.advance()
    assert (await parent.rollback("ship", keep=["ship"])).accepted
    status = await parent.wait()
    assert f"run {child.id} ended as canceled" in status.reason and status.usage.tokens == 100


async def test_a_fork_from_before_its_source_counted_the_child_counts_it_itself(harness):
    parent, _ = await family(harness, order(shipping([], asks=True)))
    await harness.advance(60)
    fork = await parent.fork(START, id="fork", keep=["ship"])
    await fork.resume()
    assert (await fork.wait()).usage.tokens == (await parent.status()).usage.tokens == 100


@pytest.mark.parametrize("closed", [False, True])
async def test_a_child_that_a_lost_worker_starts_as_its_parent_ends_is_canceled(harness, closed):
    parent = await harness.start(rejected_beside_its_child(), Order(order_id="1"), id="p")
    start = await job_of(harness, "p", jobs.RunEffect)
    [ask] = [each for each in start.execution.activities.values() if each is not start]
    await worker_of(harness, ask).serve(ask)
    harness._server.work(start.execution)

    async def stand_still():
        start.dormant = True  # Or the harness would serve it a second time.
        await parent.reject()
        await until(harness, lambda: start.execution.machine.run.ending)
        start.execution.time_out(start)
        await parent.wait() if closed else harness._server.work(start.execution)
        for errands in list(start.execution.activities.values()):
            await worker_of(harness, errands).serve(errands)

    report, place = await worker_of(harness, start).attempt(start, stand_still), start.job.place
    late = LateResult(job=start.job.number, key=place.key, before=place.state, report=report)
    await late_results.send(harness.temporal, None, "p", late)
    await harness.advance()
    [child] = await listed(harness.runs(strategy="shipping"))
    assert child.status == "canceled" and await ledger(parent) == [("both/ship", "done")]


async def test_a_late_errand_does_not_cancel_the_children_of_a_run_that_was_reopened(harness):
    parent, _ = await family(harness, order(shipping([], asks=True)))
    await parent.cancel()
    errand = await job_of(harness, "p", CancelChild)
    await harness.advance()
    await parent.rollback("ship")
    second = harness.run((await parent.wait()).children[-1])
    await worker_of(harness, errand).attempt(errand)
    assert (await second.wait()).status == "waiting"


async def test_a_cancel_reaches_a_child_that_is_just_being_reopened(harness):
    parent, child = await family(harness, order(shipping([], asks=True), wait=False))
    await child.reject()
    await harness.advance()
    await parent.cancel()
    errand = await job_of(harness, "p", CancelChild)
    del harness._workers["shipping"]
    assert (await child.rollback(START)).outcome == "pending"
    await worker_of(harness, errand).serve(errand)
    harness.deploy(shipping([], asks=True))
    assert (await child.wait()).closed


async def test_an_import_sends_the_cancel_that_its_source_had_yet_to_send(harness):
    parent, child = await family(harness, rejected_beside_its_child())
    await parent.reject()
    await job_of(harness, "p", CancelChild)
    checkpoint = await parent.export()
    terminate(harness, "p")
    await harness.import_checkpoint(checkpoint, id="copy")
    await harness.advance()
    assert (await child.status()).status == "canceled"


async def test_values_for_a_child_that_is_still_to_be_waited_for_are_refused(harness):
    for _ in range(limits.LOST_WORKERS):
        harness.crash("ship")
    parent = await harness.start(order(shipping([])), Order(order_id="1"))
    assert (await parent.wait()).status == "blocked"
    assert "Leave out --set" in (await parent.resolve(done=True, set={"seen": ["x"]})).reason
    assert (await parent.wait()).at == ["close"] and (await parent.state()).seen == ["L-1"]


async def test_a_run_that_is_terminated_as_it_continues_as_new_keeps_its_ledger(harness):
    harness._services.segment_events = 3
    parent = await harness.start(order(shipping([], asks=True)), Order(order_id="1"), id="p")
    first = harness._server.latest["p"]
    await until(harness, lambda: not first.open)
    terminate(harness, "p")
    assert await ledger(parent) == [("ship", "done")]


# Waitlists


async def test_a_run_whose_errands_fail_says_so(harness, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(TemporalPeers, "run_errands", lambda *_: 1 / 0)
        run = await harness.start(awaiting_payment(), Order(order_id="1"))
        status = await run.wait()
    assert status.status == "blocked" and "ZeroDivisionError" in status.reason
    await run.resume()
    await harness.publish("order", Paid(cents=1), key="1")
    assert (await run.result()).seen == ["paid 1"]


async def test_a_run_that_is_paused_after_an_outage_does_not_say_that_it_goes_on(harness):
    async def down():
        raise RPCError("down", RPCStatusCode.UNAVAILABLE, b"")

    run = await harness.start(awaiting_payment(), Order(order_id="1"), id="a")
    job, server = await job_of(harness, "a", jobs.FindKey), harness._server
    hook, server.before_describing = server.before_describing, down
    await worker_of(harness, job).serve(job)
    server.before_describing = hook
    await run.pause()
    await harness.advance(60)
    assert (await run.status()).status == "paused"


async def test_a_run_that_waits_for_its_turn_leaves_an_event_to_the_holder(harness):
    first, second = [
        await harness.start(awaiting_payment(), Order(order_id="1"), id=id) for id in "ab"
    ]
    await harness.advance()
    new = awaiting_payment(version=2)
    new._exclusive = lambda state: state.customer
    harness.deploy(new)
    for run in (second, first):
        await harness.migrate(new, ids=[run.id])
        await harness.advance(5)
    await harness.publish("order", Paid(cents=1), key="1")
    assert (await second.result()).seen == ["paid 1"]


async def test_an_import_waits_for_its_turn_before_it_undoes(harness):
    strategy, undone = Strategy("order", Order, exclusive=lambda state: state.customer), []
    pay = strategy.effect(name="pay", undo=undone.append)(lambda state: None)
    strategy.chain(START, pay, strategy.approval("ok", question="?"), END)
    first, second = [await harness.start(strategy, Order(order_id=id), id=id) for id in "ab"]
    await harness.advance()
    await first.cancel(undo=True)
    checkpoint = await first.export()
    terminate(harness, "a")
    await second.wait()
    copy = await harness.import_checkpoint(checkpoint, id="copy")
    assert "behind run b" in (await copy.wait()).reason and not undone
    await second.approve()
    await harness.advance()
    assert len(undone) == 1


async def test_a_place_that_is_taken_again_just_as_it_is_given_up_holds_no_event(harness):
    run = await harness.start(awaiting_payment(), Order(order_id="1"), id="a")
    await run.pause()
    await harness.publish("order", Paid(cents=1), key="1")
    [waitlist] = harness._server.waitlists()
    late = Enter(ticket="old", run="a", chain=harness._server.latest["a"].first, started_ns=2**62)
    await letters.send(harness.temporal, waitlist.workflow_id, late)
    await job_of(harness, "a", jobs.RunErrands)
    await worker_of(harness, errand := await job_of(harness, "a", jobs.RunErrands)).serve(errand)
    await letters.send(harness.temporal, waitlist.workflow_id, Leave(ticket="old"), late)
    await harness.advance()
    assert [event.status for event in await listed(harness.events())] == ["kept"]


async def test_a_place_that_is_taken_late_is_given_up_after_a_takeover(harness):
    strategy = awaiting_payment(timeout=1)
    strategy.edge("paid", strategy.approval("ok", question="?"), on="expired")
    strategy.edge("ok", END)
    await harness.start(strategy, Order(order_id="1"), id="a")
    errand = await job_of(harness, "a", TakePlace)
    await harness.advance(5)
    view = await harness._connection.reader("a").view()
    terminate(harness, "a")
    shell = view.run.copy_for("shell", takeover=jobs.TakeOver(reset_to=0))
    await reopening.start(harness.temporal, view, shell)
    await worker_of(harness, errand).attempt(errand)
    await harness.publish("order", Paid(cents=1), key="1")
    await harness.advance()
    assert [event.status for event in await listed(harness.events())] == ["kept"]


async def test_errands_that_are_done_twice_do_not_give_up_a_later_place(harness, monkeypatch):
    async def taken_at_once(*arguments):
        await send(*arguments)
        for waitlist in harness._server.waitlists():
            if move := next(waitlist.moves(harness._connection, harness._server.latest), None):
                await move()

    a, b, _ = await start(harness, desk(done := []), *"abc")
    await harness.advance(5)
    send = letters.send
    monkeypatch.setattr(letters, "send", taken_at_once)
    for command in (b.pause, b.resume, b.pause, b.resume):
        await command()
    errands = await job_of(harness, "b", TakePlace)
    await worker_of(harness, errands).attempt(errands)  # Its worker dies before it reports.
    errands.dormant = True
    await a.approve()
    end_ms = harness._server.now_ms + 2_000
    while await harness._move() or harness._skip(end_ms):
        pass
    errands.execution.time_out(errands)
    await harness.advance(60)
    assert done == ["begin a", "finish a", "begin b"]


async def test_an_id_is_new_again_although_its_event_was_kept_for_a_terminated_run(harness):
    paused = await harness.start(strategy := awaiting_payment(), Order(order_id="1"))
    await paused.wait()
    await paused.pause()
    await harness.advance()
    terminate(harness, paused.id)
    await harness.publish(strategy, Paid(cents=5), key="1", id="e", keep=60)
    await harness.advance(120)
    await (later := await harness.start(strategy, Order(order_id="1"))).wait()
    assert not (await harness.publish(strategy, Paid(cents=6), key="1", id="e")).duplicate
    assert (await later.result()).seen == ["paid 6"]


async def test_a_pause_frees_the_event_on_which_a_run_is_blocked(harness):
    strategy = awaiting_payment()
    choking = await harness.start(strategy, Order(order_id="1", customer="choking"))
    await harness.publish(strategy, Paid(cents=5), key="1")
    assert (await choking.wait()).status == "blocked"
    await choking.pause()
    assert (await (await harness.start(strategy, Order(order_id="1"))).result()).seen == ["paid 5"]
