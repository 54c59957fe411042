"""Turns a user's state into JSON and back, and refuses whatever would not survive the trip."""

import base64
import dataclasses
from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Number
from typing import Any, Generic, TypeVar

from pydantic import AliasChoices, AliasPath, BaseModel, ValidationError
from pydantic_core import to_json, to_jsonable_python

from perdure_protocol import stored_names
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, Path, dotted, explain
from perdure_protocol.state_schema import StateSchema

S = TypeVar("S", bound=BaseModel)

# Pydantic writes bytes as UTF-8 text. Other bytes are written as base64, after this prefix.
_BINARY_IN_JSON = to_json(stored_names.BYTES_PREFIX)[:-1]
_PLAIN = (str, bool, type(None), list, tuple, dict, Number)


class StateModel(Generic[S]):
    def __init__(self, cls: type[S]) -> None:
        self.cls = cls

    @cached_property
    def schema(self) -> Json:
        return self.cls.model_json_schema(by_alias=False, schema_generator=StateSchema)

    def load(self, value: Json) -> S:
        text = to_json(value)
        try:
            if _BINARY_IN_JSON in text:
                return self.cls.model_validate(_with_binary(value), strict=False, by_name=True)
            return self.cls.model_validate_json(text, by_name=True)
        except ValidationError as error:
            raise InvalidValue(explain(error)) from None

    def save(self, state: S) -> tuple[Json, S]:
        """The state as JSON, and as the next step will see it."""
        value = self._dump(state)
        again = self.load(value)
        if again != state:
            for problem in _altered(state, again, []):
                raise InvalidValue(problem)
            value = self._dump(again)
        return value, again

    def accept(self, value: Json) -> Json:
        """Validates JSON from outside the run. A field that the model lacks is an error."""
        try:
            state = self.load(value)
        except InvalidValue as error:  # A missing field may be a misspelt one.
            known = {*self.cls.model_fields, *self.cls.model_json_schema().get("properties", ())}
            closed = isinstance(value, dict) and self.cls.model_config.get("extra") is None
            if closed and (unknown := [name for name in value if name not in known]):
                raise InvalidValue(f"{error}; and {self._lacks(unknown)}") from None
            raise
        if unknown := [name for name, _ in strays(value, state)]:
            raise InvalidValue(self._lacks(unknown))
        return self._dump(state)

    def show(self, value: Json) -> S:
        """Loads a state for a reader, whose class may lack fields or add some, but not both:
        a renamed field would then show its default as if that were the run's value."""
        state = self.load(value)
        adds = self.cls.model_fields.keys() - state.model_fields_set
        if adds and (unknown := [name for name, _ in strays(value, state)]):
            raise InvalidValue(self._lacks(unknown))
        return state

    def _lacks(self, names: list[str]) -> str:
        listed = ", ".join(f"'{name[:100]}'" for name in names[:10])
        fields = ", ".join(self.cls.model_fields)
        return f"{self.cls.__name__} has no field {listed}. Its fields are: {fields}"

    def _dump(self, state: S) -> Json:
        try:
            value = _dump(state)
        except Exception:  # The user's serializer may raise anything.
            raise InvalidValue(_blame(state)) from None
        return _in_order(state, value) if self._has_sets else value

    @cached_property
    def _has_sets(self) -> bool:
        return b'"uniqueItems"' in to_json(self.schema)


def strays(value: Json, loaded: Any, path: Path | None = None) -> Iterator[tuple[str, Json]]:
    """The names and values, at any depth, that validation silently left out of `loaded`."""
    path = path or []
    if isinstance(value, list) and isinstance(loaded, list | tuple):
        for index, (item, kept) in enumerate(zip(value, loaded, strict=False)):
            yield from strays(item, kept, [*path, index])
    elif isinstance(value, dict) and (fields := _fields(loaded)) is not None:
        if isinstance(loaded, BaseModel):
            fields |= _aliased(loaded)
        elif isinstance(loaded, Mapping) and len(loaded) >= len(value):
            # No key was dropped, though keys may have changed type.
            fields = fields if fields.keys() >= value.keys() else _rekeyed(value, loaded)
        for key, item in value.items():
            if key in fields:
                yield from strays(item, fields[key], [*path, key])
            else:
                yield dotted([*path, key]), item


def _rekeyed(value: dict[str, Json], loaded: Mapping[Any, Any]) -> dict[Any, Any]:
    return dict(zip(value, loaded.values(), strict=False))


def _fields(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, BaseModel):
        return None if value.__pydantic_root_model__ else dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if isinstance(value, Mapping) else None


def _aliased(model: BaseModel) -> dict[Any, Any]:
    found: dict[Any, Any] = dict.fromkeys(type(model).model_computed_fields)
    for name, field in type(model).model_fields.items():
        alias = field.validation_alias
        for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
            if isinstance(choice, AliasPath):
                found[choice.path[0]] = None
            elif choice:
                found[choice] = getattr(model, name)
    return found


def _dump(state: BaseModel, only: set[str] | None = None) -> Json:
    options: dict[str, Any] = {"round_trip": True, "by_alias": False, "warnings": False}
    try:
        value = state.model_dump(mode="json", include=only, **options)
    except ValueError:
        value = to_jsonable_python(_without_binary(state.model_dump(include=only, **options)))
    return value


def _blame(state: BaseModel) -> str:
    for name, _ in state:
        try:
            _dump(state, {name})
        except Exception as error:
            return (
                f"field '{name}' holds something that is not JSON ({error}). "
                "Keep live objects in ctx.deps, and only data in the state"
            )
    return f"{type(state).__name__} cannot be written as JSON"


def _altered(before: Any, after: Any, path: Path) -> Iterator[str]:
    """Yields a problem wherever the JSON round trip changed a value's type or lost a field."""
    declared = isinstance(before, (*_PLAIN, type(after)))
    if isinstance(before, set | frozenset) and isinstance(after, set | frozenset):
        return
    old, new = _fields(before), _fields(after)
    if not declared or (after is None and before is not None):
        yield (
            f"field '{dotted(path)}' holds a {type(before).__name__}, which would come back from "
            f"JSON as {type(after).__name__}. Declare the field with that type"
        )
    elif old is not None and new is not None:
        for key, value in old.items():
            if key in new:
                yield from _altered(value, new[key], [*path, key])
            elif len(new) < len(old) or not isinstance(before, Mapping):
                yield (
                    f"field '{dotted([*path, key])}' would be lost, as "
                    f"{type(after).__name__} has no such field. Declare it"
                )
    elif isinstance(before, list | tuple) and isinstance(after, list | tuple):
        for index, (a, b) in enumerate(zip(before, after, strict=False)):
            yield from _altered(a, b, [*path, index])


def _in_order(source: Any, value: Json) -> Json:
    """Sorts what were sets, whose order differs between processes."""
    if isinstance(value, list) and isinstance(source, set | frozenset):
        return sorted(value, key=to_json)
    if isinstance(value, list) and isinstance(source, list | tuple) and len(source) == len(value):
        return [_in_order(a, b) for a, b in zip(source, value, strict=True)]
    if isinstance(value, dict) and (fields := _fields(source)) is not None:
        return {key: _in_order(fields.get(key), item) for key, item in value.items()}
    return value


def _without_binary(value: Any) -> Any:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return stored_names.BYTES_PREFIX + base64.b64encode(value).decode()
    if isinstance(value, dict):
        return {key: _without_binary(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_without_binary(item) for item in value]
    return value


def _with_binary(value: Json) -> Any:
    if isinstance(value, str) and value.startswith(stored_names.BYTES_PREFIX):
        try:
            return base64.b64decode(value.removeprefix(stored_names.BYTES_PREFIX), validate=True)
        except ValueError:
            return value
    if isinstance(value, dict):
        return {key: _with_binary(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_binary(item) for item in value]
    return value
