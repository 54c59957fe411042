"""Walks the annotations of a class, at any depth."""

import dataclasses
from collections.abc import Iterator
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typing_extensions import is_typeddict


def field_types(cls: Any) -> dict[str, list[Any]]:
    """By field: its type and its `Annotated` metadata. Empty if `cls` has no fields."""
    if not isinstance(cls, type):
        return {}
    if issubclass(cls, BaseModel):
        return {name: [f.annotation, *f.metadata] for name, f in cls.model_fields.items()}
    if not (dataclasses.is_dataclass(cls) or is_typeddict(cls) or hasattr(cls, "_fields")):
        return {}
    try:
        hints = get_type_hints(cls, include_extras=True)
    except NameError:  # A forward reference that only pydantic can resolve.
        hints = cls.__annotations__
    return {name: [hint] for name, hint in hints.items()}


def inside(annotation: Any) -> list[Any]:
    """The types and metadata that an annotation is made of, without the fields of a class."""
    if isinstance(annotation, FieldInfo):
        return annotation.metadata
    alias = get_origin(annotation) or annotation
    meant = [
        getattr(alias, name) for name in ("__value__", "__supertype__") if hasattr(alias, name)
    ]
    return [*meant, *get_args(annotation)]


def walk(cls: type) -> Iterator[tuple[str, Any]]:
    """Yields each type and each piece of metadata once, with the first field that has it."""
    pending: list[tuple[str, Any]] = [("", cls)]
    seen = set()
    for path, annotation in pending:
        if id(annotation) not in seen:
            seen.add(id(annotation))
            yield path, annotation
            pending += [(path, each) for each in inside(annotation)]
            for name, parts in field_types(get_origin(annotation) or annotation).items():
                pending += [(f"{path}.{name}".lstrip("."), each) for each in parts]
