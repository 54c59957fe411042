"""Writes a state's JSON Schema so that it is the same under every supported pydantic version.

Keywords that begin with `x-` hold what JSON Schema cannot express. Validators ignore them.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from perdure_protocol.records import Json

OWN = "x-perdure"
"""On one of Perdure's own models, or a subclass: its `class`, and the `fields` that are ours."""
KEYS = "x-keys"
"""The type of a dict's keys, if they are not strings."""
LIMITS = "x-limits"
"""Limits on a time zone or a duration. Date bounds are left out, since one may be today's date."""
MEMBERS = "x-members"
"""An enum's values by member name."""
CLASS = "x-class"
"""The name of a model, dataclass or enum. A title may be any text, and a TypedDict has one too."""
SERIALIZED = "x-serialized"
"""On a value that the user's serializer writes: `READ_BACK` if a validator may undo that."""
READ_BACK = "and read back"


class NamingSchema(GenerateJsonSchema):
    """Adds the names that give a value its meaning to what pydantic writes."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        written = super().model_schema(schema)
        return written if schema.get("root_model") else written | {CLASS: schema["cls"].__name__}

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        return super().dataclass_schema(schema) | {CLASS: schema["cls"].__name__}

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        written = super().enum_schema(schema) | {CLASS: schema["cls"].__name__}
        if "enum" in written:
            names = (member.name for member in schema["members"])
            written[MEMBERS] = dict(zip(names, written["enum"], strict=True))
        return written


def without_names(schema: Json) -> Json:
    """A `NamingSchema`, as pydantic itself would have written it."""
    if isinstance(schema, dict):
        return {k: without_names(v) for k, v in schema.items() if k not in (CLASS, MEMBERS)}
    return [without_names(each) for each in schema] if isinstance(schema, list) else schema


def names_in(schema: Json) -> list[Json]:
    """The members of each enum in a schema, the order of each union, and its serializers."""
    found, pending = [], [schema]
    for part in pending:
        if isinstance(part, dict):
            found += [part[mark] for mark in (MEMBERS, SERIALIZED) if mark in part]
            found += [part["anyOf"]] if str(part.get("anyOf")).count("$ref") > 1 else []
        if isinstance(part, dict | list):
            pending += part.values() if isinstance(part, dict) else part
    return found


class StateSchema(NamingSchema):
    config: Mapping[str, Any] = {}
    """The validation config of the class whose schema is being written."""

    def config_of(self, schema: Any) -> Mapping[str, Any]:
        config: Mapping[str, Any] = schema["config"]
        return config

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        around = self.config
        self.config = self.config_of(schema) if "config" in schema else around
        try:
            written = super().generate_inner(schema)
        finally:
            self.config = around
        function = schema.get("serialization", {}).get("function")
        if function and not str(getattr(function, "__module__", "pydantic")).startswith(_NOT_USERS):
            written = written | {SERIALIZED: READ_BACK if _parses(schema) else "only"}
        if "keys_schema" in schema:  # Pydantic versions differ in which method writes a mapping.
            keys = self.generate_inner(schema["keys_schema"])
            if keys and "$ref" not in keys and keys.get("type") != "string":
                written[KEYS] = keys
        return written

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return super().model_schema(schema) | own_mark(schema["cls"])

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        numbers = super().decimal_schema(schema).get("anyOf", [])[:-1]
        digits = {key: schema.get(key) for key in ("max_digits", "decimal_places")}
        limits = {key: value for key, value in digits.items() if value is not None}
        return {"anyOf": [*numbers, {"type": "string", "format": "decimal", **limits}]}

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        written = super().str_schema(schema)
        for keyword, key in (("minLength", "min_length"), ("maxLength", "max_length")):
            written.pop(keyword, None)
            if length := schema.get(key, self.config.get(f"str_{key}")):
                written[keyword] = length
        return written

    def timedelta_schema(self, schema: core_schema.TimedeltaSchema) -> JsonSchemaValue:
        return {"type": "string", "format": "duration"} | _limits(schema, "ge", "gt", "le", "lt")

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        return super().datetime_schema(schema) | _limits(schema, "tz_constraint")

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        keeps_extras = self.config.get("extra_fields_behavior") == "allow"
        written = super().dataclass_schema(schema)
        if written.get("additionalProperties") is True:
            del written["additionalProperties"]
        return written | {"additionalProperties": True} if keeps_extras else written


_NOT_USERS = ("pydantic", "builtins", "operator")


def _parses(schema: Mapping[str, Any]) -> bool:
    if schema["type"] in ("function-before", "function-wrap", "function-plain"):
        return True
    return schema["type"] in ("default", "function-after") and _parses(schema["schema"])


def _limits(schema: Mapping[str, Any], *keys: str) -> JsonSchemaValue:
    found = {key: str(schema[key]) for key in keys if key in schema}
    return {LIMITS: found} if found else {}


def own_mark(cls: type[BaseModel]) -> JsonSchemaValue:
    """Marks a Perdure model by its `__perdure__` name, which survives a rename of the class."""
    own: Any = next((base for base in cls.__mro__ if "__perdure__" in vars(base)), None)
    if own is None:
        return {}

    def declared(model: type[BaseModel], name: str) -> object:
        field = model.model_fields[name]
        return field.annotation, field.metadata, field.is_required()

    fields = [name for name in own.model_fields if declared(cls, name) == declared(own, name)]
    return {OWN: {"class": own.__perdure__, "fields": fields}}
