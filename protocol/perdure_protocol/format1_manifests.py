"""Compares and writes format 1 manifests, which hold pydantic's own JSON Schemas and their digest.

The schemas' text changes with pydantic's version and with our own models. To recognise such a
manifest, we write the current graph as each pydantic version would have, and normalize both.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from perdure_protocol import normal_form
from perdure_protocol.manifest import EdgeSpec, Manifest, NodeSpec
from perdure_protocol.records import Json, digest
from perdure_protocol.state_schema import (
    KEYS,
    LIMITS,
    MEMBERS,
    OWN,
    StateSchema,
    own_mark,
    without_names,
)

Classes = Mapping[str, type[BaseModel]]
"""Each graph's state class, by graph name."""

# Our own models as of format 1: each field's type, or None if that type uses another of them.
_RELEASED: dict[str, dict[str, Any]] = {
    "Message": {
        "role": Literal["system", "developer", "user", "assistant", "tool"],
        "content": str | list[dict[str, Any]] | None,
        "tool_calls": None,
        "tool_call_id": str | None,
    },
    "ToolCall": {"id": str, "type": str, "function": None},
    "Function": {"name": str, "arguments": str},
    "Plan": {"done": None, "todo": list[str], "messages": None, "answer": str | None},
    "FinishedTask": {"task": str, "result": str},
    "Call": {"tool": str, "arguments": dict[str, Any], "asked": str, "needs_approval": bool}
    | {"ran": bool, "result": Any, "error": str | None},
}
_NEWER_OPTIONS = {"arguments", "editable", "approvers", "quorum", "escalate_seconds", "escalate_to"}
_NEWER_OPTIONS |= {"child", "keyed", "queue", "activity"}
_PROSE = {"title", "description", "examples", "default", "deprecated", "$defs", "discriminator"}
_DECIMAL = "^(?!^[-+.]*$)[+-]?0*"
_DECIMAL_LENGTH = re.compile(r"\(\?=\[\\d\.\]\{1,(\d{1,9})\}")
_DECIMAL_PLACES = re.compile(r"\\\.\??\\d\{0,(\d{1,9})\}")


class _Released(GenerateJsonSchema):
    """Writes the schemas of our own models as they were in format 1."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        written = super().model_schema(schema)
        own, fields = normal_form.own_part(own_mark(schema["cls"]))
        for name in fields if own in _RELEASED else ():
            if name not in _RELEASED[own]:
                del written["properties"][name]
            elif (was := _RELEASED[own][name]) not in (None, _annotation(schema["cls"], name)):
                written["properties"][name] = self.generate_inner(TypeAdapter(was).core_schema)
        return written


def _annotation(cls: type[BaseModel], field: str) -> Any:
    return cls.model_fields[field].annotation


class _Before214(_Released, StateSchema):
    """Imitates pydantic before 2.14, which put different parts of a model's config in a schema."""

    def config_of(self, schema: Any) -> Mapping[str, Any]:
        """Omits string limits and a plain dataclass's inherited config, as those versions did."""
        cls = schema.get("cls")
        if not (hasattr(cls, "model_config") or hasattr(cls, "__pydantic_config__")):
            return {}
        return {k: v for k, v in schema["config"].items() if not k.startswith("str_")}

    def timedelta_schema(self, schema: core_schema.TimedeltaSchema) -> JsonSchemaValue:
        in_seconds = self.config.get("ser_json_timedelta") == "float"
        return {"type": "number"} if in_seconds else super().timedelta_schema(schema)


class _Since214(_Released, StateSchema):
    """Imitates pydantic 2.14 and later, which writes a Decimal as any number or string."""

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        return {"anyOf": [*super().decimal_schema(schema)["anyOf"][:-1], {"type": "string"}]}


def spellings(classes: Classes) -> list[normal_form.States]:
    """The states' normalized schemas, once for each way in which pydantic has written them."""
    return [
        {
            name: read(cls.model_json_schema(by_alias=False, schema_generator=generator))
            for name, cls in classes.items()
        }
        for generator in (_Before214, _Since214)
    ]


def read(schema: Json) -> normal_form.Schema:
    """The normal form of a schema, as far as format 1 could tell types apart."""
    return normal_form.normalized(schema, _as_recorded)


def read_without_decimals(schema: Json) -> normal_form.Schema:
    """Like `read`, but ignores Decimal details, for schemas from any pydantic (as for answers)."""

    def edit(part: normal_form.Schema) -> normal_form.Schema:
        part = _as_recorded(part)
        return {"type": "string"} if part.get("format") == "decimal" else part

    return normal_form.normalized(schema, edit)


def _as_recorded(part: normal_form.Schema) -> normal_form.Schema:
    part = {key: value for key, value in part.items() if key not in (KEYS, LIMITS, MEMBERS, OWN)}
    if (pattern := normal_form.entry(part, "pattern", str)).startswith(_DECIMAL):
        part = {"type": "string", "format": "decimal"}
        if length := _DECIMAL_LENGTH.search(pattern):
            part["max_digits"] = int(length[1]) - 1
        if places := _DECIMAL_PLACES.search(pattern):
            part["decimal_places"] = int(places[1])
    choices = normal_form.entry(part, "anyOf", list)
    if any(normal_form.entry(choice, "type", str) == "number" for choice in choices):
        part["anyOf"] = [_unlimited(choice) for choice in choices]
    if part.get("type") != "string" and (values := normal_form.entry(part, "enum", list)):
        part[MEMBERS] = values  # Only their order reveals a renumbered enum.
    return part


def _unlimited(choice: Json) -> Json:
    """Drops the model's string limits, which pydantic 2.14.0 applied to a Decimal's string form."""
    plain = isinstance(choice, dict) and choice.keys() <= {"type", "minLength", "maxLength"}
    return {"type": "string"} if plain and choice.get("type") == "string" else choice


def written(manifest: Manifest, classes: Classes) -> Manifest:
    """Rewrites a manifest in format 1, so that workers of that release recognise their graph."""
    old = manifest.model_copy(update={"format": 1, "exclusive": False}, deep=True)
    for name, spec in old.nodes.items():
        old.nodes[name] = NodeSpec(**{k: v for k, v in spec if k not in _NEWER_OPTIONS})
        for edge in spec.edges:
            edge.handoff = False
        old.nodes[name].accepts = without_names(spec.accepts)
    for name, cls in classes.items():
        old.graphs[name].state = cls.model_json_schema(by_alias=False, schema_generator=_Released)
    graphs = {
        name: [name and spec.version, _edges(spec.entry), spec.state and _stripped(spec.state)]
        for name, spec in old.graphs.items()
    }
    nodes = {name: [spec.kind, _edges(spec.edges)] for name, spec in old.nodes.items()}
    return old.named(digest(graphs, nodes)[:12])


def _edges(edges: list[EdgeSpec]) -> list[Json]:
    return [edge.to_json() for edge in normal_form.in_effective_order(edges)]


def _stripped(schema: Json) -> Json:
    """A JSON schema without its prose, defaults and class names."""
    definitions = schema.get("$defs", {})
    numbers: dict[str, int] = {}

    def strip(part: Json) -> Json:
        if isinstance(part, list):
            return [strip(item) for item in part]
        if not isinstance(part, dict):
            return part
        if isinstance(reference := part.get("$ref"), str):
            name = reference.rpartition("/")[2]
            if name in numbers:
                return {"$ref": numbers[name]}
            numbers[name] = len(numbers)
            return strip(definitions.get(name))
        kept = {key: part[key] for key in sorted(part) if key not in _PROSE}
        fields = kept.pop("properties", {})
        if isinstance(kept.get("required"), list):
            kept["required"] = sorted(kept["required"])
        stripped = {key: strip(value) for key, value in kept.items()}
        named = {name: strip(fields[name]) for name in sorted(fields)}
        return stripped | {"properties": named} if named else stripped

    return strip(schema)
