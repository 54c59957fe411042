"""Gives the user's code the SDK's context, and keeps what that code changes in it.

A context that is given as a class is a field of the state. One that is given as an object, or by a
lifespan, is shared by all runs. Each step then gets a copy of it, and the state holds the fields in
which the run's own differs.
"""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, get_origin

from agents import RunContextWrapper
from agents import Usage as NativeUsage
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from perdure.adapters.openai_agents.state import AgentRun
from perdure_protocol.errors import PermanentError
from perdure_protocol.usage import Usage, beyond
from perdure_strategies.context import Context


class Contexts:
    def __init__(self, given: object) -> None:
        self._given: Any = given
        self._is_data = isinstance(given, type) or get_origin(given) is not None

    def field(self) -> tuple[Any, Any]:
        """The type and the default of the state's `context`."""
        if not self._is_data:
            return dict[str, Any], {}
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
            loan = _own(state.context)
        elif shared is None:
            loan = _own(state.context or None)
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
def _own(context: object) -> Iterator[object]:
    before = _copied(_undeclared(context))
    yield context
    for name in _changed(before, _undeclared(context)):
        raise PermanentError(f"it set '{name}' on the context, which has no such field. Add it")


def _undeclared(context: Any) -> dict[str, Any]:
    """The attributes of a dataclass that the state would not store."""
    if not dataclasses.is_dataclass(context):
        return {}
    declared = {field.name for field in dataclasses.fields(context)}
    return {k: v for k, v in getattr(context, "__dict__", {}).items() if k not in declared}


@contextmanager
def _shared(shared: object, kept: dict[str, Any]) -> Iterator[object]:
    """Only a record is safe to copy. Any other object is lent as it is, and must not change."""
    fields, kind = _fields(shared), type(shared).__name__
    is_open = isinstance(shared, dict | SimpleNamespace)

    def can_keep(name: str) -> bool:
        return _is_record(shared) and (_is_json(fields[name]) if name in fields else is_open)

    for name in (name for name in kept if not can_keep(name)):
        raise PermanentError(f"its context has '{name}', which is no field of plain data in {kind}")
    before = _copied(fields | kept)
    lent = _with(shared, _copied(before)) if _is_record(shared) else shared
    inner = _inner_data(before)
    yield lent
    after = _fields(lent)
    for name in [*_changed(before, after), *_changed(inner, _inner_data(after))]:
        if not _is_record(shared):
            raise PermanentError(
                f"it changed '{name}' of the context, a {kind} that all runs share. Make the "
                "context a dataclass, with each client in a field of it"
            )
        if not (can_keep(name) and name in after and _is_json(after[name])):
            raise PermanentError(
                f"it changed '{name}' of the context, which is not plain data. To have it kept, "
                "give context= a class that can be JSON"
            )
        kept[name] = after[name]


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    # In a list, an object equals itself whatever its `==` does.
    same = {name for name in before if name in after and [before[name]] == [after[name]]}
    return [name for name in before | after if name not in same]


def _inner_data(fields: dict[str, Any]) -> dict[str, Any]:
    """Copies of the records among the fields that hold only plain data, and so are no clients."""
    inner = {k: _fields(v) for k, v in fields.items() if _is_record(v) and not _is_json(v)}
    return {name: _copied(values) for name, values in inner.items() if _is_json(values)}


def _is_record(value: object) -> bool:
    return isinstance(value, dict | SimpleNamespace | BaseModel) or dataclasses.is_dataclass(value)


def _fields(context: Any) -> dict[str, Any]:
    if isinstance(context, dict):
        return dict(context)
    declared = dataclasses.fields(context) if dataclasses.is_dataclass(context) else ()
    public = (name for name in getattr(context, "__dict__", ()) if not name.startswith("_"))
    names = [*(field.name for field in declared), *public]
    return {name: getattr(context, name) for name in names if hasattr(context, name)}


def _with(record: Any, fields: dict[str, Any]) -> object:
    record = copy.copy(record)
    for name, value in fields.items():
        if isinstance(record, dict):
            record[name] = value
        else:
            object.__setattr__(record, name, value)  # It may be frozen.
    return record


def _copied(value: Any) -> Any:
    """Copies containers, but not the objects in them, which may be connections."""
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    if type(value) is list:
        return [_copied(each) for each in value]
    return copy.copy(value) if isinstance(value, dict | list | set) else value


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(each) for key, each in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)
