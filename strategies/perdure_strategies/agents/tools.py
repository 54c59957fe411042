"""Defines `@tool`, for functions that a model may call, and `MCPTools`, for MCP servers."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

from perdure_protocol.errors import InvalidValue, NotDone
from perdure_protocol.records import Duration
from perdure_strategies.graph.queues import Queue

NAME_CHARS = 64
SERVER_NAME_CHARS = 32

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")


class ToolError(NotDone):
    """Raise it in a tool to tell the model why the call did nothing. It is not retried."""


class ToolOptions(TypedDict, total=False):
    name: str
    """What the model calls it, and its node's name. By default the function's name."""
    description: str
    """By default the docstring, without its list of arguments."""
    parameters: Mapping[str, Any]
    """A JSON Schema, in place of the one from the signature. The function gets plain JSON."""
    writes: Sequence[str]
    """The fields of the state whose changes are kept. They merge as parallel branches' do."""
    ends: bool
    """The result is the agent's answer, and the model is not asked again."""
    retries: int
    timeout: Duration
    backoff: Duration
    queue: Queue | str
    """Where the tool runs, with its undo and its reconcile."""


class EffectOptions(ToolOptions, total=False):
    """`approval`, `undo` and `reconcile` take the call's arguments that they need, by name.

    `approval` and `reconcile` may also take the state, and `undo` and `reconcile` may take `ctx`.
    """

    approval: bool | str | Callable[..., bool]
    """True, or the question to ask, or a function that says whether this call needs approval."""
    editable: Sequence[str]
    """The arguments that an approver may change. By default, all."""
    expires: Duration
    """How long an approval stays open. The model is told when one expires."""
    idempotent: bool
    undo: Callable[..., Any]
    """Reverses a call. It may also take `result`, which is what the tool returned."""
    reconcile: Callable[..., Any]
    """Looks up a call whose outcome is unknown. It returns the result, or None if there is none."""
    settle: Duration


class Tool(Generic[P, R_co]):
    """A function and its options as a tool. Calling it calls the function."""

    def __init__(self, function: Callable[P, R_co], options: EffectOptions, effect: bool) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self.options = options
        self.is_effect = effect
        named = function if hasattr(function, "__name__") else defining_function(function)
        self.name = options.get("name") or getattr(named, "__name__", "")
        if self.name == "__call__":
            raise InvalidValue(f"A {type(function).__name__} has no name. Give the tool a name=.")
        if isinstance(function, partial) and isinstance(function.func, Tool):
            raise InvalidValue(
                f"A partial of tool '{function.func.name}' would lose its options, such as an "
                "approval. Make the partial of its `function`, and give the options again."
            )
        _check_name(self.name, NAME_CHARS)
        known = (EffectOptions if effect else ToolOptions).__optional_keys__
        if unknown := sorted(options.keys() - known):
            # A misspelt `approval` must not leave a tool ungated.
            raise InvalidValue(
                f"Tool '{self.name}' cannot take {', '.join(unknown)}. "
                f"@tool{'.effect' if effect else ''} takes {', '.join(sorted(known))}."
            )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type) -> "Tool[..., R_co]":
        """Binds a method, and those of its hooks that are methods too."""
        if instance is None or not _is_method(self.function):
            return self
        options = {
            name: MethodType(cast(Any, value), instance) if _is_method(value) else value
            for name, value in self.options.items()
        }
        bound = copy.copy(self)
        bound.options = cast(EffectOptions, options)
        bound.function = MethodType(self.function, instance)
        update_wrapper(bound, bound.function, updated=())
        return bound

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


def _is_method(function: object) -> bool:
    """A hook in a class's body need not be one, as `approval=lambda cents: cents > 100` is not."""
    if not inspect.isfunction(function):
        return False
    return next(iter(inspect.signature(function).parameters), None) == "self"


def defining_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function or method that a partial or a callable object stands for."""
    if isinstance(function, partial):
        return defining_function(function.func)
    if inspect.isroutine(function) or inspect.isclass(function) or hasattr(function, "__wrapped__"):
        return function
    return type(function).__call__


class _Decorator:
    def __init__(self, options: EffectOptions, effect: bool) -> None:
        self._options, self._effect = options, effect

    def __call__(self, function: Callable[P, R], /) -> Tool[P, R]:
        return Tool(function, self._options, self._effect)


class _ToolMaker:
    """`@tool` marks a function that is safe to repeat, and `@tool.effect` one that is not.

    The model sees the function's name, docstring and parameters. It does not see a parameter
    annotated with `Context`, or with the state's class, which gets a copy of the run's state.
    What the tool changes there is kept only for the fields in `writes`.
    """

    @overload
    def __call__(
        self, function: Callable[P, R], /, **options: Unpack[ToolOptions]
    ) -> Tool[P, R]: ...
    @overload
    def __call__(self, /, **options: Unpack[ToolOptions]) -> _Decorator: ...
    def __call__(self, function: Any = None, /, **options: Any) -> Any:
        decorator = _Decorator(cast(EffectOptions, options), effect=False)
        return decorator(function) if function else decorator

    @overload
    def effect(
        self, function: Callable[P, R], /, **options: Unpack[EffectOptions]
    ) -> Tool[P, R]: ...
    @overload
    def effect(self, /, **options: Unpack[EffectOptions]) -> _Decorator: ...
    def effect(self, function: Any = None, /, **options: Any) -> Any:
        """Marks a tool that changes the world: it is never silently repeated."""
        decorator = _Decorator(cast(EffectOptions, options), effect=True)
        return decorator(function) if function else decorator


tool = _ToolMaker()


@dataclass(frozen=True, eq=False)
class MCPTools:
    """The tools of an MCP server. Each is an effect, unless it is known to be read-only.

    Args:
        name: Names the server's nodes. The model sees its tools as `NAME__TOOL`.
        command: The program and arguments of a server that speaks over stdio.
        env: More environment for that program, which inherits only basics such as PATH.
        url: The address of a server that speaks streamable HTTP.
        headers: Sent with each request to that address, and never recorded.
        only: The tools to offer. By default, all.
        read_only: Tools that are safe to repeat, beside those that the server marks so.
        approval: True to have a person approve each effect, or the tools that need approval.
        timeout: For each call.
        queue: Where calls are made. The tools are listed wherever the model is asked.
    """

    name: str
    _: KW_ONLY
    command: Sequence[str] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    url: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    only: Collection[str] | None = None
    read_only: Collection[str] = ()
    approval: bool | Collection[str] = False
    timeout: Duration | None = None
    queue: Queue | str | None = None

    def __post_init__(self) -> None:
        _check_name(self.name, SERVER_NAME_CHARS)
        if "__" in f"{self.name}_":
            raise InvalidValue(f"MCPTools '{self.name}' needs a name with no '__' or final '_'.")
        if bool(self.command) == bool(self.url):
            raise InvalidValue(f"MCPTools '{self.name}' needs either `command` or `url`.")
        for option in ("command", "only", "read_only", "approval"):
            if isinstance(getattr(self, option), str):
                raise InvalidValue(f"MCPTools '{self.name}': give `{option}` as a list of strings.")


@dataclass(frozen=True)
class RemoteTool:
    """A tool as its MCP server lists it."""

    name: str
    description: str
    parameters: dict[str, Any]
    marked_read_only: bool


def _check_name(name: str, most: int) -> None:
    if len(name) > most or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]*", name):
        raise InvalidValue(
            f"'{name}' cannot name a tool. Give a `name` of at most {most} letters, digits, "
            "underscores and hyphens."
        )
