"""Looks inside Python values, whatever holds them: models, dataclasses, dicts or lists."""

import base64
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel
from pydantic_core import to_json

from perdure_protocol import stored_names
from perdure_protocol.records import Json, Path, dotted

# Pydantic writes bytes as UTF-8 text. Other bytes are written as base64, after this prefix.
BINARY_IN_JSON = to_json(stored_names.BYTES_PREFIX)[:-1]


def is_object(value: Any) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))


def parts(value: Any) -> dict[Any, Any] | None:
    """What a value holds, by field, key or index. None for a scalar or a set."""
    if isinstance(value, BaseModel):
        held = vars(value)
        declared = {name: held[name] for name in type(value).__pydantic_fields__ if name in held}
        return declared | (value.__pydantic_extra__ or {})
    if is_object(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def put(holder: Any, key: Any, value: Any) -> None:
    """Sets a part, with no validation, even on a frozen object."""
    if isinstance(holder, BaseModel) and key in (holder.__pydantic_extra__ or ()):
        holder = holder.__pydantic_extra__
    if is_object(holder):
        object.__setattr__(holder, key, value)
    else:
        holder[key] = value


def objects(value: Any) -> Iterator[Any]:
    """Every model and dataclass in a value, at any depth."""
    pending = [value]
    for each in pending:
        if not isinstance(each, str | int | float):
            if is_object(each):
                yield each
            inner = parts(each)
            pending += each if isinstance(each, set | frozenset) else (inner or {}).values()


def as_text(value: Any) -> bytes:
    """A value's JSON, or its repr if it has none. Fit only for comparing."""
    try:
        return to_json(value, by_alias=False, round_trip=True, fallback=repr)
    except Exception:  # The user's serializer may raise anything.
        return repr(value).encode(errors="replace")


def equal(a: Any, b: Any) -> bool:
    """`==`, for values too whose own `==` fails, as an array's does."""
    try:
        return bool(a == b) or (a != a and b != b)
    except Exception:
        return type(a) is type(b) and as_text(a) == as_text(b)


def alike(a: Any, b: Any) -> bool:
    """Whether two values hold the same data, whatever their types."""
    if type(a) is type(b) and is_object(a):  # Serializers could hide a difference.
        a, b = parts(a), parts(b)
    if type(a) is type(b) and equal(a, b):
        return True
    if as_text(a) != as_text(b):
        return False
    old, new = (parts(a), parts(b)) if type(a) is type(b) else (None, None)
    return not (old and new) or all(alike(old[key], new[key]) for key in old.keys() & new.keys())


def paired(value: Json, loaded: Any) -> Iterator[tuple[str | int, Json, Any]]:
    """Yields each key or index of some JSON with its item, and what that item was loaded as.

    An item that validation dropped has `...` as the last.
    """
    while isinstance(loaded, RootModel):
        loaded = loaded.root
    if not isinstance(value, list | dict) or (found := parts(loaded)) is None:
        return
    if isinstance(value, list):
        if isinstance(loaded, list | tuple):
            yield from zip(range(len(value)), value, loaded, strict=False)
        return
    if isinstance(loaded, BaseModel):
        found |= _aliased(loaded)
    elif isinstance(loaded, list | tuple):
        return
    elif isinstance(loaded, Mapping) and len(found) >= len(value) and value.keys() - found.keys():
        found = dict(zip(value, found.values(), strict=False))  # Its keys are not strings.
    yield from ((key, item, found.get(key, ...)) for key, item in value.items())


def strays(value: Json, loaded: Any, path: Path | None = None) -> Iterator[tuple[str, Json]]:
    """The names and values, at any depth, that validation silently left out of `loaded`."""
    for key, item, kept in paired(value, loaded):
        if kept is ...:
            yield dotted([*(path or []), key]), item
        elif isinstance(item, list | dict):
            yield from strays(item, kept, [*(path or []), key])


def _aliased(model: BaseModel) -> dict[Any, Any]:
    found: dict[Any, Any] = dict.fromkeys(type(model).__pydantic_computed_fields__)
    for name, field in type(model).__pydantic_fields__.items():
        if (alias := field.validation_alias) is None:
            continue
        for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
            if isinstance(choice, AliasPath):
                found[choice.path[0]] = None
            elif choice and choice not in type(model).model_fields:
                found[choice] = getattr(model, name)
    return found


def with_sets_sorted(value: Json, source: Any) -> Json:
    """Sorts the lists that were sets, whose order differs between processes."""
    while isinstance(source, RootModel):
        source = source.root
    if isinstance(value, list) and isinstance(source, set | frozenset):
        return sorted(value, key=to_json)
    for key, item, was in list(paired(value, source)):
        value[key] = with_sets_sorted(item, was)
    return value


def without_binary(value: Any) -> Any:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return stored_names.BYTES_PREFIX + base64.b64encode(value).decode()
    if isinstance(value, dict):
        return {key: without_binary(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [without_binary(item) for item in value]
    return value


def with_binary(value: Json) -> Any:
    if isinstance(value, str) and value.startswith(stored_names.BYTES_PREFIX):
        try:
            return base64.b64decode(value.removeprefix(stored_names.BYTES_PREFIX), validate=True)
        except ValueError:
            return value
    if isinstance(value, dict):
        return {key: with_binary(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_binary(item) for item in value]
    return value
