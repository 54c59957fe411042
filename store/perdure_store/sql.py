"""The store on SQLite or PostgreSQL. It loads SQLAlchemy and connects only when first used."""

import asyncio
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, TypeVar

from perdure_store.forks import PerProcess, gate
from perdure_store.threads import Threads

if TYPE_CHECKING:
    from perdure_store.sql_queries import Queries

T = TypeVar("T")

THREADS = 8


def open_store(url: str) -> "SqlStore":
    """The store at a URL. If PERDURE_STORE_S3 names a bucket, large values go there."""
    return SqlStore(url, s3=os.environ.get("PERDURE_STORE_S3") or None)


def replacements(store: object) -> int:
    """A count that rises when a SQLite store's file is deleted or replaced. It is quick to get."""
    return store._replacements() if isinstance(store, SqlStore) else 0


class _Local:
    """The parts of a store that a forked child needs anew."""

    def __init__(self) -> None:
        self.queries: Queries | None = None
        self.opening = threading.Lock()
        # Its own threads keep the store independent of any event loop, and nodes cannot starve it.
        self.threads = Threads(THREADS, thread_name_prefix="perdure-store")


class SqlStore:
    """A `Store` at `sqlite:///path` or `postgresql://...`. An empty database gets its schema."""

    def __init__(self, url: str, *, s3: str | None = None) -> None:
        self._url = url
        self._s3 = s3
        self._local = PerProcess(_Local)

    async def claim(self, owner: str, addresses: Collection[str]) -> set[str]:
        return await self._run(lambda queries: queries.claim(owner, addresses))

    async def put(self, owner: str, values: Mapping[str, bytes]) -> None:
        await self._run(lambda queries: queries.put(owner, values))

    async def get(self, addresses: Collection[str]) -> dict[str, bytes]:
        return await self._run(lambda queries: queries.get(addresses))

    async def owners(self) -> dict[str, datetime]:
        return await self._run(lambda queries: queries.owners())

    async def release(self, owner: str, unless_after: datetime | None = None) -> bool:
        return await self._run(lambda queries: queries.release(owner, unless_after))

    async def put_record(self, key: str, data: bytes, expires: datetime | None = None) -> None:
        await self._run(lambda queries: queries.put_record(key, data, expires))

    async def records(self, prefix: str) -> dict[str, bytes]:
        return await self._run(lambda queries: queries.records(prefix))

    async def delete_records(self, keys: Collection[str]) -> None:
        await self._run(lambda queries: queries.delete_records(keys))

    async def append(self, owner: str, entries: Sequence[bytes]) -> None:
        await self._run(lambda queries: queries.append(owner, entries))

    async def feed(self, owner: str, after: int = 0, limit: int = 1000) -> list[bytes]:
        return await self._run(lambda queries: queries.feed(owner, after, limit))

    async def check(self) -> str:
        """Reaches the database and the bucket, and returns a name that is safe to show."""
        return await self._run(lambda queries: queries.check())

    def _replacements(self) -> int:
        queries = self._local.get().queries
        return queries.database.replacements() if queries else 0

    def close(self) -> None:
        """Closes idle connections. A later call opens new ones."""
        if (queries := self._local.get().queries) is not None:
            queries.database.close()

    async def _run(self, query: Callable[["Queries"], T]) -> T:
        def run() -> T:
            with gate.get().query():
                return query(self._open())

        return await asyncio.get_running_loop().run_in_executor(self._local.get().threads, run)

    def _open(self) -> "Queries":
        local = self._local.get()
        with local.opening:
            if local.queries is None:
                from perdure_store.s3 import Bucket
                from perdure_store.sql_database import Database
                from perdure_store.sql_queries import Queries

                bucket = Bucket(self._s3) if self._s3 else None
                local.queries = Queries(Database(self._url, connections=THREADS), bucket)
            return local.queries
