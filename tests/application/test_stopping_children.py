"""A child that its parent no longer wants stops at once, and its effects can still be undone."""

from datetime import timedelta

import pytest

from perdure import END, START, Strategy
from perdure_protocol import jobs, limits
from perdure_workflows.runs import sending
from tests.application.orders import Order, Paid
from tests.application.test_children import Parcel, family, ledger, order, shipping
from tests.application.test_findings import job_of, until
from tests.application.test_turns import desk, start

DAY = timedelta(days=1)


def parcel(state):
    return Parcel(order_id=state.order_id)


def fails(*_):
    raise OSError("down")


def sends_later(done):
    child = Strategy("shipping", Parcel)
    send = child.effect(name="send")(lambda state: done.append("send"))
    child.chain(START, child.sleep("nap", 600), send, END)
    return child


def exclusive():
    return Strategy("order", Order, exclusive=lambda state: state.customer)


async def taken_for_ever(harness, run_id):
    (await job_of(harness, run_id, jobs.Call)).tries += 1


@pytest.mark.parametrize("how", ["cancel", "undo", "rollback"])
async def test_a_child_stops_while_its_parent_is_still_busy(harness, how):
    done, strategy = [], Strategy("order", Order)
    child = shipping(done, asks=True)
    ship = strategy.child("ship", child, input=lambda s: Parcel(order_id="1"), wait=False)
    charge = strategy.activity(
        "charge", "Charge", task_queue="billing", effect=True, undo="NobodyServesThis"
    )
    strategy.chain(START, ship, charge, strategy.approval("ok", question="?"), END)
    harness.activities = {"Charge": lambda *_: None}
    parent = await harness.start(strategy, Order(order_id="1"), id="p")
    if how == "cancel":
        taken = await job_of(harness, "p", jobs.Call)
        taken.tries += 1  # Its worker has taken it, and never answers.
        harness.activities = {}
        await parent.cancel()
    else:
        await harness.advance()
        await (parent.cancel(undo=True) if how == "undo" else parent.rollback(0))
    await harness.advance(1)
    status = await parent.status()
    assert status.status == "working"
    stopped = await harness.run(status.children[0]).status()
    assert (stopped.status, stopped.approvals) == ("canceled" if how == "cancel" else "waiting", [])
    await harness.advance(limits.HOLD_MS / 1000)
    assert (await harness.run(stopped.id).status()).status == "canceled"


async def test_a_parents_late_cancel_does_not_stop_the_undos_of_its_child(harness):
    done = []
    parent, child = await family(harness, order(shipping(done, asks=True)))
    await parent.cancel(undo=True)
    await job_of(harness, child.id, jobs.Plan)
    body = sending.body_of(from_parent="cancel")
    await sending.signal(harness.temporal, child.id, "cancel", body)
    await harness.advance(60)
    assert done == ["book 1", "unbook 1"] and await ledger(parent) == [("ship", "undone")]


async def test_it_stops_while_its_reopened_parent_waits_for_a_turn(harness):
    done, strategy = [], exclusive()
    ship = strategy.child("ship", sends_later(done), input=parcel, wait=False)
    strategy.chain(START, strategy.approval("ok", question="?"), ship, END)
    parent, holder = await start(harness, strategy, "a", "b")
    await parent.wait()
    await parent.approve()
    await harness.advance(2)
    await parent.rollback("ship")
    await harness.advance(DAY)
    await holder.reject()
    await harness.advance(60)
    assert done == [] and await ledger(parent) == [("ship", "undone")]


async def test_it_stops_while_its_failed_block_waits_for_an_effect(harness):
    done, strategy = [], Strategy("order", Order)
    ship = strategy.child("ship", sends_later(done), input=parcel)
    charge = strategy.activity("charge", "Charge", task_queue="b", effect=True, timeout=3_600)
    check = strategy.receive(Paid, name="check", retries=0)(lambda state, message: fails())
    both = strategy.parallel("both", strategy.parallel("inner", ship, charge), check)
    strategy.chain(START, both, END)
    strategy.edge(both, END, on="error")
    parent, child = await family(harness, strategy)
    await taken_for_ever(harness, parent.id)
    await parent.send(Paid(cents=1))
    await harness.advance(700)
    assert done == [] and (await child.status()).status == "canceled"


async def test_it_keeps_its_turn_until_it_is_undone(harness):
    strategy, child = Strategy("order", Order), desk(done := [])
    ship = strategy.child("ship", child, input=lambda state: Order(order_id="child"))
    strategy.chain(START, ship, END)
    parent, _ = await family(harness, strategy)
    await harness.advance(5)
    await start(harness, child, "other")
    await parent.cancel(undo=True)
    await harness.advance(60)
    assert done == ["begin child", "undo child", "begin other"]


async def test_the_undos_of_its_own_rollback_go_on(harness):
    done, middle, strategy = [], Strategy("middle", Order), Strategy("order", Order)
    ship = middle.child("ship", shipping(done), input=parcel)
    middle.chain(START, ship, middle.approval("ok", question="?"), END)
    strategy.chain(START, strategy.child("middle", middle, input=lambda state: state), END)
    parent, child = await family(harness, strategy)
    await child.rollback(START)
    latest = harness._server.latest
    await until(harness, lambda: any(undo.child for undo in latest[child.id].machine.run.undos))
    await parent.cancel(undo=True)
    await harness.advance(600)
    assert done == ["book 1", "unbook 1"]
    assert await ledger(parent) + await ledger(child) == [("middle", "undone"), ("ship", "undone")]


async def test_the_turn_waits_for_a_child_whose_undo_a_cancel_dropped(harness):
    begun, child, strategy = [], Strategy("shipping", Parcel), exclusive()
    book = child.activity("book", "Book", task_queue="c", effect=True, undo="Unbook", timeout=3_600)
    child.chain(START, book, END)
    begin = strategy.node(name="begin")(lambda state: begun.append(state.order_id))
    pay = strategy.effect(name="pay", undo=lambda state: fails())(lambda state: None)
    both = strategy.parallel("both", strategy.child("ship", child, input=parcel), pay)
    strategy.chain(START, begin, both, END)
    parent, _ = await start(harness, strategy, "a", "b")
    await harness.advance(2)
    await taken_for_ever(harness, (await parent.status()).children[0])
    await parent.rollback("both")
    await harness.advance(20)
    await parent.cancel()
    await harness.advance(20)
    assert begun == ["a"]


async def test_a_parent_that_keeps_its_turn_for_a_blocked_child_says_so(harness):
    child = Strategy("shipping", Parcel)
    child.chain(START, child.effect(name="book", undo=lambda state: fails())(lambda s: None), END)
    parent, child = await family(harness, order(child, exclusive=lambda state: state.customer))
    await parent.cancel(undo=True)
    await harness.advance(60)
    await parent.cancel()
    await harness.advance(DAY)
    status = await parent.status()
    assert status.status == "blocked" and f"perdure resolve {child.id}" in status.reason
    await child.cancel()
    await harness.advance(5)
    assert (await parent.status()).status == "canceled"


def above(child, name="middle"):
    """A strategy that starts `child` and completes."""
    strategy = Strategy(name, Parcel)
    strategy.chain(START, strategy.child("on", child, input=lambda s: s, wait=False), END)
    return strategy


def slow_to_undo(child):
    strategy = Strategy("order", Order)
    ship = strategy.child("ship", child, input=parcel)
    pay = strategy.effect(name="pay", undo=lambda state: fails())(lambda state: None)
    strategy.chain(START, ship, pay, strategy.approval("ok", question="?"), END)
    return strategy


@pytest.mark.parametrize("how", ["undo", "rollback"])
async def test_what_a_completed_child_left_going_stops_too(harness, how):
    done = []
    strategy = slow_to_undo(above(above(sends_later(done)), "upper"))
    parent, _ = await family(harness, strategy)
    await harness.advance(5)
    await (parent.cancel(undo=True) if how == "undo" else parent.rollback(0))
    await harness.advance(700)
    assert done == [] and (await parent.status()).status == "blocked"
    await parent.pause()
    await parent.resolve(done=True)
    await harness.advance(60)
    assert done == [] and await ledger(parent) == [("ship", "undone"), ("pay", "undone")]


async def test_what_stands_further_down_is_named_with_its_run(harness):
    parent, child = await family(harness, slow_to_undo(above(sends_later([]))))
    await harness.advance(700)
    [sender] = (await child.status()).children
    assert f"perdure log {child.id}" in (await parent.rollback(0)).reason
    await parent.cancel(undo=True)
    await harness.advance(5)
    await parent.resolve(done=True)
    await harness.advance(60)
    assert f"'send' of run {sender} stands" in (await parent.status()).reason


async def test_an_undo_that_waits_for_a_stopped_childs_turn_says_how_to_go_on(harness):
    done, strategy = [], Strategy("order", Order)
    child, later = desk(done), Strategy("later", Order)
    late = later.child("late", child, input=lambda state: Order(order_id="late"))
    later.chain(START, later.sleep("nap", 600), late, END)
    first = strategy.child("first", later, input=lambda state: state, wait=False)
    second = strategy.child("second", child, input=lambda state: Order(order_id="early"))
    strategy.chain(START, first, second, strategy.approval("ok", question="?"), END)
    parent, _ = await family(harness, strategy)
    await harness.advance(5)
    napper, early = map(harness.run, (await parent.status()).children)
    await early.approve()
    await harness.advance(700)
    [holder] = (await napper.status()).children
    await parent.cancel(undo=True)
    await harness.advance(60)
    assert f"perdure cancel {holder} --undo" in (await parent.status()).reason
    await harness.run(holder).cancel(undo=True)
    await harness.advance(60)
    assert done[-2:] == ["undo late", "undo early"]
    assert await ledger(parent) == [("first", "undone"), ("second", "undone")]


async def test_an_effect_that_was_resolved_as_not_done_is_not_said_to_stand(harness):
    strategy = Strategy("order", Order)
    strategy.chain(START, strategy.effect(name="pay")(lambda state: fails()), END)
    run = await harness.start(strategy, Order(order_id="1"))
    await run.wait()
    await run.pause()
    await run.resolve(done=False)
    await run.cancel(undo=True)
    await harness.advance(5)
    assert (await run.status()).reason == "Canceled."
    assert await ledger(run) == [("pay", "not_done")]
