"""The base classes of all stored data, with helpers to hash JSON and explain validation errors."""

import hashlib
import json
from datetime import timedelta
from typing import Any, ClassVar, TypeAlias, get_args

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, ValidationError
from pydantic_core import core_schema

Json: TypeAlias = Any
"""None, bool, int, float, str, or a list or string-keyed dict of those."""

Duration: TypeAlias = float | timedelta

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class View(BaseModel):
    """A pydantic model that users see, so it has none of the internal methods of `Record`.

    Some are stored inside a `Record`, and their defaults are then part of its format.
    """

    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")


class Record(View):
    """Plain data that is written to a history, the store or a file.

    Defaults are left out when it is written, so a default is part of the format.
    """

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    def to_json(self) -> Json:
        return self.model_dump(exclude_defaults=True)


def stored_as(key: str) -> Any:
    """Annotates a field that is stored under a key other than its name."""
    return Field(validation_alias=key, serialization_alias=key)


class Variant(Record):
    """A member of a tagged union of records."""

    tag: ClassVar[str]
    """The stored name of the variant. The class may be renamed, but the tag must not change."""

    def __init_subclass__(cls, tag: str = "") -> None:
        super().__init_subclass__()
        cls.tag = tag


class Tagged:
    """Marks a union of variants, each of which is written with its tag under "is"."""

    def __get_pydantic_core_schema__(
        self, union: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        classes = {cls.tag: cls for cls in get_args(union)}

        def read(value: Any) -> Any:
            if isinstance(value, Variant):
                return value
            if not isinstance(value, dict) or str(value.get("is")) not in classes:
                raise ValueError("not a record that this release knows")
            return classes[value["is"]].model_validate(value)

        def write(record: Variant) -> Json:
            return {"is": record.tag, **record.to_json()}

        return core_schema.no_info_plain_validator_function(
            read, serialization=core_schema.plain_serializer_function_ser_schema(write)
        )


def digest(*parts: Json) -> str:
    """A 96-bit hash of some JSON, the same in every process."""
    return hashlib.sha256(_canonical(parts).encode()).hexdigest()[:24]


def seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else float(duration)


def deeper_than(value: Json, depth: int) -> bool:
    level = [value]
    for _ in range(depth + 1):
        nests = [each for each in level if isinstance(each, dict | list)]
        if not nests:
            return False
        level = [v for nest in nests for v in (nest.values() if isinstance(nest, dict) else nest)]
    return True


Path: TypeAlias = list[str | int]


def dotted(path: Path | tuple[str | int, ...]) -> str:
    return ".".join(str(part) for part in path)


def explain(error: ValidationError) -> str:
    """A validation error on one line, without the values, which may be large or private."""
    problems = error.errors(include_url=False)
    lines = [
        f"field '{dotted(p['loc'])}': {p['msg']}" if p["loc"] else p["msg"] for p in problems[:5]
    ]
    return "; ".join(lines) + (f"; and {len(problems) - 5} more" if len(problems) > 5 else "")
