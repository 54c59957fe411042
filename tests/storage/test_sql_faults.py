"""A SQL store that is locked, deleted or replaced under a live worker."""

import shutil
import sqlite3
import time
from contextlib import closing, contextmanager

import psycopg
import pytest

import perdure
from perdure import Unavailable, Worker
from perdure_store import open_store, sql_database
from tests.storage.support import until
from tests.storage.test_faults import Book, pages, writing
from tests.support.postgres import postgres

__all__ = ["postgres"]


@contextmanager
def locked(url):
    if url.startswith("sqlite"):
        connection, lock = sqlite3.connect(url.removeprefix("sqlite:///")), "BEGIN IMMEDIATE"
    else:
        connection, lock = psycopg.connect(url), "LOCK TABLE perdure_owners"
    with closing(connection):
        connection.execute(lock)
        yield


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
async def url(request, store_url, monkeypatch):
    monkeypatch.setattr(sql_database, "LOCK_WAIT_S", 1.0)
    sqlite = request.param == "sqlite"
    return store_url if sqlite else request.getfixturevalue("postgres").new_database()


async def test_only_the_first_call_waits_long_for_a_locked_store(url):
    with closing(store := open_store(url)):
        await store.owners()
        waits = []
        with locked(url):
            for _ in range(2):
                began = time.monotonic()
                with pytest.raises(Unavailable, match="locked by another connection"):
                    await store.put("run", {"a": b"1"})
                waits.append(time.monotonic() - began)
        assert waits[1] < sql_database.LOCK_WAIT_S <= waits[0]
        await store.put("run", {"a": b"1"})
        assert await store.get(["a"]) == {"a": b"1"}


@pytest.mark.slow
async def test_a_locked_store_blocks_a_run_until_it_is_free(temporal, url, name):
    store, size = open_store(url), 1_100_000
    await store.owners()
    client = await perdure.connect(temporal.address, store=store)
    async with Worker(client, [strategy := writing(name, [])]):
        with locked(url):
            run = await client.start(strategy, Book(size=size))
            await until(run, "blocked", "locked by another connection")
        await until(run, "waiting")
    assert (await run.state()).pages == pages(size)[:1]


@pytest.mark.parametrize(
    "cause", ["deleted or moved", pytest.param("has no value", marks=pytest.mark.slow)]
)
async def test_a_run_does_not_go_on_from_memory_once_its_store_is_gone(
    client, temporal, store_url, name, tmp_path, cause
):
    (away := tmp_path / "away").mkdir()
    async with Worker(client, [strategy := writing(name, [])]):
        run = await client.start(strategy, Book())
        await until(run, "waiting")
        with (
            closing(sqlite3.connect(tmp_path / "store.db")) as live,
            closing(sqlite3.connect(away / "store.db")) as backup,
        ):
            live.backup(backup)
        for file in tmp_path.glob("store.db*"):
            file.unlink()
        if cause == "has no value":  # Another process begins an empty store in its place.
            with closing(open_store(store_url)) as empty:
                await empty.owners()
        await run.approve()
        await until(run, "blocked", cause)

        for file in tmp_path.glob("store.db*"):
            file.unlink()
        shutil.move(away / "store.db", tmp_path)
        await until(run, "completed")
    fresh = await perdure.connect(temporal.address, store=store_url)
    assert (await fresh.run(run.id, state=Book).state()).pages == pages()
