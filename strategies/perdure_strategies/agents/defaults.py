"""Fills in the defaults of a call that another framework is to validate and run.

They are filled in once, when the call is made. So its approver, its tool, its reconcile and its
undo get the same values, whatever a `default_factory` or a deploy would give later.
"""

import copy
import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple, TypeAlias

from pydantic import BaseModel, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from perdure_protocol.errors import InvalidValue
from perdure_protocol.patches import same
from perdure_protocol.records import Json, Path, dotted
from perdure_strategies.state.model import StateModel
from perdure_strategies.state.values import (
    equal,
    is_object,
    paired,
    parts,
    strays,
    with_sets_sorted,
)

Arguments: TypeAlias = dict[str, Any]


class Filled(BaseModel):
    """How a call's arguments differ from what the model wrote."""

    defaults: list[tuple[Path, Json]] = []
    drawn: list[Path] = []
    """Where a `default_factory` gave the value."""
    ignored: list[str] = []
    """What the model gave, and the tool did not take even then."""


class _LeftOut(NamedTuple):
    path: Path
    value: Any
    is_drawn: bool


def fill(
    model: StateModel[Any], arguments: Arguments, past: Filled | None
) -> tuple[Arguments, Filled | None]:
    """Adds the defaults that are still missing. It leaves invalid arguments as they are."""
    given = for_tool(model, arguments, past)
    if (parsed := _parsed(model, given)) is None:
        return arguments, past
    filled = past.model_copy(deep=True) if past else Filled(ignored=_strays(given, parsed))
    for path, value, is_drawn in _left_out(given, parsed, []):
        if _at(arguments, path) is not ... or (written := _json(value)) is ...:
            continue
        if not is_drawn:
            filled.defaults.append((path, written))
        elif equal(_read(model, _with(given, path, written), path), value):
            filled.drawn.append(path)
        else:  # It is a secret, or a validator would change it.
            continue
        arguments = _with(arguments, path, written)
    return arguments, filled


def for_tool(model: StateModel[Any], arguments: Arguments, filled: Filled | None) -> Arguments:
    """What the framework is to validate. Raises InvalidValue if that would change a default.

    A default that is still the same is left out again. So no validator runs on it, and a model's
    `exclude_unset` works as it does natively.
    """
    held = [(p, v) for p, v in (filled.defaults if filled else ()) if _is(_at(arguments, p), v)]
    if not held:
        return arguments
    bare = without(arguments, (path for path, _ in held))
    today = {(*d.path,): _json(d.value) for d in _defaults(model, bare) if not d.is_drawn}
    changed = [(path, value) for path, value in held if not _is(today.get((*path,), ...), value)]
    given = without(arguments, (path for path, value in held if (path, value) not in changed))
    for path, value in changed:
        if (now := _read(model, given, path)) is not ... and not _is(_json(now), value):
            raise InvalidValue(
                f"'{dotted(path)}' has another default now, and its old one would be changed by "
                "validation"
            )
    return given


def lost(model: StateModel[Any], given: Arguments, filled: Filled | None) -> list[str]:
    """The arguments that the tool took when the call was made, and would now pass over."""
    if filled is None or (parsed := _parsed(model, given)) is None:
        return []
    return [name for name in _strays(given, parsed) if name not in filled.ignored]


def gained(model: StateModel[Any], arguments: Arguments, given: Arguments) -> list[str]:
    """The arguments that the call does not hold, for which the tool would use a default."""
    return [dotted(d.path) for d in _defaults(model, given) if _at(arguments, d.path) is ...]


def unsteady(model: StateModel[Any], given: Arguments) -> list[str]:
    """The arguments that come out differently each time that they are validated."""
    first, second = (by_name(_parsed(model, given)) for _ in range(2))
    return [name for name in first if not equal(first[name], second.get(name))]


def by_name(parsed: Any) -> dict[str, Any]:
    return parts(parsed.root if isinstance(parsed, RootModel) else parsed) or {}


def without(arguments: Arguments, paths: Iterable[Path]) -> Arguments:
    arguments = copy.deepcopy(arguments)
    for path in paths:
        if isinstance(holder := _at(arguments, path[:-1]), dict):
            holder.pop(path[-1], None)
    return arguments


def _parsed(model: StateModel[Any], given: Arguments) -> Any:
    try:
        return model.validate(given)
    except Exception:  # A validator may raise anything. The framework knows what to make of it.
        return None


def _defaults(model: StateModel[Any], given: Arguments) -> Iterator[_LeftOut]:
    return _left_out(given, _parsed(model, given), [])


def _left_out(given: Json, typed: Any, path: Path) -> Iterator[_LeftOut]:
    while isinstance(typed, RootModel):
        typed = typed.root
    if isinstance(given, dict) and is_object(typed):
        for name, key, has_factory in _fields(typed):
            if not ({name, key} & given.keys() or name in getattr(typed, "model_fields_set", ())):
                value = getattr(typed, name)
                is_empty = isinstance(value, list | dict | set | tuple) and not value
                yield _LeftOut([*path, key], value, has_factory and not is_empty)
    for step, item, part in paired(given, typed):
        yield from _left_out(item, part, [*path, step])


def _fields(typed: Any) -> Iterator[tuple[str, str, bool]]:
    """Each field's name, the key by which it is given, and whether a factory makes its default."""
    found: dict[str, Any] = {}
    if not isinstance(typed, BaseModel):
        found = {f.name: f.default if _is_info(f) else f for f in dataclasses.fields(typed)}
    for name, field in (found | getattr(type(typed), "__pydantic_fields__", {})).items():
        alias = getattr(field, "validation_alias", None)
        keys = (key for key in getattr(alias, "choices", [alias]) if isinstance(key, str))
        if field.init is not False:
            yield name, next(keys, name), field.default_factory not in (None, dataclasses.MISSING)


def _is_info(field: dataclasses.Field[Any]) -> bool:
    return isinstance(field.default, FieldInfo)


def _strays(given: Arguments, parsed: BaseModel) -> list[str]:
    return [name for name, value in strays(given, parsed) if value is not None]


def _read(model: StateModel[Any], given: Arguments, path: Path) -> Any:
    """What a part of the arguments is validated as, or `...`."""
    value: Json = given
    typed = _parsed(model, given)
    for step in path:
        found = ((item, part) for key, item, part in paired(value, typed) if key == step)
        value, typed = next(found, (..., ...))
    return typed


def _json(value: Any) -> Json:
    try:
        return with_sets_sorted(to_jsonable_python(value, inf_nan_mode="strings"), value)
    except Exception:  # It is a live object.
        return ...


def _is(found: Json, value: Json) -> bool:
    return found is not ... and same(found, value)


def _at(value: Json, path: Path) -> Json:
    with suppress(LookupError, TypeError):
        return reduce(getitem, path, value)
    return ...


def _with(arguments: Arguments, path: Path, value: Json) -> Arguments:
    arguments = copy.deepcopy(arguments)
    _at(arguments, path[:-1])[path[-1]] = value
    return arguments
