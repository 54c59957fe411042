"""Gives the user's code the SDK's context, and keeps what that code changes in it.

A context that is given as a class is a field of the state. One that is given as an object, or by a
lifespan, is shared by all runs. Each step then gets a copy of it, and the state holds the fields in
which the run's own differs.
"""

import copy
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import SimpleNamespace
from typing import Annotated, Any, get_origin
from uuid import UUID

from agents import RunContextWrapper
from agents import Usage as NativeUsage
from pydantic import Field, GetPydanticSchema, TypeAdapter, ValidationError, WithJsonSchema
from pydantic_core import core_schema

from perdure.adapters.openai_agents.state import AgentRun
from perdure.adapters.state_model import refusing_losses
from perdure_protocol.errors import PermanentError
from perdure_protocol.usage import Usage, beyond
from perdure_strategies.context import Context
from perdure_strategies.state.values import equal, is_object, parts, put

_SCALARS = (str, bytes, bytearray, Number, Enum, date, time, timedelta, UUID, PurePath)


class Contexts:
    def __init__(self, given: object) -> None:
        self._given: Any = given
        self._is_data = isinstance(given, type) or get_origin(given) is not None

    def field(self) -> tuple[Any, Any]:
        """The type and the default of the state's `context`."""
        if not self._is_data:
            takes_any = self._given is None or _is_open(self._given)
            return dict[str, Any] if takes_any else _settable(self._given), {}
        adapter = TypeAdapter(self._given)
        with suppress(ValidationError):
            adapter.validate_python({})
            return self._given, Field(default_factory=lambda: adapter.validate_python({}))
        return self._given, ...

    @contextmanager
    def lend(self, state: AgentRun, ctx: Context[Any]) -> Iterator[RunContextWrapper[Any]]:
        """On leaving, the context's changes are in `state`, and the run has its usage."""
        shared = ctx.deps if self._given is None else self._given
        if self._is_data:
            loan = _own(state, state.context)
        elif shared is None:
            loan = _own(state, state.context or None)
        else:
            loan = _shared(shared, state.context)
        past = state.progress
        usage = NativeUsage(
            requests=past.turns,
            input_tokens=past.input_tokens,
            output_tokens=past.output_tokens,
            total_tokens=past.input_tokens + past.output_tokens,
        )
        before = _as_usage(usage)
        with loan as context:
            wrapper = RunContextWrapper(context, usage)
            try:
                yield wrapper
            finally:
                ctx.spend(beyond(_as_usage(usage), before))
            if wrapper.context is not context:
                raise PermanentError("it replaced the whole context. Change its fields instead")


def _as_usage(usage: NativeUsage) -> Usage:
    return Usage(
        requests=usage.requests,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.input_tokens_details.cached_tokens,
        cache_write_tokens=getattr(usage.input_tokens_details, "cache_write_tokens", 0),
        reasoning_tokens=usage.output_tokens_details.reasoning_tokens,
    )


@contextmanager
def _own(state: AgentRun, context: object) -> Iterator[object]:
    with refusing_losses(state, "context"):
        yield context


def _settable(shared: object) -> Any:
    """The type of what a run holds over a shared object, by which `check` finds a field that is
    gone. Its JSON Schema stays that of a dict, so that a new field is no change of graph."""
    names = [name for name in _fields(shared) if _can_keep(shared, name)]
    keys = core_schema.custom_error_schema(
        core_schema.str_schema(pattern=f"^({'|'.join(map(re.escape, names)) or '$.'})$"),
        "unknown_field",
        custom_error_message=f"that is no field of plain data in {type(shared).__name__}",
    )
    schema = core_schema.dict_schema(keys, core_schema.any_schema())
    as_a_dict = WithJsonSchema(TypeAdapter(dict[str, Any]).json_schema())
    return Annotated[dict[str, Any], GetPydanticSchema(lambda *_: schema), as_a_dict]


def _can_keep(shared: object, name: str) -> bool:
    fields = _fields(shared)
    return _is_record(shared) and (_is_json(fields[name]) if name in fields else _is_open(shared))


@contextmanager
def _shared(shared: object, kept: dict[str, Any]) -> Iterator[object]:
    """Only a record is safe to copy. Any other object is lent as it is, and must not change."""
    kind = type(shared).__name__
    for name in (name for name in kept if not _can_keep(shared, name)):
        raise PermanentError(f"its context has '{name}', which is no field of plain data in {kind}")
    before = _copied(_fields(shared) | kept)
    lent = _with(shared, _copied(before)) if _is_record(shared) else shared
    yield lent
    after = _fields(lent)
    for name in before | after:
        if name in before and name in after and _is_same(before[name], after[name]):
            continue
        if str(name).startswith("_") and not (_is_record(shared) and _is_data(after.get(name))):
            continue  # Such as a connection that is opened on first use.
        if not _is_record(shared):
            raise PermanentError(
                f"it changed '{name}' of the context, a {kind} that all runs share. Make the "
                "context a dataclass, with each client in a field of it"
            )
        if not (_can_keep(shared, name) and name in after and _is_json(after[name])):
            raise PermanentError(
                f"it changed '{name}' of the context, which is not plain data. To have it kept, "
                "give context= a class that can be JSON"
            )
        kept[name] = after[name]


def _is_same(a: Any, b: Any) -> bool:
    """It looks inside records, whose `==` may go by identity."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if _is_record(a):
        old, new = _fields(a), _fields(b)
        return old.keys() == new.keys() and all(_is_same(old[name], new[name]) for name in old)
    return equal(a, b)


def _is_open(value: object) -> bool:
    return isinstance(value, dict | SimpleNamespace)


def _is_record(value: object) -> bool:
    return _is_open(value) or is_object(value)


def _is_data(value: Any, around: tuple[int, ...] = ()) -> bool:
    """Whether it holds no client, at any depth."""
    if not (_is_record(value) or isinstance(value, list | tuple | deque | set | frozenset)):
        return value is None or isinstance(value, _SCALARS)
    held = _fields(value).values() if _is_record(value) else value
    return id(value) not in around and all(_is_data(each, (*around, id(value))) for each in held)


def _fields(context: Any) -> dict[str, Any]:
    if isinstance(context, dict):
        return dict(context)
    declared = parts(context) if is_object(context) else None
    private = getattr(context, "__pydantic_private__", None) if declared is not None else None
    return (declared or {}) | getattr(context, "__dict__", {}) | (private or {})


def _with(record: Any, fields: dict[str, Any]) -> object:
    record = copy.copy(record)
    for name, value in fields.items():
        if name in (private := getattr(record, "__pydantic_private__", None) or {}):
            private[name] = value
        elif isinstance(record, SimpleNamespace):
            setattr(record, name, value)
        else:
            put(record, name, value)
    return record


def _copied(value: Any) -> Any:
    """Copies data and containers, but not the clients in them."""
    if _is_data(value):
        return copy.deepcopy(value)
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return copy.copy(value) if isinstance(value, dict | list | set) else value


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(each) for key, each in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)
