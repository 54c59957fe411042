"""Starting, pausing and canceling a run."""

import pytest

import perdure
from perdure import END, START
from tests.runs.helpers import Order, arrives, closed, named
from tests.support.bank import call


def two_calls():
    strategy = named()
    for name in ("one", "two"):
        strategy.node(name=name)(lambda state, name=name: state.notes.append(call(name)))
    strategy.chain(START, "one", "two", END)
    return strategy


async def test_pause_lets_the_running_step_finish_and_starts_no_other(serve, client, bank):
    await serve(strategy := two_calls())
    bank.hold("one")
    run = await client.start(strategy, Order())
    await arrives(bank, "one")
    assert (await run.pause()).accepted
    bank.release("one")
    status = await run.wait()
    assert (status.status, status.at, bank.names()) == ("paused", ["two"], ["one"])
    await run.resume()
    await run.result()
    assert bank.names() == ["one", "two"]


@pytest.mark.parametrize("how", ["perdure", "temporal cancel", "temporal terminate"])
async def test_a_canceled_run_closes_without_waiting_for_its_node(serve, client, bank, how):
    await serve(strategy := two_calls())
    bank.hold("one")
    run = await client.start(strategy, Order())
    await arrives(bank, "one")
    handle = client.temporal.get_workflow_handle(run.id)
    await {
        "perdure": run.cancel,
        "temporal cancel": handle.cancel,
        "temporal terminate": handle.terminate,
    }[how]()
    assert (await closed(run)).status == "canceled"
    assert (await run.resume()).outcome == "refused"
    assert bank.names() == ["one"]


async def test_starting_twice_is_one_run_and_another_input_is_refused(serve, client, bank):
    strategy = two_calls()
    first = await client.start(strategy, Order(amount=1), id=strategy.name)
    assert "No worker serves" in (await first.status()).reason
    await serve(strategy)
    await first.result()
    again = await client.start(strategy, Order(amount=1), id=strategy.name)
    assert await again.result() == await first.result()
    assert bank.names() == ["one", "two"]
    with pytest.raises(perdure.InvalidValue, match="another input"):
        await client.start(strategy, Order(amount=2), id=strategy.name)
