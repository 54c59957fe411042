"""Gives the async client's objects their blocking form: classes, iterators and `with` blocks."""

import asyncio
from collections.abc import AsyncIterator, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, TypeVar

from perdure.sync._calls import Call, call
from perdure.sync._loop import loop_thread
from perdure_protocol.errors import PerdureError

T = TypeVar("T")

_END: Any = object()


class Blocking:
    """The base of each derived class. An instance passes its calls on to an async object."""

    _by_async_class: ClassVar[dict[type, type["Blocking"]]] = {}
    _async: Any
    _entered: "Entered"

    def __init_subclass__(cls, of: type | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if of is not None:
            cls._by_async_class[of] = cls

    def __repr__(self) -> str:
        if "__repr__" in vars(type(self._async)):
            return repr(self._async)
        return f"<perdure.sync.{type(self).__name__}>"


def wrapped(value: Any) -> Any:
    """The blocking form of what an async method returned."""
    if type(value) in (list, tuple):
        return type(value)(map(wrapped, value))
    if type(value) is dict:
        return {key: wrapped(item) for key, item in value.items()}
    for base in type(value).__mro__:
        if cls := Blocking._by_async_class.get(base):
            blocking = cls.__new__(cls)
            blocking._async = value
            return blocking
    return value


def unwrapped(value: Any) -> Any:
    return value._async if isinstance(value, Blocking) else value


class Items(Generator[T, None, None]):
    """An async iterator, blocking. One that is dropped is closed by the loop, soon afterwards."""

    def __init__(self, iterator: AsyncIterator[Any], *, wrap: bool = False) -> None:
        self._iterator, self._wrap = iterator, wrap
        self._first: Call[T] | None = None
        self._closed = False

    def send(self, value: None, /) -> T:
        if self._closed:
            raise StopIteration
        if self._first is not None and self._first.inherited:
            raise PerdureError("This iterator began before the process forked. Ask for a new one.")
        step = Call(self._next())
        self._first = self._first or step
        step.start()
        if (item := step.result()) is _END:
            self._closed = True
            raise StopIteration
        return wrapped(item) if self._wrap else item  # type: ignore[no-any-return]

    def throw(self, kind: Any, value: Any = None, traceback: Any = None, /) -> T:
        """`close` comes here too."""
        first, self._first, self._closed = self._first, None, True
        if not (first is None or first.inherited or loop_thread.get().exiting):
            call(self._close())
        raise kind if value is None else value

    async def _next(self) -> Any:
        return await anext(self._iterator, _END)

    async def _close(self) -> None:
        if close := getattr(self._iterator, "aclose", None):
            await close()


class Entered:
    """An open `async with`. One task enters and leaves it, as task groups and timeouts require."""

    def __init__(self, manager: AbstractAsyncContextManager[Any]) -> None:
        self._inside = False
        self._leaving = asyncio.Event()
        self._exception: tuple[Any, ...] = (None, None, None)
        self._call = Call(self._hold(manager))
        self._call.start(until=lambda: self._inside)
        if not self._inside:
            self._call.result()

    def leave(self, *exception: Any) -> None:
        """In a forked child it does nothing, since what was opened is the parent's."""
        if not self._call.inherited:
            self._exception = exception
            self._call.wait(self._leaving.set)
            self._call.result()

    async def _hold(self, manager: AbstractAsyncContextManager[Any]) -> None:
        await manager.__aenter__()
        try:
            self._inside = True
            self._call.wake()
            await self._leaving.wait()
        except BaseException as error:
            await manager.__aexit__(type(error), error, error.__traceback__)
            raise
        await manager.__aexit__(*self._exception)
