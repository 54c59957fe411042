"""`start(send=)` starts a run if need be, and sends to it either way."""

import pytest

from perdure import END, START, InvalidValue, RunExists, Strategy
from tests.application.orders import Order, Paid, Shipped, listed, two_events


def chat():
    strategy = Strategy("chat", Order)
    hear = strategy.receive(Shipped, name="hear")(lambda s, m: s.seen.append(m.carrier))
    strategy.chain(START, hear, hear)
    strategy.edge(hear, END, when=lambda state: state.seen[-1] == "bye")
    return strategy


async def test_start_with_a_message_starts_if_need_be_and_sends_either_way(harness):
    strategy = chat()
    for id, text in [("m1", "hi"), ("m1", "hi"), ("m2", "bye")]:
        first = Order(order_id=text)
        run = await harness.start(
            strategy, first, id="c", send=Shipped(carrier=text), command_id=id
        )
    assert await run.result() == Order(order_id="hi", seen=["hi", "bye"])
    with pytest.raises(InvalidValue, match="Run c is completed"):
        await harness.start(strategy, first, id="c", send=Shipped(carrier="again"))


async def test_start_with_a_message_that_fits_no_node_starts_nothing(harness):
    with pytest.raises(InvalidValue, match="The message is not valid"):
        await harness.start(chat(), Order(order_id="1"), id="c", send=Paid(cents=1))
    assert await listed(harness.runs()) == []


async def test_start_by_name_says_that_its_new_run_will_not_take_the_message(harness):
    harness.deploy(chat())
    with pytest.raises(InvalidValue, match="Run c has started, but will not take the message"):
        await harness.start("chat", Order(order_id="1"), id="c", send={"cents": 1})


async def test_start_with_a_message_never_sends_it_to_someone_elses_run(harness):
    run = await harness.start(strategy := chat(), Order(order_id="1"), id="c", subject="ada")
    for other, subject in [(strategy, "bob"), (two_events(), None)]:
        with pytest.raises(RunExists):
            message = Shipped(carrier="hi")
            await harness.start(other, Order(order_id="1"), id="c", subject=subject, send=message)
    assert (await run.wait()).queued == [] and (await run.state()).seen == []
