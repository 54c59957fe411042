"""Holds what the routes share. Its cache is checked at each read, so many can serve at once."""

import asyncio
import copy
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote

from fastapi import Depends, HTTPException, Path, Request

from perdure.api.access import Caller, Credentials
from perdure.api.settings import Settings
from perdure.client.client import Client
from perdure.client.run import Run
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.program import Program
from perdure_workflows.runs.cached_reading import RunCache

T = TypeVar("T")

STREAM_SECONDS = 3_600


@dataclass(frozen=True)
class Backend:
    client: Client
    """A copy of the one given, whose runs are all read through one `RunCache`."""
    settings: Settings
    credentials: Credentials
    programs: Mapping[str, Program]
    """The strategies that the API was started with, by name."""
    _streams: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        client = copy.copy(self.client)
        client._connection = copy.copy(client._connection)
        client._connection.cache = RunCache()
        object.__setattr__(self, "client", client)

    def strategy(self, name: str) -> Graph[Any, Any] | str:
        """The strategy itself if the API has it, so that its own validators check a request."""
        return self.programs[name].graphs[""] if name in self.programs else name

    def url(self, request: Request) -> str:
        return self.settings.url or str(request.base_url).rstrip("/")

    @contextmanager
    def streaming(self, caller: Caller) -> Iterator[float]:
        """Counts a stream against the caller's limit, and yields the seconds that it may last."""
        if self._streams[caller.name] >= self.settings.streams:
            raise HTTPException(
                429, f"{caller.name} has {self.settings.streams} streams open. Close one first."
            )
        self._streams[caller.name] += 1
        try:
            yield min(STREAM_SECONDS, (caller.expires_at or float("inf")) - time.time())
        finally:
            self._streams.subtract([caller.name])
            if not self._streams[caller.name]:
                del self._streams[caller.name]


async def within(events: AsyncIterator[T], seconds: float) -> AsyncIterator[T]:
    """Yields events for `seconds`. No timeout spans a `yield`, where it would hit the consumer."""
    deadline = asyncio.get_running_loop().time() + seconds
    with suppress(TimeoutError, StopAsyncIteration):
        while True:
            async with asyncio.timeout_at(deadline):
                event = await anext(events)
            yield event
            await asyncio.sleep(0)  # A long run's past comes with no wait between its events.


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


Behind = Annotated[Backend, Depends(_backend)]


async def _run(backend: Behind, id: Annotated[str, Path(description="URL-encoded.")]) -> Run[Any]:
    return backend.client.run(unquote(id))  # The gate leaves `%` and `/` encoded.


TheRun = Annotated[Run[Any], Depends(_run)]
