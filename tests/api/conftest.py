import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx
import pytest
from sse_starlette.sse import AppStatus

import perdure
from perdure.api import server
from perdure.api.app import create_app
from perdure.api.settings import Settings
from tests.api import shop
from tests.api.callers import TOKENS, bearer
from tests.api.issuer import Issuer
from tests.support.waiting import eventually


@pytest.fixture
async def serve(client, monkeypatch):
    """Starts the API in this process, on a real port. It gives a client with every role."""

    @asynccontextmanager
    async def serving(app):
        ready = asyncio.Event()
        running = server.Server(app, ready.set)
        with server.listen("127.0.0.1", 0) as listener:
            task = asyncio.create_task(running.serve([listener]))
            await ready.wait()
            url = server.url_of(listener)
            async with httpx.AsyncClient(base_url=url, headers=bearer("root"), timeout=90) as http:
                http.app, http.url = app, url
                yield http
            running.should_exit = True
            await task

    async def start(*strategies, client=client, **env):
        app = create_app(client, Settings.from_env(TOKENS | env), strategies)
        return await stack.enter_async_context(serving(app))

    monkeypatch.setattr(AppStatus, "should_exit", False)  # The last test's server set it.
    async with AsyncExitStack() as stack:
        yield start


@dataclass
class Shop:
    client: perdure.Client
    refund: Any
    chat: Any

    async def park(self, id=None, **fields):
        """A refund that has gone as far as it can, and the id of its request."""
        run = await self.client.start(self.refund, {"order_id": "A1", **fields}, id=id)
        status = await run.wait()
        return run, status.approvals[0].id if status.approvals else None


@pytest.fixture
async def world(client, project):
    """Both strategies, served by a worker in this process."""
    made = Shop(client, shop.refunds(project.name), shop.chats(f"{project.name}-chat"))
    async with perdure.Worker(client, [made.refund, made.chat]):
        yield made


@pytest.fixture
async def api(world, serve):
    return await serve(world.refund, world.chat)


@pytest.fixture
def issuer():
    with Issuer() as made:
        yield made


@pytest.fixture
def spawn_api(project):
    """Starts `perdure api` as a process of its own. It gives that, and what it printed."""

    async def spawn_api(*arguments, port=0, env=TOKENS):
        process = project.spawn("api", *arguments, "--port", port, "--json", env=env)
        await eventually(lambda: "Serving" in process.output or not process.alive, timeout=90)
        assert process.alive, process.output
        return process, json.loads(next(x for x in process.output.splitlines() if "Serving" in x))

    return spawn_api
