"""A run goes on in a new history every few steps here, and nobody can tell."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

from perdure import END, START, Budget, Strategy, Usage, Worker
from tests.storage.support import chain, expire, noise, until
from tests.support import bank as world


class Order(BaseModel):
    notes: list[str] = []
    heard: list[str] = []
    dollars: int = 3
    receipt: str = ""


class Word(BaseModel):
    text: str


def jot(state, ctx):
    state.notes.append(noise(3_000, len(state.notes)))
    ctx.spend(Usage(requests=1))


def jotting(strategy, name, count):
    strategy.node(name=name)(jot)
    strategy.edge(name, name, when=lambda state: len(state.notes) < count)
    return name


def pay(state, ctx):
    state.receipt = world.call("pay", ctx.key)


def refund(state, ctx):
    world.call("refund", ctx.key, paid=state.receipt, notes=len(state.notes))


async def push_on(client, run):
    """Sends commands that change nothing, until the run is in a new history."""
    before = await chain(client, run.id)
    for _ in range(20):
        assert (await run.set_budget(Budget(requests=1000))).accepted
        if await chain(client, run.id) != before:
            await run.wait()
            return
    raise AssertionError("The run never continued as new.")


async def test_a_request_its_deadline_its_verdict_and_usage_cross_histories(client, bank, name):
    strategy = Strategy(name, Order)
    review = strategy.approval("review", question="Pay?", show=["dollars"], expires=3600)
    hold = strategy.approval("hold", question="Close?")
    paying = strategy.effect(idempotent=True)(pay)
    strategy.chain(START, jotting(strategy, "jot", 7), review, paying, hold, END)
    async with Worker(client, [strategy], segment_events=5):
        run = await client.start(strategy, Order())
        [asked] = (await run.wait()).approvals
        await push_on(client, run)
        assert (await run.status()).approvals == [asked]
        assert asked.expires_at is not None

        assert (await run.approve(asked.id, by="ann", command_id="yes")).accepted
        await run.wait()
        await push_on(client, run)
        assert (await run.approve(asked.id, by="ann", command_id="yes")).accepted
        assert (await run.reject(asked.id, by="bob")).decided_by == "ann"
        status = await run.status()
    assert (status.at, status.usage.requests, bank.names()) == (["hold"], 7, ["pay"])
    assert [entry.by for entry in await run.log() if entry.kind == "decision"] == ["ann"]


async def test_a_deadline_set_in_an_earlier_history_still_falls_due(client, name):
    strategy, handle = Strategy(name, Order), client.temporal.get_workflow_handle(name)

    def fill_the_history_and_ask(state):
        """So the history ends as soon as the request is open, however slow the machine."""
        with ThreadPoolExecutor(1) as aside:
            for _ in range(5):
                aside.submit(asyncio.run, handle.signal("resume")).result()
        return "Pay?"

    review = strategy.approval("review", question=fill_the_history_and_ask, expires=3)
    strategy.chain(START, review, END)
    async with Worker(client, [strategy], segment_events=5):
        run = await client.start(strategy, Order(), id=name)
        await until(run, "rejected")
    assert len(await chain(client, run.id)) > 1


async def test_queued_messages_are_each_read_once_and_in_order(client, name):
    strategy = Strategy(name, Order)

    @strategy.receive(Word)
    def listen(state, word):
        state.heard.append(word.text)

    strategy.chain(START, listen, END)
    strategy.edge(listen, listen, when=lambda state: len(state.heard) < 13)
    words = [noise(9_000, n) if n % 4 == 0 else str(n) for n in range(12)]
    run = await client.start(strategy, Order())
    for index, word in enumerate(words):
        await run.send(Word(text=word), command_id=f"word-{index}")
    async with Worker(client, [strategy], segment_events=5):
        await until(run, "waiting")
        assert (await run.send(Word(text=words[0]), command_id="word-0")).accepted
        await run.send(Word(text="last"))
        assert (await run.result()).heard == [*words, "last"]
    assert len(await chain(client, run.id)) > 3


async def test_a_resolve_that_is_sent_again_in_a_later_history_allows_one_retry(client, bank, name):
    strategy = Strategy(name, Order)
    strategy.chain(START, strategy.effect(pay), END)
    bank.fail("pay", 2)
    async with Worker(client, [strategy], segment_events=5):
        run = await client.start(strategy, Order())
        await until(run, "blocked", "may or may not")
        assert (await run.resolve(done=False, command_id="retry")).accepted
        await until(run, "blocked", "may or may not")
        await push_on(client, run)

        assert (await run.resolve(done=False, command_id="retry")).accepted
        [effect] = await run.effects()
        stale = {"outcome": "retry", "key": effect.key, "attempt": 1}
        handle = client.temporal.get_workflow_handle(run.id)
        await handle.signal("resolve", stale | {"id": "retry"})
        await handle.signal("resolve", stale | {"id": "another"})
        await push_on(client, run)
        assert (await run.status()).status == "blocked"
    assert (len(bank.calls("pay")), bank.done()) == (2, [])


@pytest.mark.parametrize("stored", [True, False], ids=["past retention", "with no store"])
async def test_log_rollback_and_undo_reach_into_early_histories(client, bare, bank, name, stored):
    client, strategy = client if stored else bare, Strategy(name, Order)
    paying = strategy.effect(idempotent=True, undo=refund)(pay)
    hold = strategy.approval("hold", question="Close?")
    early, late = jotting(strategy, "early", 3), jotting(strategy, "late", 12)
    strategy.chain(START, early, paying, late, hold, END)
    async with Worker(client, [strategy], segment_events=5):
        run = await client.start(strategy, Order())
        await until(run, "waiting")
    log, (*earlier, _) = await run.log(), await chain(client, run.id)
    assert len(earlier) >= 3
    if stored:
        await expire(client, run.id, earlier)
    assert await run.log() == log
    assert (await run.state(at=2)).notes == [noise(3_000, 0), noise(3_000, 1)]

    async with Worker(client, [strategy], segment_events=5):
        assert (await run.rollback("pay")).accepted
        await until(run, "waiting")
    paid, undone, repaid = bank.done()
    assert (undone["name"], undone["paid"], undone["notes"]) == ("refund", paid["receipt"], 3)
    assert repaid["key"] != paid["key"]


async def test_a_run_migrates_after_a_new_history_and_rolls_back_to_before_both(client, name):
    class Cents(BaseModel):
        notes: list[str] = []
        cents: int = 0

    def version(number, state, asking):
        strategy = Strategy(name, state, version=number)
        review = strategy.approval(asking, question="Pay?")
        strategy.chain(START, jotting(strategy, "jot", 8), review, END)
        return strategy

    first, second = version(1, Order, "approve"), version(2, Cents, "review")

    @second.migration(from_version=1, nodes={"approve": "review"})
    def to_cents(old):
        return {"notes": old["notes"], "cents": old["dollars"] * 100}

    async with Worker(client, [first], segment_events=5):
        run = client.run((await client.start(first, Order())).id, state=Cents)
        [asked] = (await run.wait()).approvals
        await push_on(client, run)
    expected = Cents(notes=[noise(3_000, n) for n in range(8)], cents=300)
    async with Worker(client, [second], segment_events=5):
        assert (await run.approve(asked.id)).outcome != "refused"
        assert await run.result() == expected
        assert (await run.rollback(2)).accepted
        status = await until(run, "waiting")
    assert (status.version, status.at, await run.state()) == (2, ["review"], expected)
