"""Calls users' functions: sync or async, with or without `ctx`."""

import asyncio
import concurrent.futures
import contextvars
import ctypes
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

from perdure_strategies.context import Context, running
from perdure_strategies.graph.checks import accepts
from perdure_strategies.graph.nodes import Function

T = TypeVar("T")


left_running: contextvars.ContextVar[list[threading.Thread]] = contextvars.ContextVar("threads")
"""If set, it collects the threads that were told to stop. One inside C code goes on for a while."""


class Stopped(BaseException):
    """Raised inside a sync function whose attempt has timed out or been canceled."""


async def call(function: Function, *arguments: Any, ctx: Context[Any]) -> Any:
    if takes_ctx(function, len(arguments)):
        arguments = (*arguments, ctx)
    token = running.set(ctx)
    try:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments)
        result = await in_thread(lambda: function(*arguments))
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) is None or task.cancelling():
            raise
        # Nobody canceled this attempt, so the error is the function's own.
        raise RuntimeError(
            "raised CancelledError: something that it awaited was canceled"
        ) from error
    finally:
        with suppress(ValueError):  # A coroutine that is collected is closed in another context.
            running.reset(token)


def takes_ctx(function: Function, count: int) -> bool:
    try:
        return _inspect(function, count)
    except TypeError:  # A callable object that cannot be hashed.
        return _inspect.__wrapped__(function, count)


@lru_cache(maxsize=4096)
def _inspect(function: Function, count: int) -> bool:
    """Whether to pass `ctx`. An extra parameter with a default gets it only if named `ctx`."""
    if not accepts(function, count):
        return True
    return list(inspect.signature(function).parameters)[count : count + 1] == ["ctx"]


async def in_thread(function: Callable[[], T]) -> T:
    """Runs `function` in a new daemon thread, so that a hang blocks no other call, nor exit.

    If the caller is canceled, the thread is stopped as soon as it is back in Python code.
    """
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    pending = [function]  # The thread lets go of it, and so of a state, before it reports.

    def run() -> None:
        try:
            try:
                future.set_result(pending.pop()())
            except StopIteration as error:  # An asyncio future cannot carry one.
                future.set_exception(RuntimeError(f"raised {error!r}"))
            except SystemExit as error:
                future.set_exception(RuntimeError(f"called sys.exit({error.code!r})"))
        except Stopped:
            pass
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
    thread.start()
    try:
        with suppress(TimeoutError):  # asyncio makes a copy of that, which has no traceback.
            await asyncio.wrap_future(future)
        return future.result()
    except asyncio.CancelledError:
        if not future.done():
            left_running.get([]).append(thread)
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Stopped))
        raise
