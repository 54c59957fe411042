"""Loads and saves a state in parts: its long lists and dicts page by page, and the rest as one.

Any error from here only means that the state must be taken whole.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_json

from perdure_protocol import patches
from perdure_protocol.records import Json
from perdure_strategies.state import pages
from perdure_strategies.state.codec import S
from perdure_strategies.state.pages import LOADED, STORED, Page
from perdure_strategies.state.parts import NeedsWhole, Reading, Remainder, Rows, Shown

Pages = dict[str, list[Page]]


@dataclass(frozen=True)
class Spare:
    """The loaded rows of an earlier state. Any will do: each page is checked before it is used."""

    cls: type | None = None
    rows: Pages = field(default_factory=dict)
    shown: Shown = field(default_factory=dict)
    """A second copy for the state's model validators, which must never touch a node's rows."""


class _Saved(NamedTuple):
    """Some rows of a state that is being saved."""

    as_left: list[Page]
    rewritten: list[Page]
    """With the JSON of what was read back, such as 1.0 where a node left 1 in a float."""
    differs: bool = False


class Pager(Generic[S]):
    """Each method takes `names`, the fields to page."""

    def __init__(self, cls: type[S], kinds: dict[str, type], warn: Callable[[str], None]) -> None:
        self._cls, self._remainder = cls, Remainder(cls, warn)
        self._rows = {name: Rows(cls, name, kind) for name, kind in kinds.items()}

    # Reading

    def lend(self, value: Json, names: list[str], spare: Spare) -> tuple[S, Spare]:
        """Returns the state with its long fields still empty, and the pages that `fill` it."""
        spare = spare if spare.cls is self._cls else Spare()
        rows = {name: self._pages(name, value[name], spare.rows.get(name, [])) for name in names}
        with self._remainder.showing(shown := self._shown(value, names, spare)):
            return self._remainder.load(value | self._empty(names)), Spare(self._cls, rows, shown)

    def fill(self, remainder: S, spare: Spare) -> None:
        for name, held in spare.rows.items():
            vars(remainder)[name] = self._gathered(name, [*map(LOADED, held)])

    def load(self, value: Json, names: list[str]) -> S:
        with self._remainder.showing(self._shown(value, names, Spare())):
            state = self._remainder.load(value | self._empty(names))
        for name in names:
            rows, batches = self._rows[name], pages.batches(pages.flat(value[name]))
            loaded = [rows.items(rows.load(rows.holding(batch))) for batch in batches]
            vars(state)[name] = self._gathered(name, loaded)
        return state

    def _pages(
        self, name: str, stored: Json, spare: list[Page], *, seen: bool = False
    ) -> list[Page]:
        """`seen` rows are only looked at, so how they would be written does not matter."""
        rows, found = self._rows[name], []
        usable = filter(Page.is_as_new, spare)
        for part in pages.matched(pages.flat(stored), usable, STORED, rows.kind):
            if isinstance(part, Page):
                found.append(part)
            else:
                holder = rows.load(rows.holding(part))
                settled = seen or to_json(rows.items(rows.dump(holder))) == to_json(part)
                found += _paged(part, rows.items(holder), settled=settled)
        return pages.compacted(found)

    def _shown(self, value: Json, names: list[str], spare: Spare) -> Shown:
        shown: Shown = {}
        for name in names if self._remainder.hooks else ():
            _, held = spare.shown.get(name, (list, []))
            shown[name] = self._rows[name].kind, self._pages(name, value[name], held, seen=True)
        return shown

    # Writing

    def accept(self, value: Json, names: list[str], read: Reading) -> Json:
        if self._remainder.hooks or value.keys() - self._cls.model_fields.keys():
            raise NeedsWhole
        accepted = self._remainder.accepted(value | self._empty(names), read)
        for name in names:
            rows, batches = self._rows[name], pages.batches(pages.flat(value[name]))
            stored = [rows.items(rows.accepted(rows.holding(batch), read)) for batch in batches]
            accepted[name] = self._gathered(name, stored)
        return accepted

    def save(
        self, state: S, names: list[str], before: Json, lent: Spare, *, load: bool
    ) -> tuple[Json, S | None, Spare]:
        saved = {n: [*self._saved(n, vars(state)[n], lent.rows.get(n, []), load)] for n in names}
        rows = {n: [page for each in saved[n] for page in each.as_left] for n in names}
        stored = self._stored(rows)
        remainder, empty = BaseModel.__copy__(state), self._empty(names)
        vars(remainder).update(empty)
        with self._remainder.showing(shown := self._shown(stored, names, lent)):
            written = self._remainder.written(remainder, before | empty)
            differ = self._hooks_see_a_change(before, stored)
            valid = self._remainder.validated(written, before | empty, rows_differ=differ)
            written = written if valid is None else self._remainder.written(valid)
        value = written.value
        differs = any(each.differs for field in saved.values() for each in field)
        if valid is not None or written.differences or differs:
            # A whole state is written again if any of it came back otherwise than it was left.
            rows = {n: [page for each in saved[n] for page in each.rewritten] for n in names}
            value, stored = self._remainder.dump(written.state), self._stored(rows)
        spare = Spare(self._cls, {n: pages.compacted(held) for n, held in rows.items()}, shown)
        if not load:
            return value | stored, None, spare
        self.fill(written.state, spare)
        return value | stored, written.state, spare

    def _saved(self, name: str, left: Any, lent: list[Page], load: bool) -> Iterator[_Saved]:
        rows = self._rows[name]
        if type(left) is not rows.kind:
            raise NeedsWhole
        unchanged = filter(Page.is_unchanged, lent)
        parts = [*pages.matched(pages.flat(left), unchanged, LOADED, rows.kind)]
        kept = {id(part) for part in parts}
        # The rows of the other pages have been validated, and are likely to be among the new ones.
        past = pages.gathered(list, (page.stored for page in lent if id(page) not in kept))
        before = rows.holding(past) if 0 < len(past) <= pages.BATCH_ITEMS else None
        for part in parts:
            if isinstance(part, Page):
                yield _Saved([part], [part])
            else:
                yield _new(rows, part, before, load)

    def _hooks_see_a_change(self, before: Json, stored: Json) -> bool:
        old = {name: before.get(name) for name in stored}
        if not self._remainder.hooks or patches.same(old, stored):
            return False
        if old == stored:  # Whether 1 and 1.0 differ for a validator depends on the field.
            raise NeedsWhole
        return True

    # Both

    def _empty(self, names: list[str]) -> dict[str, Any]:
        return {name: self._rows[name].kind() for name in names}

    def _stored(self, rows: Pages) -> dict[str, Json]:
        return {name: self._gathered(name, [*map(STORED, held)]) for name, held in rows.items()}

    def _gathered(self, name: str, parts: list[list[Any]]) -> Any:
        whole = pages.gathered(self._rows[name].kind, parts)
        if isinstance(whole, dict) and 2 * len(whole) != sum(map(len, parts)):
            raise NeedsWhole  # Two keys, such as 1 and "1", have become one.
        return whole


def _new(rows: Rows, items: list[Any], before: Json, load: bool) -> _Saved:
    written = rows.written(rows.cls.model_construct(**rows.holding(items)))
    rows.validated(written, before)
    as_left, loaded = rows.items(written.as_left), rows.items(written.state)
    rewritten = rows.items(rows.dump(written.state))
    settled = to_json(as_left) == to_json(rewritten)
    loaded = loaded if load else [None] * len(loaded)
    new = _paged(as_left, loaded, settled=settled and load)
    again = new if settled else _paged(rewritten, loaded, settled=False)
    return _Saved(new, again, bool(written.differences))


def _paged(stored: list[Json], loaded: list[Any], *, settled: bool) -> list[Page]:
    if len(stored) != len(loaded):
        raise NeedsWhole  # Pydantic has left out a row.
    return [*pages.paged(stored, loaded, settled=settled)]
