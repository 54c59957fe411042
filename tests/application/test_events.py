"""Events by key, in the Harness. `test_real_events.py` has those that need real processes."""

import uuid
from datetime import timedelta

import pytest
from pydantic import BaseModel, field_validator

from perdure import END, START, DefinitionError, InvalidValue, Strategy
from perdure.testing import Harness, crash_everywhere
from perdure_protocol import limits
from tests.application.orders import Order, Paid, Shipped, awaiting_payment, listed, two_events

DAY = timedelta(days=1)


async def test_an_event_reaches_the_run_that_waits_for_its_key(harness):
    order = awaiting_payment()
    mine, other = [await harness.start(order, Order(order_id=id)) for id in ("1", "2")]
    assert (await mine.wait()).reason == "'paid' waits for an event with the key '1'."
    await harness.publish("order", {"cents": 5}, key=1)
    assert (await mine.wait()).status == "completed"
    assert (await mine.result()).seen == ["paid 5"]
    assert (await other.wait()).status == "waiting"
    assert await listed(harness.events()) == []


async def test_an_event_may_come_before_its_run_exists(harness):
    order = awaiting_payment()
    await harness.publish(order, Paid(cents=5), key="1", id="evt_1", by="stripe")
    [kept] = await listed(harness.events(strategy="order", key="1"))
    assert (kept.id, kept.key, kept.message, kept.status) == ("evt_1", "1", {"cents": 5}, "kept")
    run = await harness.start(order, Order(order_id="1"))
    assert (await run.wait()).status == "completed"
    [took] = [entry for entry in await run.log() if entry.summary == "took an event"]
    assert (took.by, took.detail) == ("stripe", "evt_1")


async def test_the_same_id_is_one_event_before_and_after_it_is_taken(harness):
    order = awaiting_payment()
    publish = lambda: harness.publish(order, Paid(cents=5), key="1", id="evt_1")  # noqa: E731
    assert [(await publish()).duplicate for _ in range(2)] == [False, True]
    await (await harness.start(order, Order(order_id="1"))).result()
    await harness.advance(DAY)
    assert (await publish()).duplicate
    assert (await (await harness.start(order, Order(order_id="1"))).wait()).status == "waiting"
    assert await listed(harness.events()) == []


async def test_one_event_goes_to_one_of_two_runs_and_the_next_to_the_other(harness):
    order = awaiting_payment()
    runs = [await harness.start(order, Order(order_id="1")) for _ in range(2)]
    await harness.advance()
    await harness.publish(order, Paid(cents=1), key="1")
    assert [(await run.wait()).status for run in runs] == ["completed", "waiting"]
    await harness.publish(order, Paid(cents=2), key="1")
    assert [(await run.result()).seen for run in runs] == [["paid 1"], ["paid 2"]]


@pytest.mark.parametrize("as_json", [False, True])
async def test_events_that_come_out_of_order_wait_for_their_own_nodes(harness, as_json):
    order = two_events()
    for event in (Shipped(carrier="dhl"), Paid(cents=5)):
        await harness.publish(order, event.model_dump() if as_json else event, key="1")
    run = await harness.start(order, Order(order_id="1"))
    assert (await run.result()).seen == ["paid 5", "dhl"]
    assert (await run.status()).warnings == []


async def test_an_event_is_kept_for_its_time_and_then_listed_as_expired(harness):
    order = awaiting_payment()
    receipt = await harness.publish(order, Paid(cents=5), key="1", keep=DAY)
    assert receipt.expires_at == harness.now + DAY
    await harness.advance(DAY)
    assert (await (await harness.start(order, Order(order_id="1"))).wait()).status == "waiting"
    assert [each.status for each in await listed(harness.events())] == ["expired"]


async def test_an_event_that_is_there_beats_a_timeout_of_zero(harness):
    order = awaiting_payment(timeout=0)
    await harness.publish(order, Paid(cents=5), key="1")
    assert (await (await harness.start(order, Order(order_id="1"))).result()).seen == ["paid 5"]
    late = await harness.start(order, Order(order_id="1"))
    assert (await late.wait()).status == "rejected"


async def test_an_event_that_comes_after_the_timeout_is_listed(harness):
    order = awaiting_payment(timeout=DAY)
    run = await harness.start(order, Order(order_id="1"))
    await harness.advance(2 * DAY)
    await harness.publish(order, Paid(cents=5), key="1")
    await harness.advance()
    assert (await run.status()).status == "rejected"
    assert [each.status for each in await listed(harness.events())] == ["kept"]


@pytest.mark.parametrize("end", ["cancel", "terminate"])
async def test_an_event_that_a_run_held_but_never_read_goes_to_the_next(harness, end):
    order = awaiting_payment()
    first = await harness.start(order, Order(order_id="1", customer="choking"))
    await first.wait()
    await harness.publish(order, Paid(cents=5), key="1")
    await harness.advance()
    assert [(e.status, e.run) for e in await listed(harness.events())] == [("offered", first.id)]
    if end == "cancel":
        await first.cancel()
    else:
        harness._server.latest[first.id].close("workflow_execution_terminated")
    second = await harness.start(order, Order(order_id="1"))
    await harness.advance()
    assert (await second.result()).seen == ["paid 5"]


async def test_a_run_that_is_terminated_just_after_it_took_an_event_keeps_it(harness):
    order = awaiting_payment()
    first = await harness.start(order, Order(order_id="1"))
    await harness.publish(order, Paid(cents=5), key="1")
    execution = harness._server.latest[first.id]
    while not execution.machine.run.step:
        await harness._move()
    execution.close("workflow_execution_terminated")
    second = await harness.start(order, Order(order_id="1"))
    await harness.advance()
    assert (await second.wait()).status == "waiting"
    assert await listed(harness.events()) == []


async def test_a_paused_run_keeps_no_event_from_a_run_that_waits(harness):
    order = awaiting_payment(timeout=DAY)
    paused, other = [await harness.start(order, Order(order_id="1")) for _ in range(2)]
    await paused.wait()
    await paused.pause()
    await harness.publish(order, Paid(cents=5), key="1")
    assert (await other.result()).seen == ["paid 5"]


async def test_events_that_came_in_time_wait_for_a_paused_run_past_their_own(harness):
    run = await harness.start(order := two_events(timeout=3_600), Order(order_id="1"))
    await run.wait()
    await run.pause()
    for event in (Shipped(carrier="dhl"), Paid(cents=5)):
        await harness.publish(order, event, key="1", keep=3_600)
    await harness.advance(7_200)
    await run.resume()
    assert (await run.wait()).at == ["shipped"] and (await run.state()).seen == ["paid 5"]


async def test_an_event_that_is_kept_for_a_paused_run_goes_to_no_run_that_came_too_late(harness):
    paused = await harness.start(order := awaiting_payment(), Order(order_id="1"))
    await paused.wait()
    await paused.pause()
    await harness.publish(order, Paid(cents=5), key="1", keep=60)
    await harness.advance(120)
    late = await harness.start(order, Order(order_id="1"))
    assert (await late.wait()).status == "waiting"
    await paused.resume()
    assert (await paused.result()).seen == ["paid 5"]


async def test_a_message_by_id_also_satisfies_a_node_with_a_key(harness):
    order = awaiting_payment()
    run = await harness.start(order, Order(order_id="1"))
    await run.wait()
    await run.send(Paid(cents=1))
    await harness.publish(order, Paid(cents=2), key="1")
    assert (await run.result()).seen == ["paid 1"]
    await harness.advance()
    assert [(e.message, e.status) for e in await listed(harness.events())] == [
        ({"cents": 2}, "kept")
    ]


async def test_each_item_of_a_map_waits_for_its_own_key(harness):
    class Batch(BaseModel):
        orders: list[Order]

    batch = Strategy("batch", Batch)
    into = lambda state, orders: setattr(state, "orders", orders)  # noqa: E731
    batch.chain(
        START, batch.map("each", awaiting_payment(), over=lambda s: s.orders, into=into), END
    )
    run = await harness.start(batch, Batch(orders=[Order(order_id=str(n)) for n in range(12)]))
    for n in reversed(range(12)):
        await harness.publish(batch, Paid(cents=n), key=n)
    assert [each.seen for each in (await run.result()).orders] == [[f"paid {n}"] for n in range(12)]


async def test_a_node_in_a_loop_takes_each_event_once_in_order_across_continue_as_new(harness):
    harness._services.segment_events = 5
    order = awaiting_payment(then="paid")
    order.edge("paid", END, when=lambda state: len(state.seen) == 12)
    run = await harness.start(order, Order(order_id="1"))
    for cents in range(12):
        await harness.publish(order, Paid(cents=cents), key="1")
        if cents % 5 == 0:
            await run.wait()
    assert (await run.result()).seen == [f"paid {cents}" for cents in range(12)]


async def test_parallel_branches_on_one_key_each_get_the_event_of_their_type(harness):
    order = Strategy("order", Order)
    key = lambda state: state.order_id  # noqa: E731
    paid = order.receive(Paid, name="paid", key=key)(lambda s, e: s.seen.append(str(e.cents)))
    sent = order.receive(Shipped, name="sent", key=key)(lambda s, e: s.seen.append(e.carrier))
    order.chain(START, order.parallel("both", paid, sent), END)
    for event in ({"carrier": "dhl"}, {"cents": 5}):
        await harness.publish(order, event, key="1")
    assert (await (await harness.start(order, Order(order_id="1"))).result()).seen == ["5", "dhl"]


async def test_a_crash_anywhere_delivers_each_event_once():
    async def scenario(harness):
        order = two_events()
        await harness.publish(order, Shipped(carrier="dhl"), key="1")
        run = await harness.start(order, Order(order_id="1"))
        await run.wait()
        await harness.publish(order, Paid(cents=5), key="1")
        seen = (await run.result()).seen
        return seen, await listed(harness.events())

    drill = await crash_everywhere(scenario)
    assert drill.outcome == (["paid 5", "dhl"], []) and not drill.in_doubt


async def test_a_migration_that_changes_the_key_moves_the_run_to_the_new_one(harness):
    run = await harness.start(awaiting_payment(), Order(order_id="1"))
    await run.wait()
    new = awaiting_payment(version=2)
    new.migration(from_version=1)(lambda old: old | {"order_id": f"A-{old['order_id']}"})
    harness.deploy(new)
    await harness.migrate(new)
    await harness.publish(new, Paid(cents=1), key="1")
    await harness.publish(new, Paid(cents=2), key="A-1")
    assert (await run.result()).seen == ["paid 2"]


async def test_an_event_for_the_old_key_is_not_taken_by_a_run_that_it_makes_migrate(harness):
    run = await harness.start(awaiting_payment(), Order(order_id="1"))
    await run.wait()
    new = awaiting_payment(version=2)
    new.migration(from_version=1)(lambda old: old | {"order_id": "2"})
    harness.deploy(new)
    await harness.publish(new, Paid(cents=1), key="1")
    assert (await run.wait()).reason == "'paid' waits for an event with the key '2'."
    assert [each.status for each in await listed(harness.events())] == ["kept"]


async def test_a_rollback_and_a_fork_wait_for_an_event_of_their_own(harness):
    order = two_events()
    run = await harness.start(order, Order(order_id="1"))
    await harness.publish(order, Paid(cents=1), key="1")
    await run.wait()
    fork = await run.fork("paid", id="fork", set={"order_id": "2"})
    await fork.resume()
    await run.rollback("paid")
    for key in (1, 2):
        await harness.publish(order, Paid(cents=10 * key), key=key)
        await harness.publish(order, Shipped(carrier="dhl"), key=key)
    assert [(await each.result()).seen[0] for each in (run, fork)] == ["paid 10", "paid 20"]


async def test_an_event_that_a_validator_refuses_is_warned_of_and_does_not_block_the_next(harness):
    class Strict(BaseModel):
        cents: int

        @field_validator("cents")
        @classmethod
        def positive(cls, cents):
            assert cents > 0, "it must be positive"
            return cents

    order = Strategy("order", Order)
    paid = order.receive(Strict, name="paid", key=lambda s: s.order_id)(
        lambda state, event: state.seen.append(str(event.cents))
    )
    order.chain(START, paid, END)
    with pytest.raises(InvalidValue, match="it must be positive"):
        await harness.publish(order, {"cents": 0}, key="1")
    await harness.publish("order", {"cents": 0}, key="1", id="bad")
    await harness.publish("order", {"cents": 1}, key="1")
    run = await harness.start(order, Order(order_id="1"))
    assert (await run.result()).seen == ["1"]
    assert "Event 'bad' was not taken at 'paid'" in (await run.status()).warnings[0]
    assert [each.id for each in await listed(harness.events())] == ["bad"]


@pytest.mark.parametrize(
    ("strategy", "event", "options", "cause"),
    [
        ("odrer", {"cents": 1}, {}, "no strategy 'odrer' here"),
        ("plain", {"cents": 1}, {}, "none of its receive nodes has a key="),
        ("order", {"cents": "many"}, {}, "field 'cents'"),
        ("order", {"cents": 1, "cnets": 2}, {}, "no field 'cnets'"),
        ("order", {"cents": 1}, {"key": "k" * 256}, "1 to 255 characters, and this one has 256"),
        ("order", {"cents": 1}, {"key": ""}, "this one has 0"),
        ("order", {"cents": 1}, {"key": None}, "this one is None"),
        ("order", {"cents": 1}, {"key": 1.0}, "this one is a float"),
        ("order", {"cents": 1}, {"id": ""}, "An event's id"),
        ("order", {"cents": 1}, {"keep": 0}, "at least a second"),
        ("order", {"cents": 1}, {"keep": "1d"}, "seconds or a timedelta"),
        ("order", {"cents": "9" * 300_000}, {}, "at most 256 KB"),
    ],
)
async def test_a_bad_event_is_refused_as_it_is_given(harness, strategy, event, options, cause):
    plain = Strategy("plain", Order)
    plain.chain(START, END)
    harness.deploy(awaiting_payment(), plain)
    with pytest.raises(InvalidValue, match=cause):
        await harness.publish(strategy, event, **{"key": "1"} | options)
    assert await listed(harness.events()) == []


async def test_an_instance_of_another_class_is_not_taken_for_its_fields(harness):
    class PaymentFailed(BaseModel):
        cents: int

    class PaidByCard(Paid):
        pass

    harness.deploy(order := awaiting_payment())
    for strategy in (order, "order"):
        with pytest.raises(InvalidValue, match="is a PaymentFailed, and 'order' takes only Paid"):
            await harness.publish(strategy, PaymentFailed(cents=5), key="1")
    await harness.publish("order", PaidByCard(cents=5), key="1", id="evt_1")
    renamed = Strategy("order", Order)
    failed = renamed.receive(PaymentFailed, name="paid", key=lambda s: s.order_id)(print)
    renamed.chain(START, failed, END)
    assert "No run could take event 'evt_1'" in (await harness.check(renamed)).findings[0].reason
    harness.deploy(renamed)
    status = await (await harness.start(renamed, Order(order_id="1"))).wait()
    assert status.status == "waiting" and "class Paid, not PaymentFailed" in status.warnings[0]


@pytest.mark.parametrize("how", ["migrate", "resume"])
async def test_a_mended_key_function_reaches_a_run_that_waits(harness, how):
    def keyed_by(key):
        order = Strategy("order", Order)
        order.chain(START, order.receive(Paid, name="paid", key=key)(lambda s, e: None), END)
        return order

    run = await harness.start(keyed_by(lambda state: state.customer), Order(order_id="1"))
    await run.wait()
    harness.deploy(mended := keyed_by(lambda state: state.order_id))
    await harness.publish(mended, Paid(cents=5), key="1")
    await (harness.migrate(mended) if how == "migrate" else run.resume())
    assert (await run.wait()).status == "completed"


async def test_an_event_is_not_lost_to_a_run_that_is_gone(harness):
    order = two_events()
    gone, there = [await harness.start(order, Order(order_id="1")) for _ in range(2)]
    await harness.publish(order, Shipped(carrier="dhl"), key="1")
    await harness.advance()
    await harness.erase(gone.id, end=True)
    await harness.publish(order, Paid(cents=5), key="1")
    assert (await there.result()).seen == ["paid 5", "dhl"]


async def test_what_a_node_passes_it_passes_once_for_all_the_runs_that_wait_there(harness):
    order = two_events()
    runs = [await harness.start(order, Order(order_id="1")) for _ in range(5)]
    await harness.advance()
    for _ in range(5):
        await harness.publish(order, Shipped(carrier="dhl"), key="1")
    await harness.advance()
    summaries = [entry.summary for run in runs for entry in await run.log()]
    assert summaries.count("left an event for another node") == 5


async def test_a_key_takes_only_so_many_events(harness, monkeypatch):
    monkeypatch.setattr(limits, "EVENTS_PER_KEY", 2)
    order = awaiting_payment()
    for id in "aba":
        await harness.publish(order, Paid(cents=1), key="1", id=id, keep=DAY)
    with pytest.raises(InvalidValue, match="has had 2 events"):
        await harness.publish(order, Paid(cents=1), key="1")
    await harness.advance(DAY)
    assert not (await harness.publish(order, Paid(cents=1), key="1", id="a")).duplicate


async def test_a_uuid_in_the_state_matches_its_text(harness):
    class Job(BaseModel):
        id: uuid.UUID

    job = Strategy("job", Job)
    job.chain(START, job.receive(Paid, name="paid", key=lambda s: s.id)(lambda s, e: None), END)
    run = await harness.start(job, state := Job(id=uuid.uuid4()))
    await harness.publish("job", Paid(cents=1), key=str(state.id))
    assert await run.result() == state


async def test_a_key_that_the_state_cannot_give_blocks_the_run_with_the_cause(harness):
    run = await harness.start(awaiting_payment(), Order(order_id=""))
    status = await run.wait()
    assert status.status == "blocked" and "A key has 1 to 255 characters" in status.reason


def test_a_key_must_be_a_function():
    order = Strategy("order", Order)
    order.chain(START, order.receive(Paid, name="paid", key="order_id")(lambda s, e: None), END)
    with pytest.raises(DefinitionError, match="key of 'paid' must be a function"):
        Harness(order)


async def test_a_lost_waitlist_is_reported_and_resume_takes_a_new_place(harness):
    order = awaiting_payment()
    run = await harness.start(order, Order(order_id="1"))
    await run.wait()
    next(harness._server.waitlists()).close("workflow_execution_terminated")
    status = await run.status()
    assert status.status == "blocked" and f"perdure resume {run.id}" in status.reason
    assert (await run.resume()).accepted
    await harness.publish(order, Paid(cents=5), key="1")
    assert (await run.result()).seen == ["paid 5"]
