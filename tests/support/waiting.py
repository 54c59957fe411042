"""Tests wait for conditions, never for a length of time."""

import asyncio
import inspect
import time


async def eventually(check, timeout=30, progress=lambda: None):
    """Calls `check` until it returns something truthy, and returns that.

    The timeout begins anew whenever `progress` returns another value. Either may be async.
    """
    deadline, reached = time.monotonic() + timeout, None
    while not (value := await _call(check)):
        if (now := await _call(progress)) != reached:
            deadline, reached = time.monotonic() + timeout, now
        if time.monotonic() > deadline:
            raise AssertionError(f"{check!r} still gave {value!r} after {timeout} s")
        await asyncio.sleep(0.05)
    return value


async def _call(function):
    value = function()
    return await value if inspect.isawaitable(value) else value


async def is_behind_a_working_run(run):
    status = await run.status()
    return status.status == "working" and "behind run" in (status.reason or "")
