"""An effect is never silently repeated. The bank, in another process, counts the payments."""

import signal

import pytest

import perdure
from perdure import END, START, Fail, NotDone
from tests.runs.helpers import REFUND, Order, arrives, logged, named
from tests.support.bank import call


async def killed_during(step, kind, project, client, bank, *, then=None):
    """A run whose worker was killed during a call to the bank, and which has another.

    The payment is of `kind`, unless `then` gives the second worker another.
    """
    worker = await project.worker(REFUND, env={"KIND": kind})
    bank.hold(step)
    run = await client.start(project.name, {})
    await arrives(bank, step)
    worker.kill()
    bank.release(step)
    await project.worker(REFUND, env={"KIND": then or kind})
    return run


async def test_an_idempotent_effect_killed_after_paying_is_retried_with_its_key(
    project, client, bank
):
    run = await killed_during("pay", "idempotent", project, client, bank)
    final = await run.result()
    first, second = bank.calls("pay")
    assert (first["key"], first["done"], second["done"]) == (second["key"], True, False)
    assert final["receipt"] == first["receipt"]


async def test_a_reconciled_effect_killed_after_paying_is_looked_up(project, client, bank):
    run = await killed_during("pay", "reconciled", project, client, bank)
    final = await run.result()
    [payment] = bank.calls("pay")
    assert final["receipt"] == payment["receipt"]


async def test_a_reconciled_effect_killed_before_paying_is_retried_only_after_it_settles(
    project, client, bank
):
    run = await killed_during("connect", "reconciled", project, client, bank)
    await run.result()
    assert bank.names() == ["lookup", "connect", "find", "find", "connect", "pay", "finish"]


async def test_a_bare_effect_killed_after_paying_waits_for_a_person(project, client, bank):
    run = await killed_during("pay", "bare", project, client, bank)
    status = await run.wait()
    [payment] = bank.calls("pay")
    assert status.status == "blocked"
    assert payment["reference"] in status.reason and f"perdure resolve {run.id}" in status.reason
    assert [effect.status for effect in await run.effects()] == ["unknown"]

    await run.resume()  # That is not a person's word on the payment.
    assert (await run.wait()).status == "blocked"
    assert "'receipt'" in (await run.resolve(done=True, set={"receipt": 5})).reason
    assert (await run.resolve(done=True, set={"receipt": payment["receipt"]})).accepted
    assert (await run.result())["receipt"] == payment["receipt"]
    assert len(bank.calls("pay")) == 1
    assert [effect.status for effect in await run.effects()] == ["done"]


async def test_an_effect_that_was_declared_idempotent_only_afterwards_is_not_retried(
    project, client, bank
):
    run = await killed_during("pay", "bare", project, client, bank, then="idempotent")
    assert (await run.wait()).status == "blocked"
    assert len(bank.calls("pay")) == 1


async def test_a_worker_that_was_frozen_starts_no_stale_effect_when_it_wakes(
    project, client, bank, freezable
):
    frozen, freeze = await freezable(REFUND)
    run = await client.start(project.name, {"reviewed": True})
    await run.wait()
    bank.hold("recheck")  # The last thing that an attempt does before its fence.
    await run.approve()
    await arrives(bank, "recheck")
    freeze()
    bank.release("recheck")

    other = await project.worker(REFUND)
    await run.result()
    other.kill()
    frozen.signal(signal.SIGCONT)
    witness = await client.start(project.name, {})
    await witness.result()
    assert await frozen.stop() == 0  # So every attempt that it held has run its course.
    assert [payment["run"] for payment in bank.calls("pay")] == [run.id, witness.id]


def paying(body, **options):
    strategy = named()
    strategy.effect(name="pay", backoff=0.01, **options)(body)
    strategy.chain(START, "pay", END)
    return strategy


async def test_an_exception_in_a_bare_effect_leaves_it_in_doubt_and_retry_allows_one_more(
    serve, client, bank
):
    strategy = paying(lambda state: state.notes.append(call("pay")))
    strategy.edge("pay", END, on="error")  # Not even an error edge steps over a doubt.
    bank.fail("pay", times=2)
    await serve(strategy)
    run = await client.start(strategy, Order())
    for attempts in (1, 2):
        assert "may or may not have happened" in (await run.wait()).reason
        assert len(bank.calls("pay")) == attempts
        assert (await run.resolve(done=False, command_id=f"retry-{attempts}")).accepted
        await run.wait()
        await run.resolve(done=False, command_id=f"retry-{attempts}")
    await run.result()
    assert (len(bank.calls("pay")), len(bank.done("pay"))) == (3, 1)


async def test_an_effect_that_says_it_was_not_done_is_retried(serve, client, bank):
    def pay(state, ctx):
        if ctx.attempt < 3:
            raise NotDone("the line is busy")
        call("pay")

    await serve(strategy := paying(pay))
    await (await client.start(strategy, Order())).result()
    assert bank.names() == ["pay"]


async def test_keys_differ_between_runs_loop_visits_and_items_and_not_between_tries(
    serve, client, bank
):
    body = paying(lambda state, ctx: state.notes.append(call("pay", key=ctx.key)), idempotent=True)
    strategy = named()
    each = strategy.map(
        "each", body, over=lambda _: [Order(), Order()], into=lambda s, r: s.notes.append("round")
    )
    strategy.chain(START, each, END)
    strategy.edge(each, each, when=lambda state: len(state.notes) < 2)
    bank.fail("pay", times=3)
    await serve(strategy)
    for _ in range(2):
        await (await client.start(strategy, Order())).result()
    assert len(bank.calls()) == 11
    assert len({each["key"] for each in bank.calls()}) == len(bank.done()) == 8


async def test_cancel_waits_for_an_effect_in_flight_and_can_undo_it(serve, client, bank):
    def reverse(state):
        call("reverse", of=state.notes[0])

    await serve(strategy := paying(lambda state: state.notes.append(call("pay")), undo=reverse))
    bank.hold("pay")
    run = await client.start(strategy, Order())
    await arrives(bank, "pay")
    assert (await run.cancel(undo=True)).accepted
    await logged(run, "cancel")
    assert (await run.status()).status == "working"
    bank.release("pay")
    with pytest.raises(perdure.RunCanceled):
        await run.result()
    assert [each["of"] for each in bank.calls("reverse")] == [bank.done("pay")[0]["receipt"]]


async def test_a_strategy_can_undo_when_it_fails_and_says_what_it_could_not(serve, client, bank):
    strategy = named(undo_on_failure=True)
    strategy.effect(name="pay", undo=lambda state: call("reverse"))(
        lambda s: s.notes.append(call("pay"))
    )
    strategy.effect(name="email")(lambda state: state.notes.append(call("email")))

    @strategy.effect(undo=lambda state: call("unship"))
    def ship(state):
        raise Fail("Out of stock.")

    strategy.chain(START, "pay", "email", ship, END)
    await serve(strategy)
    run = await client.start(strategy, Order())
    with pytest.raises(perdure.RunFailed, match=r"Out of stock\. Not undone: email\."):
        await run.result()
    assert bank.names() == ["pay", "email", "reverse"]
    statuses = {effect.node: effect.status for effect in await run.effects()}
    assert statuses == {"pay": "undone", "email": "left", "ship": "not_done"}
