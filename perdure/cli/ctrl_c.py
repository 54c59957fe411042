"""Handles Ctrl-C and other stop signals for long-running commands."""

import os
import signal
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import asyncio


def stop_signal() -> "asyncio.Event":
    """An event that the first SIGTERM or SIGINT sets. The second ends the process."""
    import asyncio

    loop, stopping, asked = asyncio.get_running_loop(), asyncio.Event(), False

    # Not the loop's own handlers, which a node that blocks the loop would hold up.
    def stop(number: int, frame: object) -> None:
        nonlocal asked
        if asked:
            os._exit(128 + number)
        asked = True
        if not loop.is_closed():
            loop.call_soon_threadsafe(stopping.set)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    return stopping


def cancel_on_signals() -> None:
    """Cancels the current task on a signal. Later signals are ignored, so cleanup can finish."""
    import asyncio

    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        task.get_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
