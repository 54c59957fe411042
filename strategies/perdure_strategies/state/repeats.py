"""Tells a validator's changes that settle, such as a total, from those that it would repeat."""

import copy
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from perdure_strategies.state.values import alike, as_text, equal, is_object, parts, put

NOTHING: Any = object()
_NUMBERS = (int, float, Decimal)


def without_repeats(
    value: Any, result: Any, second: Any, validated: Callable[[str, Any], bool], name: str = ""
) -> Any:
    """A validator's `result`, less its changes to parts that were `validated` before.

    A change stays if `second`, the result of another run, shows that it has settled.
    """
    if alike(value, result) or (second is not NOTHING and alike(result, second)):
        return result
    old, new, later = parts(value), parts(result), parts(second) or {}
    if old is None or new is None or old.keys() != new.keys() or not _lines_up(value, result):
        return _as_type_of(result, value) if validated(name, value) else result
    kept = {}
    for key in new:
        inner, then = key if isinstance(key, str) else name, later.get(key, NOTHING)
        kept[key] = without_repeats(old[key], new[key], then, validated, inner)
    return _with_parts(result, {key: part for key, part in kept.items() if part is not new[key]})


def nudged(value: Any, result: Any) -> Any:
    """`result`, with each number that the validator changed moved partly back, for a second run.

    A total or a cap comes out the same from there. A fee that stops at a threshold does not, though
    it too would leave its own result alone.
    """
    if type(value) is type(result) and type(value) in _NUMBERS and value != result:
        middle = (value + result) // 2 if type(value) is int else (value + result) / 2
        return 2 * value - result if middle in (value, result) else middle
    old, new = parts(value) or {}, parts(result) or {}
    changed = (key for key in new if key in old and not equal(old[key], new[key]))
    with suppress(TypeError):  # A tuple.
        return _with_parts(result, {key: nudged(old[key], new[key]) for key in changed})
    return result


def _with_parts(holder: Any, changes: dict[Any, Any]) -> Any:
    """Changes a copy. A validator may have put one object in two places, such as a row."""
    changed = copy.copy(holder) if changes else holder
    for key, part in changes.items():
        put(changed, key, part)
    return changed


def _lines_up(value: Any, result: Any) -> bool:
    """Whether each part of `result` was made from the same part of `value`, and can be replaced."""
    if isinstance(result, list):
        before, after = [*map(as_text, value)], [*map(as_text, result)]
        moved_in = (new for old, new in zip(before, after, strict=True) if new != old)
        return {*before}.isdisjoint(moved_in)
    same_class = type(value) is type(result) or not is_object(value)
    return same_class and (is_object(result) or isinstance(result, dict))


def _as_type_of(result: Any, value: Any) -> Any:
    """A validator that makes whole cents of dollars has also made an int of a float."""
    if type(value) in _NUMBERS and type(result) in _NUMBERS:
        with suppress(ValueError, OverflowError):
            retyped = Decimal(str(value)) if type(result) is Decimal else type(result)(value)
            return retyped if retyped == value or str(retyped) == str(value) else value
    return value
