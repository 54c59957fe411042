import asyncio
import subprocess
import sys
import traceback
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text

from perdure_protocol.errors import Unavailable
from perdure_store import Store, open_store, sql_tables
from perdure_store.sql_database import Database


def execute(url, statement):
    database = Database(url, connections=1)
    try:
        with database.writing() as connection:
            result = connection.execute(text(statement))
            return result.all() if result.returns_rows else None
    finally:
        database.close()


def test_the_sql_store_has_every_method_of_the_protocol():
    methods = {name for name in vars(Store) if not name.startswith("_")}
    assert methods <= set(dir(open_store("sqlite:///unused.db")))


async def test_a_value_goes_with_its_last_owner(store):
    await store.put("one", {"shared": b"\x00\xff", "own": b""})
    assert await store.claim("two", ["shared", "absent"]) == {"absent"}
    assert await store.get(["shared", "own"]) == {"shared": b"\x00\xff", "own": b""}

    await store.release("one")
    assert await store.get(["shared", "own"]) == {"shared": b"\x00\xff"}
    await store.release("two")
    await store.release("two")
    assert await store.get(["shared"]) == {}
    assert await store.owners() == {}


async def test_more_values_than_fit_in_a_statement_are_handled_in_one_call(store):
    values = {f"address-{number}": b"%d" % number for number in range(1200)}
    await store.put("run", values)
    assert await store.claim("fork", values) == set()
    assert await store.get(values) == values


async def test_a_release_never_takes_a_value_that_is_being_claimed(store):
    values = {f"address-{number}": b"data" for number in range(20)}

    async def keep_and_release(owner):
        for _ in range(12):
            if lacking := await store.claim(owner, values):
                await store.put(owner, {address: values[address] for address in lacking})
            assert await store.get(values) == values
            await store.release(owner)

    await asyncio.gather(*map(keep_and_release, "abc"))
    assert await store.get(values) == {}


async def test_owners_are_listed_with_the_time_of_their_last_write(store):
    await store.put("early", {"a": b"1"})
    await store.put("late", {"a": b"1"})
    between = datetime.now(UTC)
    await store.append("late", [b"token"])

    owners = await store.owners()
    assert owners["early"] <= between <= owners["late"]


async def test_records_are_listed_by_a_literal_prefix_in_order(store):
    for key in ["a%/é", "a%/b", "a%/B", "A%/b", "ab/c", "a%"]:
        await store.put_record(key, b"old")
    await store.put_record("a%/b", b"new")
    await store.delete_records(["a%", "never there"])

    listed = await store.records("a%/")
    assert list(listed.items()) == [("a%/B", b"old"), ("a%/b", b"new"), ("a%/é", b"old")]
    assert len(await store.records("")) == 5


async def test_an_expired_record_is_hidden_and_then_deleted(store, url):
    now = datetime.now(UTC)
    await store.put_record("stale", b"1", expires=now - timedelta(seconds=1))
    await store.put_record("fresh", b"2", expires=now + timedelta(hours=1))
    assert await store.records("") == {"fresh": b"2"}

    await store.delete_records([])
    assert execute(url, "SELECT count(*) FROM perdure_records") == [(1,)]


async def test_a_feed_is_read_from_a_cursor_and_goes_with_its_owner(store):
    await store.append("run", [b"a", b"b"])
    await store.append("other", [b"x"])
    await store.append("run", [])
    await store.append("run", [b"c", b"d"])
    assert await store.feed("run", after=1, limit=2) == [b"b", b"c"]
    assert await store.feed("run", after=4) == []

    await store.release("run")
    assert (await store.feed("run"), await store.feed("other")) == ([], [b"x"])


async def test_a_reader_misses_nothing_of_writers_that_race(store):
    entries = [b"%d" % number for number in range(40)]
    writers = asyncio.gather(*(store.append("run", [entry]) for entry in entries))
    seen = []
    while not writers.done():
        seen += await store.feed("run", after=len(seen))
    await writers
    seen += await store.feed("run", after=len(seen))
    assert sorted(seen) == sorted(entries)


async def test_one_store_serves_several_event_loops(store):
    await asyncio.gather(
        *(asyncio.to_thread(asyncio.run, store.append("run", [b"x"])) for _ in range(3))
    )
    assert await store.feed("run") == [b"x"] * 3


async def test_stores_that_open_an_empty_database_at_once_share_one_schema(url):
    stores = [open_store(url) for _ in range(6)]
    await asyncio.gather(*(store.append("run", [b"x"]) for store in stores))
    assert await stores[0].feed("run") == [b"x"] * 6
    for store in stores:
        store.close()


async def test_an_older_schema_is_upgraded_once_and_a_newer_one_is_refused(store, url, monkeypatch):
    await store.put_record("kept", b"1")

    def add_column(connection):
        connection.execute(text("ALTER TABLE perdure_records ADD COLUMN note TEXT"))

    with monkeypatch.context() as newer:
        newer.setattr(sql_tables, "UPGRADES", [*sql_tables.UPGRADES, add_column])
        for _ in range(2):
            assert execute(url, "SELECT note FROM perdure_records") == [(None,)]

    with pytest.raises(Unavailable, match=r"schema is at version \d+.*Upgrade Perdure"):
        await open_store(url).records("")


async def test_an_upgrade_that_fails_changes_nothing(store, url, monkeypatch):
    await store.put_record("kept", b"1")

    def fail_halfway(connection):
        connection.execute(text("DROP TABLE perdure_records"))
        connection.execute(text("no such statement"))

    monkeypatch.setattr(sql_tables, "UPGRADES", [*sql_tables.UPGRADES, fail_halfway])
    with pytest.raises(Unavailable):
        await open_store(url).check()
    assert await store.records("") == {"kept": b"1"}


async def test_a_database_that_is_down_is_named_without_its_password_and_heals(postgres):
    url = postgres.new_database().replace("perdure@", "perdure:hunter2@") + "&password=hunter2"
    store = open_store(url)
    await store.put_record("kept", b"1")

    postgres.stop()
    try:
        with pytest.raises(Unavailable, match=r"postgresql://perdure.*PERDURE_STORE") as raised:
            await store.records("")
    finally:
        postgres.start()

    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    assert await store.records("") == {"kept": b"1"}
    assert "hunter2" not in await store.check() + repr(store)
    store.close()


async def test_a_file_that_is_no_database_is_reported_and_heals(tmp_path):
    file = tmp_path / "what? 100%25.db"
    file.write_text("These are not the bytes of a database.")
    store = open_store(f"sqlite:///{file}")
    with pytest.raises(Unavailable, match="not a database"):
        await store.owners()

    file.unlink()
    assert await store.owners() == {}


@pytest.mark.parametrize(
    "bad",
    [
        "hunter2",
        "sqlite://",
        "sqlite:///:memory:",
        "mysql://me:hunter2@/db",
        "postgresql://me:x@hunter2@/db",
        "postgresql://me:hunter2/db",
    ],
)
async def test_a_url_that_is_not_understood_is_refused_and_not_repeated(bad):
    with pytest.raises(Unavailable, match="Set PERDURE_STORE to sqlite:///") as raised:
        await open_store(bad).owners()
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


async def test_a_missing_driver_names_its_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(Unavailable, match=r"perdure\[postgres\]"):
        await open_store(f"postgresql:///db?host={tmp_path}").owners()


def test_a_store_that_is_never_used_loads_and_creates_nothing(tmp_path):
    script = """
import sys
from perdure_workflows.temporal import connection, embedded, search_attributes
from perdure_store import BlobStore, Keyring, open_store
BlobStore(open_store("sqlite:///store.db"), Keyring.parse(Keyring.generate()))
print({"sqlalchemy", "cryptography", "temporalio.worker"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"set()\n"
    assert list(tmp_path.iterdir()) == []


async def test_a_release_spares_an_owner_that_has_written_since(store):
    await store.put("run", {"old": b"o"})
    seen = (await store.owners())["run"]
    await store.put("run", {"new": b"n"})
    assert not await store.release("run", unless_after=seen)
    assert len(await store.get(["old", "new"])) == 2
    assert await store.release("run", unless_after=(await store.owners())["run"])
    assert await store.get(["old", "new"]) == {}
