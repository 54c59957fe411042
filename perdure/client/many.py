"""Reads many runs concurrently, so that an unreadable run does not hide the rest."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from perdure.client.run import Run
from perdure_protocol.decisions import ApprovalRequest
from perdure_protocol.errors import PerdureError
from perdure_workflows.temporal.requests import RunNotFound

T = TypeVar("T")


async def approvals_of(run: Run[Any]) -> list[ApprovalRequest]:
    return (await run._reader().view()).status().approvals


async def read_each(
    runs: Iterable[Run[Any]], read: Callable[[Run[Any]], Awaitable[T]]
) -> tuple[list[T], dict[str, str]]:
    """Calls `read` on each run. Returns the results, and each unreadable run's error by id."""
    unreadable: dict[str, str] = {}

    async def attempt(run: Run[Any]) -> list[T]:
        try:
            return [await read(run)]
        except RunNotFound:  # Erased since it was listed.
            return []
        except PerdureError as error:
            unreadable[run.id] = str(error)
            return []

    results = await asyncio.gather(*map(attempt, runs))
    return [each for result in results for each in result], unreadable
