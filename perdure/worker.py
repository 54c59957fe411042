"""The worker, for a process that has no Temporal worker of its own."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any, Self, Unpack

from perdure.client.client import Client
from perdure_strategies.graph.builder import Graph
from perdure_worker.service import EMBEDDED_DEFAULTS, Service, WorkerOptions


class Worker:
    """Serves strategies for as long as its `async with` lasts. Nodes run in this process.

    Several versions of one strategy may be given: the older ones serve pinned runs.
    """

    def __init__(
        self,
        client: Client,
        strategies: Sequence[Graph[Any, Any]],
        **options: Unpack[WorkerOptions],
    ) -> None:
        self._client = client
        defaults = EMBEDDED_DEFAULTS if client._embedded else {}
        self._service = Service(strategies, client._connection.blobs, defaults | options)
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        serving = self._service.serving(self._client.temporal, self._service.own_queues)
        await self._stack.enter_async_context(serving)
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await self._stack.__aexit__(*exception)

    async def run(self) -> None:
        """Serves until it is canceled, and then lets running steps finish."""
        async with self:
            await asyncio.Event().wait()
