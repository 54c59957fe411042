"""A cache with a bound on its memory, whose entries expire and are each loaded only once."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

Key: TypeAlias = tuple[str, Hashable]
"""An owner, by which entries can be forgotten together, and a name."""


class _Kept(NamedTuple):
    value: Any
    size: int
    used_at: float


class BoundedCache:
    """Use it from one event loop. Past `most_bytes`, the entries used longest ago go first."""

    def __init__(self, most_bytes: int, idle_seconds: float) -> None:
        self.most_bytes, self.idle_seconds = most_bytes, idle_seconds
        self.size = 0
        self._kept: OrderedDict[Key, _Kept] = OrderedDict()
        self._loading: dict[Key, asyncio.Future[Any]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def get(self, key: Key) -> Any:
        """None if it is not there."""
        if (kept := self._kept.get(key)) is None:
            return None
        self._kept[key] = kept._replace(used_at=time.monotonic())
        self._kept.move_to_end(key)
        return kept.value

    def put(self, key: Key, value: object, size: int) -> None:
        self._drop(key)
        if size > self.most_bytes:
            return
        self._kept[key] = _Kept(value, size, time.monotonic())
        self.size += size
        while self.size > self.most_bytes:
            self._drop(next(iter(self._kept)))
        if self._timer is None:
            self._expire()

    def forget(self, owner: str) -> None:
        for key in [key for key in self._kept if key[0] == owner]:
            self._drop(key)

    async def once(self, key: Key, load: Callable[[], Awaitable[T]]) -> T:
        """Callers that overlap share one call of `load`. It goes on even if they are canceled."""
        if (task := self._loading.get(key)) is None or task.done():
            task = self._loading[key] = asyncio.ensure_future(load())
            task.add_done_callback(lambda done: self._loaded(key, done))
        await asyncio.wait([task])
        result: T = task.result()
        return result

    def _loaded(self, key: Key, task: asyncio.Future[Any]) -> None:
        if self._loading.get(key) is task:
            del self._loading[key]
        if not task.cancelled():
            task.exception()  # If no caller is left, the next one will meet the fault itself.

    def _drop(self, key: Key) -> None:
        if (kept := self._kept.pop(key, None)) is not None:
            self.size -= kept.size

    def _expire(self) -> None:
        """Drops one entry in each turn of the loop, since freeing many at once would stall it."""
        self._timer = None
        if self._kept:
            key, oldest = next(iter(self._kept.items()))
            if (left := oldest.used_at + self.idle_seconds - time.monotonic()) <= 0:
                self._drop(key)
            self._timer = asyncio.get_running_loop().call_later(max(0, left), self._expire)
