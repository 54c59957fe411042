"""The thread whose event loop does the work of every blocking call in a process."""

import asyncio
import atexit
import contextvars
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

# This registers the exit handlers that end Temporal's runtime, which must run after ours.
import perdure_workflows.temporal.fresh_runtime  # noqa: F401
from perdure_protocol.errors import PerdureError, Unavailable
from perdure_store.forks import PerProcess, never_free, on_fork
from perdure_store.threads import Threads

_EXIT_WAIT_S = 5
_FORK_WAIT_S = 10


class LoopThread:
    """It starts on first use, and ends when the interpreter does."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._serve, name="perdure-sync", daemon=True)
        self._starting = threading.Lock()
        self._paused: dict[int, threading.Event] = {}
        self.exiting = False

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def require_usable(self) -> None:
        """Raises where a blocking call would never return."""
        if self.is_current:
            raise PerdureError(
                "A blocking call of perdure.sync was made on the event loop that would have to "
                "answer it, as from a validator, or from an `async def` node of a sync.Worker or "
                "sync.Harness. Move it out of the validator, or make the node a plain `def`."
            )
        if library := _green_threads():
            raise Unavailable(
                f"perdure.sync needs real threads, and {library} has patched them away. Use "
                "gunicorn's sync or gthread workers, or Celery's prefork or threads pool."
            )
        self.require_running()

    def require_running(self) -> None:
        if not self.exiting:
            return
        if threading.current_thread() is not threading.main_thread():
            raise SystemExit  # Only daemon threads are left, and this ends one in silence.
        raise Unavailable(
            "perdure.sync has shut down, since Python is exiting. "
            "Register your exit handler after importing it."
        )

    def soon(self, callback: Callable[[], object]) -> None:
        """Has the loop call `callback`, with the caller's context variables."""
        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._loop.set_default_executor(Threads(thread_name_prefix="perdure-sync"))
                contextvars.Context().run(self._thread.start)
        self._loop.call_soon_threadsafe(callback)

    def _serve(self) -> None:
        assert self._loop is not None
        while True:
            # Asyncio lets these two out of a task. The task keeps the error for its caller.
            with suppress(SystemExit, KeyboardInterrupt):
                return self._loop.run_forever()

    def pause(self) -> None:
        """Holds the loop between two callbacks, so that a child inherits no lock that it held.

        It takes some that no code of ours could reset, such as those of a lazy import.
        """
        if self._loop is None or self.is_current or not self._thread.is_alive():
            return
        paused, resumed = threading.Event(), threading.Event()
        self._paused[threading.get_ident()] = resumed

        def hold() -> None:
            paused.set()
            resumed.wait()

        self._loop.call_soon_threadsafe(hold)
        paused.wait(_FORK_WAIT_S)

    def resume(self) -> None:
        if resumed := self._paused.pop(threading.get_ident(), None):
            resumed.set()

    def stop(self) -> None:
        """Cancels what is left. A thread that Python ends inside the SDK may crash the process."""
        self.exiting = True
        if self._loop is not None and self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(_cancel_all_and_stop(), self._loop)
            self._thread.join(_EXIT_WAIT_S + 1)


async def _cancel_all_and_stop() -> None:
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_EXIT_WAIT_S):
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            if others:
                await asyncio.wait(others)
            await loop.shutdown_asyncgens()
    finally:
        loop.stop()


def _green_threads() -> str | None:
    """Asked at each call, since gunicorn patches a worker after it has preloaded the app."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent is not None and gevent.is_module_patched("threading"):
        return "gevent"
    if eventlet is not None and eventlet.is_monkey_patched("thread"):
        return "eventlet"
    return None


loop_thread = PerProcess(LoopThread)
atexit.register(lambda: loop_thread.get().stop())
on_fork(
    before=lambda: loop_thread.get().pause(),
    after_in_parent=lambda: loop_thread.get().resume(),
    # Closing the parent's loop here would take its sockets out of the selector that they share.
    after_in_child=lambda: never_free(loop_thread),
)
