"""Stores records, encrypted if there are keys, and finds them by a prefix of their path.

A record's key is made of hashes of its path's parts, so with encryption it reveals no names. A new
encryption key changes the hashes, so readers try every key until `reencrypt` has moved the records.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic_core import to_json

from perdure_protocol.records import Json
from perdure_store.blob_store import BlobStore
from perdure_store.envelope import unwrap, wrap

_HASH_BYTES = 12


@dataclass(frozen=True)
class Item:
    key: str
    path: list[Json]
    value: Json
    expires: datetime | None


class RecordStore:
    def __init__(self, blobs: BlobStore, name: str) -> None:
        self._store, self._keys, self._name = blobs.store, blobs.keys, name
        self._newest = blobs.keys.ids[0] if blobs.keys else None
        # A reader that lacks a key would find nothing under its hashes, and wrongly report no
        # records. So each key in use leaves a marker here, which fails to decrypt without it.
        self._markers = f"{name}.keys/"
        self._marked = False

    async def put(self, path: Sequence[Json], value: Json, expires: datetime | None = None) -> str:
        """Writes a record, and returns its key."""
        if self._newest is not None and not self._marked:
            await self._store.put_record(self._markers + self._newest, wrap(None, self._keys))
            self._marked = True
        key, body = self._key(path, self._newest), [path, value, expires and expires.timestamp()]
        await self._store.put_record(key, wrap(body, self._keys), expires)
        return key

    async def find(self, *start: Json) -> list[Item]:
        """The records under the path prefix `start`. After key rotation, one may appear twice."""
        markers = await self._store.records(self._markers)
        for marker in markers.values():
            unwrap(marker, self._keys)
        key_ids = [None, *(name.removeprefix(self._markers) for name in markers)]
        items = []
        for prefix in dict.fromkeys(self._key(start, key_id) for key_id in key_ids):
            for key, stored in (await self._store.records(prefix)).items():
                path, value, end = unwrap(stored, self._keys)
                items.append(Item(key, path, value, end and datetime.fromtimestamp(end, UTC)))
        return items

    async def remove(self, items: Iterable[Item]) -> None:
        if keys := [item.key for item in items]:
            await self._store.delete_records(keys)

    async def reencrypt(self, *, dry_run: bool = False) -> int:
        """Rewrites under the newest key all records with an older key or none. Returns how many."""
        items = await self.find()
        old = [item for item in items if item.key != self._key(item.path, self._newest)]
        if not dry_run:
            taken = {item.key for item in items}
            for item in old:
                if self._key(item.path, self._newest) not in taken:
                    taken.add(await self.put(item.path, item.value, item.expires))
                await self.remove([item])
            markers = set(await self._store.records(self._markers))
            await self._store.delete_records(markers - {f"{self._markers}{self._newest}"})
        return len(old)

    def _key(self, path: Sequence[Json], key_id: str | None) -> str:
        # Each hash covers the parts before it, so that two people's equal facts do not look alike.
        texts = [to_json([self._name, *path[: end + 1]]) for end in range(len(path))]
        hashes = (
            self._keys.digest(text, key_id)
            if self._keys and key_id
            else hashlib.sha256(text).digest()
            for text in texts
        )
        return f"{self._name}/" + "".join(f"{each[:_HASH_BYTES].hex()}/" for each in hashes)
