"""Writes what a node emits to the run's feed in the store, never to history.

Live output is best effort: a failure here must not fail a node, or delay one for long.
"""

import asyncio
import logging
import threading
import time
from dataclasses import dataclass, field

from pydantic_core import from_json, to_json

from perdure_protocol import limits
from perdure_protocol.jobs import Job
from perdure_protocol.records import Json, deeper_than
from perdure_protocol.store_records import OutputBatch
from perdure_store.blob_store import BlobStore
from perdure_store.envelope import wrap
from perdure_strategies.agents.models import Restart

logger = logging.getLogger("perdure.worker")

CUT = f"\n[The rest is not shown: one try emits at most {limits.LIVE_BYTES // limits.MB} MB.]"

_JOINED_CHARS = 16 * limits.KB
_BATCH_SECONDS = 0.1
_RETRY_SECONDS = 1.0
_LAST_WRITE_SECONDS = 2.0
_DISTRUST_SECONDS = 30.0


@dataclass
class Feeds:
    """State shared by all the feed writers of one worker."""

    writers: set[asyncio.Task[None]] = field(default_factory=set)
    distrusted_until: float = 0.0
    """After a store failure, nodes do not wait for their output to be written until this time."""

    def distrust(self, cause: object) -> None:
        if time.monotonic() > self.distrusted_until:
            logger.warning("Live output is late or lost: %s", cause)
        self.distrusted_until = time.monotonic() + _DISTRUST_SECONDS


class FeedWriter:
    """Writes one attempt's output. `emit` may be called from any thread, and returns at once."""

    def __init__(self, blobs: BlobStore, feeds: Feeds, run_id: str, job: Job) -> None:
        assert job.place is not None
        self._blobs, self._feeds, self._run_id = blobs, feeds, run_id
        self._next = OutputBatch(
            uid=job.uid, key=job.place.key, job=job.number, at_ms=job.now_ms, number=0
        )
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._items: list[tuple[str, Json]] = []
        self._room = limits.LIVE_BYTES
        self._closed = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None
        # A retry always writes a batch, to replace partial output from an attempt that died.
        self._due = job.place.attempt > 1
        if self._due:
            self._wake()

    def emit(self, node: str, data: object) -> None:
        if self._room < 0 or self._closed.is_set():
            return
        if isinstance(data, Restart):
            self._restart()
            return
        value, size = _copied(data)
        with self._lock:
            if self._room < 0:
                return
            self._room -= size
            value = CUT if self._room < 0 else value
            speaker, last = self._items[-1] if self._items else (None, None)
            joins = speaker == node and isinstance(value, str)
            if joins and isinstance(last, str) and len(last) < _JOINED_CHARS:
                self._items[-1] = node, last + value
            else:
                self._items.append((node, value))
                self._room -= min(len(node), max(self._room, 0))
            asleep, self._due = not self._due, True
        if asleep and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._wake)

    def _restart(self) -> None:
        """Tells watchers to discard the output so far, though the attempt goes on."""
        with self._lock:
            self._items, self._next.failed, self._due = [], True, True
        self._loop.call_soon_threadsafe(self._wake)

    @property
    def used(self) -> bool:
        return self._room < limits.LIVE_BYTES

    def close(self, *, failed: bool) -> None:
        """Ends the output. If the attempt failed, tells watchers to discard what it emitted."""
        with self._lock:
            if failed and self.used:
                self._items, self._next.failed, self._due = [], True, True
        self._closed.set()
        self._wake()

    async def written(self) -> None:
        """Waits briefly for the writes, so that watchers see a step's output before its end."""
        if self._writer is None or time.monotonic() < self._feeds.distrusted_until:
            return
        _, late = await asyncio.wait([self._writer], timeout=_LAST_WRITE_SECONDS)
        if late:
            self._feeds.distrust("the store is slow.")

    def _wake(self) -> None:
        if self._due and (self._writer is None or self._writer.done()):
            self._writer = self._loop.create_task(self._write())
            self._feeds.writers.add(self._writer)
            self._writer.add_done_callback(self._feeds.writers.discard)

    async def _write(self) -> None:
        unsent: list[bytes] = []
        while self._due or unsent:
            last_chance = self._closed.is_set()
            if self._due:
                unsent.append(self._take())
            try:
                await self._blobs.store.append(self._run_id, unsent)
                unsent = []
                self._feeds.distrusted_until = 0.0
            except Exception as error:  # A custom store may raise anything.
                self._feeds.distrust(error)
                if last_chance:
                    return
            try:
                async with asyncio.timeout(_RETRY_SECONDS if unsent else _BATCH_SECONDS):
                    await self._closed.wait()
            except TimeoutError:
                pass

    def _take(self) -> bytes:
        with self._lock:
            items, self._items, self._due = self._items, [], False
            self._next.number += 1
            batch = self._next.model_copy(update={"items": items})
            self._next.failed = False
        return wrap(batch.to_json(), self._blobs.keys)


def _copied(data: object) -> tuple[Json, int]:
    """Returns a JSON copy of `data`, which the node may change later, and the copy's size."""
    if isinstance(data, str):
        text = data.encode(errors="replace")
        return text.decode(), len(text)
    try:
        text = to_json(data, inf_nan_mode="strings", fallback=str)
        value = from_json(text)
        if not deeper_than(value, limits.JSON_DEPTH):
            return value, len(text)
    except Exception:  # The data is circular, or the user's serializer raised.
        pass
    return _copied(f"[A {type(data).__name__} that cannot be shown.]")
