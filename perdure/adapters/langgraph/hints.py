"""Reads the types that a graph declares for its fields."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from pydantic import BaseModel, TypeAdapter
from typing_extensions import NotRequired, ReadOnly, Required, TypedDict, is_typeddict  # noqa: UP035

_JSON = (str, int, float, bool, list, dict, type(None), object, Any)


def bare(hint: Any) -> Any:
    while get_origin(hint) in (Annotated, Required, NotRequired, ReadOnly):
        hint = get_args(hint)[0]
    return hint


def adapter_for(declared: Any) -> TypeAdapter[Any] | None:
    with suppress(Exception):  # Pydantic knows no such type, or has no JSON for it.
        (adapter := TypeAdapter(_portable(declared, ()))).json_schema()
        return adapter
    return None


def _portable(hint: Any, around: tuple[type, ...]) -> Any:
    """Before Python 3.12, pydantic takes only the TypedDict of `typing_extensions`."""
    origin, given = get_origin(hint), get_args(hint)
    if is_typeddict(hint):
        if hint in around:
            return dict[str, Any]
        inner = {
            name: _portable(bare(each), (*around, hint))
            for name, each in get_type_hints(hint, include_extras=True).items()
        }
        optional = {name: NotRequired[inner[name]] for name in hint.__optional_keys__}
        return cast(Any, TypedDict)(hint.__name__, inner | optional)
    if origin in (None, Literal) or not any(map(is_typeddict, classes_in(hint))):
        return hint
    converted = tuple(_portable(each, around) for each in given)
    return reduce(or_, converted) if origin in (Union, UnionType) else origin[converted]


def classes_in(hint: Any, seen: set[int] | None = None) -> Iterator[type]:
    """Every class that a type names, at any depth."""
    seen = set() if seen is None else seen
    if isinstance(hint, Enum):  # Of a Literal.
        hint = type(hint)
    if isinstance(cls := get_origin(hint) or hint, type) and id(cls) not in seen:
        seen.add(id(cls))
        yield cls
        for inner in _hints_of(cls):
            yield from classes_in(inner, seen)
    for inner in get_args(hint)[: 1 if get_origin(hint) is Annotated else None]:
        yield from classes_in(inner, seen)


def _hints_of(cls: type) -> Iterable[Any]:
    if issubclass(cls, BaseModel):
        return [field.annotation for field in cls.model_fields.values()]
    if is_typeddict(cls) or dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        with suppress(NameError, TypeError):
            return get_type_hints(cls).values()
    return ()


def is_no_json(cls: type) -> bool:
    abstract = (
        cls.__module__ in ("collections.abc", "types", "typing") and "Set" not in cls.__name__
    )
    return not (cls in _JSON or abstract or is_typeddict(cls))


def is_a_count(declared: Any) -> bool:
    """Whether it is a number, or a dict of them. Those hold no secret, and so can be stored."""
    inner = get_args(declared)[-1] if get_origin(declared) is dict else declared
    return inner in (int, float, bool)
