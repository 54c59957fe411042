"""Pages through runs and counts them. The cursor is Temporal's own, so no process keeps state."""

import base64
import zlib
from collections import Counter
from typing import Generic, TypeVar

from pydantic import BaseModel
from temporalio.client import Client

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Record
from perdure_workflows.runs import listing
from perdure_workflows.runs.listing import Filter
from perdure_workflows.runs.views import RunSummary
from perdure_workflows.temporal import visibility

T = TypeVar("T")

TALLIED_RUNS = 10_000
_FETCHES = 10  # The most per page. Only a filter that the index cannot apply needs more than one.


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None
    """The cursor of the next page. A page may be short, even empty, and still have one."""
    total: int
    """Of all pages. For runs it is Temporal's count, which may be too high."""


async def runs(
    temporal: Client, wanted: Filter, limit: int, cursor: str | None
) -> Page[RunSummary]:
    """Open runs first, and the newest first among them. It reads no history."""
    query = await wanted.query_for(temporal)
    token, found = token_in(cursor), list[RunSummary]()
    total = await visibility.count(temporal, query)
    for _ in range(_FETCHES):
        listed, token = await listing.page(temporal, wanted, query, limit - len(found), token)
        found += (run.public() for run in listed)
        if len(found) >= limit or not token:
            break
    return Page(items=found, next=cursor_of(token), total=total)


def cursor_of(token: bytes) -> str | None:
    """It has a checksum, since Temporal reports a bad token as its own fault."""
    checked = zlib.crc32(token).to_bytes(4) + token
    return base64.urlsafe_b64encode(checked).decode().rstrip("=") if token else None


def token_in(cursor: str | None) -> bytes:
    try:
        token = base64.urlsafe_b64decode(f"{cursor or ''}==")[4:]
    except ValueError:
        token = b""
    if cursor_of(token) != (cursor or None):
        raise InvalidValue("That is not a cursor. Pass on `next` as it came, or leave it out.")
    return token


class VersionCount(Record):
    strategy: str
    version: int | None
    runs: dict[str, int]
    """By status."""


class Tally(Record):
    items: list[VersionCount]
    complete: bool
    """False if there are more open runs than were counted."""


async def tally(temporal: Client) -> Tally:
    counts: dict[tuple[str, int], Counter[str]] = {}
    remaining = TALLIED_RUNS
    async for run in listing.summaries(temporal, Filter(only_open=True)):
        if (remaining := remaining - 1) < 0:
            break
        counts.setdefault((run.strategy, -(run.version or 0)), Counter())[run.status] += 1
    items = [
        VersionCount(strategy=name, version=-negated or None, runs=dict(statuses))
        for (name, negated), statuses in sorted(counts.items())
    ]
    return Tally(items=items, complete=remaining >= 0)
