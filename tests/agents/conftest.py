"""Only the model is faked here: a stand-in serves scripted replies to the real openai client."""

from contextlib import AsyncExitStack

import pytest

import perdure
from perdure.standin import StandIn
from tests.agents.scripts import HELP
from tests.agents.serving import complete, serve

__all__ = ["complete", "serve"]


@pytest.fixture
def standin(monkeypatch):
    """The model's server, for workers in this process. Set its `script`."""
    with StandIn(lambda request: "Hello there.") as standin:
        for name, value in standin.env.items():
            monkeypatch.setenv(name, value)
        yield standin


@pytest.fixture
async def start(client, standin):
    """Starts a worker for a strategy, and a run of it."""
    async with AsyncExitStack() as workers:

        async def start(strategy, input=HELP, **options):
            await workers.enter_async_context(perdure.Worker(client, [strategy]))
            return await client.start(strategy, input, **options)

        yield start
