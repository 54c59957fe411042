"""Finds the part of a JSON Schema that describes one part of a value.

An old schema may come from a file, so nothing here assumes that it is well formed.
"""

from typing import Any

from perdure_protocol.normal_form import Schema, entry
from perdure_protocol.records import Json
from perdure_protocol.state_schema import CLASS, SERIALIZED

_PROSE = ("description", "default", "examples", "$defs")
_TYPES: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}


class Part:
    """What a schema says of one place: one choice, or several if it is a union."""

    def __init__(self, part: Json, definitions: Schema | None = None) -> None:
        self.definitions = entry(part, "$defs", dict) if definitions is None else definitions
        self.choices: list[Schema] = []
        self._inner: dict[tuple[int, Any], Part] = {}
        self._same: dict[Part, bool] = {}
        self.serialized = ""
        self._add(part, set())

    @property
    def names(self) -> list[str]:
        return [class_name(choice) for choice in self.choices]

    def _add(self, part: Json, followed: set[str]) -> None:
        self.serialized = self.serialized or entry(part, SERIALIZED, str)
        if reference := entry(part, "$ref", str):
            if reference not in followed:
                self._add(self._defined(reference), followed | {reference})
        elif members := entry(part, "anyOf", list) or entry(part, "oneOf", list):
            for member in members:
                self._add(member, followed)
        else:
            self.choices.append(part if isinstance(part, dict) else {})

    def _defined(self, reference: str) -> Json:
        return self.definitions.get(reference.rpartition("/")[2])

    def fitting(self, value: Json) -> list[Schema]:
        """The choices that may have written `value`, the likeliest first."""
        found = [choice for choice in self.choices if _may_hold(choice, value)]
        if isinstance(value, dict):
            return sorted(found, key=lambda c: len(entry(c, "properties", dict).keys() ^ value))
        return sorted(found, key=lambda choice: "format" in choice or CLASS in choice)

    def inside(self, choice: Schema, key: str | int | None) -> "Part":
        """The part of a choice under a field or an index. With no key, that of its keys."""
        if key is None:
            part = choice.get("propertyNames")
        elif isinstance(key, int):
            part = [*entry(choice, "prefixItems", list)[key:], choice.get("items")][0]
        else:
            part = entry(choice, "properties", dict).get(key, choice.get("additionalProperties"))
        if (known := (id(choice), id(part))) not in self._inner:
            self._inner[known] = Part(part, self.definitions)
        return self._inner[known]

    def is_same_as(self, other: "Part") -> bool:
        """Whether both describe the same types, under the same names, at any depth."""
        if other not in self._same:
            self._same[other] = self.serialized == other.serialized and self._matches(
                self.choices, other, other.choices, set()
            )
        return self._same[other]

    def _matches(self, a: Json, other: "Part", b: Json, assumed: set[tuple[str, str]]) -> bool:
        if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            return all(self._matches(x, other, y, assumed) for x, y in zip(a, b, strict=True))
        if not (isinstance(a, dict) and isinstance(b, dict)):
            return bool(a == b)
        pair = entry(a, "$ref", str), entry(b, "$ref", str)
        if all(pair) and pair not in assumed:
            assumed.add(pair)
            if not self._matches(self._defined(pair[0]), other, other._defined(pair[1]), assumed):
                return False
        prose = _PROSE if isinstance(a.get("type"), str) or all(pair) else ()
        keys = (a.keys() | b.keys()) - {*prose}
        return all(self._matches(a.get(key), other, b.get(key), assumed) for key in keys)


def class_name(choice: Schema) -> str:
    """The name of the class that a choice describes, if it does."""
    titled = "properties" in choice or "enum" in choice
    name: str = entry(choice, CLASS, str) or (entry(choice, "title", str) if titled else "")
    return name


def _may_hold(choice: Schema, value: Json) -> bool:
    if choice.get("type", "") not in ("", *_TYPES.get(type(value), ())):
        return False
    if "const" in choice:
        return bool(choice["const"] == value)
    if isinstance(value, dict):
        tags = entry(choice, "properties", dict).items()
        return all(_may_hold(p, value[k]) for k, p in tags if k in value and entry(p, "const", str))
    # A combination of flags is not among its enum's values.
    return "enum" not in choice or value in entry(choice, "enum", list) or type(value) is int


def is_valid(value: Json, schema: Json) -> bool:
    """Whether a schema allows a value. True if only pydantic could tell."""
    from jsonschema import Draft202012Validator  # It takes 0.1 s to import.
    from referencing import Registry

    try:  # With an empty registry, no $ref is ever fetched.
        return Draft202012Validator(schema, registry=Registry()).is_valid(value)
    except Exception:
        return True


def has_valid_fields(fields: dict[str, Json], schema: Json) -> bool:
    """Whether a state's schema allows some of its fields."""
    top = Part(schema)
    own = {k: v for choice in top.choices[:1] for k, v in choice.items() if k != "required"}
    return is_valid(fields, own | {"$defs": top.definitions})


def takes_message(schema: Json, message: Json) -> bool:
    """Whether one of a schema's classes allows a message, and has each of its fields."""
    top = Part(schema)
    closed = [{"additionalProperties": False} | choice for choice in top.choices]
    return is_valid(message, {"anyOf": closed, "$defs": top.definitions})
