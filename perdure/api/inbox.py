"""Finds open approval requests: those of the newest runs, or by a search of them all."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from perdure.api import pages
from perdure.api.access import Caller
from perdure.client.client import Client
from perdure.client.many import approvals_of, read_each
from perdure_protocol.decisions import ApprovalRequest, Brief
from perdure_protocol.errors import InvalidValue, PerdureError
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.runs import listing
from perdure_workflows.runs.concurrently import for_each
from perdure_workflows.runs.listing import Filter, Listed
from perdure_workflows.temporal.requests import RunNotFound

Order = Literal["newest", "deadline"]
Place = tuple[int, int, str, str]
_PLACE = TypeAdapter(Place)

SEARCHED_RUNS = 20_000
_PAGE_SIZE = 500  # On SQLite, each page costs a pass over all that match.
_NEVER_MS = 2**53
_KEPT_TIMES = 4  # A list is used again for so many times as long as it took to make.
_KEPT_SECONDS = 10
_READ_KEPT_SECONDS = 600
_BATCHES = 5  # The most for one page. Only a list that lags needs more than one.


class Inbox(pages.Page[ApprovalRequest]):
    unreadable: dict[str, str]
    """The runs of this page whose requests could not be read, each with the reason."""


class Found(Inbox):
    strategies: list[str]
    """All those that have an open request."""
    complete: bool
    """False if more runs wait than a search covers."""


async def newest_runs(
    client: Client, strategy: str | None, limit: int, cursor: str | None
) -> Inbox:
    """The open requests of `limit` runs, newest first. Only those runs' histories are read."""
    wanted = Filter(strategy=strategy, asking=True)
    page = await pages.runs(client.temporal, wanted, limit, cursor)
    found, unreadable = await read_each((client.run(run.id) for run in page.items), approvals_of)
    items = [request for each in found for request in each]
    return Inbox(items=items, next=page.next, total=page.total, unreadable=unreadable)


class Entry(NamedTuple):
    run: str
    strategy: str
    brief: Brief
    text: str
    """All that a search looks at, in one case."""


@dataclass(frozen=True)
class Search:
    words: str
    strategy: str | None
    decider: Caller | None
    order: Order

    def matches(self, entries: list[Entry], now_ms: int) -> Iterator[Entry]:
        words, decider = self.words.casefold().split(), self.decider
        for each in entries if decider is None or "approve" in decider.roles else ():
            if (
                self.strategy in (None, each.strategy)
                and not each.brief.is_overdue(now_ms)
                and (decider is None or each.brief.waits_for(decider.name, now_ms))
                and all(word in each.text for word in words)
            ):
                yield each

    def place(self, entry: Entry) -> Place:
        brief = entry.brief
        if self.order == "newest":
            return 0, -brief.opened_ms, entry.run, brief.id
        return brief.expires_ms or _NEVER_MS, brief.opened_ms, entry.run, brief.id


@dataclass
class _Listing:
    entries: list[Entry] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    complete: bool = True
    until: float = float("inf")


class _Read(NamedTuple):
    """What the history of a run had, whose summary lacks its requests."""

    summary: Listed
    until: float
    briefs: list[Brief]


class Requests:
    """Searches the runs' summaries. All who ask at about the same time share one list of them."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._listing: asyncio.Task[_Listing] | None = None
        self._read: dict[str, _Read] = {}

    async def search(self, search: Search, limit: int, cursor: str | None) -> Found:
        after, known = _place_in(cursor), await self._shared_listing()
        now_ms = self._client._connection.clock()
        found = sorted(search.matches(known.entries, now_ms), key=search.place)
        left = [each for each in found if after is None or search.place(each) > after]
        page = Found(
            items=[],
            next=None,
            total=len(found),
            unreadable={} if cursor else dict(islice(known.unreadable.items(), limit)),
            strategies=sorted({each.strategy for each in known.entries}),
            complete=known.complete,
        )
        for _ in range(_BATCHES):
            if batch := left[: limit - len(page.items)]:
                del left[: len(batch)]
                await self._add(page, batch)
                page.next = pages.cursor_of(to_json(search.place(batch[-1]))) if left else None
        return page

    async def _add(self, page: Inbox, batch: list[Entry]) -> None:
        """A summary may lag, so what is shown comes from history."""
        runs = map(self._client.run, dict.fromkeys(each.run for each in batch))
        found, unreadable = await read_each(runs, approvals_of)
        live = {(request.run, request.id): request for each in found for request in each}
        items = [live[name] for each in batch if (name := (each.run, each.brief.id)) in live]
        for gone in (each for each in batch if (each.run, each.brief.id) not in live):
            self._read.pop(gone.run, None)
        page.items += items
        page.total -= len(batch) - len(items)
        page.unreadable |= unreadable

    async def _shared_listing(self) -> _Listing:
        task = self._listing
        failed = task and task.done() and (task.cancelled() or task.exception())
        if not task or failed or (task.done() and task.result().until < time.monotonic()):
            task = self._listing = asyncio.create_task(self._list())
        return await asyncio.shield(task)

    async def _list(self) -> _Listing:
        began, made, runs = time.monotonic(), _Listing(), dict[str, Listed]()
        async for run in listing.summaries(self._client.temporal, Filter(asking=True), _PAGE_SIZE):
            if len(runs) == SEARCHED_RUNS:
                made.complete = False
                break
            runs[run.id] = run
        self._read = {
            id: e for id, e in self._read.items() if runs.get(id) == e.summary and began < e.until
        }

        async def read(run_id: str) -> None:
            try:
                view = await self._client.run(run_id)._reader().view()
            except RunNotFound:
                return
            except PerdureError as error:
                made.unreadable[run_id] = str(error)
                return
            briefs = [Brief.of(request) for _, request in open_requests(view.run)]
            # Such a summary need not change with its requests. A parked run's seldom do.
            seconds = _READ_KEPT_SECONDS if len(briefs) == 1 else 0
            self._read[run_id] = _Read(runs[run_id], time.monotonic() + seconds, briefs)

        await for_each((id for id in runs if not (runs[id].approvals or id in self._read)), read)
        for run in runs.values():
            for brief in self._read[run.id].briefs if run.id in self._read else run.approvals:
                text = " ".join([run.id, run.strategy, *run.labels.values(), brief.id, brief.text])
                made.entries.append(Entry(run.id, run.strategy, brief, text.casefold()))
        made.until = time.monotonic() + min(_KEPT_TIMES * (time.monotonic() - began), _KEPT_SECONDS)
        return made


def _place_in(cursor: str | None) -> Place | None:
    try:
        return _PLACE.validate_json(pages.token_in(cursor)) if cursor else None
    except ValidationError:
        raise InvalidValue("That cursor is not of a search. Leave it out.") from None
