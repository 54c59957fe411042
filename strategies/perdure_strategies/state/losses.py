"""Compares what a node left with what comes back from JSON, and says what the trip lost."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

from perdure_protocol.records import Path, dotted
from perdure_strategies.state.values import equal, is_object, parts

_JSON = (str, int, float, bool, list, dict)
_COERCIBLE = (str, bool, type(None), list, tuple, dict, Number)


@dataclass(frozen=True)
class Difference:
    field: str
    loss: str | None = None
    """None if the value only took the type, or the form of text, that its field declares."""
    fatal: bool = False

    def __str__(self) -> str:
        return f"field '{self.field}' {self.loss}"


def differences(left: Any, back: Any, path: Path | None = None) -> Iterator[Difference]:
    path = path or []
    if equal(left, back):
        return
    field, was, now = dotted(path), type(left).__name__, type(back).__name__
    retyped = f"holds a {was}, which would come back from JSON as {now}. Declare it with that type"
    old, new = parts(left), parts(back)
    sets = isinstance(left, set | frozenset) and isinstance(back, set | frozenset)
    if not (sets or isinstance(left, (*_COERCIBLE, type(back)))) or back is None:
        yield Difference(field, retyped, fatal=True)
    elif old is not None and new is not None:
        if type(left) is not type(back):
            decays = type(left) not in _JSON and not is_object(back)
            yield Difference(field, retyped if decays else None)
        yield from _in_parts(left, old, new, path, now)
    elif type(left) is not type(back):
        decays = type(left) not in _JSON and type(back) in _JSON
        yield Difference(field, retyped if decays else None)
    elif isinstance(left, str):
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
