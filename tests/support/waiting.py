"""Tests wait for conditions, never for a length of time."""

import asyncio
import inspect
import time


async def eventually(check, timeout=30):
    """Calls `check`, sync or async, until it returns something truthy, and returns that."""
    deadline = time.monotonic() + timeout
    while True:
        value = check()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if time.monotonic() > deadline:
            raise AssertionError(f"{check!r} still gave {value!r} after {timeout} s")
        await asyncio.sleep(0.05)
