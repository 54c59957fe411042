"""Holds a long list or dict as pages of loaded rows, which one step can pass on to the next.

A dict is handled as a flat list, in which each key is followed by its value.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from perdure_protocol.records import Json
from perdure_strategies.state.marks import Marks, marks_of

# Both are even, so that no key is parted from its value.
PAGE_ITEMS = 64
BATCH_ITEMS = 1024
"""The most that pydantic is given at once. That bounds its memory, and its hold on the GIL."""


@dataclass(frozen=True, slots=True)
class Page:
    stored: list[Json]
    loaded: list[Any]
    marks: Marks | None
    """None if the rows cannot be passed on."""

    def is_unchanged(self) -> bool:
        return self.marks is not None and self.marks.unchanged()

    def is_as_new(self) -> bool:
        """Whether the rows are as good as a fresh load: as they were, and in nobody's hands."""
        return self.marks is not None and self.marks.unshared() and self.marks.unchanged()


STORED, LOADED = attrgetter("stored"), attrgetter("loaded")


def paged(stored: list[Json], loaded: list[Any], *, settled: bool) -> Iterator[Page]:
    """`settled` says that the loaded rows would be written as exactly the stored ones."""
    for at in range(0, len(stored), PAGE_ITEMS):
        rows = loaded[at : at + PAGE_ITEMS]
        yield Page(stored[at : at + PAGE_ITEMS], rows, marks_of(rows) if settled else None)


def matched(
    items: list[Any], pages: Iterable[Page], side: Callable[[Page], list[Any]], kind: type
) -> Iterator[Page | list[Any]]:
    """Cuts `items` into the pages whose `side` has those very objects, and batches of others."""
    starting: defaultdict[int, list[Page]] = defaultdict(list)
    for page in reversed([*pages]):
        starting[id(side(page)[0])].append(page)
    at = start = 0
    while at < len(items):
        found = starting.get(id(items[at]))
        if found and identical(side(found[-1]), items[at : at + len(found[-1].stored)]):
            yield from batches(items[start:at])
            at = start = at + len(found[-1].stored)
            yield found.pop()
        else:
            at += 2 if kind is dict else 1
    yield from batches(items[start:])


def batches(items: list[Any]) -> Iterator[list[Any]]:
    return (items[at : at + BATCH_ITEMS] for at in range(0, len(items), BATCH_ITEMS))


def compacted(pages: Iterable[Page]) -> list[Page]:
    """Joins short neighbours, or each append would leave a page of its own."""
    joined: list[Page] = []
    for page in pages:
        last = joined[-1] if joined else None
        if last and last.marks and page.marks and len(last.stored) + len(page.stored) <= PAGE_ITEMS:
            marks = last.marks.plus(page.marks)
            joined[-1] = Page(last.stored + page.stored, last.loaded + page.loaded, marks)
        else:
            joined.append(page)
    return joined


def identical(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def flat(rows: Any) -> list[Any]:
    return [*chain.from_iterable(rows.items())] if isinstance(rows, dict) else rows


def gathered(kind: type, parts: Iterable[list[Any]]) -> Any:
    """A new list or dict of some flat parts."""
    items = chain.from_iterable(parts)
    return dict(zip(items, items, strict=True)) if kind is dict else [*items]
