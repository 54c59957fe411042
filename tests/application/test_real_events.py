"""Events by key, on a real Temporal with real workers."""

import asyncio
import random
from pathlib import Path

import pytest

import perdure
from perdure import END, START, InvalidValue, Strategy
from perdure_protocol import limits
from perdure_store.keys import Keyring
from perdure_workflows.waitlists.workflow import WaitlistWorkflow
from tests.application.orders import Order, Paid, Shipped, awaiting_payment, listed
from tests.support.replaying import patient_replayer
from tests.support.waiting import eventually

APP = Path(__file__).parent / "apps" / "webhooks.py"


@pytest.mark.parametrize("orders", [8, pytest.param(100, marks=pytest.mark.slow)])
async def test_each_run_gets_its_own_events_once_however_they_come(orders, project, client, bank):
    name, rng = project.name, random.Random(orders)
    workers = list(await asyncio.gather(project.worker(APP), project.worker(APP)))

    def publish(number, event, id):
        return lambda: client.publish(name, event, key=number, id=f"{id}-{number}")

    def start(number):
        return lambda: client.start(name, {"order_id": str(number)}, id=f"{name}-{number}")

    moves = [start(number) for number in range(orders)]
    for number in range(orders):
        moves += [publish(number, {"cents": number}, "paid")] * rng.randint(2, 3)
        moves += [publish(number, Shipped(carrier=f"van {number}"), "shipped")] * rng.randint(1, 3)
    rng.shuffle(moves)
    batches = [moves[at : at + 5] for at in range(0, len(moves), 5)]
    kills, answers = {len(batches) * n // 5 for n in (range(1, 5) if orders > 10 else [2])}, []
    for number, batch in enumerate(batches):
        answers += await asyncio.gather(*(move() for move in batch))
        if number in kills:
            workers.pop(0).kill()
            workers.append(await project.worker(APP))

    runs = [each for each in answers if isinstance(each, perdure.Run)]
    await asyncio.gather(*(run.result(timeout=300) for run in runs))
    reports = sorted((int(call["order"]), call["seen"]) for call in bank.done("report"))
    assert reports == [(n, [f"paid {n}", f"van {n}"]) for n in range(orders)]
    for run in runs:
        assert [entry.summary for entry in await run.log()].count("took an event") == 2
    assert await listed(client.events(strategy=name)) == []
    replayer = patient_replayer(workflows=[WaitlistWorkflow])
    waitlists = client.temporal.list_workflows(f"TaskQueue = 'perdure.waitlists.{name}'")
    replays = [await replayer.replay_workflow(each) async for each in waitlists.map_histories()]
    assert len(replays) >= orders


async def test_an_event_needs_no_worker_and_beats_a_timeout_that_passed_meanwhile(client, name):
    order = awaiting_payment(name, timeout=3)
    async with perdure.Worker(client, [order]):
        run = await client.start(order, Order(order_id="1"))
        await run.wait()
    with pytest.raises(InvalidValue, match="field 'cents'"):
        await client.publish(name, {"cents": "many"}, key="1")
    await client.publish(name, {"cents": 5}, key="1", keep=1)
    [event] = await eventually(lambda: listed(client.events(strategy=name)))
    assert (event.status, event.run) == ("offered", run.id)

    async def timer_fired():
        history = await client.temporal.get_workflow_handle(run.id).fetch_history()
        return any(each.HasField("timer_fired_event_attributes") for each in history.events)

    await eventually(timer_fired)
    async with perdure.Worker(client, [order]):
        assert (await run.result(timeout=30)).seen == ["paid 5"]


async def test_a_waitlist_remembers_through_its_continue_as_new(client, name, monkeypatch):
    monkeypatch.setattr(limits, "WAITLIST_SIGNALS", 2)
    order = awaiting_payment(name)
    async with perdure.Worker(client, [order]):
        for cents in [0, 1, 2, 3, 0, 1]:
            await client.publish(order, Paid(cents=cents), key="1", id=str(cents))
        for cents in range(4):
            run = await client.start(order, Order(order_id="1"))
            assert (await run.result(timeout=30)).seen == [f"paid {cents}"]
        assert (await client.publish(order, Paid(cents=0), key="1", id="0")).duplicate
        assert (await (await client.start(order, Order(order_id="1"))).wait()).status == "waiting"


async def test_an_event_that_a_terminated_run_held_goes_to_the_next(client, name):
    order = awaiting_payment(name)
    async with perdure.Worker(client, [order]):
        first = await client.start(order, Order(order_id="1", customer="choking"))
        await client.publish(order, Paid(cents=5), key="1")
        assert (await first.wait()).status == "blocked"
        await client.temporal.get_workflow_handle(first.id).terminate()
        second = await client.start(order, Order(order_id="1"))
        assert (await second.result(timeout=30)).seen == ["paid 5"]


async def all_that_temporal_has(client, name):
    """The bytes of every history and listing that has to do with the strategy."""
    found = b""
    async for each in client.temporal.list_workflows():
        if name in each.id or name in each.task_queue:
            handle = client.temporal.get_workflow_handle(each.id, run_id=each.run_id)
            found += each.raw_info.SerializeToString()
            found += b"".join(e.SerializeToString() for e in (await handle.fetch_history()).events)
    return found


@pytest.mark.own_server
async def test_keys_are_never_in_plain_text_and_outlive_a_rotation(temporal, name, monkeypatch):
    order = Strategy(name, Order, exclusive=lambda state: state.customer)
    paid = order.receive(Paid, name="paid", key=lambda s: s.customer)(lambda state, event: None)
    order.chain(START, paid, END)
    old, new = Keyring.generate("old"), Keyring.generate("new")
    monkeypatch.setenv("PERDURE_KEYS", old)
    client = await perdure.connect(temporal.address)
    ada = Order(order_id="1", customer="ada@example.com")
    async with perdure.Worker(client, [order]):
        first = await client.start(order, ada)
        await first.wait()
        await client.publish(name, Paid(cents=987654321), key="bob@example.com", id="evt_secret")

    async def everything():
        found = await all_that_temporal_has(client, name)
        return b"perdure.event/" in found and b"perdure.waitlist/" in found and found

    found = await eventually(everything)
    assert not [text for text in (b"@example.com", b"987654321", b"evt_secret") if text in found]
    monkeypatch.setenv("PERDURE_KEYS", f"{new},{old}")
    client = await perdure.connect(temporal.address)
    async with perdure.Worker(client, [order]):
        second = await client.start(order, ada)
        assert (await second.wait()).reason.endswith(f"behind run {first.id}.")
        await client.publish(name, Paid(cents=1), key="ada@example.com")
        await client.run(first.id).result(timeout=30)


@pytest.mark.slow
@pytest.mark.own_server
async def test_erasure_leaves_nothing_of_an_event_in_temporal(client, name):
    order = awaiting_payment(name)
    async with perdure.Worker(client, [order]):
        run = await client.start(order, Order(order_id="key-of-ada"), subject=name)
        for cents in (111111111, 222222222):
            await client.publish(order, Paid(cents=cents), key="key-of-ada")
        await run.result(timeout=30)
    assert b"222222222" in await all_that_temporal_has(client, name)
    assert (await client.erase_subject(name)).events == 1

    async def gone():
        return not [e async for e in client.temporal.list_workflows() if f"event/{name}" in e.id]

    await eventually(gone, timeout=120)
    found = await all_that_temporal_has(client, name)
    assert not [text for text in (b"key-of-ada", b"111111111", b"222222222") if text in found]


async def test_racing_starts_with_messages_make_one_run_that_has_them_all(client, name):
    chat = Strategy(name, Order)
    hear = chat.receive(Paid, name="hear")(lambda state, m: state.seen.append(str(m.cents)))
    chat.chain(START, hear, hear)
    chat.edge(hear, END, when=lambda state: len(state.seen) == 6)
    first = lambda n: Order(order_id=str(n))  # noqa: E731
    runs = await asyncio.gather(
        *(client.start(chat, first(n), id=name, send=Paid(cents=n)) for n in range(6))
    )
    async with perdure.Worker(client, [chat]):
        assert sorted((await runs[0].result(timeout=30)).seen) == list("012345")
