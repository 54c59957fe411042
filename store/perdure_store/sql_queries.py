"""Implements the `Store` protocol with blocking SQL.

Writers run concurrently, but `release` runs alone. So a claim comes either before a release, and
keeps the value, or after it, and reports the value as missing.
"""

import secrets
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TypeVar

from sqlalchemy import Connection, exists, func, literal, or_, select

from perdure_protocol.errors import Unavailable
from perdure_store.s3 import Bucket
from perdure_store.sql_database import Database
from perdure_store.sql_tables import claims, feeds, objects, owners, records, values

Key = TypeVar("Key", str, bytes)

LARGE_BYTES = 64 * 1024
"""Values of this size and more go to the bucket, if there is one."""

_BATCH = 500
_UPLOAD_GRACE_S = 24 * 3600


class Queries:
    def __init__(self, database: Database, bucket: Bucket | None) -> None:
        self.database = database
        self._bucket = bucket

    def check(self) -> str:
        with self.database.reading() as connection:
            connection.execute(select(owners.c.id).limit(1)).all()
        if self._bucket is None:
            return self.database.name
        self._bucket.check()
        return f"{self.database.name} and {self._bucket.url}"

    def claim(self, owner: str, addresses: Collection[str]) -> set[str]:
        found: dict[str, str | None] = {}
        with self.database.writing() as connection:
            owner_id = self._touch(connection, owner)
            for batch in _batches(addresses):
                # Look up first: a value that arrives in between is owned, and just written again.
                query = select(values.c.address, values.c.object).where(values.c.address.in_(batch))
                found |= {row.address: row.object for row in connection.execute(query)}
                self._own(connection, owner_id, batch)
        names = [name for name in found.values() if name]
        lost = self._require_bucket().lacking(names) if names else set()
        return {address for address in addresses if address not in found or found[address] in lost}

    def put(self, owner: str, contents: Mapping[str, bytes]) -> None:
        names = self._upload_large(contents)
        insert = self.database.insert(values)
        upsert = insert.on_conflict_do_update(
            index_elements=[values.c.address],
            set_={"object": insert.excluded.object, "data": insert.excluded.data},
        )
        with self.database.writing() as connection:
            owner_id = self._touch(connection, owner)
            for batch in _batches(contents):
                rows = [
                    {
                        "address": address,
                        "object": names.get(address),
                        "data": None if address in names else contents[address],
                    }
                    for address in batch
                ]
                connection.execute(upsert, rows)
                self._own(connection, owner_id, batch)
            # A recorded upload needs no grace period: once replaced, the next sweep deletes it.
            for batch in _batches(names.values()):
                landed = objects.c.name.in_(batch)
                connection.execute(objects.update().where(landed).values(spare_until=0))

    def get(self, addresses: Collection[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        in_bucket: dict[str, str] = {}
        with self.database.reading() as connection:
            for batch in _batches(addresses):
                for row in connection.execute(select(values).where(values.c.address.in_(batch))):
                    if row.object:
                        in_bucket[row.object] = row.address
                    else:
                        found[row.address] = row.data
        if in_bucket:
            fetched = self._require_bucket().get(list(in_bucket))
            found |= {in_bucket[name]: data for name, data in fetched.items()}
        return found

    def owners(self) -> dict[str, datetime]:
        with self.database.reading() as connection:
            rows = connection.execute(select(owners))
            return {row.name: datetime.fromtimestamp(row.written_at, UTC) for row in rows}

    def release(self, owner: str, unless_after: datetime | None) -> bool:
        owner_id = select(owners.c.id).where(owners.c.name == owner).scalar_subquery()
        others = claims.alias()
        shared = exists().where(
            others.c.value_id == claims.c.value_id, others.c.owner_id != claims.c.owner_id
        )
        doomed = values.c.id.in_(
            select(claims.c.value_id).where(claims.c.owner_id == owner_id, ~shared)
        )
        doomed_objects = objects.c.name.in_(select(values.c.object).where(doomed))
        with self.database.writing(alone=True) as connection:
            written = connection.scalar(select(owners.c.written_at).where(owners.c.name == owner))
            if unless_after and written and datetime.fromtimestamp(written, UTC) > unless_after:
                return False
            connection.execute(objects.update().where(doomed_objects).values(spare_until=0))
            connection.execute(values.delete().where(doomed))
            connection.execute(claims.delete().where(claims.c.owner_id == owner_id))
            connection.execute(feeds.delete().where(feeds.c.owner_id == owner_id))
            connection.execute(owners.delete().where(owners.c.name == owner))
        self.database.scrub()
        self._sweep_bucket()
        return True

    def put_record(self, key: str, data: bytes, expires: datetime | None) -> None:
        fields = {"data": data, "expires_at": expires.timestamp() if expires else None}
        insert = self.database.insert(records).values(key=key.encode(), **fields)
        with self.database.writing() as connection:
            connection.execute(insert.on_conflict_do_update(index_elements=["key"], set_=fields))

    def records(self, prefix: str) -> dict[str, bytes]:
        query = select(records).where(
            records.c.key >= prefix.encode(),
            records.c.key < prefix.encode() + b"\xff",  # A byte that UTF-8 never holds.
            or_(records.c.expires_at.is_(None), records.c.expires_at > time.time()),
        )
        with self.database.reading() as connection:
            rows = connection.execute(query.order_by(records.c.key))
            return {row.key.decode(): row.data for row in rows}

    def delete_records(self, keys: Collection[str]) -> None:
        with self.database.writing() as connection:
            connection.execute(records.delete().where(records.c.expires_at <= time.time()))
            for batch in _batches(key.encode() for key in keys):
                connection.execute(records.delete().where(records.c.key.in_(batch)))
        self.database.scrub()

    def append(self, owner: str, entries: Sequence[bytes]) -> None:
        with self.database.writing() as connection:
            owner_id = self._touch(connection, owner)
            last = select(func.max(feeds.c.position)).where(feeds.c.owner_id == owner_id)
            numbered = enumerate(entries, start=(connection.scalar(last) or 0) + 1)
            rows = [{"owner_id": owner_id, "position": at, "data": data} for at, data in numbered]
            if rows:
                connection.execute(feeds.insert(), rows)

    def feed(self, owner: str, after: int, limit: int) -> list[bytes]:
        query = (
            select(feeds.c.data)
            .join(owners, owners.c.id == feeds.c.owner_id)
            .where(owners.c.name == owner, feeds.c.position > after)
            .order_by(feeds.c.position)
            .limit(limit)
        )
        with self.database.reading() as connection:
            return list(connection.scalars(query))

    def _touch(self, connection: Connection, owner: str) -> int:
        """Returns the owner's id and updates its time. The row lock serializes its writers."""
        now = {"written_at": time.time()}
        insert = self.database.insert(owners).values(name=owner, **now)
        connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=now))
        return int(connection.scalars(select(owners.c.id).where(owners.c.name == owner)).one())

    def _own(self, connection: Connection, owner_id: int, addresses: list[str]) -> None:
        pairs = select(literal(owner_id), values.c.id).where(values.c.address.in_(addresses))
        insert = self.database.insert(claims).from_select(["owner_id", "value_id"], pairs)
        connection.execute(insert.on_conflict_do_nothing())

    def _upload_large(self, contents: Mapping[str, bytes]) -> dict[str, str]:
        """Returns object names by address. Names are unique, so no delete can hit a new upload."""
        large = [address for address, data in contents.items() if len(data) >= LARGE_BYTES]
        if self._bucket is None or not large:
            return {}
        names = {address: f"{address}-{secrets.token_hex(8)}" for address in large}
        spare_until = time.time() + _UPLOAD_GRACE_S
        with self.database.writing() as connection:
            rows = [{"name": name, "spare_until": spare_until} for name in names.values()]
            connection.execute(objects.insert(), rows)
        self._bucket.put({name: contents[address] for address, name in names.items()})
        return names

    def _sweep_bucket(self) -> None:
        unused = select(objects.c.name).where(
            objects.c.spare_until < time.time(), ~exists().where(values.c.object == objects.c.name)
        )
        with self.database.reading() as connection:
            names = list(connection.scalars(unused))
        for batch in _batches(names):
            self._require_bucket().delete(batch)
            with self.database.writing() as connection:
                connection.execute(objects.delete().where(objects.c.name.in_(batch)))

    def _require_bucket(self) -> Bucket:
        if self._bucket is None:
            raise Unavailable(
                f"The store at {self.database.name} keeps its large values in S3. "
                "Set PERDURE_STORE_S3 to their s3://bucket/prefix."
            )
        return self._bucket


def _batches(keys: Iterable[Key]) -> Iterator[list[Key]]:
    # Sorted, so that all writers lock rows in the same order and none can deadlock.
    ordered = sorted(keys)
    return (ordered[start : start + _BATCH] for start in range(0, len(ordered), _BATCH))
