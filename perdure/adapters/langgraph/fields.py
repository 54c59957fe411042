"""The fields of a graph's state: how each is stored, and how writes are applied to it."""

import dataclasses
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, get_type_hints

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph import channels
from langgraph.errors import InvalidUpdateError
from langgraph.graph import StateGraph, add_messages
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from perdure.adapters.langgraph.hints import adapter_for, bare, classes_in, is_a_count, is_no_json
from perdure.adapters.langgraph.tags import TYPE, Tags, has_tags
from perdure_protocol.errors import InvalidValue
from perdure_protocol.patches import same
from perdure_protocol.records import Json, explain
from perdure_protocol.state_schema import StateSchema
from perdure_protocol.supersteps import CONTEXT, GOTO, PLAN, Writes
from perdure_strategies.graph.framework import Values
from perdure_strategies.state.values import parts, with_sets_sorted

ROOT = "__root__"
"""The one field of a state that has no fields of its own, such as a list."""

_PASSING = (channels.EphemeralValue, channels.AnyValue, channels.Topic)
"""These are emptied by a superstep that does not write them."""
_REDUCING = (channels.BinaryOperatorAggregate, channels.DeltaChannel, channels.Topic)
_KNOWN = (channels.LastValue, channels.UntrackedValue, *_PASSING, *_REDUCING)
_EMPTY: Any = channels.LastValue(Any).checkpoint()


class Field:
    """A value of the declared type is stored as pydantic writes it. Any other has tags."""

    def __init__(self, name: str, channel: Any, declared: Any, tags: Tags) -> None:
        self.name, self.channel, self._tags = name, channel, tags
        reducer = getattr(channel, "operator", None)
        self.takes_messages = add_messages in (reducer, getattr(reducer, "func", None))
        named = [*classes_in(declared)]
        has_messages = self.takes_messages or any(issubclass(c, BaseMessage) for c in named)
        self.adapter = None if has_messages else adapter_for(declared)
        """None if nothing is known of its type. Messages change with LangChain's releases."""
        self._typed = self.adapter if any(map(is_no_json, named)) else None

    def write(self, value: Any) -> Json:
        try:
            if self._typed is None or value is None:
                return self._tags.write(value)
            with suppress(Exception):  # The user's validators and serializers may raise anything.
                plain = self._typed.dump_python(value, mode="json", round_trip=True, warnings=False)
                if identical(self.read(plain), value):
                    return with_sets_sorted(plain, value)
            tagged = self._tags.write(value)
            return tagged if has_tags(tagged) else {TYPE: "as is", "value": tagged}
        except RecursionError:
            raise InvalidValue(f"field '{self.name}' holds itself, or is nested too deep") from None
        except InvalidValue as error:
            raise InvalidValue(f"field '{self.name}' {error}") from None

    def read(self, stored: Json) -> Any:
        try:
            if self.is_typed(stored) and self._typed:
                return self._typed.validate_json(to_json(stored), by_name=True)
            return self._tags.read(stored)
        except ValidationError as error:
            raise InvalidValue(f"field '{self.name}': {explain(error)}") from None
        except InvalidValue as error:
            raise InvalidValue(f"field '{self.name}' {error}") from None

    def is_typed(self, stored: Json) -> bool:
        return self._typed is not None and stored is not None and not has_tags(stored)

    def parse(self, given: Json) -> Any:
        """Reads JSON that came from outside, in which a `$type` is only text."""
        if self._typed is None or given is None:
            return given
        try:
            return self._typed.validate_json(to_json(given), by_name=True)
        except ValidationError as error:
            if isinstance(self.channel, _REDUCING):  # Its reducer may take another type.
                return given
            raise InvalidValue(f"field '{self.name}': {explain(error)}") from None

    def has_changed(self, value: Any, stored: Json) -> bool:
        if self.is_typed(stored):
            return not identical(value, self.read(stored))
        return not same(self.write(value), stored)

    def opened(self, values: Values) -> Any:
        """A channel that holds its value."""
        held = self.read(values[self.name]) if self.name in values else _EMPTY
        channel = self.channel.from_checkpoint(held)
        if isinstance(channel, channels.UntrackedValue) and held is not _EMPTY:
            channel.update([held])
        return channel


class Fields(Mapping[str, Field]):
    def __init__(self, builder: StateGraph[Any, Any, Any, Any]) -> None:
        self.builder, declared = builder, _declared(builder)
        schemas = [*builder.schemas, builder.context_schema]
        self.tags = Tags(cls for each in (*schemas, *declared.values()) for cls in classes_in(each))
        self._fields = {
            name: Field(name, channel, declared[name], self.tags)
            for name, channel in builder.channels.items()
        }
        self._declared = declared

    def __getitem__(self, name: str) -> Field:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def problems(self) -> Iterator[str]:
        for name, field in self.items():
            kind = type(field.channel)
            if name in (PLAN, GOTO, CONTEXT):
                yield f"field '{name}' has a name that Perdure uses. Rename it"
            elif kind not in _KNOWN:
                yield f"field '{name}' is a {kind.__name__}, which cannot be stored. Use a reducer"
            elif kind is channels.UntrackedValue and not is_a_count(self._declared[name]):
                yield (
                    f"field '{name}' is an UntrackedValue, and no two nodes share a process that "
                    "could hold it. Put it in the graph's context"
                )

    def schema(self, names: Iterable[str]) -> Json:
        """The JSON Schema of these fields, none of which is required."""
        typed = [(name, "validation", a) for name in names if (a := self[name].adapter)]
        found, defined = TypeAdapter.json_schemas(
            typed,  # type: ignore[arg-type]
            by_alias=False,
            schema_generator=StateSchema,
        )
        properties = {name: found.get((name, "validation"), {}) for name in names}
        return {"type": "object", "properties": properties, **defined}

    def schema_of(self, declared: Any) -> Json:
        """The JSON Schema of a node's own type of input, if it has one."""
        adapter = (
            None
            if any(issubclass(c, BaseMessage) for c in classes_in(declared))
            else adapter_for(declared)
        )
        return adapter and adapter.json_schema(by_alias=False, schema_generator=StateSchema)

    def read(self, values: Values, managed: Mapping[str, Any] | None = None) -> "Visible":
        return Visible(self, values, managed or {})

    def apply(self, values: Values, writes: Sequence[Writes], *, ends_step: bool) -> Values:
        values, replaced = dict(values), set[str]()
        updates: defaultdict[str, list[Any]] = defaultdict(list)
        if any(each.resumed for each in writes):  # LangGraph would have read a checkpoint.
            for name, field in self.items():
                if isinstance(field.channel, channels.UntrackedValue):
                    values.pop(name, None)
        for each in writes:
            refuse_clash(replaced, each)
            replaced |= each.replaced.keys()
            values |= each.replaced
            for name, stored in each.update:
                updates[name].append(self[name].read(stored))
        return self.updated(values, updates, ends_step=ends_step)

    def updated(
        self, values: Values, updates: Mapping[str, list[Any]], *, ends_step: bool
    ) -> Values:
        values = dict(values)
        for name, field in self.items():
            passes = ends_step and isinstance(field.channel, _PASSING)
            if name in updates or passes or name not in values:
                channel = field.opened(values)
                try:
                    channel.update(updates.get(name, []))
                except InvalidUpdateError as error:
                    raise InvalidValue(str(error).splitlines()[0].rstrip(".")) from error
                if channel.is_available():
                    values[name] = field.write(channel.get())
                else:
                    values.pop(name, None)
        return values

    def accumulates(self, field: str) -> bool:
        return field in self and isinstance(self[field].channel, _REDUCING)


class Visible(Mapping[str, Any]):
    """What a node sees, each field built when it is first asked for. One with a reducer has a
    value before it is first written."""

    def __init__(self, fields: Fields, values: Values, managed: Mapping[str, Any]) -> None:
        self._fields, self._values, self._built = fields, values, dict(managed)
        present = (n for n, f in fields.items() if n in values or f.opened({}).is_available())
        self._names = dict.fromkeys([*present, *managed])
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> Any:
        with self._lock:
            if name in self._names and name not in self._built:
                self._built[name] = self._fields[name].opened(self._values).get()
            return self._built[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def changed_in_place(self) -> Values:
        return {
            name: self._fields[name].write(value)
            for name, value in self._built.items()
            if isinstance(stored := self._values.get(name), list | dict)
            and self._fields[name].has_changed(value, stored)
        }


def as_messages(value: Any, ids: Iterator[str]) -> Any:
    """A write to a field of messages, in which each has an id. LangGraph would draw one."""
    if dataclasses.is_dataclass(value) or (isinstance(value, dict) and "content" not in value):
        return value  # An Overwrite.
    found = convert_to_messages(value if isinstance(value, list) else [value])
    for message in found:
        message.id = message.id or next(ids)
    return found


def refuse_clash(replaced: Iterable[str], writes: Writes) -> None:
    if both := writes.replaced.keys() & replaced:
        raise InvalidValue(
            f"two tasks or calls of one superstep changed field '{min(both)}' in place. Return the "
            "changes instead, and roll the run back to before them"
        )


def identical(a: Any, b: Any) -> bool:
    """Equality that tells 1 from 1.0, and a tuple from a list."""
    if type(a) is not type(b):
        return False
    if (left := parts(a)) is None or (right := parts(b)) is None:
        return bool(a == b) and _zone(a) == _zone(b)
    private = getattr(a, "__pydantic_private__", None) == getattr(b, "__pydantic_private__", None)
    return private and [*left] == [*right] and all(map(identical, left.values(), right.values()))


def _zone(value: Any) -> str | None:
    return getattr(getattr(value, "tzinfo", None), "key", None)


def _declared(builder: StateGraph[Any, Any, Any, Any]) -> dict[str, Any]:
    """The type of each field's value. The state's own class has the last word."""
    found: dict[str, Any] = {}
    for schema in (*builder.schemas, builder.state_schema):
        rooted = ROOT in builder.schemas[schema]
        hints = {ROOT: schema} if rooted else get_type_hints(schema, include_extras=True)
        found |= {name: bare(hint) for name, hint in hints.items()}
    topics = (name for name, each in builder.channels.items() if isinstance(each, channels.Topic))
    return found | dict.fromkeys(topics, Any)
