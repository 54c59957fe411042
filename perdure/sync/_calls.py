"""Runs a coroutine on the loop's thread, while the caller's thread waits for it."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from perdure.sync._loop import loop_thread
from perdure_protocol.errors import PerdureError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object] | None)

# A waiting thread hears of some interruptions, such as a notebook's, only when it runs again.
_WAKES_EVERY_S = 0.1

_inbox: ContextVar[SimpleQueue[Callable[[], object]]] = ContextVar("perdure.sync.inbox")
_tasks: set[asyncio.Task[Any]] = set()  # A loop refers to its tasks only weakly.


class Call(Generic[T]):
    """A coroutine that runs as a task, with the context variables of the thread that starts it."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine
        self._thread = loop_thread.get()
        self._task: asyncio.Task[T] | None = None
        self._ended = False
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()

    @property
    def inherited(self) -> bool:
        """Whether it belongs to the process that this one was forked from."""
        return self._thread is not loop_thread.get()

    def start(self, until: Callable[[], object] = lambda: False) -> None:
        """Starts it, and waits as `wait` does."""
        try:
            self._thread.require_usable()
        except BaseException:
            self._coroutine.close()
            raise
        self.wait(self._begin, until)

    def wait(
        self, first: Callable[[], object], until: Callable[[], object] = lambda: False
    ) -> None:
        """Has the loop call `first`. Then runs relayed callbacks until the task ends or `until()`.

        If anything interrupts the wait, such as Ctrl-C, the task is canceled and waited for.
        """
        try:
            self._thread.soon(first)
            while not (until() or (self._ended and self._inbox.empty())):
                self._next()()
        except BaseException:
            if not (self.inherited or self._thread.exiting):
                self._thread.soon(self._cancel)
                while not self._ended:
                    self._next()
            raise

    def wake(self) -> None:
        """Has the waiting thread look at its `until` again."""
        self._inbox.put(lambda: None)

    def result(self) -> T:
        assert self._task is not None
        if self._task.cancelled():
            self._thread.require_running()
        try:
            return self._task.result()
        except Exception as error:
            if type(error).__name__ == "SynchronousOnlyOperation":
                error.add_note(
                    "Perdure runs a state's validators on an event loop, here and in workers. "
                    "Make the query in a plain `def` node, or before you call the client."
                )
            raise

    def _next(self) -> Callable[[], object]:
        if self.inherited:
            raise PerdureError("This call began before the process forked. Make it again.")
        try:
            return self._inbox.get(timeout=_WAKES_EVERY_S)
        except Empty:
            pass
        self._thread.require_running()
        return lambda: None

    # The rest runs on the loop.

    def _begin(self) -> None:
        _inbox.set(self._inbox)
        self._task = asyncio.create_task(self._coroutine)
        _tasks.add(self._task)
        self._task.add_done_callback(self._end)

    def _cancel(self) -> None:
        if self._task is None:
            self._coroutine.close()
            self._mark_ended()
        else:
            self._task.cancel()

    def _end(self, task: asyncio.Task[T]) -> None:
        _tasks.discard(task)
        if not task.cancelled():
            task.exception()  # An interrupted caller never asks for it, and asyncio would log it.
        self._mark_ended()

    def _mark_ended(self) -> None:
        self._ended = True
        self.wake()


def call(coroutine: Coroutine[Any, Any, T]) -> T:
    (running := Call(coroutine)).start()
    return running.result()


def relayed(callback: F) -> F:
    """Makes a callback run in the thread that waits, where it may block or use the client.

    The call does not wait for it, and gets no value from it. If it raises, the call is canceled.
    """

    def relay(*arguments: Any, **keywords: Any) -> None:
        assert callback is not None
        _inbox.get().put(partial(callback, *arguments, **keywords))

    return callback if callback is None else relay  # type: ignore[return-value]
