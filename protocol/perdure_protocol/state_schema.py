"""Writes a state's JSON Schema, so that it says the same under every pydantic that we allow.

Keywords that begin with `x-` say what JSON Schema has no word for. Validators pass over them.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

OWN = "x-perdure"
"""On one of Perdure's own models, or a subclass: its `class`, and the `fields` that are ours."""
KEYS = "x-keys"
"""The type of a dict's keys, where that is not text."""
LIMITS = "x-limits"
"""Those of a time's zone and of a duration. A bound on a date may be today, so it is left out."""
MEMBERS = "x-members"
"""An enum's values by their names, where the values are not text and so mean nothing alone."""


class StateSchema(GenerateJsonSchema):
    config: Mapping[str, Any] = {}
    """What validation goes by in the class that is being written."""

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
        if "keys_schema" in schema:  # Versions differ in which method writes which mapping.
            keys = self.generate_inner(schema["keys_schema"])
            if keys and "$ref" not in keys and keys.get("type") != "string":
                written[KEYS] = keys
        return written

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return super().model_schema(schema) | own_mark(schema["cls"])

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        written = super().enum_schema(schema)
        if written.get("type") != "string" and "enum" in written:
            names = (member.name for member in schema["members"])
            written[MEMBERS] = dict(zip(names, written["enum"], strict=True))
        return written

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


def _limits(schema: Mapping[str, Any], *keys: str) -> JsonSchemaValue:
    found = {key: str(schema[key]) for key in keys if key in schema}
    return {LIMITS: found} if found else {}


def own_mark(cls: type[BaseModel]) -> JsonSchemaValue:
    """Our models say so in `__perdure__`, with a name that stays when the class is renamed."""
    own: Any = next((base for base in cls.__mro__ if "__perdure__" in vars(base)), None)
    if own is None:
        return {}

    def declared(model: type[BaseModel], name: str) -> object:
        field = model.model_fields[name]
        return field.annotation, field.metadata, field.is_required()

    fields = [name for name in own.model_fields if declared(cls, name) == declared(own, name)]
    return {OWN: {"class": own.__perdure__, "fields": fields}}
