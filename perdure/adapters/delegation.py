"""Finds the agents that a read-only function runs, since a retry would repeat their calls."""

import dis
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any, TypeVar

A = TypeVar("A")


def agents_named_by(function: Callable[..., Any], kind: type[A]) -> list[A]:
    """Those that it names, alone or in a list or a dict, and that its module's helpers name."""
    found, seen, waiting = [], {}, list[Any]([function])
    module = getattr(function.func if isinstance(function, partial) else function, "__module__", "")
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            held = value.values() if isinstance(value, dict) else value
            waiting += (each for each in held if isinstance(each, kind))
        elif isinstance(value, partial):
            waiting += [value.func, *value.args, *value.keywords.values()]
        elif inspect.ismethod(value):
            waiting += [value.__func__, getattr(value.__self__, "__dict__", {})]
        elif inspect.isfunction(value) and value.__module__ == module:
            waiting += _named(inspect.unwrap(value))
    return found


def problems(inner: dict[str, list[str]], read_only: Collection[str]) -> Iterator[str]:
    """`inner` has, for each read-only function, the tools of the agents that it runs."""
    for name, tools in inner.items():
        if acting := [f"'{tool}'" for tool in dict.fromkeys(tools) if tool not in read_only]:
            yield (
                f"'{name}' is read_only, and uses an agent that has {', '.join(acting)}. A retry "
                "would call those again. If they only read, list them under read_only= too. If "
                "they act, give them to the outer agent"
            )


def _named(function: Any) -> Iterator[object]:
    if not inspect.isfunction(function):
        return
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It has no value yet.
            yield cell.cell_contents
    yield from map(function.__globals__.get, _names(function.__code__))


def _names(code: CodeType) -> Iterator[str]:
    """The globals that it reads, also in its inner functions and comprehensions."""
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)
