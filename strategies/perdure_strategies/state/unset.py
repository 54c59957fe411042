"""Carries over which fields of a model were given, as `model_dump(exclude_unset=True)` asks."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, RootModel

from perdure_protocol.records import dotted
from perdure_strategies.state.values import parts


def unset_in(value: Any) -> list[str]:
    """The dotted names of the fields that were left to their defaults, at any depth."""
    return [
        name for name, model, field in _fields(value, ()) if field not in model.model_fields_set
    ]


def mark_unset(value: Any, names: list[str]) -> None:
    wanted = {*names}
    for name, model, field in _fields(value, ()) if names else ():
        if name in wanted:
            model.model_fields_set.discard(field)


def values_of(value: Any, names: list[str]) -> dict[str, Any]:
    wanted = {*names}
    return {name: getattr(model, f) for name, model, f in _fields(value, ()) if name in wanted}


def _fields(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[str, BaseModel, str]]:
    for key, part in (parts(value) or {}).items():
        if isinstance(value, BaseModel) and not isinstance(value, RootModel):
            yield dotted((*path, key)), value, key
        yield from _fields(part, (*path, key))
