"""Reads an agent's `output_type`: the type of its output, and the functions that make it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import or_
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from pydantic_ai import DeferredToolRequests, NativeOutput, PromptedOutput, TextOutput, ToolOutput


def choices(spec: Any) -> Iterator[Any]:
    """Each type or function by which a run can end."""
    if isinstance(spec, ToolOutput):
        yield from choices(spec.output)
    elif isinstance(spec, NativeOutput | PromptedOutput):
        yield from choices(spec.outputs)
    elif isinstance(spec, TextOutput):
        yield spec.output_function
    elif isinstance(spec, Sequence) or get_origin(spec) in (Union, UnionType):
        for each in spec if isinstance(spec, Sequence) else get_args(spec):
            yield from choices(each)
    elif spec is not DeferredToolRequests:  # Each of those becomes a request instead.
        yield NoneType if spec is None else spec


def functions(spec: Any) -> dict[str, Callable[..., Any]]:
    found = filter(_is_function, choices(spec))
    return {getattr(each, "func", each).__name__: each for each in found}


def types(spec: Any) -> list[Any]:
    found = (_returned(each) if _is_function(each) else each for each in choices(spec))
    return [kind for each in found for kind in choices(each)]


def union(spec: Any) -> Any:
    """Without what `Annotated` adds, since the framework has already run those validators."""
    found = types(spec)
    whole = Any if Any in found or not found else reduce(or_, found)
    return get_type_hints(SimpleNamespace(__annotations__={"output": whole}))["output"]


def _is_function(choice: object) -> bool:
    return inspect.isroutine(choice) or isinstance(choice, partial)


def _returned(function: Callable[..., Any]) -> Any:
    try:
        return get_type_hints(getattr(function, "func", function)).get("return", Any)
    except NameError:
        return Any
