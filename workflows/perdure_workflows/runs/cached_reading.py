"""Lets the readers of one process share what they have read, and fold it off the event loop.

Each view still begins by asking Temporal for the run's execution and the length of its history.
What is kept is named by an execution or by its content, so none of it can go stale. And none of it
is ever changed: to read on, a reader copies the journal, and the copy takes its place.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from pydantic_core import to_json
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client

from perdure_protocol.records import Json, View
from perdure_protocol.results import Link
from perdure_store.blob_store import BlobStore
from perdure_workflows.history.bounded_cache import BoundedCache, Key
from perdure_workflows.history.execution import Content
from perdure_workflows.history.fold import Fold
from perdure_workflows.history.journal import Journal
from perdure_workflows.history.timeline import Timeline
from perdure_workflows.runs.reading import Reader, RunView
from perdure_workflows.temporal.requests import RunNotFound

T = TypeVar("T")

CACHE_BYTES = 512 * 2**20
IDLE_SECONDS = 300.0

# Memory is estimated from these: so much for each journal, event and entry, and for a byte of JSON.
_JOURNAL_BYTES = 50_000
_EVENT_BYTES = 4_000
_ENTRY_BYTES = 3_000
_JSON_BYTES = 6

_THREADS = 4  # They share the GIL, so more would only keep the event loop from it.
_SEGMENTS_AT_ONCE = 2  # Fewer than the threads, so that a small read never waits for large ones.
_EVENTS_PER_TURN = 32


class RunCache:
    """For one Temporal client, on one event loop."""

    def __init__(self) -> None:
        self.kept = BoundedCache(CACHE_BYTES, IDLE_SECONDS)
        self.threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="perdure-fold")
        self.segment_slots = asyncio.Semaphore(_SEGMENTS_AT_ONCE)
        _build_schemas(View)

    def reader(
        self, temporal: Client, blobs: BlobStore | None, run_id: str, clock: Callable[[], int]
    ) -> Reader:
        return _CachedReader(self, temporal, blobs, run_id, clock)


def _build_schemas(base: type[View]) -> None:
    """Records build their schemas at first use, which pydantic cannot do in two threads at once."""
    for cls in base.__subclasses__():
        cls.model_rebuild(raise_errors=False)
        _build_schemas(cls)


class _CachedJournal(Journal):
    def __init__(
        self,
        cache: RunCache,
        temporal: Client,
        blobs: BlobStore | None,
        run_id: str,
        execution: str,
    ) -> None:
        super().__init__(temporal, blobs, run_id, execution)
        self._cache = cache

    @property
    def timeline(self) -> Timeline:
        """Always a new one, or it would hold on to what the cache has dropped."""
        return self.timeline_of(self.history.fold)

    async def compute(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._cache.threads, work)

    async def _parser(self, event: HistoryEvent) -> Callable[[], Content]:
        if event.event_id % _EVENTS_PER_TURN == 0:  # A codec runs on the loop, and may never wait.
            await asyncio.sleep(0)
        return await super()._parser(event)

    async def segment(self, link: Link) -> Fold:
        kept, key = self._cache.kept, (self.run_id, (link.execution, link.events, link.unseen_ms))
        fold: Fold | None = kept.get(key)
        return fold or await kept.once(key, partial(self._load_segment, key, link))

    async def _load_segment(self, key: Key, link: Link) -> Fold:
        async with self._cache.segment_slots:
            fold = await super().segment(link)
        self._cache.kept.put(key, fold, _size_of(fold))
        return fold

    async def _value(self, address: str) -> Json:
        kept, key = self._cache.kept, (self.run_id, ("value", address))
        return kept.get(key) or await kept.once(key, partial(self._load_value, key, address))

    async def _load_value(self, key: Key, address: str) -> Json:
        value = await self._unpack(address)
        size = await self.compute(lambda: len(to_json(value)))
        self._cache.kept.put(key, value, _JSON_BYTES * size)
        return value

    def _another(self, run_id: str, execution: str) -> Journal:
        return _CachedJournal(self._cache, self._temporal, self._blobs, run_id, execution)


def _size_of(fold: Fold) -> int:
    payloads = sum(event.size for event in fold.events)
    return _EVENT_BYTES * len(fold.events) + _ENTRY_BYTES * len(fold.log) + _JSON_BYTES * payloads


class _CachedReader(Reader):
    def __init__(
        self,
        cache: RunCache,
        temporal: Client,
        blobs: BlobStore | None,
        run_id: str,
        clock: Callable[[], int],
    ) -> None:
        super().__init__(temporal, blobs, run_id, clock)
        self._cache = cache

    def _another(self, run_id: str) -> Reader:
        return self._cache.reader(self._temporal, self._blobs, run_id, self._clock)

    async def view(self) -> RunView:
        if self._journal is not None and self._journal.history.retrying:
            self._journal = None  # Its length does not tell whether it is up to date.
        try:
            return await super().view()
        except RunNotFound:
            self._cache.kept.forget(self._run_id)
            raise

    async def _read(self, execution: str, length: int) -> Journal:
        kept, key = self._cache.kept, (self._run_id, execution)
        journal = self._furthest(execution)
        while not (journal.ended or journal.history.length >= length):
            if journal.history.retrying:
                journal = await self._read_on(journal)
                continue
            shared = (self._run_id, (execution, journal.history.length))
            following = await kept.once(shared, partial(self._read_on, journal))
            # That request may be older than this view, and borrowed ids would hide what it missed.
            journal = await self._read_on(journal) if following.history.retrying else following
            if (other := kept.get(key)) and other.history.length > journal.history.length:
                journal = other
        self._journal = journal
        return journal

    def _furthest(self, execution: str) -> Journal:
        """Of this reader's own journal and the cache's, which may have been dropped."""
        own = self._journal if self._journal and self._journal.execution == execution else None
        known = [*filter(None, (own, self._cache.kept.get((self._run_id, execution))))]
        if not known:
            return _CachedJournal(self._cache, self._temporal, self._blobs, self._run_id, execution)
        return max(known, key=lambda journal: journal.history.length)

    async def _read_on(self, journal: Journal) -> Journal:
        """A copy that has read one more page. Only one whose length can be trusted is kept."""
        journal = await journal.compute(journal.copy)
        await journal.read_page()
        kept, key, history = self._cache.kept, (self._run_id, journal.execution), journal.history
        other = kept.get(key)
        if not (history.retrying or (other and other.history.length > history.length)):
            unseen = sum(e.size for e in history.waiting(0, results=True)) * _JSON_BYTES
            kept.put(key, journal, _JOURNAL_BYTES + _size_of(history.fold) + unseen)
        return journal
