"""Streams a run: its live output from the store, merged with its log and its status."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from perdure_protocol.errors import Unavailable
from perdure_protocol.records import Json, View
from perdure_protocol.run import Entry
from perdure_protocol.store_records import OutputBatch, Showing
from perdure_store.blob_store import BlobStore
from perdure_store.envelope import unwrap
from perdure_workflows.history.log_tail import LogTail
from perdure_workflows.runs.reading import Reader
from perdure_workflows.runs.views import LogEntry, Status

logger = logging.getLogger("perdure.client")

_POLL_SECONDS = 0.1
_IDLE_POLL_SECONDS = 1.0
_ELSEWHERE_SECONDS = 2.0
_PAGE = 500


class TextEvent(View):
    """A model's next words, or a string given to `ctx.emit`. Join those that share an `id`."""

    type: Literal["text"] = "text"
    id: str
    """Names one visit of one node."""
    node: str
    text: str


class DataEvent(View):
    """Anything but a string that was given to `ctx.emit`, as JSON."""

    type: Literal["data"] = "data"
    id: str
    node: str
    data: Json


class ResetEvent(View):
    """An attempt failed. Drop the text and data with this `id`: a retry may send them again."""

    type: Literal["reset"] = "reset"
    id: str
    node: str


class LogEvent(View):
    type: Literal["log"] = "log"
    entry: LogEntry


class StatusEvent(View):
    """The status has changed. A stream's last event is one of these, and its status is closed."""

    type: Literal["status"] = "status"
    status: Status


StreamEvent: TypeAlias = TextEvent | DataEvent | ResetEvent | LogEvent | StatusEvent


async def stream(
    reader: Reader, blobs: BlobStore | None, run_id: str, after: int | None
) -> AsyncGenerator[StreamEvent]:
    feed, merger, tail = _Feed(blobs, run_id), _Merger(after), LogTail(after)
    news, last = await _news(reader, tail, None), None
    merger.add(news.entries)
    looking: asyncio.Task[_News] | None = None
    try:
        while True:
            # Read history before the feed, so that the feed has the output of every logged step.
            async for batch in feed.batches(news):
                for event in merger.output(batch):
                    yield event
            for event in merger.log():
                yield event
            if news.status != last:
                yield StatusEvent(status=(last := news.status))
            if news.status.closed:
                return
            looking = looking or asyncio.create_task(_news(reader, tail, news))
            pause = _POLL_SECONDS if news.busy else _IDLE_POLL_SECONDS
            await asyncio.wait([looking], timeout=pause if blobs else None)
            if looking.done():
                news, looking = looking.result(), None
                merger.add(news.entries)
    finally:
        if looking is not None:
            looking.cancel()
            await asyncio.gather(looking, return_exceptions=True)


async def follow(
    reader: Reader, *, every: float = _ELSEWHERE_SECONDS
) -> AsyncGenerator[tuple[list[LogEntry], Status]]:
    """The new lines of the log and the status, each time either changes, until the run closes.

    While the run waits for a key or has children, it also yields after `every` seconds.
    """
    tail, last, view = LogTail(), None, await reader.view()
    await reader.status_at(view)  # Adds to the view what waitlists and children say.
    while True:
        new, status = await tail.new(view.journal.timeline), view.status()
        tied = bool(view.found_elsewhere or status.children)
        if new or status != last or tied:
            yield [LogEntry.of(entry, abandoned=False) for entry in new], status
        if status.closed:
            return
        last = status
        view = await reader.next_whole(within=every if tied else None)


@dataclass(frozen=True)
class _News:
    entries: list[Entry]
    """Those that are new."""
    status: Status
    uid: str
    jobs: int
    busy: bool
    elsewhere: bool
    """A child or a waitlist may change the status, which this run's history would not show."""


async def _news(reader: Reader, tail: LogTail, last: _News | None) -> _News:
    view = await reader.next_whole(within=_ELSEWHERE_SECONDS if last and last.elsewhere else None)
    new, run = await tail.new(view.journal.timeline), view.journal.history.fold.run
    busy = any(progress.job is not None for progress in run.all_progress())
    return _News(new, view.status(), run.uid, run.jobs, busy, bool(view.found_elsewhere))


class _Feed:
    def __init__(self, blobs: BlobStore | None, run_id: str) -> None:
        self._blobs, self._run_id = blobs, run_id
        self._read = 0
        self._held: deque[OutputBatch] = deque()
        self._troubled = False

    async def batches(self, news: _News) -> AsyncGenerator[OutputBatch]:
        """Yields new batches, but holds back any from a job that the history does not show yet."""
        while news.uid and (self._held or await self._fetch()):
            mine = self._held[0].uid == news.uid  # An earlier run may have had this id.
            if mine and self._held[0].job > news.jobs and not news.status.closed:
                return
            batch = self._held.popleft()
            if mine:
                yield batch

    async def _fetch(self) -> bool:
        if self._blobs is None:
            return False
        try:
            while not self._held and (
                page := await self._blobs.store.feed(self._run_id, self._read, _PAGE)
            ):
                for entry in page:
                    self._read += 1  # Count first, so that an unreadable entry is skipped.
                    self._held.append(OutputBatch.model_validate(unwrap(entry, self._blobs.keys)))
            self._troubled = False
        except Unavailable as error:
            if not self._troubled:
                logger.warning("The live output of run %s cannot be read: %s", self._run_id, error)
            self._troubled = True
        return bool(self._held)


@dataclass
class _Try(Showing):
    node: str | None = None
    """Set while the consumer holds output from this attempt."""


class _Merger:
    """Interleaves output with the log, and keeps only the latest attempt of each visit."""

    def __init__(self, after: int | None) -> None:
        self._after = -1 if after is None else after
        self._step = 0
        self._untold: deque[Entry] = deque()
        self._tries: dict[str, _Try] = {}

    def add(self, entries: list[Entry]) -> None:
        self._untold += entries

    def log(self, until_ms: int | None = None) -> Iterator[StreamEvent]:
        while self._untold and (until_ms is None or self._untold[0].at_ms <= until_ms):
            entry = self._untold.popleft()
            self._step = entry.step
            if entry.step > self._after:
                yield LogEvent(entry=LogEntry.of(entry, abandoned=False))

    def output(self, batch: OutputBatch) -> Iterator[StreamEvent]:
        yield from self.log(batch.at_ms)
        known = self._tries.setdefault(batch.key, _Try())
        if self._step < self._after or (effect := known.take(batch)) == "ignore":
            return
        if known.node is not None and effect == "replace":
            yield ResetEvent(id=batch.key, node=known.node)
            known.node = None
        for node, data in batch.items:
            known.node = node
            if isinstance(data, str):
                yield TextEvent(id=batch.key, node=node, text=data)
            else:
                yield DataEvent(id=batch.key, node=node, data=data)
