"""Turns an MCP tool's input schema into one that model providers accept.

One schema that a provider refuses fails the whole request. What is changed here only loosens what
the model is shown: its arguments are still checked against the server's own schema.
"""

import json
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from perdure_protocol import limits
from perdure_protocol.records import deeper_than

JsonSchema = dict[str, Any]

_UNIONS = ("anyOf", "oneOf")
_NOT_AT_THE_TOP = ("$ref", "allOf", *_UNIONS, "not", "enum", "const", "items")
_HOLD_ONE = ("items", "additionalProperties", "not", "if", "then", "else", "contains")
_HOLD_A_LIST = ("allOf", *_UNIONS, "prefixItems")
_HOLD_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_MERGE_DEPTH = 4


def for_models(schema: JsonSchema) -> JsonSchema:
    shown: JsonSchema = json.loads(_converted(json.dumps(schema)))
    return shown


@lru_cache(maxsize=1024)  # Each turn of an agent needs them all, and the check is slow.
def _converted(text: str) -> str:
    given = json.loads(text)
    if deeper_than(given, limits.JSON_DEPTH):
        given = {}
    root = _repaired(given, given)
    properties, required = _fields(root, root, _MERGE_DEPTH)
    shown = {key: value for key, value in root.items() if key not in _NOT_AT_THE_TOP}
    shown |= {"type": "object", "properties": properties}
    if required:
        shown["required"] = required
    # A reference into what has just been removed would lead nowhere.
    return json.dumps(shown if shown == root else _repaired(shown, shown))


def _repaired(schema: Any, root: JsonSchema) -> JsonSchema:
    """The schema without the keywords that are not valid JSON Schema 2020-12, at any depth."""
    if not isinstance(schema, dict):
        return {}
    kept: JsonSchema = {}
    for key, value in schema.items():
        if key == "items" and isinstance(value, list):  # A tuple, as older drafts wrote it.
            kept[key] = {"anyOf": [_repaired(item, root) for item in value]} if value else {}
        elif key in _HOLD_ONE and isinstance(value, dict):
            kept[key] = _repaired(value, root)
        elif key in _HOLD_A_LIST and isinstance(value, list) and value:
            kept[key] = [_repaired(each, root) for each in value]
        elif key in _HOLD_BY_NAME and isinstance(value, dict):
            kept[key] = {name: _repaired(each, root) for name, each in value.items()}
        elif key == "$ref":
            kept |= {} if _target(value, root) is None else {key: value}
        elif key != "$schema" and _is_valid(json.dumps({key: value})):
            kept[key] = value
    kinds = kept.get("type", ())  # One name, or a list of them.
    if "array" in kinds and not isinstance(kept.get("items"), dict):
        kept["items"] = {}
    return kept


@lru_cache(maxsize=1024)
def _is_valid(text: str) -> bool:
    from jsonschema import Draft202012Validator, SchemaError  # It is slow to import.

    try:
        Draft202012Validator.check_schema(json.loads(text))
    except (SchemaError, OverflowError):
        return False
    return True


def _fields(schema: JsonSchema, root: JsonSchema, depth: int) -> tuple[JsonSchema, list[str]]:
    """The properties that any form of an object has, and those that every form requires."""
    properties, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    if depth == 0:
        return properties, required
    target = _repaired(_target(schema.get("$ref"), root), root)
    for part in (target, *schema.get("allOf", ())):
        more, needed = _fields(part, root, depth - 1)
        properties, required = more | properties, required + needed
    for union in _UNIONS:
        forms = [_fields(form, root, depth - 1) for form in schema.get(union, ())]
        for name in dict.fromkeys(name for more, _ in forms for name in more):
            choices = list({json.dumps(m[name]): m[name] for m, _ in forms if name in m}.values())
            properties.setdefault(name, choices[0] if len(choices) == 1 else {"anyOf": choices})
        if forms:
            required += [name for name in forms[0][1] if all(name in each for _, each in forms)]
    return properties, list(dict.fromkeys(required))


def _target(reference: Any, root: JsonSchema) -> Any:
    """What a reference points to in the same schema, or None. No provider follows any other."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        if not isinstance(found, dict):
            return None
        found = found.get(step.replace("~1", "/").replace("~0", "~"))
    return found
