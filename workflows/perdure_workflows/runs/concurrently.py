"""Works on many runs, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

_AT_ONCE = 16


async def for_each(
    ids: Iterable[str], work: Callable[[str], Awaitable[T | None]], *, at_once: int = _AT_ONCE
) -> list[T]:
    """Runs `work` on each id. Returns non-None results in id order; the first error stops all."""
    results: dict[int, T] = {}
    pending = enumerate(ids)

    async def drain() -> None:
        for index, run_id in pending:
            if (result := await work(run_id)) is not None:
                results[index] = result

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(at_once):
                group.create_task(drain())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[index] for index in sorted(results)]
