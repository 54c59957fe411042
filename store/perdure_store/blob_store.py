"""Keeps JSON in a store by content address, so that parts shared by several values are stored once.

Each chunk is stored as `format, encrypted?, body`. The body is the chunk, compressed, and then
encrypted if there are keys. Its address is a hash of the plain chunk, keyed if there are keys.
"""

import asyncio
import hashlib
import zlib
from collections.abc import Iterable, Mapping

from perdure_protocol.errors import Unavailable
from perdure_protocol.records import Json
from perdure_store.chunks import address_of, holes_in, join, split
from perdure_store.envelope import disclose, enclose
from perdure_store.interface import Store
from perdure_store.keys import Keyring

FORMAT = 1


class BlobStore:
    def __init__(self, store: Store, keys: Keyring | None) -> None:
        self.store = store
        self.keys = keys
        # Addresses that failed to read. The store cannot detect that, so `pack` rewrites them.
        self._unreadable: set[str] = set()

    async def pack(self, owner: str, value: Json) -> str:
        """Stores a value until `owner` is released, and returns its address."""
        digest = self.keys.digest if self.keys else _plain_digest
        root, chunks = await asyncio.to_thread(split, value, digest)
        lacking = await self.store.claim(owner, chunks.keys())
        lacking |= self._unreadable & chunks.keys()
        if lacking:
            await self.store.put(owner, await asyncio.to_thread(self._wrap_all, lacking, chunks))
            self._unreadable -= lacking
        return root

    async def unpack(self, address: str) -> Json:
        """Reads and verifies the value at an address, in one round trip per level of chunks."""
        chunks: dict[str, bytes] = {}
        wanted = {address}
        while wanted:
            found = await self.store.get(wanted)
            if missing := wanted - found.keys():
                raise Unavailable(
                    f"The store has no value {min(missing)}. Check that PERDURE_STORE names the "
                    "store that this run was written to, or restore that store from a backup."
                )
            level, holes = await asyncio.to_thread(self._unwrap_all, found)
            chunks |= level
            wanted = holes - chunks.keys()
        return await asyncio.to_thread(join, address, chunks)

    def _wrap_all(self, addresses: Iterable[str], chunks: Mapping[str, bytes]) -> dict[str, bytes]:
        return {address: self._wrap(chunks[address]) for address in addresses}

    def _wrap(self, chunk: bytes) -> bytes:
        return enclose(zlib.compress(chunk, level=1), self.keys, FORMAT)

    def _unwrap_all(self, found: Mapping[str, bytes]) -> tuple[dict[str, bytes], set[str]]:
        chunks: dict[str, bytes] = {}
        faults: dict[str, Unavailable] = {}
        for address, stored in found.items():
            try:
                chunks[address] = self._unwrap(address, stored)
            except Unavailable as fault:
                faults[address] = fault
        if faults:
            self._unreadable.update(faults)
            raise faults[min(faults)]
        return chunks, {hole for chunk in chunks.values() for hole in holes_in(chunk)}

    def _unwrap(self, address: str, stored: bytes) -> bytes:
        body, keys = disclose(stored, self.keys, FORMAT, f"Value {address}")
        try:
            chunk = zlib.decompress(body)
        except zlib.error:
            raise _corrupt(address) from None
        digests = (keys.digest(chunk, key) for key in keys.ids) if keys else [_plain_digest(chunk)]
        if address not in map(address_of, digests):
            raise _corrupt(address)
        return chunk


def _plain_digest(chunk: bytes) -> bytes:
    return hashlib.sha256(chunk).digest()


def _corrupt(address: str) -> Unavailable:
    return Unavailable(
        f"Value {address} in the store is corrupt: its content does not match its address. "
        "Restore the store from a backup."
    )
