"""Decides whether a stored value would still mean the same, read as a new type.

Pydantic reads much that it should not here: "00420" as 420, 1 as True, and a renumbered enum's old
value as another member. So each part is compared with what its old type wrote.
"""

from collections.abc import Iterator, Mapping
from decimal import Decimal, InvalidOperation
from enum import Enum, Flag
from numbers import Number
from typing import Any, NamedTuple

from pydantic import RootModel
from pydantic_core import to_jsonable_python

from perdure_protocol.normal_form import Schema, entry
from perdure_protocol.records import Json
from perdure_protocol.state_schema import CLASS, KEYS, MEMBERS
from perdure_strategies.migration.schemas import Part
from perdure_strategies.state.model import StateModel
from perdure_strategies.state.values import equal, is_object, paired

_BARE = (str, int, float, list, dict)
_TYPED_TEXT = ("date", "date-time", "time", "duration", "decimal", "uuid", "path", "binary")


class Shift(NamedTuple):
    """A change in what a field's value means. It holds no values, so it is safe to share."""

    field: str
    how: str
    certain: bool = True
    """False if it may well be meant, and then it is only warned of."""

    def __str__(self) -> str:
        return f"field '{self.field}' {self.how}" if self.field else f"it {self.how}"


def shifts(value: Json, old_schema: Json, model: StateModel[Any], new_schema: Json) -> list[Shift]:
    """How `value` would change as a `model`. With no `old_schema`, only its JSON is compared.

    Raises InvalidValue if it does not fit.
    """
    typed, written, by_validators = model.reread(value)
    top = _Place("", value, Part(old_schema), typed, written, Part(new_schema))
    return list(dict.fromkeys(top.shifts(strictly=not by_validators)))


class _Place:
    """One part of a value: as it was stored, as it is read now, and as it would be stored again."""

    def __init__(
        self, field: str, stored: Json, old: Part, typed: Any, written: Json, new: Part
    ) -> None:
        while isinstance(typed, RootModel):
            typed = typed.root
        self.field, self.stored, self.typed, self.written = field, stored, typed, written
        self.old, self.new = old, new

    def shifts(self, *, strictly: bool) -> Iterator[Shift]:
        if self.stored is None or (self.old.choices != [{}] and self.old.is_same_as(self.new)):
            return
        self.was = next(iter(self.old.fitting(self.stored)), {})
        fitting = self.new.fitting(self.written)
        named = (each for each in fitting if _name(each) == type(self.typed).__name__)
        self.now = next(named, next(iter(fitting), {}))
        if shift := self._other_class() or self._other_member():
            yield shift
        elif isinstance(self.typed, set | frozenset) and isinstance(self.stored, list):
            yield from self._as_set(strictly)
        elif isinstance(self.stored, list | dict) and type(self.written) is type(self.stored):
            yield from self._in_parts(strictly)
        elif shift := self._other_value():
            yield shift._replace(certain=shift.certain and strictly)

    def _shift(self, how: str, *, certain: bool = True) -> Shift:
        return Shift(self.field, how, certain)

    def _other_class(self) -> Shift | None:
        """A union or `Any` may read a value as another type than the one that wrote it."""
        was, now = _name(self.was), type(self.typed).__name__
        offered = [_name(choice) for choice in self.new.fitting(self.stored)]
        if was and was != now and was in offered and type(self.typed) not in _BARE:
            # Where both were on offer in this order, a validator has picked between them.
            both = [[n for n in names if n in (was, now)] for names in (self._rivals(), offered)]
            return None if both[0] == both[1] else self._shift(f"is a {was}, and would be a {now}")
        lost = self.was.get(CLASS) or self.was.get("format") in _TYPED_TEXT
        declared = len(offered) == 1 and "type" in self.now
        if lost and type(self.typed) in _BARE and not declared:
            return self._shift(f"is a {was or self.was['format']}, and would be a plain {now}")
        if ("base64" in str(self.was.get("format"))) != ("base64" in str(self.now.get("format"))):
            return self._shift("would be decoded in another way", certain=bool(self.was))
        return None

    def _rivals(self) -> list[str]:
        return [_name(choice) for choice in self.old.fitting(self.stored)]

    def _other_member(self) -> Shift | None:
        old, new = entry(self.was, MEMBERS, dict), entry(self.now, MEMBERS, dict)
        if isinstance(self.typed, Enum):
            new = {name: member.value for name, member in type(self.typed).__members__.items()}
        was, now = self._names(old), self._names(new)
        if now and not old and _name(self.was) and "enum" in self.was and type(self.stored) is int:
            return self._shift(f"would be {now[0]}; its old name was not recorded", certain=False)
        if not (was and now) or {*was} <= {*now}:
            return None
        moved = any(name in new for name in {*was} - {*now}) or {*now} - {*was} & old.keys()
        return self._shift(f"is {was[0]}, and would be {now[0]}", certain=bool(moved))

    def _names(self, members: Mapping[str, Json]) -> list[str]:
        stored = self.stored
        if isinstance(self.typed, Flag) and type(stored) is int:
            return [
                n for n, bit in members.items() if type(bit) is int and bit and not bit & ~stored
            ]
        return [name for name, value in members.items() if stored in (value, str(value))]

    def _as_set(self, strictly: bool) -> Iterator[Shift]:
        if len(self.typed) < len(self.stored):
            yield self._shift("would lose its repeated items")
            return
        if len(self.stored) > 1 and self.was and not self.was.get("uniqueItems"):
            yield self._shift("would lose the order of its items", certain=False)
        fields = [name for item in self.stored[:1] if isinstance(item, dict) for name in item]

        def gist(item: Json) -> object:
            if isinstance(item, dict):  # The new class may have more fields.
                return tuple(gist(item.get(name)) for name in fields)
            return _as_number(item) if type(item) in (int, float) else repr(item)

        items = {gist(_json(item)): item for item in self.typed}
        items |= {_as_number(item): item for item in self.typed if isinstance(item, Decimal)}
        for stored in self.stored:
            if (typed := items.get(gist(stored), ...)) is ...:
                yield self._shift("would have other items", certain=strictly)
            else:
                yield from self._at(0, stored, typed, _json(typed)).shifts(strictly=strictly)

    def _in_parts(self, strictly: bool) -> Iterator[Shift]:
        stored, written = self.stored, self.written
        if isinstance(stored, list) and len(written) != len(stored):
            yield self._shift("would have other items", certain=strictly)
        elif isinstance(self.typed, Mapping) and len(self.typed) == len(stored):
            numbers = KEYS in self.was and {*map(_as_number, written)} == {*map(_as_number, stored)}
            if written.keys() != stored.keys() and not numbers:
                yield self._shift("would have other keys", certain=strictly)
            for key, typed in zip(stored, self.typed, strict=True):
                yield from self._at(None, key, typed, key).shifts(strictly=strictly)
        titles = [entry(each, "title", str) for each in entry(self.was, "prefixItems", list)]
        fields = [name.replace("_", " ").title() for name in getattr(self.typed, "_fields", ())]
        if any(t in fields and fields.index(t) != index for index, t in enumerate(titles)):
            yield self._shift("would have its fields in other places")
        held = dict(enumerate(written)) if isinstance(written, list) else written
        for key, item, typed in paired(stored, self.typed):
            if typed is not ... and (typed is not None or key in held):
                again = held[key] if key in held else _json(typed)
                yield from self._at(key, item, typed, again).shifts(strictly=strictly)

    def _at(self, key: str | int | None, stored: Json, typed: Any, written: Json) -> "_Place":
        # The keys of a dict are the run's data, and would tell its problem from the same in others.
        named = is_object(self.typed) or key in entry(self.now, "properties", dict)
        field = f"{self.field}.{key}".lstrip(".") if named else self.field
        old, new = self.old.inside(self.was, key), self.new.inside(self.now, key)
        if key is None:  # A key is written as text, whatever its type.
            old, new = _as_text(old), _as_text(new)
        return _Place(field, stored, old, typed, written, new)

    def _other_value(self) -> Shift | None:
        stored, written, now = self.stored, self.written, type(self.typed).__name__
        if type(stored) is type(written) and equal(stored, written):
            return None
        number = isinstance(self.typed, Number) and not isinstance(self.typed, bool)
        was_number = type(stored) in (int, float) or self.was.get("format") == "decimal"
        if number and (was_number or not self.was) and _as_number(stored) == _as_number(written):
            unsure = isinstance(stored, str) and not was_number
            return self._shift(f"holds text, which would be a {now}") if unsure else None
        # The same time or address has several spellings, but digits alone would be a timestamp.
        respelt = isinstance(stored, str) and isinstance(written, str) and not number
        harmless = respelt and "format" not in self.was and _as_number(stored) is None
        return self._shift(f"would have another value as a {now}", certain=not harmless)


def _name(choice: Schema) -> str:
    """The name of the class that a choice describes, if it does."""
    titled = "properties" in choice or "enum" in choice
    name: str = entry(choice, CLASS, str) or (entry(choice, "title", str) if titled else "")
    return name


def _as_text(keys: Part) -> Part:
    untyped = [{k: v for k, v in c.items() if k in (MEMBERS, "title")} for c in keys.choices]
    return Part({"anyOf": untyped})


def _as_number(value: Json) -> Decimal | None:
    try:
        return Decimal(str(value))
    except InvalidOperation:
        return None


def _json(typed: Any) -> Json:
    return to_jsonable_python(typed, by_alias=False, fallback=repr)
