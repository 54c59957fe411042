"""Finds the fields of a state's class that JSON cannot hold."""

import dataclasses
from collections.abc import Iterator
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic.errors import PydanticUserError
from typing_extensions import is_typeddict


def unfit_fields(cls: type[BaseModel]) -> list[str]:
    """Why some fields of `cls` cannot survive JSON; empty if all can."""
    problems = list(_unfit(cls, "", set()))
    try:
        cls.model_json_schema()
    except PydanticUserError as error:
        names = [name for name, field in cls.model_fields.items() if _no_schema(field.annotation)]
        problems += [
            f"field '{name}' has a type that JSON cannot hold. Keep live objects in ctx.deps"
            for name in names
        ] or [f"{cls.__name__} cannot be written as JSON: {error.message.splitlines()[0]}"]
    return problems


def _no_schema(annotation: Any) -> bool:
    try:
        TypeAdapter(annotation).json_schema()
    except PydanticUserError:
        return True
    return False


def _unfit(annotation: Any, path: str, seen: set[type]) -> Iterator[str]:
    cls = get_origin(annotation) or annotation
    if isinstance(cls, type) and issubclass(cls, SecretStr | SecretBytes | Secret):
        yield f"field '{path}' is a secret, which is saved as asterisks. Keep secrets in ctx.deps"
        return
    for argument in get_args(annotation):
        yield from _unfit(argument, path, seen)
    if not isinstance(cls, type) or cls in seen:
        return
    prefix, seen = f"{path}." if path else "", seen | {cls}
    if issubclass(cls, BaseModel):
        for name in cls.__private_attributes__:
            yield f"'{prefix}{name}' is private, so it would be lost. Make it a field"
        for name, field in cls.model_fields.items():
            if field.exclude:
                yield f"field '{prefix}{name}' has exclude=True, so it would be lost. Remove that"
            yield from _unfit(field.annotation, prefix + name, seen)
    elif dataclasses.is_dataclass(cls) or is_typeddict(cls):
        try:
            hints = get_type_hints(cls)
        except NameError:  # A forward reference that only pydantic can resolve.
            hints = {}
        for name, hint in hints.items():
            yield from _unfit(hint, prefix + name, seen)
