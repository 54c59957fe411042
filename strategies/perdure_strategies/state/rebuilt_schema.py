"""Rebuilds a class's pydantic schema, so that its validators and serializers can be held back.

Only the functions that the user attached to a field or a model are affected. The functions by which
a type reads and writes itself, as `Path` and `AnyUrl` do, always run.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import pydantic
from pydantic import BaseModel, ValidationError
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema, to_json

from perdure_strategies.state import annotations
from perdure_strategies.state.validators import Invocation, Mode, Validator, running

Node = dict[str, Any]

_ATTACHED = (
    pydantic.AfterValidator,
    pydantic.BeforeValidator,
    pydantic.PlainValidator,
    pydantic.WrapValidator,
    pydantic.PlainSerializer,
    pydantic.WrapSerializer,
)
_DECORATORS = ("field_validators", "model_validators", "field_serializers", "model_serializers")
_MODES: dict[str, Mode] = {
    "function-before": "before",
    "function-after": "after",
    "function-wrap": "wrap",
    "function-plain": "plain",
}
_NOT_SCHEMAS = {"metadata", "default", "config", "expected", "members", "function"}
_NOT_SCHEMAS |= {"json_schema_input_schema", "custom_error_context", "computed_fields"}
# Pydantic's own checks of what may change meanwhile: whether a file exists, and a `Predicate`.
_CHECKS = ("PathType.validate_", "apply_known_metadata.<locals>.val_func")
_SPELLINGS = {"ser_json_temporal", "ser_json_timedelta", "ser_json_bytes"}
_CLASSES = ("model", "dataclass")


class JsonForm(NamedTuple):
    """One way to write a state as JSON, and to read it back."""

    decoders: frozenset[Validator]
    """The validators that run when it is read."""
    serializers: frozenset[int] | None
    """The ids of the user's serializer functions that run when it is written. None for all."""


@dataclass(frozen=True)
class _Place:
    owner: type | None = None
    field: str | None = None
    config: Any = None
    default: tuple[Any, ...] = ()
    serializers: frozenset[int] = frozenset()
    """The user's serializers around this place."""


class _Skipping:
    def apply(self, call: Invocation) -> Any:
        return call.skip()


class RebuiltSchema:
    def __init__(self, cls: type[BaseModel]) -> None:
        self._cls, self._users = cls, _users_functions(cls)
        self._source: Any = cls.__pydantic_core_schema__
        if not cls.__pydantic_complete__:
            cls.model_rebuild()
            self._source = cls.__pydantic_core_schema__
        self._definitions = {each["ref"]: each for each in self._source.get("definitions", ())}
        self._in_unions = {
            id(node)
            for union in self._below(self._source)
            if union["type"] == "union"
            for node in self._below(union)
        }
        self.validators: list[Validator] = []
        self.readers: dict[Validator, frozenset[int]] = {}
        """The validators that may be there to read what these serializers write."""
        self._defaults: list[tuple[Node, _Place]] = []
        rebuilt = _rebuilt(self._source, _Place(), self._enter, self._hold_back)
        for node, place in self._defaults:
            self._allow_default(node, place, rebuilt.get("definitions", []))
        self.validator = (
            SchemaValidator(rebuilt, _config(self._cls, rebuilt), _use_prebuilt=False)
            if self.validators
            else cls.__pydantic_validator__
        )
        configs = (node.get("config", {}) for node in self._below(self._source))
        respells = any(_SPELLINGS & config.keys() for config in configs)
        self.serializes = respells or bool(self._serializers_in(self._source))
        self.serializer = cache(self._serializer)

    @property
    def hooks(self) -> list[Validator]:
        """The class's own model validators of mode "after"."""
        own = (each for each in self.validators if each.owner is self._cls and not each.field)
        return [each for each in own if each.mode == "after"]

    @cached_property
    def forms(self) -> list[JsonForm]:
        """The forms to try, in order. The first keeps the JSON that the class itself writes."""
        readers, nothing = frozenset(self.readers), frozenset[Any]()
        parsers = frozenset(each for each in readers if each.mode != "after")
        forms = [JsonForm(readers, None), JsonForm(parsers, None), JsonForm(nothing, None)]
        if self.serializes:
            forms += [JsonForm(parsers, nothing.union(*map(self.readers.__getitem__, parsers)))]
            forms += [JsonForm(nothing, nothing)]
        preparing = frozenset(each for each in self.validators if each.mode == "prepare")
        return list(dict.fromkeys([*forms, JsonForm(readers | preparing, None)]))

    def _serializer(self, kept: frozenset[int]) -> SchemaSerializer:
        def strip(node: Node, source: Node, place: _Place) -> Node:
            if self._own_serializer(source) - kept:
                del node["serialization"]
            if "config" in node and not kept:
                node["config"] = {k: v for k, v in node["config"].items() if k not in _SPELLINGS}
            return node

        rebuilt = _rebuilt(self._source, _Place(), lambda node, place: place, strip)
        return SchemaSerializer(rebuilt, _config(self._cls, rebuilt), _use_prebuilt=False)

    def _enter(self, node: Node, place: _Place) -> _Place:
        if node["type"] in _CLASSES:
            place = _Place(node["cls"], None, node.get("config"), (), place.serializers)
        elif node["type"] == "default":
            place = replace(place, default=_unvalidated_default(node, place))
        elif node["type"] not in (*_MODES, "nullable"):
            place = replace(place, default=())
        return replace(place, serializers=place.serializers | self._own_serializer(node))

    def _hold_back(self, node: Node, source: Node, place: _Place) -> Node:
        """Puts a Validator in the place of each of the user's functions."""
        kind, add = node["type"], partial(self._add, source=source, place=place)
        if kind in _MODES and self._is_users(function := node["function"]["function"]):
            validator = add(function, _MODES[kind])
            if validator.mode == "before":  # So that it can also be passed over.
                node = node | {"type": "function-wrap"}
            if kind == "function-plain":  # It replaces the declared type, which we need as well.
                declared = node.get("serialization", {}).get("schema", core_schema.any_schema())
                node = node | {"type": "function-wrap", "schema": declared}
            return node | {"function": node["function"] | {"function": validator}}
        if kind == "default" and place.default:
            self._defaults.append((node, place))
        elif node.get("now_op"):
            check = SchemaValidator({key: node[key] for key in ("type", "now_op")})
            return _around(_without(node, "now_op"), add(check.validate_python, "after"))
        elif kind in _CLASSES and node.get("custom_init") and not node.get("root_model"):
            plain = self._hold_back(node | {"custom_init": False}, source, place)
            return _around(plain, add(partial(_construct, node["cls"]), "wrap"))
        elif kind in _CLASSES and node.get("post_init") and _takes_all_fields(node):
            return _around(_without(node, "post_init"), add(_post_init, "init"))
        return node

    def _add(
        self, function: Callable[..., Any], mode: Mode, *, source: Node, place: _Place
    ) -> Validator:
        # A model validator stands around its class's node, which another field may share.
        target = next((n for n in self._chain(source) if n["type"] not in _MODES), source)
        if target["type"] in _CLASSES and _is_model_hook(function, target["cls"]):
            place = replace(place, owner=target["cls"], field=None)
        if mode == "before" and target["type"] in ("model-fields", "dataclass-args"):
            mode = "prepare"
        validator = Validator(function, mode, place.owner, place.field)
        validator.selects = id(source) in self._in_unions
        if place.default and place.field:
            validator.default = place.default[0]
        serializers = place.serializers
        if mode != "init" and (mode != "after" or validator.field):
            serializers |= self._serializers_in(source)
        if serializers:
            self.readers[validator] = serializers
        self.validators.append(validator)
        return validator

    def _allow_default(self, node: Node, place: _Place, definitions: list[Node]) -> None:
        """Lets a default be loaded that its own field would refuse, such as `note: str = None`."""
        inner, [default] = node["schema"], place.default
        refers = any(each["type"] == "definition-ref" for each in _descendants(inner))
        whole = core_schema.definitions_schema(inner, definitions) if refers else inner  # type: ignore[arg-type]
        try:
            validator = SchemaValidator(whole, place.config, _use_prebuilt=False)
            with running(_Skipping()):
                validator.validate_json(
                    to_json(default, by_alias=False, fallback=str), by_name=True
                )
        except ValidationError:
            make = partial(copy.deepcopy, default)
            self.validators.append(Validator(make, "default", place.owner, place.field, default))
            node["schema"] = _around(inner, self.validators[-1])
        except ValueError:  # Bytes that are not text, which are checked when they are loaded.
            pass

    def _is_users(self, function: Any) -> bool:
        # Pydantic wraps the functions of its old-style @validator and @root_validator.
        old_style = getattr(function, "__module__", None) == "pydantic._internal._decorators_v1"
        checks = str(getattr(function, "__qualname__", "")).startswith(_CHECKS)
        return old_style or checks or _identity(function) in self._users

    def _own_serializer(self, node: Node) -> frozenset[int]:
        function = node.get("serialization", {}).get("function")
        return frozenset([_identity(function)] if self._is_users(function) else [])

    def _serializers_in(self, node: Node) -> frozenset[int]:
        return frozenset[int]().union(*map(self._own_serializer, self._below(node)))

    def _chain(self, node: Node) -> Iterator[Node]:
        """The node, and those that it wraps."""
        while node:
            yield node
            if node["type"] == "definition-ref":
                node = self._definitions[node["schema_ref"]]
            else:
                node = node.get("schema", {}) if node["type"] in _MODES else {}

    def _below(self, top: Node) -> Iterator[Node]:
        """The node and all within it, following references."""
        pending, seen = [top], set()
        for node in pending:
            if id(node) not in seen:
                seen.add(id(node))
                yield node
                if node["type"] == "definition-ref":
                    pending.append(self._definitions[node["schema_ref"]])
                else:
                    pending += children(node)


def _users_functions(cls: type[BaseModel]) -> set[int]:
    found: list[Any] = []
    for _, part in annotations.walk(cls):
        if isinstance(part, _ATTACHED):
            found.append(part.func)
        elif isinstance(part, type) and not part.__module__.startswith("perdure_"):
            found += (getattr(part, "model_config", {}).get("json_encoders") or {}).values()
            decorators = getattr(part, "__pydantic_decorators__", None)
            found += (
                d.func for kind in _DECORATORS for d in getattr(decorators, kind, {}).values()
            )
    # A user's subclass of one of our models inherits validators that are part of its type.
    ours = ("perdure_strategies.", "perdure_protocol.")
    return {_identity(f) for f in found if not str(getattr(f, "__module__", "")).startswith(ours)}


def _identity(function: Any) -> int:
    return id(getattr(function, "__func__", function))


def _is_model_hook(function: Any, cls: Any) -> bool:
    hooks = getattr(getattr(cls, "__pydantic_decorators__", None), "model_validators", {})
    return _identity(function) in {_identity(hook.func) for hook in hooks.values()}


def _unvalidated_default(node: Node, place: _Place) -> tuple[Any, ...]:
    if node.get("validate_default", (place.config or {}).get("validate_default")):
        return ()
    if node.get("default_factory") in (list, dict, set, tuple, str, int):
        return (node["default_factory"](),)
    return (node["default"],) if "default" in node else ()


def _takes_all_fields(node: Node) -> bool:
    """False for a dataclass that cannot be built without its `__post_init__`."""
    fields = (each for each in _descendants(node) if each["type"] == "dataclass-field")
    return node["type"] == "model" or all(
        each.get("init", True) and not each.get("init_only") for each in fields
    )


def _post_init(instance: Any) -> Any:
    if isinstance(instance, BaseModel):
        instance.model_post_init(None)
    else:
        instance.__post_init__()
    return instance


def _construct(cls: type[BaseModel], value: Any, handler: Callable[[Any], Any]) -> Any:
    return cls(**value) if isinstance(value, dict) else handler(value)


def _around(node: Node, validator: Validator) -> Node:
    after = validator.mode in ("after", "init")
    wrapper: Node = {
        "type": "function-after" if after else "function-wrap",
        "function": {"type": "no-info", "function": validator},
        "schema": _without(node, "ref"),
    }
    return wrapper | ({"ref": node["ref"]} if "ref" in node else {})


def _without(node: Node, key: str) -> Node:
    return {name: value for name, value in node.items() if name != key}


def _config(cls: type[BaseModel], schema: Node) -> Any:
    own = (each for each in _descendants(schema) if each.get("cls") is cls and "config" in each)
    return next((each["config"] for each in own), None)


def _is_node(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def children(node: Node) -> list[Node]:
    pending = [v for k, v in node.items() if k not in _NOT_SCHEMAS and k != "serialization"]
    for value in pending:
        if isinstance(value, dict | list | tuple) and not _is_node(value):
            pending += value.values() if isinstance(value, dict) else value
    return [value for value in pending if _is_node(value)]


def _descendants(node: Node) -> Iterator[Node]:
    yield node
    for child in children(node):
        yield from _descendants(child)


def _rebuilt(
    part: Any,
    place: _Place,
    enter: Callable[[Node, _Place], _Place],
    change: Callable[[Node, Node, _Place], Node],
) -> Any:
    """A copy of a schema, in which `change` is given each node's copy, innermost first."""
    again = partial(_rebuilt, enter=enter, change=change)
    if isinstance(part, list | tuple):
        return type(part)(again(each, place) for each in part)
    if not isinstance(part, dict):
        return part
    if not _is_node(part):  # The fields of a class, or the choices of a tagged union.
        named = {
            k: replace(place, field=k) if "field" in v["type"] else place
            for k, v in part.items()
            if _is_node(v)
        }
        return {key: again(value, named.get(key, place)) for key, value in part.items()}
    if part["type"] == "dataclass-field":
        place = replace(place, field=part["name"])
    place = enter(part, place)
    skipped = (*_NOT_SCHEMAS, "serialization")
    node = {key: value if key in skipped else again(value, place) for key, value in part.items()}
    return change(node, part, place)
