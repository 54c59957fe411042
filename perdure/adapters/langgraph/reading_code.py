"""Looks at a node's code for what LangGraph does not declare. It can miss things, so each finding
has a check at run time behind it."""

import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from langchain_core.runnables import Runnable
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

_HOLDERS = ("func", "afunc", "coroutine", "bound", "runnable", "__wrapped__")


def words_in(thing: Any) -> set[str]:
    """The names and keywords that its code uses, with those of the helpers in its module."""
    return {word for function in _functions(thing) for word in _words(function.__code__)}


def calls_interrupt(thing: Any) -> bool:
    return any(value is interrupt for function in _functions(thing) for value in _used(function))


def is_async_only(thing: Any) -> bool:
    if isinstance(thing, ToolNode):
        return any(map(is_async_only, thing.tools_by_name.values()))
    held = getattr(thing, "__dict__", {})  # Some wrappers answer for any attribute.
    if held.get("afunc") or held.get("coroutine"):
        return held.get("func") is None
    return any(map(is_async_only, _inner(thing)))


def _inner(thing: Any) -> list[Any]:
    """The parts of a chain, or what a wrapper holds."""
    held = vars(thing) if isinstance(thing, Runnable) and hasattr(thing, "__dict__") else {}
    return [*filter(None, map(held.get, (*_HOLDERS, "first", "last"))), *held.get("middle", ())]


def _functions(thing: Any) -> list[FunctionType]:
    found: list[FunctionType] = []
    pending, seen = [thing], set[int]()
    for each in pending:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, FunctionType):
            pending += filter(None, [getattr(each, "__wrapped__", None)])
            if not each.__module__.startswith(
                ("langgraph.", "langchain_core.", "langchain.agents.factory")
            ):
                found.append(each)
                helpers = (used for used in _used(each) if isinstance(used, FunctionType))
                pending += [used for used in helpers if used.__module__ == each.__module__]
        elif isinstance(each, ToolNode):
            pending += each.tools_by_name.values()
        elif isinstance(each, Runnable):
            pending += [*_inner(each), *filter(None, [vars(type(each)).get("_run")])]
        elif isinstance(each, partial):
            pending += [each.func, *each.args]
        elif inspect.ismethod(each):
            pending.append(each.__func__)
        elif callable(each) and not isinstance(each, type):
            pending.append(vars(type(each)).get("__call__"))
    return found


def _used(function: FunctionType) -> Iterator[Any]:
    words = {*_words(function.__code__)}
    yield from (value for name, value in function.__globals__.items() if name in words)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It has no value yet.
            continue


def _words(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, tuple):  # The keywords of a call.
            yield from (each for each in constant if isinstance(each, str))
