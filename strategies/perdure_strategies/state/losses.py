"""Compares what a node left with what comes back from JSON, and says what the trip lost."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import RootModel

from perdure_protocol.records import Json, Path, dotted
from perdure_strategies.state.values import as_text, equal, is_object, paired, parts

_SCALARS = (str, int, float, bool)
_JSON = (*_SCALARS, list, dict)
_COERCIBLE = (str, bool, type(None), list, tuple, dict, Number)


@dataclass(frozen=True)
class Difference:
    field: str
    loss: str | None = None
    """None if the value only took the type, or the form of text, that its field declares."""
    fatal: bool = False
    given: bytes = b""
    """The value as it was left, as text."""

    def __str__(self) -> str:
        return f"field '{self.field}' {self.loss}"


def differences(left: Any, back: Any, path: Path | None = None) -> Iterator[Difference]:
    path = path or []
    if equal(left, back):
        return
    if isinstance(left, RootModel) and type(left) is type(back):
        yield from differences(left.root, back.root, path)
        return
    field, retyped = dotted(path), _retyped(left, back)
    old, new = parts(left), parts(back)
    sets = isinstance(left, set | frozenset) and isinstance(back, set | frozenset)
    if not (sets or isinstance(left, (*_COERCIBLE, type(back)))) or back is None:
        yield Difference(field, retyped, fatal=True)
    elif old is not None and new is not None:
        if type(left) is not type(back):
            decays = type(left) not in _JSON and not is_object(back) and bool(old)
            decays |= is_object(left) and not type(left).__name__.endswith("]")  # Not a generic.
            yield Difference(field, retyped if decays else None)
        yield from _in_parts(left, old, new, path, type(back).__name__)
    elif type(left) is not type(back):
        decays = type(left) not in _JSON and type(back) in _JSON
        yield Difference(field, retyped if decays else None, given=as_text(left))
    elif isinstance(left, str) or not _compares(left):
        yield Difference(field)
    else:
        yield Difference(field, "would come back from JSON with another value")


def _in_parts(
    left: Any, old: dict[Any, Any], new: dict[Any, Any], path: Path, now: str
) -> Iterator[Difference]:
    rekeyed = isinstance(left, Mapping) and len(new) == len(old)
    for (key, value), place in zip(old.items(), [*new, *[None] * len(old)], strict=False):
        if key in new:
            yield from differences(value, new[key], [*path, key])
        elif rekeyed and type(place) is str and not isinstance(key, str):
            loss = f"has {type(key).__name__} keys, which would come back from JSON as text"
            yield Difference(dotted(path), f"{loss}. Declare their type, or use text")
        elif (
            rekeyed
            or isinstance(left, list | tuple)
            or (isinstance(left, dict) and len(new) > len(old))
        ):
            yield Difference(dotted(path))
        else:
            loss = f"would be lost, as {now} has no such field. Declare it"
            yield Difference(dotted([*path, key]), loss, fatal=True)


def retypings(left: Any, back: Any, old: Json, new: Json, path: Path) -> Iterator[Difference]:
    """What `==` overlooks, such as a defaultdict that comes back as a dict.

    It looks only where `new`, the JSON of `left`, differs from `old`.
    """
    if type(left) not in (*_JSON, tuple) and type(back) in _JSON:
        yield Difference(dotted(path), _retyped(left, back))
    elif _zone(left) != _zone(back):
        yield Difference(dotted(path), "would come back from JSON with an offset, and no zone")
    elif isinstance(left, deque) and left.maxlen != getattr(back, "maxlen", None):
        yield Difference(dotted(path), "would come back from JSON without its maxlen")
    before = parts(old) or {}
    for (key, item, part), (_, _, again) in zip(paired(new, left), paired(new, back), strict=False):
        if type(part) in _SCALARS and type(again) in _SCALARS:
            continue
        meant = isinstance(part, Enum) and getattr(left, "model_config", {}).get("use_enum_values")
        if part is not ... and not meant and (key not in before or before[key] != item):
            yield from retypings(part, again, before.get(key), item, [*path, key])


def _compares(value: Any) -> bool:
    return any("__eq__" in vars(base) for base in type(value).__mro__[:-1])


def _zone(value: Any) -> str:
    zone = getattr(value, "tzinfo", None)
    return zone.key if isinstance(zone, ZoneInfo) else "UTC"


def _retyped(left: Any, back: Any) -> str:
    was, now = type(left).__name__, type(back).__name__
    return f"holds a {was}, which would come back from JSON as {now}. Declare it with that type"
