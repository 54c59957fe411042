"""An effect in doubt, or one that was kept, where error edges and blocks meet it."""

import asyncio

import pytest
from pydantic import BaseModel

from perdure import END, START, Fail, NotDone, Strategy
from tests.runs.helpers import Order, named, note


def losing_its_first_reply(strategy, keys, **options):
    @strategy.effect(retries=0, **options)
    def pay(state, ctx):
        keys.append(ctx.key)
        if len(keys) == 1:
            raise TimeoutError("the reply was lost")

    return pay


@pytest.mark.parametrize("way_out", ["own edge", "block's edge", "skip"])
async def test_an_idempotent_effect_in_doubt_is_not_left_behind(harness, way_out):
    body, strategy, keys = Strategy("body", Order), named(), []
    body.chain(START, pay := losing_its_first_reply(body, keys, idempotent=True), END)
    on_error = "skip" if way_out == "skip" else "block"
    each = strategy.map("each", body, over=lambda _: [Order()], on_error=on_error)
    strategy.chain(START, each, END)
    if way_out == "own edge":
        body.edge(pay, pay, on="error")
    elif way_out == "block's edge":
        strategy.edge(each, each, on="error")
    run = await harness.start(strategy, Order())
    assert "may have happened all the same" in (await run.wait()).reason
    await run.resume()
    await run.result()
    assert keys == [keys[0]] * 2


async def test_resume_says_that_it_does_not_settle_a_doubt(harness):
    strategy, keys = named(), []
    strategy.chain(START, losing_its_first_reply(strategy, keys), END)
    run = await harness.start(strategy, Order())
    await run.wait()
    assert "`perdure resolve`" in (await run.resume()).reason
    assert ((await run.wait()).status, len(keys)) == ("blocked", 1)


async def test_an_effect_that_was_not_done_takes_its_error_edge(harness):
    strategy = named()

    @strategy.effect(idempotent=True, retries=0)
    def pay(state):
        raise NotDone("declined")

    strategy.chain(START, pay, END)
    strategy.edge(pay, note(strategy, "apologise"), on="error")
    strategy.edge("apologise", END)
    run = await harness.start(strategy, Order())
    assert (await run.result()).notes == ["apologise"]
    assert [effect.status for effect in await run.effects()] == ["not_done"]


async def test_a_retry_that_fails_the_run_does_not_speak_for_the_attempt_before_it(harness):
    strategy = named()

    @strategy.effect(idempotent=True)
    def pay(state, ctx):
        raise TimeoutError if ctx.attempt == 1 else Fail("It is paid already.")

    strategy.chain(START, pay, END)
    run = await harness.start(strategy, Order())
    assert (await run.wait()).status == "blocked"
    assert [effect.status for effect in await run.effects()] == ["unknown"]


async def test_a_failing_block_waits_until_a_siblings_doubt_is_resolved(harness):
    strategy, keys = named(), []

    @strategy.node(retries=1)
    def crm(state):
        raise ConnectionError

    both = strategy.parallel("both", losing_its_first_reply(strategy, keys), crm)
    strategy.chain(START, both, END)
    strategy.edge(both, note(strategy, "handled"), on="error")
    strategy.edge("handled", END)
    run = await harness.start(strategy, Order())
    await harness.advance(60)
    assert "may or may not have happened" in (await run.wait()).reason
    await run.resolve(done=True)
    assert (await run.result()).notes == ["handled"]
    assert ([effect.status for effect in await run.effects()], len(keys)) == (["done"], 1)


async def test_a_resolution_is_recorded_while_paused_so_the_effect_can_be_undone(harness):
    strategy, undone = named(), []
    pay = losing_its_first_reply(strategy, [], undo=undone.append)
    strategy.chain(START, pay, note(strategy, "later"), END)
    run = await harness.start(strategy, Order())
    await run.wait()
    await run.pause()
    await run.resolve(done=True)
    await run.cancel(undo=True)
    assert (await run.wait()).reason == "Canceled."
    assert len(undone) == 1


async def test_a_cancel_names_an_effect_that_an_earlier_rollback_left_standing(harness):
    strategy = named()
    strategy.effect(name="pay", undo=lambda state: None)(lambda state: None)
    strategy.chain(START, "pay", strategy.approval("hold", question="?"), END)
    run = await harness.start(strategy, Order())
    await run.wait()
    await run.rollback("pay", repeat=["pay"])
    await run.wait()
    await run.cancel(undo=True)
    assert "Not undone: pay" in (await run.wait()).reason


class Batch(BaseModel):
    amounts: list[int]
    receipts: list[str] = []


def paying_each(paid):
    body, strategy = Strategy("body", Order), named(Batch)

    @body.effect
    def pay(order):
        paid.append(order.amount)
        order.receipt = f"for {order.amount}"

    body.chain(START, pay, END)
    each = strategy.map(
        "each",
        body,
        over=lambda batch: [Order(amount=amount) for amount in batch.amounts],
        into=lambda batch, orders: batch.receipts.extend(order.receipt for order in orders),
    )
    strategy.chain(START, each, END)
    return strategy


async def test_a_kept_outcome_follows_its_item_to_another_place(harness):
    run = await harness.start(paying_each(paid := []), Batch(amounts=[1, 2]))
    await run.result()
    await run.rollback(0, keep=["pay"], set={"amounts": [3, 1, 2]})
    assert (await run.result()).receipts == ["for 3", "for 1", "for 2"]
    assert paid == [1, 2, 3]


@pytest.mark.parametrize(
    ("same", "receipt", "payments"), [(True, "for 1", [1]), (False, "for 7", [1, 7])]
)
async def test_a_person_says_whether_a_changed_item_is_the_one_that_was_kept(
    harness, same, receipt, payments
):
    run = await harness.start(paying_each(paid := []), Batch(amounts=[1]))
    await run.result()
    await run.rollback(0, keep=["pay"], set={"amounts": [7]})
    await run.resume()
    assert "kept, but for another item" in (await run.wait()).reason
    assert (await run.resolve(done=same)).accepted
    assert ((await run.result()).receipts, paid) == ([receipt], payments)


async def test_items_that_changed_together_can_each_reuse_a_kept_outcome(harness):
    run = await harness.start(paying_each(paid := []), Batch(amounts=[1, 2]))
    await run.result()
    await run.rollback(0, keep=["pay"], set={"amounts": [7, 8]})
    for index in range(2):
        await run.wait()
        assert (await run.resolve(done=True, effect=f"each[{index}]/pay")).accepted
    assert ((await run.result()).receipts, paid) == (["for 1", "for 2"], [1, 2])


async def test_set_is_refused_inside_a_block_that_already_has_its_input(harness):
    run = await harness.start(paying_each([]), Batch(amounts=[1]))
    await run.result()
    verdict = await run.rollback("each/pay", keep=["pay"], set={"amounts": [7]})
    assert "--to each" in verdict.reason


async def test_a_refused_retry_of_an_undo_does_not_speak_for_the_attempt_before_it(harness):
    strategy = named()

    def reverse(state, ctx):
        if ctx.attempt > 1:
            raise NotDone("busy")

    pay = strategy.effect(name="pay", idempotent=True, undo=reverse, retries=0)(lambda state: None)
    strategy.chain(START, pay, strategy.approval("ok", question="Keep it?"), END)
    run = await harness.start(strategy, Order())
    await run.wait()
    harness.crash(at="pay")
    await run.cancel(undo=True)
    assert (await run.wait()).status == "blocked"
    await run.cancel()
    await run.wait()
    assert [effect.status for effect in await run.effects()] == ["unknown"]


async def test_the_status_keeps_the_cause_of_a_doubt_after_a_resume(harness):
    strategy = named()
    strategy.chain(START, losing_its_first_reply(strategy, []), END)
    run = await harness.start(strategy, Order())
    await run.wait()
    await run.resume()
    assert "TimeoutError: the reply was lost" in (await run.wait()).reason


@pytest.mark.parametrize(
    ("said", "told"), [("no stock", "no stock. "), ("No stock!", "No stock! "), ("", "")]
)
async def test_what_is_added_to_a_reason_is_a_sentence_of_its_own(harness, said, told):
    strategy = named(undo_on_failure=True)

    @strategy.node
    def check(state):
        raise Fail(said)

    strategy.chain(START, strategy.effect(name="email")(lambda state: None), check, END)
    run = await harness.start(strategy, Order())
    assert (await run.wait()).reason == f"{told}Not undone: email."


@pytest.mark.parametrize("kind", ["node", "effect"])
async def test_a_cancellation_of_the_nodes_own_making_is_its_failure(harness, kind):
    async def impatient(state):
        task = asyncio.create_task(asyncio.Event().wait())
        task.cancel()
        await task

    strategy = named()
    strategy.chain(START, getattr(strategy, kind)(retries=0)(impatient), END)
    status = await (await harness.start(strategy, Order())).wait()
    assert "raised CancelledError" in status.reason
    assert bool(status.unresolved) == (kind == "effect")
