"""Finds the lists and dicts of a state whose rows can be read, written and validated apart.

They can if nothing but the state's `after` model validators sees more than one row at a time.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from perdure_strategies.state.rebuilt_schema import Node, children

_KINDS = {"list": list, "dict": dict}
_PLAIN = {"type", "items_schema", "keys_schema", "values_schema", "strict", "metadata"}
_HAVE_SIBLINGS = ("model-fields", "dataclass-args", "typed-dict")
_OWN_METHODS = ("__eq__", "__copy__", "__deepcopy__", "__get_pydantic_core_schema__")


def row_fields(cls: type[BaseModel], hooks: list[Any]) -> dict[str, type]:
    """By name, `list` or `dict`. `hooks` are the functions that may stand around the class."""
    node: Any = cls.__pydantic_core_schema__
    definitions = {each["ref"]: each for each in node.get("definitions", ())}
    node = node["schema"] if node["type"] == "definitions" else node
    while node["type"] == "function-after" and node["function"]["function"] in hooks:
        node = node["schema"]
    # A class that holds itself is a reference here, and so is left out.
    if node["type"] != "model" or node["schema"]["type"] != "model-fields":
        return {}
    overrides = any(name in vars(base) for name in _OWN_METHODS for base in _own_classes(cls))
    fields = node["schema"]["fields"]
    if (
        overrides
        or any(node.get(key) for key in ("post_init", "custom_init", "serialization"))
        or any(_reads_another(name, field, fields) for name, field in fields.items())
        or any(map(_is_given_siblings, _beside(node["schema"], definitions)))
    ):
        return {}
    found = {name: _kind(field) for name, field in fields.items()}
    return {n: kind for n, kind in found.items() if kind and not cls.model_fields[n].metadata}


def _own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base not in BaseModel.__mro__]


def _kind(field: Node) -> type | None:
    node = field["schema"]
    if node["type"] == "default" and "on_error" not in node:
        node = node["schema"]
    plain = node.keys() <= _PLAIN and not field.get("serialization_exclude_if")
    return _KINDS.get(node["type"]) if plain else None


def _reads_another(name: str, field: Node, fields: dict[str, Node]) -> bool:
    """Whether the field's alias is, or begins with, the name of another field."""
    pending = [field.get("validation_alias", name)]
    for alias in pending:
        pending += alias if isinstance(alias, list) else []
    return any(isinstance(each, str) and each != name and each in fields for each in pending)


def _is_given_siblings(node: Node) -> bool:
    with_info = isinstance(node.get("function"), dict) and node["function"]["type"] == "with-info"
    return with_info or bool(node.get("default_factory_takes_data"))


def _beside(fields: Node, definitions: dict[str, Node]) -> Iterator[Node]:
    """The nodes for which `info.data` holds these fields."""
    pending, seen = children(fields), set()
    for node in pending:
        if id(node) not in seen and node["type"] not in _HAVE_SIBLINGS:
            seen.add(id(node))
            yield node
            refers = node["type"] == "definition-ref"
            pending += [definitions[node["schema_ref"]]] if refers else children(node)
