"""Erasure reaches the events that no run has taken."""

import pytest

from perdure import InvalidValue
from tests.application.orders import Order, Paid, Shipped, awaiting_payment, listed, two_events


async def test_erasing_a_person_reaches_their_events_and_no_others(harness):
    order = two_events()
    await (await harness.start(order, Order(order_id="1"), subject="ada")).wait()
    await harness.publish(order, Shipped(carrier="for her run"), key="1")
    await harness.publish(order, Shipped(carrier="about her"), key="2", subject="ada")
    await harness.publish(order, Shipped(carrier="under her name"), key="ada")
    await harness.publish(order, Shipped(carrier="bob's"), key="3", subject="bob")
    with pytest.raises(InvalidValue, match="Nothing was erased"):
        await harness.erase_subject("ada")
    assert len(await listed(harness.events())) == 4
    assert (await harness.erase_subject("ada", end=True)).events == 3
    assert [each.key for each in await listed(harness.events())] == ["3"]


async def test_erasing_a_run_spares_the_events_for_which_another_run_waits(harness):
    order = two_events()
    runs = [await harness.start(order, Order(order_id="1")) for _ in range(2)]
    await harness.publish(order, Shipped(carrier="dhl"), key="1")
    await harness.advance()
    assert [(await harness.erase(run.id, end=True)).events for run in runs] == [0, 1]


async def test_an_erased_event_is_not_delivered_nor_published_again(harness):
    order = awaiting_payment()
    await harness.publish(order, Paid(cents=5), key="1", id="evt_1")
    assert await harness.erase_events("order", key="1") == 1
    assert (await harness.publish(order, Paid(cents=5), key="1", id="evt_1")).duplicate
    assert (await (await harness.start(order, Order(order_id="1"))).wait()).status == "waiting"


async def test_an_event_that_a_run_has_passed_or_been_offered_is_erased_without_a_trace(harness):
    run = await harness.start(order := two_events(), Order(order_id="1"))
    await harness.publish(order, Shipped(carrier="secret van"), key="1", subject="ada")
    await run.wait()
    await harness.publish(order, Paid(cents=987654321), key="1", subject="ada")
    while not harness._server.latest[run.id].machine.run.tickets[0].offered:
        await harness._move()
    assert (await harness.erase_subject("ada")).events == 2
    assert (await run.wait()).at == ["paid"]
    history = b"".join(each.SerializeToString() for each in harness._server.latest[run.id].history)
    assert b"secret van" not in history and b"987654321" not in history
