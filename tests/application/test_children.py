"""Child runs, in the Harness. `test_real_children.py` has the tests that need real processes."""

from datetime import timedelta

import pytest
from pydantic import BaseModel

from perdure import END, START, Budget, DefinitionError, Fail, RunBlocked, Strategy, Usage
from perdure.testing import Harness, crash_everywhere
from perdure_protocol import limits
from tests.application.orders import Order, listed


class Parcel(BaseModel):
    order_id: str
    label: str = ""


def shipping(done, *, asks=False, undo=True, version=1, state=Parcel, field="label"):
    strategy = Strategy("shipping", state, version=version)
    unbook = (lambda parcel: done.append(f"unbook {parcel.order_id}")) if undo else None

    @strategy.effect(undo=unbook, idempotent=True)
    def book(parcel, ctx):
        if parcel.order_id == "bad":
            raise Fail("no such address")
        done.append(f"book {parcel.order_id}")
        ctx.spend(Usage(input_tokens=100))
        setattr(parcel, field, f"L-{parcel.order_id}")

    steps = [strategy.approval("ok", question="?")] if asks else []
    strategy.chain(START, book, *steps, END)
    return strategy


def order(child, *, wait=True, version=1, name="ship", field="label", **options):
    strategy = Strategy("order", Order, version=version, **options)
    take = lambda state, final: state.seen.append(getattr(final, field))  # noqa: E731
    first = lambda state: {"order_id": state.order_id}  # noqa: E731
    ship = strategy.child(name, child, input=first, output=take if wait else None, wait=wait)
    note = strategy.node(name="note")(lambda state: None)
    strategy.chain(START, ship, note, strategy.approval("close", question="?"), END)
    return strategy


async def family(harness, strategy, order_id="1", **options):
    parent = await harness.start(strategy, Order(order_id=order_id), id="p", **options)
    await harness.advance()
    return parent, harness.run((await parent.status()).children[-1])


async def ledger(run):
    return [(effect.node, effect.status) for effect in await run.effects()]


async def test_a_parent_gets_its_childs_final_state_and_the_two_link_to_each_other(harness):
    parent = await harness.start(order(shipping([])), Order(order_id="1"), subject="ada")
    status = await parent.wait()
    assert status.at == ["close"] and (await parent.state()).seen == ["L-1"]
    [effect] = await parent.effects()
    assert (effect.node, effect.status, [effect.child]) == ("ship", "done", status.children)
    child = await harness.run(effect.child).status()
    assert (child.strategy, child.status, child.parent) == ("shipping", "completed", parent.id)
    assert (await harness.erase_subject("ada", end=True)).runs == sorted([parent.id, child.id])


async def test_a_parent_waits_as_long_as_its_child_and_says_so(harness):
    parent, child = await family(harness, order(shipping([], asks=True)))
    assert (
        await parent.wait()
    ).reason == f"'ship' waits for its child, run {child.id}, which is waiting."
    with pytest.raises(TimeoutError, match="waiting for ever"):
        await parent.result()
    await harness.advance(timedelta(days=2))
    before = harness.now
    await child.approve()
    assert (await parent.wait()).at == ["close"] and harness.now == before


async def test_a_parent_that_does_not_wait_ends_and_its_child_goes_on(harness):
    parent, child = await family(harness, order(shipping([], asks=True), wait=False))
    await parent.approve()
    await parent.result()
    await child.approve()
    assert (await child.result())["label"] == "L-1"


@pytest.mark.parametrize("wait", [True, False])
async def test_a_crash_anywhere_starts_one_child(wait):
    async def scenario(harness):
        parent, _ = await family(harness, order(shipping([]), wait=wait))
        await harness.advance(60)
        children = await listed(harness.runs(strategy="shipping"))
        return len(children), (await parent.state()).seen, (await parent.status()).at

    async def patient(harness):
        await harness.start(order(shipping([]), wait=wait), Order(order_id="1"), id="p")
        await harness.advance(60)
        return await scenario(harness)

    drill = await crash_everywhere(patient)
    assert drill.outcome == (1, ["L-1"] * wait, ["close"]) and not drill.in_doubt


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("undo", [True, False])
async def test_a_cancel_reaches_the_child(harness, wait, undo):
    parent, child = await family(harness, order(shipping(done := [], asks=True), wait=wait))
    await parent.cancel(undo=undo)
    assert (await parent.wait()).status == (await child.wait()).status == "canceled"
    assert done == ["book 1", *["unbook 1"] * undo]
    assert await ledger(parent) == [("ship", "undone" if undo else "done")]


async def test_cancel_with_undo_reopens_a_child_that_has_completed(harness):
    parent, child = await family(harness, order(shipping(done := [])))
    await parent.cancel(undo=True)
    assert (await parent.wait()).reason == "Canceled."
    assert done == ["book 1", "unbook 1"] and await ledger(child) == [("book", "undone")]
    assert (await child.status()).reason == "Its parent, run p, took it back."


@pytest.mark.parametrize("asks", [True, False])
async def test_cancel_with_undo_says_what_the_child_could_not_undo(harness, asks):
    parent, child = await family(harness, order(shipping([], undo=False, asks=asks)))
    await parent.cancel(undo=True)
    said = f"Not wholly undone: ship. In run {child.id}: 'book' stands."
    assert (await parent.wait()).reason == f"Canceled. {said}"
    assert await ledger(parent) == [("ship", "left")]


@pytest.mark.parametrize("asks", [True, False])
async def test_a_rollback_undoes_the_child_before_it_starts_another(harness, asks):
    parent, first = await family(harness, order(shipping(done := [], asks=asks)))
    assert (await parent.rollback("ship", set={"order_id": "2"})).accepted
    status = await parent.wait()
    assert done == ["book 1", "unbook 1", "book 2"] and len(status.children) == 2
    assert (await first.status()).status == "canceled"


@pytest.mark.parametrize("asks", [True, False])
async def test_a_rollback_past_a_child_that_cannot_be_undone_must_keep_or_repeat_it(harness, asks):
    parent, child = await family(harness, order(shipping(done := [], undo=False, asks=asks)))
    assert [each.child for each in (await parent.preview_rollback("ship")).undecided] == [child.id]
    assert "Say --keep ship" in (await parent.rollback("ship")).reason
    assert (await parent.rollback("ship", keep=["ship"])).accepted
    await harness.advance()
    if asks:
        await child.approve()
    status = await parent.wait()
    assert (await parent.state()).seen == ["L-1"] and done == ["book 1"]
    assert status.children == [child.id] and status.usage.tokens == 100


async def test_a_rollback_stops_if_the_child_turns_out_not_to_be_undone(harness):
    parent, child = await family(harness, order(shipping(done := [])))
    harness.deploy(shipping(done, undo=False))
    await parent.rollback("ship")
    status = await parent.wait()
    assert status.status == "blocked" and f"In run {child.id}: 'book' stands." in status.reason
    assert done == ["book 1"]
    await parent.resolve(done=True)
    assert (await parent.wait()).at == ["close"]


async def test_a_fork_that_keeps_the_child_waits_for_it_and_never_cancels_it(harness):
    parent, child = await family(harness, order(shipping([], asks=True)))
    forks = [await parent.fork("ship", id=id, keep=["ship"]) for id in "ab"]
    for fork in forks:
        await fork.resume()
        await fork.wait()
    await forks[0].cancel()
    await harness.advance()
    assert (await child.approve()).accepted
    await harness.advance(60)
    assert (await forks[1].state()).seen == (await parent.state()).seen == ["L-1"]


async def test_a_childs_usage_counts_once_in_the_budget_of_a_parent_that_waits(harness):
    strategy = order(shipping([], asks=True), budget=Budget(tokens=50))
    parent, child = await family(harness, strategy)
    await harness.advance(timedelta(hours=1))
    assert (await parent.status()).usage.tokens == 100
    await child.approve()
    status = await parent.wait()
    assert status.usage.tokens == 100 and "used 100 of its budget of 50 tokens" in status.reason


async def test_a_child_that_fails_blocks_its_parent_until_it_is_mended(harness):
    parent, child = await family(harness, order(shipping([])), "bad")
    with pytest.raises(RunBlocked, match=f"ChildFailed: run {child.id} ended as failed: no such"):
        await parent.result()
    await child.rollback(START, set={"order_id": "1"})
    await parent.resume()
    assert (await parent.wait()).at == ["close"] and (await parent.state()).seen == ["L-1"]


@pytest.mark.parametrize("end", ["ChildRejected", "ChildCanceled"])
async def test_a_child_that_does_not_complete_takes_its_parents_error_edge(harness, end):
    strategy = order(shipping([], asks=True))
    sorry = strategy.node(name="sorry")(lambda state, ctx: state.seen.append(ctx.error.type))
    strategy.edge("ship", sorry, on="error")
    strategy.edge(sorry, END)
    parent, child = await family(harness, strategy)
    if end == "ChildRejected":
        await child.reject()
    else:
        harness._server.latest[child.id].close("workflow_execution_terminated")
    assert (await parent.result()).seen == [end]


@pytest.mark.parametrize("order_id", ["1", "x" * 9_000])
async def test_a_child_that_completed_and_is_gone_never_counts_as_failed(harness, order_id):
    strategy = order(shipping([], asks=True))
    strategy.edge("ship", END, on="error")
    parent, child = await family(harness, strategy, order_id)
    await parent.pause()
    await child.approve()
    await child.result()
    await harness.erase(child.id)  # As Temporal does when its retention ends.
    await parent.resume()
    status = await parent.wait()
    if order_id == "1":
        assert (await parent.state()).seen == ["L-1"] and status.usage.tokens == 100
    else:
        assert status.status == "blocked" and "rollback p --to ship --repeat ship" in status.reason
        assert (await parent.rollback("ship", repeat=["ship"])).accepted


async def test_an_outcome_that_was_rolled_back_is_not_used_once_the_child_is_gone(harness):
    parent, child = await family(harness, order(shipping([], asks=True)))
    await parent.pause()
    await child.approve()
    await child.result()
    await child.rollback("book")
    await child.wait()
    await harness.erase(child.id, end=True)
    await parent.resume()
    assert "ChildNotFound" in (await parent.wait()).reason


async def test_a_parent_is_blocked_while_the_undo_of_its_child_is(harness):
    child = Strategy("shipping", Parcel)
    child.chain(START, child.effect(name="book", undo=lambda p: 1 / 0)(lambda p: None), END)
    parent, booked = await family(harness, order(child))
    await parent.cancel(undo=True)
    status = await parent.wait()
    assert status.status == "blocked" and f"perdure resolve {booked.id} --done" in status.reason
    await booked.resolve(done=True)
    assert (await parent.wait()).status == "canceled" and await ledger(parent) == [
        ("ship", "undone")
    ]


async def test_a_canceled_parent_keeps_its_turn_until_its_child_has_stopped(harness):
    strategy = order(shipping(done := [], asks=True), exclusive=lambda state: state.customer)
    first, second = [await harness.start(strategy, Order(order_id=id)) for id in "12"]
    runs = harness._server.latest.values()
    while not any(
        job.acts and job.job.name == "book" for r in runs for job in r.activities.values()
    ):
        await harness._move()
    served = harness._workers.pop("shipping")  # With its effect in flight.
    await harness.advance()
    child = harness.run((await first.status()).children[0])
    await first.cancel()
    await harness.advance(60)
    assert (await first.status()).reason.endswith(f"its child, run {child.id}, which is working.")
    assert (await second.status()).children == []
    harness._workers["shipping"] = served
    await harness.advance()
    assert (await first.status()).status == "canceled" and done == ["book 1", "book 2"]


async def test_a_parent_is_blocked_while_its_child_is(harness):
    child = Strategy("shipping", Parcel)
    child.chain(START, child.node(name="pack", retries=0)(lambda parcel: 1 / 0), END)
    parent = await harness.start(order(child), Order(order_id="1"))
    with pytest.raises(RunBlocked, match="which is blocked: Node 'pack' failed: ZeroDivision"):
        await parent.result()


async def test_a_parent_that_fails_cancels_the_children_that_it_waits_for(harness):
    strategy = Strategy("order", Order)
    ship = strategy.child("ship", shipping([], asks=True), input=lambda s: Parcel(order_id="1"))
    strategy.chain(
        START, strategy.parallel("both", ship, strategy.approval("ok", question="?")), END
    )
    parent, child = await family(harness, strategy)
    await parent.reject()
    assert (await parent.wait()).status == "rejected" and (await child.wait()).status == "canceled"


async def test_a_map_has_a_child_for_each_item_across_continue_as_new(harness):
    class Batch(BaseModel):
        orders: list[Order]

    harness._services.segment_events = 10
    item, batch = Strategy("item", Order), Strategy("batch", Batch)
    take = lambda state, final: state.seen.append(final.label)  # noqa: E731
    first = lambda state: Parcel(order_id=state.order_id)  # noqa: E731
    item.chain(START, item.child("ship", shipping([]), input=first, output=take), END)
    into = lambda state, orders: setattr(state, "orders", orders)  # noqa: E731
    batch.chain(START, batch.map("each", item, over=lambda s: s.orders, into=into), END)
    run = await harness.start(batch, Batch(orders=[Order(order_id=str(n)) for n in range(10)]))
    assert [each.seen for each in (await run.result()).orders] == [[f"L-{n}"] for n in range(10)]
    assert len({effect.child for effect in await run.effects()}) == 10


async def test_a_loop_starts_a_new_child_each_time_round(harness):
    harness._services.segment_events = 5
    strategy = Strategy("order", Order)
    first = lambda state: Parcel(order_id=str(len(state.seen)))  # noqa: E731
    take = lambda state, final: state.seen.append(final.label)  # noqa: E731
    ship = strategy.child("ship", shipping([]), input=first, output=take)
    strategy.chain(START, ship, ship)
    strategy.edge(ship, END, when=lambda state: len(state.seen) == 3)
    run = await harness.start(strategy, Order(order_id="1"))
    assert (await run.result()).seen == ["L-0", "L-1", "L-2"]


class Tracked(BaseModel):
    order_id: str
    tracking: str = ""


def shipping_2():
    new = shipping([], asks=True, version=2, state=Tracked, field="tracking")
    new.migration(from_version=1)(
        lambda old: {"order_id": old["order_id"], "tracking": old["label"]}
    )
    return new


async def test_a_parent_that_migrates_alone_converts_the_final_state_of_its_old_child(harness):
    parent, child = await family(harness, order(shipping([], asks=True)))
    new = order(shipping_2(), version=2, name="send", field="tracking")
    assert [each.verdict for each in (await harness.check(new)).runs] == ["blocked"]
    new.migration(from_version=1, nodes={"ship": "send"})
    harness.deploy(new)
    await child.approve()
    assert (await parent.wait()).version == 2 and (await child.status()).version == 1
    assert (await parent.state()).seen == ["L-1"]


async def test_a_parent_waits_for_a_worker_that_can_read_its_newer_child(harness):
    parent, child = await family(harness, order(shipping([], asks=True)))
    harness.deploy(shipping_2())
    await child.approve()
    await harness.advance(600)
    assert "ended on version 2, which the parent's workers lack" in (await parent.status()).reason
    harness.deploy(order(shipping_2(), field="tracking"))
    await parent.wait()
    assert (await parent.state()).seen == ["L-1"]


async def test_a_migration_cannot_forget_a_child_that_the_run_waits_for(harness):
    _, child = await family(harness, order(shipping([], asks=True)))
    new = Strategy("order", Order, version=2)
    new.chain(START, new.effect(name="ship", undo=print)(lambda state: None), END)
    [found] = (await harness.check(new)).runs
    assert f"it waits for its child, run {child.id}" in found.reason


async def test_children_nest_only_so_deep(harness, monkeypatch):
    monkeypatch.setattr(limits, "CHILD_DEPTH", 3)
    strategy = Strategy("order", Order)
    strategy.chain(START, strategy.child("again", strategy, input=lambda state: state), END)
    run = await harness.start(strategy, Order(order_id="1"))
    assert "children nest at most 3 deep" in (await run.wait()).reason
    assert len(await listed(harness.runs())) == 4


async def test_an_input_that_does_not_fit_starts_no_child(harness):
    strategy = Strategy("order", Order)
    strategy.chain(START, strategy.child("ship", shipping([]), input=lambda state: {}), END)
    run = await harness.start(strategy, Order(order_id="1"))
    assert "its input is not a valid Parcel" in (await run.wait()).reason
    await run.cancel()
    assert (await run.wait()).children == [] and await ledger(run) == [("ship", "not_done")]


def test_an_output_needs_a_wait():
    strategy = Strategy("order", Order)
    node = strategy.child(
        "ship", "shipping", input=lambda s: s, output=lambda s, f: None, wait=False
    )
    strategy.chain(START, node, END)
    with pytest.raises(DefinitionError, match="output= would never be called"):
        Harness(strategy)
