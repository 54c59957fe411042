"""Each fault names its cause, loses nothing, and heals once it is mended."""

import threading

import pytest
from pydantic import BaseModel

import perdure
from perdure import END, START, InvalidValue, Strategy, Unavailable, Worker
from perdure_protocol import limits
from perdure_store import Keyring
from tests.storage.support import noise, until
from tests.support.postgres import postgres

__all__ = ["postgres"]


class Book(BaseModel):
    size: int = 20_000
    pages: list[str] = []


def writing(name, ran, before_second=lambda: None):
    strategy = Strategy(name, Book)

    def write(state, ctx):
        ran.append(ctx.node)
        if ctx.node == "second":
            before_second()
        state.pages.append(noise(state.size, ctx.node))

    for node in ("first", "second"):
        strategy.node(name=node)(write)
    strategy.chain(
        START, "first", strategy.approval("review", question="?", show=[]), "second", END
    )
    return strategy


def pages(size=20_000):
    return [noise(size, "first"), noise(size, "second")]


async def waiting(client, strategy, book=None):
    async with Worker(client, [strategy]):
        run = await client.start(strategy, book or Book())
        await until(run, "waiting")
    return run


def lose(store):
    store.values.clear()


def corrupt(store):
    store.values = {address: data[:-9] + b"corrupted" for address, data in store.values.items()}


def switch_off(store):
    store.down = True


@pytest.mark.parametrize(
    ("harm", "cause"), [(lose, "has no value"), (corrupt, "corrupt"), (switch_off, "switched off")]
)
async def test_a_value_that_cannot_be_read_blocks_its_run_until_it_is_back(
    own, store, name, harm, cause
):
    run = await waiting(own, strategy := writing(name, ran := []))
    backup = dict(store.values)
    harm(store)
    with pytest.raises(Unavailable, match=cause):
        await own.run(run.id).state()
    await run.approve()
    async with Worker(own, [strategy]):
        await until(run, "blocked", cause)
        store.values, store.down = store.values | backup, False
        await until(run, "completed")
    assert ((await run.result()).pages, ran) == (pages(), ["first", "second"])


async def test_a_step_that_fits_in_history_goes_on_while_the_store_is_down(own, store, name):
    store.down = True
    async with Worker(own, [strategy := writing(name, [])]):
        run = await own.start(strategy, Book())
        await run.wait()
        await run.approve()
        assert (await run.result()).pages == pages()


async def test_with_no_store_a_run_that_needs_one_blocks_and_says_so(bare, client, name):
    strategy, size = writing(name, []), 1_100_000
    with pytest.raises(Unavailable, match=r"needs a store\. Set PERDURE_STORE"):
        await bare.start(strategy, Book(pages=pages(size)))
    async with Worker(bare, [strategy]):
        run = await bare.start(strategy, Book(size=size))
        await until(run, "blocked", "needs a store. Set PERDURE_STORE")
    async with Worker(client, [strategy]):
        await until(run, "waiting")
    with pytest.raises(Unavailable, match="needs a store"):
        await run.state()
    assert (await client.run(run.id, state=Book).state()).pages == pages(size)[:1]


async def test_a_value_past_the_limit_is_refused_and_not_tried_again(client, name, monkeypatch):
    monkeypatch.setattr(limits, "STATE_BYTES", limits.MB)
    async with Worker(client, [strategy := writing(name, ran := [])]):
        with pytest.raises(InvalidValue, match="at most 1 MB"):
            await client.start(strategy, Book(pages=pages(600_000)))
        run = await client.start(strategy, Book(size=2 * limits.MB))
        await until(run, "blocked", "a state holds at most 1 MB")
    assert (ran, await client._connection.blobs.store.owners()) == (["first"], {})


@pytest.mark.parametrize(
    "lacking",
    [
        "no keys are set",
        pytest.param("does not open", marks=pytest.mark.slow),
        pytest.param("Add that key", marks=pytest.mark.slow),
    ],
)
async def test_workers_and_clients_without_the_key_say_so_and_harm_nothing(
    holding, store_url, name, lacking
):
    key = Keyring.generate("right")
    wrong = {"Add that key": Keyring.generate("other"), "does not open": Keyring.generate("right")}
    stranger, client = [await holding(keys, store_url) for keys in (wrong.get(lacking, ""), key)]
    run = await waiting(client, strategy := writing(name, ran := []))
    for attempt in (stranger.run(run.id).status(), stranger.run(run.id).approve()):
        with pytest.raises(Unavailable, match=lacking):
            await attempt

    await run.approve()
    async with Worker(stranger, [strategy]):
        status = await until(run, "blocked")
    assert lacking in status.reason
    assert "PERDURE_KEYS" in status.reason
    rotated = await holding(f"{Keyring.generate('new')},{key}", store_url)
    async with Worker(rotated, [strategy]):
        await until(run := rotated.run(run.id, state=Book), "completed")
        final = await run.result()
    assert (final.pages, ran) == (pages(), ["first", "second"])


@pytest.mark.parametrize(
    "asked",
    [False, True],
    ids=["just started", "just approved"],
)
@pytest.mark.slow
async def test_a_wait_ends_and_says_why_when_the_workers_have_the_wrong_key(holding, name, asked):
    right, wrong = [await holding(Keyring.generate(id)) for id in ("right", "wrong")]
    strategy = Strategy(name, Book)
    strategy.chain(START, strategy.approval("review", question="Go on?"), END)
    run = await right.start(strategy, Book())
    if asked:
        async with Worker(right, [strategy]):
            await run.wait()
        await run.approve()
    try:
        async with Worker(wrong, [strategy]):
            status = await run.wait(timeout=120)
            with pytest.raises(perdure.RunBlocked, match="cannot read it"):
                await run.result(timeout=120)
    finally:
        await right.erase(run.id, end=True)  # The other tests list this server's runs.
    assert status.status == "blocked" and "Its workers cannot read it" in status.reason


@pytest.mark.slow
async def test_a_run_on_postgresql_outlasts_a_restart_of_it(temporal, postgres, name):
    client = await perdure.connect(temporal.address, store=postgres.new_database())
    stopped, size = threading.Event(), 1_100_000

    def stop_once():
        if not stopped.is_set():
            postgres.stop()
            stopped.set()

    async with Worker(client, [strategy := writing(name, [], stop_once)], segment_events=5):
        run = await client.start(strategy, Book(size=size), subject="ann")
        await run.wait()
        await run.approve()
        try:
            await until(run, "blocked", "Bring that database back")
        finally:
            postgres.start()
        await until(run, "completed")
    assert (await run.result()).pages == pages(size)
    assert (await run.state(at=1)).pages == pages(size)[:1]
    await client.erase(run.id)
    assert await client._connection.blobs.store.owners() == {}
