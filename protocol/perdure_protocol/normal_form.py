"""Reduces a graph and its state schemas to a normal form, to decide if two graphs are the same.

The form keeps what affects a run: nodes, edges and field types. It drops prose, defaults, class
names, the order of fields and of union members, and the fields of our own models. A schema may come
from a file, so nothing here assumes that it is well formed.
"""

from collections.abc import Callable, Iterator
from typing import Any

from perdure_protocol.manifest import EdgeSpec, Manifest
from perdure_protocol.records import Json, digest
from perdure_protocol.state_schema import KEYS, LIMITS, MEMBERS, OWN

Schema = dict[str, Json]
States = dict[str, Schema]
"""The normalized schema of each graph that has a state of its own, by the graph's name."""

_FACTS = {"$ref", "type", "format", "pattern", "contentMediaType", "uniqueItems", MEMBERS, OWN}
_FACTS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_FACTS |= {"minLength", "maxLength", "max_digits", "decimal_places", LIMITS}
_SYNONYMS = {
    "ge": "minimum",
    "le": "maximum",
    "gt": "exclusiveMinimum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
    "minItems": "minLength",
    "maxItems": "maxLength",
    "minProperties": "minLength",
    "maxProperties": "maxLength",
    "oneOf": "anyOf",
}
_ONE_PART = ("items", "additionalProperties", "propertyNames", "contentSchema", KEYS)
_LISTED_PARTS = ("anyOf", "allOf", "prefixItems")
_NAMED_PARTS = ("properties", "patternProperties", "$defs")
_MOST_ROUNDS = 16


def normalized(schema: Json, edit: Callable[[Schema], Schema] = lambda part: part) -> Schema:
    """Rewrites equivalent JSON Schema keywords one way. `edit` runs first on each subschema."""
    if not isinstance(schema, dict):
        return {}
    part: Schema = {}
    for written, value in edit(schema).items():
        key = _SYNONYMS.get(written, written)
        if key in _FACTS:
            part[key] = int(value) if isinstance(value, float) and value.is_integer() else value
        elif key == "const":
            part["enum"] = [value]
        elif key in ("enum", "required") and isinstance(value, list):
            part[key] = sorted(value, key=repr)
        elif key in _ONE_PART and value is not False:
            part[key] = normalized(value, edit) or True
        elif key in _LISTED_PARTS and isinstance(value, list):
            part[key] = [normalized(each, edit) for each in value]
        elif key in _NAMED_PARTS and isinstance(value, dict):
            part[key] = {name: normalized(each, edit) for name, each in value.items()}
    if part.get("type") == "string":  # Text means the same whatever its member is called.
        part.pop(MEMBERS, None)
    return _flattened(part)


def _flattened(part: Schema) -> Schema:
    if "anyOf" not in part:
        return {"type": "string", "format": "fraction"} if _is_fraction(part) else part
    nested = (each["anyOf"] if each.keys() == {"anyOf"} else [each] for each in part.pop("anyOf"))
    choices = [choice for each in nested for choice in each]
    if any(map(_is_fraction, choices)):  # Only some pydantic versions also list "number".
        choices = [choice for choice in choices if choice.get("type") != "number"]
    choices = list({digest(choice): choice for choice in choices}.values())
    return _flattened(choices[0] | part) if len(choices) == 1 else part | {"anyOf": choices}


def _is_fraction(part: Schema) -> bool:
    return part.get("format") == "fraction"


def own_part(part: Schema) -> tuple[Json, list[Json]]:
    """The name and fields of the Perdure model that a subschema is or extends, if any."""
    return entry(part, OWN, dict).get("class"), entry(entry(part, OWN, dict), "fields", list)


def entry(schema: Json, key: str, kind: type) -> Any:
    """The value under a key if it is of that type, and otherwise an empty one."""
    value = schema.get(key) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()


def shape(schema: Schema) -> str:
    """A digest of a normalized schema. It does not depend on which parts are behind a `$ref`.

    Types may be cyclic. So each type is first hashed by its own keywords, then rehashed with the
    hashes of its parts, until a round tells no more types apart.
    """
    types, links = [_resolved(schema, schema)], []
    numbers = {id(types[0]): 0}
    for part in types:
        inner = [(label, _resolved(each, schema)) for label, each in _parts(part)]
        for _, each in inner:
            if numbers.setdefault(id(each), len(types)) == len(types):
                types.append(each)
        links.append([(label, numbers[id(each)]) for label, each in inner])
    names = [digest(_facts(part)) for part in types]
    for _ in range(_MOST_ROUNDS):
        before = names
        names = [
            digest(name, sorted({(label, before[number]) for label, number in inner}))
            for name, inner in zip(before, links, strict=True)
        ]
        if len(set(names)) == len(set(before)):
            break
    return digest(names[0], sorted(set(names)))


def _resolved(part: Schema, schema: Schema) -> Schema:
    if part.keys() - {"$defs"} != {"$ref"}:
        return part
    defined: Schema = entry(schema, "$defs", dict).get(_definition(part), {})
    return defined


def _definition(part: Schema) -> str:
    return str(part["$ref"]).rpartition("/")[2]


def _facts(part: Schema) -> Schema:
    facts = {key: part[key] for key in part.keys() & {*_FACTS, "enum"} - {"$ref"}}
    return facts | {OWN: own_part(part)[0]} if OWN in part else facts


def _parts(part: Schema) -> Iterator[tuple[str, Schema]]:
    """Yields (role, subschema). A union's members share one role, so their order is ignored."""
    own, own_fields = own_part(part)
    if "$ref" in part:  # The $ref has limits beside it, or points to another $ref.
        yield "$ref", {"$ref": part["$ref"]}
    for key in _ONE_PART:
        if key in part and not own:
            yield key, {} if part[key] is True else part[key]
    for key in _LISTED_PARTS:
        for index, each in enumerate(part.get(key, ())):
            yield f"{key} {index}" if key == "prefixItems" else key, each
    for pattern, each in part.get("patternProperties", {}).items():
        yield f"pattern {pattern}", each
    required = set(map(str, part.get("required", ())))
    for name, each in part.get("properties", {}).items():
        if name not in own_fields:
            yield f"{'required' if name in required else 'optional'} {name}", each


def fingerprint(manifest: Manifest, states: States) -> str:
    graphs = {
        name: [name and spec.version, _edges(spec.entry), name in states and shape(states[name])]
        for name, spec in manifest.graphs.items()
    }
    nodes = {
        name: [spec.kind, _edges(spec.edges), *filter(None, [spec.child, spec.deferred])]
        for name, spec in manifest.nodes.items()
    }
    return digest(graphs, nodes)[:12]


def _edges(edges: list[EdgeSpec]) -> list[Json]:
    ordered = in_effective_order(edges)
    return [[edge.to, edge.on, edge.conditional, *filter(None, [edge.join])] for edge in ordered]


def in_effective_order(edges: list[EdgeSpec]) -> list[EdgeSpec]:
    """Sorts edges into a canonical order. Only the order of conditional edges matters."""
    return sorted(edges, key=lambda edge: (edge.on or "", not edge.conditional))


def states_of(manifest: Manifest, read: Callable[[Json], Schema] = normalized) -> States:
    graphs = manifest.graphs.items()
    return {name: read(spec.state) for name, spec in graphs if spec.state is not None}
