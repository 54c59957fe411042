"""Helpers for what goes over the wire: SDK types, JSON schemas, signatures and ids."""

import base64
import hmac
import json
import threading
import uuid
from collections.abc import Iterable
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter
from typing_extensions import get_type_hints, is_typeddict

_adapter = cache(TypeAdapter)
_building = threading.Lock()  # The SDKs build their validators on first use.
_SCALARS = {str: (str,), int: (int,), float: (int, float), bool: (bool,), NoneType: (NoneType,)}


def parse(kind, data):
    with _building:
        return _adapter(kind).validate_json(json.dumps(data))


def valid(kind, data):
    """Returns `data` if the SDK's type `kind` takes it and knows each of its fields."""
    assert not (extra := list(_extras(parse(kind, data)))), f"{kind} has no fields {extra}"
    return data


def _extras(value):
    if isinstance(value, BaseModel):
        yield from value.model_extra or ()
        value = list(vars(value).values())
    for item in value if isinstance(value, list) else ():
        yield from _extras(item)


def variants(kind):
    """The members of a union, or the type itself."""
    if get_origin(kind) in (Annotated, Required, NotRequired):
        return variants(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [member for part in get_args(kind) for member in variants(part)]
    return [kind]


@cache
def _fields(kind):
    return get_type_hints(kind, include_extras=True)


def misfit(kind, value, path=(), *, optional=(), nulls=False):
    """How `value` departs from an SDK's request type: ("unknown" | "missing" | "invalid", path).

    Returns None if it fits. `optional` names fields that only the SDK insists on. With `nulls`,
    null stands for leaving a field out.
    """
    found = [_misfit(member, value, path, optional, nulls) for member in variants(kind)]
    if None in found:
        return None
    # The member that got furthest is the one that the client meant.
    return max(found, key=lambda one: (len(one[1]), one[0] == "unknown"))


def _misfit(kind, value, path, optional, nulls):
    origin, invalid = get_origin(kind), ("invalid", path)
    if origin is Literal:
        return None if value in get_args(kind) else invalid
    if kind in _SCALARS:
        return None if type(value) in _SCALARS[kind] else invalid
    if is_typeddict(kind):
        if not isinstance(value, dict):
            return invalid
        fields = _fields(kind)
        if any(misfit(fields[tag], value[tag]) for tag in {"type", "role"} & {*fields} & {*value}):
            return invalid
        required = [name for name, one in fields.items() if get_origin(one) is Required]
        if "type" in required and "type" not in value:
            return invalid
        if unknown := [name for name in value if name not in fields]:
            return "unknown", (*path, unknown[0])
        if missing := [name for name in required if name not in value and name not in optional]:
            return "missing", (*path, missing[0])
        parts = [
            (fields[name], item, name)
            for name, item in value.items()
            if not (nulls and item is None and name not in required)
        ]
    elif origin is dict:
        return None if isinstance(value, dict) else invalid
    elif origin in (list, Iterable) or "Sequence" in getattr(origin, "__name__", ""):
        if not isinstance(value, list):
            return invalid
        parts = [(get_args(kind)[0], item, index) for index, item in enumerate(value)]
    else:  # Anything at all, or a class that no JSON value is, such as a file.
        return None if kind is object else invalid
    found = (misfit(k, v, (*path, step), optional=optional, nulls=nulls) for k, v, step in parts)
    return next(filter(None, found), None)


def objects(value):
    """Every JSON object in `value`, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from objects(item)


def subschemas(schema):
    """A JSON schema and each schema in it. References are not followed."""
    if not isinstance(schema, dict):
        return
    yield schema
    for key in ("properties", "$defs", "definitions"):
        for part in (schema.get(key) or {}).values():
            yield from subschemas(part)
    for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
        for part in schema.get(key) or ():
            yield from subschemas(part)
    for key in ("items", "additionalProperties"):
        yield from subschemas(schema.get(key))


def has_type(schema, name):
    kind = schema.get("type")
    return name in kind if isinstance(kind, list) else kind == name


def is_recursive(root, schema=None, seen=("#",)):
    for ref in {part["$ref"] for part in subschemas(schema or root) if "$ref" in part}:
        target = root
        for step in ref.split("/")[1:]:
            target = target.get(step, {})
        if ref in seen or (target and is_recursive(root, target, (*seen, ref))):
            return True
    return False


def sign(api, *content):
    """A token that holds `content` and its HMAC, so checking it needs no memory."""
    data = json.dumps(content).encode()
    return base64.b64encode(hmac.digest(api.encode(), data, "sha256") + data).decode()


def signed(api, token):
    """The content that `sign` put in `token`, or None if it is not this API's own."""
    try:
        raw = token if isinstance(token, bytes) else base64.b64decode(token, validate=True)
    except ValueError:
        return None
    own = raw[:32] == hmac.digest(api.encode(), raw[32:], "sha256")
    return json.loads(raw[32:]) if own else None


def new_id(prefix):
    return prefix + uuid.uuid4().hex[:24]


def pieces(text):
    """Cuts text into about three pieces, with no regard for words or JSON tokens."""
    size = max(1, -(-len(text) // 3))
    return [text[start : start + size] for start in range(0, len(text), size)]


def parts_of(content):
    """Content as a list of parts, where an API also takes a bare string."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def text_of(content):
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts_of(content))
