"""The `Store` protocol. Implement it to keep Perdure's data in a backend of your own."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Protocol


class Store(Protocol):
    """Three kinds of opaque bytes: shared values, keyed records and feeds.

    A write is durable once it returns. Methods are called from several event loops and processes
    at once, and raise `Unavailable` while the store is out of reach. Times carry a time zone.
    """

    # Values are named by their content, and each lives for as long as it has an owner.

    async def claim(self, owner: str, addresses: Collection[str]) -> set[str]:
        """Adds `owner` to each stored value among `addresses`, and returns the missing addresses.

        A value that is not returned must survive, even a concurrent release of its other owners.
        """

    async def put(self, owner: str, values: Mapping[str, bytes]) -> None:
        """Writes values by address for `owner`, replacing any that exist."""

    async def get(self, addresses: Collection[str]) -> dict[str, bytes]:
        """The values by address. Missing ones are left out."""

    async def owners(self) -> dict[str, datetime]:
        """Each owner, with the time of its last `claim`, `put` or `append`."""

    async def release(self, owner: str, unless_after: datetime | None = None) -> bool:
        """Forgets an owner, its feed, and the values that have no other owner.

        If its time in `owners` is later than `unless_after`, it does nothing and returns False.
        """

    # Records are named by their writer, and belong to no run.

    async def put_record(self, key: str, data: bytes, expires: datetime | None = None) -> None:
        """Writes a record, replacing any with that key."""

    async def records(self, prefix: str) -> dict[str, bytes]:
        """The unexpired records whose keys begin with `prefix`, in the order of their keys."""

    async def delete_records(self, keys: Collection[str]) -> None:
        """Deletes these records, and any that have expired."""

    # Each owner has a feed, whose entries are numbered from 1 with no gaps.

    async def append(self, owner: str, entries: Sequence[bytes]) -> None:
        """Adds entries to the end of the feed."""

    async def feed(self, owner: str, after: int = 0, limit: int = 1000) -> list[bytes]:
        """The entries that follow the first `after`. A reader's cursor is the count it has read."""
