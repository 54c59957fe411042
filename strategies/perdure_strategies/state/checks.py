"""Finds the fields of a state's class that JSON cannot hold."""

from collections.abc import Iterator
from typing import Any, get_origin

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic.errors import PydanticUserError

from perdure_strategies.state.annotations import walk


def unfit_fields(cls: type[BaseModel]) -> list[str]:
    """Why some fields of `cls` cannot survive JSON; empty if all can."""
    problems = [problem for part in walk(cls) for problem in _unfit(*part)]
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


def _unfit(path: str, annotation: Any) -> Iterator[str]:
    cls, prefix = get_origin(annotation) or annotation, f"{path}." if path else ""
    if isinstance(cls, type) and issubclass(cls, SecretStr | SecretBytes | Secret):
        yield f"field '{path}' is a secret, which is saved as asterisks. Keep secrets in ctx.deps"
    elif isinstance(cls, type) and issubclass(cls, BaseModel):
        for name in cls.__private_attributes__:
            yield f"'{prefix}{name}' is private, so it would be lost. Make it a field"
        for name, field in cls.model_fields.items():
            if field.exclude:
                yield f"field '{prefix}{name}' has exclude=True, so it would be lost. Remove that"
