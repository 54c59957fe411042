"""Decides whether a stored value would still mean the same, read as a new type.

Pydantic reads much that it should not here: "00420" as 420, 1 as True, and a renumbered enum's old
value as another member. So each part is compared with what its old type wrote.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from enum import Enum, Flag, IntEnum
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple

from pydantic import RootModel
from pydantic_core import to_jsonable_python

from perdure_protocol.normal_form import Schema, entry
from perdure_protocol.records import Json
from perdure_protocol.state_schema import CLASS, KEYS, MEMBERS, READ_BACK
from perdure_strategies.migration.schemas import Part, class_name
from perdure_strategies.state.model import StateModel
from perdure_strategies.state.values import equal, is_object, paired, parts

LOST = "would be lost"

_BARE = (str, int, float, list, dict)
_TYPED_TEXT = ("date", "date-time", "time", "duration", "decimal", "uuid", "path", "binary")


class Harm(IntEnum):
    POSSIBLE = 1
    """It may well be meant, so it is only warned of."""
    LIKELY = 2
    """It blocks, unless the user wrote code for the move, and that code leaves the value so."""
    CERTAIN = 3


class Shift(NamedTuple):
    """A change in what a field's value means. It holds no values, so it is safe to share."""

    field: str
    how: str
    harm: Harm = Harm.LIKELY

    def __str__(self) -> str:
        return f"field '{self.field}' {self.how}" if self.field else f"it {self.how}"

    def only_if_certain(self) -> "Shift":
        return self if self.harm is Harm.CERTAIN else self._replace(harm=Harm.POSSIBLE)


def shifts(
    value: Json,
    old_schema: Json,
    model: StateModel[Any],
    new_schema: Json,
    *,
    raw: bool = False,
    converted_from: Json = None,
) -> list[Shift]:
    """How `value` would change as a `model`. Raises InvalidValue if it does not fit.

    With no `old_schema`, only its JSON is compared. A `raw` value was written by a person or a
    model, in any spelling. Of one that was converted, only the parts left alone are compared.
    """
    typed, written, by_validators = model.reread(value)
    original = value if converted_from is None else converted_from
    top = _Comparison("", original, value, Part(old_schema), typed, written, Part(new_schema), raw)
    found = dict.fromkeys(top.shifts())
    meant = by_validators or converted_from is not None
    return [shift.only_if_certain() if meant else shift for shift in found]


@dataclass
class _Comparison:
    """One part of a value: as it was stored, as it is read now, and as it would be stored again."""

    field: str
    original: Json
    """As it was before any converter."""
    stored: Json
    old: Part
    typed: Any
    written: Json
    new: Part
    raw: bool

    def __post_init__(self) -> None:
        while isinstance(self.typed, RootModel):
            self.typed = self.typed.root

    @cached_property
    def was(self) -> Schema:
        """The choice of the old type that wrote it."""
        return next(iter(self.old.fitting(self.stored)), {})

    @cached_property
    def now(self) -> Schema:
        """The choice of the new type that reads it."""
        fitting = self.new.fitting(self.written)
        named = (each for each in fitting if class_name(each) == type(self.typed).__name__)
        return next(named, next(iter(fitting), {}))

    def shifts(self) -> Iterator[Shift]:
        same_type = self.old.choices != [{}] and self.old.is_same_as(self.new)
        if self.stored is None or (same_type and (self.raw or self.stored == self.written)):
            return
        nests = isinstance(self.stored, list | dict) and type(self.written) is type(self.stored)
        if self.original != self.stored:
            yield from self._in_parts() if nests else ()
            return
        shift = self._other_class() or self._other_member() or self._other_reading()
        yield from filter(None, [shift])
        if shift and shift.harm > Harm.POSSIBLE:
            return
        if nests and isinstance(self.typed, set | frozenset):
            yield from self._as_set()
        elif nests:
            yield from self._as_a_whole()
            yield from self._in_parts()
        elif shift := self._other_value():
            yield shift

    def _shift(self, how: str, harm: Harm = Harm.LIKELY) -> Shift:
        return Shift(self.field, how, harm)

    def _other_class(self) -> Shift | None:
        """A union or `Any` may read a value as another type than the one that wrote it."""
        was, now = class_name(self.was), type(self.typed).__name__
        before, offered = (
            [*map(class_name, side.fitting(self.stored))] for side in (self.old, self.new)
        )
        if type(self.typed) in _BARE:
            lost = self.was.get(CLASS) or self.was.get("format") in _TYPED_TEXT
            if lost and not (len(offered) == 1 and "type" in self.now):
                return self._shift(f"is a {was or self.was['format']}, and would be a plain {now}")
        elif was and was != now and (was in offered or now in map(class_name, self.old.choices)):
            # Where both were on offer in this order, a validator has picked between them.
            old, new = (
                [name for name in names if name in (was, now)] for names in (before, offered)
            )
            return None if old == new else self._shift(f"is a {was}, and would be a {now}")
        elif _is_text(self.was) and len(offered) > 1 and any(map(_is_text, self.new.choices)):
            return self._shift(f"holds text, which would be a {now}")
        return None

    def _other_reading(self) -> Shift | None:
        """The same JSON may stand for another value, as base64 and a serializer's output do."""
        if self.old.serialized and not self.new.serialized:
            harm = Harm.LIKELY if self.old.serialized == READ_BACK else Harm.POSSIBLE
            return self._shift("was written by a serializer that is gone", harm)
        if _encoding(self.was) != _encoding(self.now):
            harm = Harm.LIKELY if self.was else Harm.POSSIBLE
            return self._shift("would be decoded in another way", harm)
        if self.was.get("format") in _TYPED_TEXT and _is_text(self.now):
            return self._shift(f"is a {self.was['format']}, and would be text", Harm.POSSIBLE)
        return None

    def _other_member(self) -> Shift | None:
        old, new = entry(self.was, MEMBERS, dict), entry(self.now, MEMBERS, dict)
        if isinstance(self.typed, Enum):
            new = {name: member.value for name, member in type(self.typed).__members__.items()}
        was, now = self._names(old), self._names(new)
        if (
            now
            and not old
            and class_name(self.was)
            and "enum" in self.was
            and type(self.stored) is int
        ):
            return self._shift(f"would be {now[0]}; its old name was not recorded", Harm.POSSIBLE)
        gone, come = {*was} - {*now}, {*now} - {*was}
        if not (now and gone):
            return None
        renamed = gone.isdisjoint(new) and come.isdisjoint(old)
        harm = Harm.POSSIBLE if renamed else Harm.CERTAIN
        return self._shift(f"is {was[0]}, and would be {now[0]}", harm)

    def _names(self, members: Mapping[str, Json]) -> list[str]:
        stored = self.stored
        if isinstance(self.typed, Flag) and type(stored) is int:
            bits = ((name, bit) for name, bit in members.items() if type(bit) is int and bit)
            return [name for name, bit in bits if bit & stored == bit]
        return [name for name, value in members.items() if stored in (value, str(value))]

    def _as_set(self) -> Iterator[Shift]:
        if len(self.typed) < len(self.stored):
            yield self._shift("would lose its repeated items")
            return
        if len(self.stored) > 1 and self.was and not self.was.get("uniqueItems"):
            yield self._shift("would lose the order of its items", Harm.POSSIBLE)
        fields = [name for item in self.stored[:1] if isinstance(item, dict) for name in item]

        def gist(item: Json) -> object:
            if isinstance(item, dict):  # The new class may have more fields.
                return tuple(gist(item.get(name)) for name in fields)
            return _as_number(item) if type(item) in (int, float) else repr(item)

        items = {gist(_json(item)): item for item in self.typed}
        items |= {_as_number(item): item for item in self.typed if isinstance(item, Decimal)}
        for stored in self.stored:
            if (typed := items.get(gist(stored), ...)) is ...:
                yield self._shift("would have other items")
            else:
                yield from self._at(0, stored, stored, typed, _json(typed)).shifts()

    def _as_a_whole(self) -> Iterator[Shift]:
        """Compares the length of a list, the keys of a dict, and the fields of a named tuple."""
        stored, written = self.stored, self.written
        if isinstance(stored, list) and len(written) != len(stored):
            yield self._shift("would have other items")
        elif isinstance(self.typed, Mapping) and len(self.typed) == len(stored):
            numbers = KEYS in self.was and {*map(_as_number, written)} == {*map(_as_number, stored)}
            if written.keys() != stored.keys() and not numbers:
                yield self._shift("would have other keys")
            for key, typed in zip(stored, self.typed, strict=True):
                inner = self._at(None, key, key, typed, key)
                yield from replace(inner, old=_as_key(inner.old), new=_as_key(inner.new)).shifts()
        titles = [entry(each, "title", str) for each in entry(self.was, "prefixItems", list)]
        fields = [name.replace("_", " ").title() for name in getattr(self.typed, "_fields", ())]
        if any(t in fields and fields.index(t) != index for index, t in enumerate(titles)):
            yield self._shift("would have its fields in other places")

    def _in_parts(self) -> Iterator[Shift]:
        original, written = parts(self.original) or {}, parts(self.written) or {}
        for key, item, typed in paired(self.stored, self.typed):
            if typed is ... and self.raw and item is not None:  # A state's are refused apart.
                if key in entry(self.was, "properties", dict):
                    yield Shift(f"{self.field}.{key}".lstrip("."), LOST)
            elif key in original and typed is not ... and (typed is not None or key in written):
                again = written[key] if key in written else _json(typed)
                yield from self._at(key, original[key], item, typed, again).shifts()

    def _at(
        self, key: str | int | None, original: Json, stored: Json, typed: Any, written: Json
    ) -> "_Comparison":
        # The keys of a dict are the run's data, and would tell its problem from the same in others.
        named = is_object(self.typed) or key in entry(self.now, "properties", dict)
        field = f"{self.field}.{key}".lstrip(".") if named and key is not None else self.field
        old, new = self.old.inside(self.was, key), self.new.inside(self.now, key)
        return _Comparison(field, original, stored, old, typed, written, new, self.raw)

    def _other_value(self) -> Shift | None:
        stored, written, now = self.stored, self.written, type(self.typed).__name__
        if type(stored) is type(written) and equal(stored, written):
            return None
        number = isinstance(self.typed, Number) and not isinstance(self.typed, bool)
        was_number = type(stored) in (int, float) or self.was.get("format") == "decimal"
        if number and (was_number or not self.was) and _as_number(stored) == _as_number(written):
            return None if was_number else self._shift(f"holds text, which would be a {now}")
        # The same time or address has several spellings, but digits alone would be a timestamp.
        respelt = isinstance(stored, str) and isinstance(written, str) and not number
        harmless = respelt and "format" not in self.was and _as_number(stored) is None
        harm = Harm.POSSIBLE if harmless else Harm.LIKELY
        return self._shift(f"would have another value as a {now}", harm)


def _is_text(choice: Schema) -> bool:
    return choice.get("type") == "string" and not {"format", "enum", "const"} & choice.keys()


def _encoding(choice: Schema) -> tuple[bool, Json]:
    return "base64" in str(choice.get("format")), choice.get("contentMediaType")


def _as_key(keys: Part) -> Part:
    """A key is written as text, whatever its type."""
    untyped = [{k: v for k, v in c.items() if k in (MEMBERS, "title")} for c in keys.choices]
    return Part({"anyOf": untyped})


def _as_number(value: Json) -> Decimal | None:
    try:
        return Decimal(str(value))
    except InvalidOperation:
        return None


def _json(typed: Any) -> Json:
    return to_jsonable_python(typed, by_alias=False, fallback=repr)
