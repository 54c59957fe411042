from contextlib import AsyncExitStack

import pytest

import perdure


@pytest.fixture
async def serve(client):
    """Starts a worker in this process, for the tests that kill none."""
    async with AsyncExitStack() as stack:

        async def serve(*strategies, **options):
            patient = {"heartbeat_timeout": 20, "sticky_timeout": 10, "graceful_timeout": 0}
            worker = perdure.Worker(client, strategies, **patient | options)
            await stack.enter_async_context(worker)

        yield serve
