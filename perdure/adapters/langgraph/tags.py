"""Writes a Python value as JSON that says what it was, since LangGraph holds no value to its type.

Plain JSON stays as it is. Anything else is an object with a `$type`. Reading one imports nothing,
and builds only the kinds of data that are listed here.
"""

import base64
import dataclasses
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cache, reduce
from pathlib import Path, PosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from langchain_core import messages
from langgraph.types import Send
from pydantic import BaseModel
from pydantic_core import to_json

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json

TYPE = "$type"

_PLAIN = (type(None), bool, int, str)
_MESSAGES: dict[str, type[messages.BaseMessage]] = {
    cls.model_fields["type"].default: cls
    for cls in (
        messages.AIMessage,
        messages.HumanMessage,
        messages.SystemMessage,
        messages.ToolMessage,
        messages.ChatMessage,
        messages.RemoveMessage,
    )
}
_FACTORIES = {cls.__name__: cls for cls in (list, set, dict, int, float, str)}
_SEQUENCES = {cls.__name__: cls for cls in (tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, type] = {
    cls.__name__: cls for cls in (dict, OrderedDict, Counter, defaultdict)
}
_SCALARS: dict[type, tuple[str, Callable[[Any], Json], Callable[[Any], Any]]] = {
    float: ("float", repr, float),
    complex: ("complex", repr, complex),
    Decimal: ("decimal", str, Decimal),
    Fraction: ("fraction", str, Fraction),
    UUID: ("uuid", str, UUID),
    PosixPath: ("path", str, Path),
    bytes: ("bytes", lambda value: base64.b64encode(value).decode(), base64.b64decode),
    date: ("date", date.isoformat, date.fromisoformat),
    time: ("time", time.isoformat, time.fromisoformat),
    datetime: ("datetime", datetime.isoformat, datetime.fromisoformat),
    timedelta: (
        "timedelta",
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda v: timedelta(*v),
    ),
}
_READERS = {name: read for name, _, read in _SCALARS.values()}


def has_tags(value: Json) -> bool:
    if isinstance(value, dict):
        return TYPE in value or any(map(has_tags, value.values()))
    return isinstance(value, list) and any(map(has_tags, value))


class Tags:
    """Both ways raise InvalidValue. `classes` are those that the graph's types name."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._known = {cls.__qualname__: cls for cls in classes}

    def is_plain(self, value: Any) -> bool:
        """Whether it could have come from JSON."""
        if type(value) is dict:
            return all(type(key) is str and self.is_plain(item) for key, item in value.items())
        if type(value) is list:
            return all(map(self.is_plain, value))
        return type(value) in (*_PLAIN, float)

    def write(self, value: Any) -> Json:
        kind = type(value)
        if kind in _PLAIN or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return [*map(self.write, value)]
        if kind is dict and TYPE not in value and all(type(key) is str for key in value):
            return {key: self.write(item) for key, item in value.items()}
        if kind is _MESSAGES.get(str(getattr(value, "type", ""))):
            return {TYPE: "message", "type": value.type, **self.write(_set_fields(value))}
        if kind in _SCALARS:
            name, write, _ = _SCALARS[kind]
            zone = getattr(value, "tzinfo", None) if kind is datetime else None
            named = {"zone": zone.key} if isinstance(zone, ZoneInfo) else {}
            return {TYPE: name, "value": write(value), **named}
        if kind is _SEQUENCES.get(kind.__name__) or kind is _MAPPINGS.get(kind.__name__):
            return self._collection(value)
        if kind is Send and value.timeout is None:
            return {TYPE: "send", "node": value.node, "arg": self.write(value.arg)}
        return self._object(value)

    def _collection(self, value: Any) -> Json:
        parts = map(list, value.items()) if isinstance(value, dict) else value
        items = [*map(self.write, parts)]
        if isinstance(value, set | frozenset):  # Its order differs between processes.
            items.sort(key=to_json)
        written: dict[str, Json] = {TYPE: type(value).__name__, "items": items}
        if isinstance(value, deque) and value.maxlen is not None:
            written["maxlen"] = value.maxlen
        if isinstance(value, defaultdict):
            if value.default_factory not in _FACTORIES.values():
                raise InvalidValue("holds a defaultdict whose factory is not a built-in type")
            written["factory"] = getattr(value.default_factory, "__name__", None)
        return written

    def _object(self, value: Any) -> Json:
        cls = type(value)
        if isinstance(value, Enum):
            fields = {"value": value.value}
        elif isinstance(value, BaseModel):
            fields = {name: getattr(value, name) for name in cls.model_fields}
            fields |= value.model_extra or {}
            fields |= {"$private": value.__pydantic_private__} if value.__pydantic_private__ else {}
        elif dataclasses.is_dataclass(cls):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(cls)}
            fields |= getattr(value, "__dict__", {})
        elif isinstance(value, tuple) and hasattr(cls, "_fields"):
            fields = dict(zip(cls._fields, value, strict=True))
        else:
            raise InvalidValue(
                f"holds a {cls.__name__}, which cannot be stored. Keep live objects in the "
                "graph's context, and only data in its state"
            )
        name = f"{cls.__module__}:{cls.__qualname__}"
        if self._class(name) is not cls:
            raise InvalidValue(
                f"holds a {cls.__name__}, whose class another worker could not find. Define it at "
                "the top of a module, or name it in the type of a field"
            )
        return {TYPE: name, **{key: self.write(item) for key, item in fields.items()}}

    def read(self, value: Json) -> Any:
        try:
            return self._read(value)
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
            raise InvalidValue(f"holds a `{TYPE}` that cannot be read ({error!r})") from None

    def _read(self, value: Json) -> Any:
        if type(value) is list:
            return [*map(self._read, value)]
        if type(value) is not dict:
            return value
        parts = {key: self._read(item) for key, item in value.items()}
        match name := parts.pop(TYPE, None):
            case None:
                return parts
            case "as is":
                return parts["value"]
            case "message":
                kind = _MESSAGES[parts["type"]]  # Pydantic is slow to call a default factory.
                unset = {name: copy(each) for name, each in _defaults(kind).items()}
                return kind.model_construct({*parts}, **(unset | parts))
            case "send":
                return Send(parts["node"], parts["arg"])
            case "datetime" if "zone" in parts:
                return datetime.fromisoformat(parts["value"]).astimezone(ZoneInfo(parts["zone"]))
            case "deque":
                return deque(parts["items"], parts.get("maxlen"))
            case "defaultdict":
                return defaultdict(_FACTORIES[parts["factory"]], parts["items"])
            case _ if name in _READERS:
                return _READERS[name](parts["value"])
            case _ if name in _SEQUENCES:
                return _SEQUENCES[name](parts["items"])
            case _ if name in _MAPPINGS:
                return _MAPPINGS[name](dict(parts["items"]))
        if (cls := self._class(name)) is None:
            raise InvalidValue(
                f"holds a {name}, and no such class is loaded. Import it where the graph is "
                "defined, or convert the value in a migration"
            )
        return _built(cls, parts)

    def _class(self, name: str) -> Any:
        """A module may have another name in another process, as `__main__` has."""
        module, _, path = name.partition(":")
        at_home = reduce(lambda a, b: getattr(a, b, None), path.split("."), sys.modules.get(module))
        if isinstance(at_home, type):
            return at_home
        if path not in self._known and name not in self._known:
            anywhere = module == "__main__" or module not in sys.modules
            for cls in (cls for base in (BaseModel, Enum) for cls in _subclasses(base)):
                if cls.__qualname__ == path and (anywhere or cls.__module__ == module):
                    self._known[name] = cls
        return self._known.get(path) or self._known.get(name)


def _set_fields(message: messages.BaseMessage) -> dict[str, Any]:
    held = {**vars(message), **(message.model_extra or {})}
    unset = _defaults(type(message))
    return {name: value for name, value in held.items() if value or unset.get(name, ...) != value}


@cache
def _defaults(cls: type[BaseModel]) -> dict[str, Any]:
    optional = {name: field for name, field in cls.model_fields.items() if not field.is_required()}
    return {name: field.get_default(call_default_factory=True) for name, field in optional.items()}


def _subclasses(base: type[Any]) -> Iterator[type]:
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)


def _built(cls: Any, parts: dict[str, Any]) -> Any:
    """No validator runs again. The class must still have just the fields that were stored."""
    if issubclass(cls, Enum):
        return cls(parts["value"])
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return cls(**parts)
    if issubclass(cls, BaseModel):
        private, fields = parts.pop("$private", None), cls.model_fields
        lost = set() if cls.model_config.get("extra") == "allow" else parts.keys() - fields.keys()
        _require(cls, lost | {name for name, f in fields.items() if f.is_required()} - parts.keys())
        model = cls.model_construct(**parts)
        vars(model).update({name: parts[name] for name in fields if name in parts})  # By alias.
        if private:
            model.__pydantic_private__ = private
        return model
    built = object.__new__(cls)
    for each in dataclasses.fields(cls):
        if each.name not in parts and each.default_factory is not dataclasses.MISSING:
            parts[each.name] = each.default_factory()
        elif each.name not in parts:
            _require(cls, {each.name} if each.default is dataclasses.MISSING else set())
            parts[each.name] = each.default
    for name, value in parts.items():
        object.__setattr__(built, name, value)
    return built


def _require(cls: type, unfit: set[str]) -> None:
    if unfit:
        raise InvalidValue(f"holds a {cls.__name__}, which has gained or lost '{min(unfit)}'")
