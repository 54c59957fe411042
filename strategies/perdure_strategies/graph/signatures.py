"""The types of users' functions and of the builder's options, for type checkers."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar, overload

from perdure_protocol.records import Duration
from perdure_strategies.context import Context
from perdure_strategies.graph.queues import Queue

S = TypeVar("S")
D = TypeVar("D")
M = TypeVar("M")
T = TypeVar("T")
R = TypeVar("R", bound=Awaitable[None] | None)

Hook: TypeAlias = Callable[[S], T | Awaitable[T]] | Callable[[S, Context[D]], T | Awaitable[T]]
"""Hook[argument, result, deps]: sync or async, with an optional second argument `ctx`."""


class TryOptions(TypedDict, total=False):
    retries: int
    """Further attempts after the node's own exceptions. Three by default."""
    timeout: Duration
    """The time limit for one attempt. Ten minutes by default."""
    backoff: Duration
    """The wait before the first retry, which doubles up to a minute. One second by default."""


class WorkOptions(TryOptions, total=False):
    queue: Queue | str
    """Where the work is done. By default, on any worker of the strategy."""


class NodeOptions(WorkOptions, total=False):
    name: str
    outer: bool


class ActivityOptions(TryOptions, total=False):
    heartbeat_timeout: Duration
    """For an activity that sends heartbeats: how long it may be silent."""
    encrypt: bool
    """False sends the arguments in plain text, for a worker that lacks PERDURE_KEYS."""
    not_done: Sequence[str]
    """For an effect: the types of error that mean that it certainly did not happen."""
    idempotent: bool
    undo: Callable[..., object]
    reconcile: Callable[..., bool | Awaitable[bool]]
    settle: Duration


class NodeDecorator(Protocol[S, D]):
    @overload
    def __call__(self, function: Callable[[S], R], /) -> Callable[[S], R]: ...
    @overload
    def __call__(
        self, function: Callable[[S, Context[D]], R], /
    ) -> Callable[[S, Context[D]], R]: ...
    def __call__(self, function: Any, /) -> Any: ...


class ReceiveDecorator(Protocol[S, M, D]):
    @overload
    def __call__(self, function: Callable[[S, M], R], /) -> Callable[[S, M], R]: ...
    @overload
    def __call__(
        self, function: Callable[[S, M, Context[D]], R], /
    ) -> Callable[[S, M, Context[D]], R]: ...
    def __call__(self, function: Any, /) -> Any: ...
