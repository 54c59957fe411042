"""A real Temporal server for the tests."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure_workflows.temporal.embedded import EmbeddedServer


def serving(folder):
    """For a fixture to yield from: the `ServerInfo` of an embedded server in that folder."""
    server = EmbeddedServer(folder)
    try:
        # In a thread, so that the event loop that pytest-asyncio has set for this one is left be.
        with ThreadPoolExecutor(1) as thread:
            info = thread.submit(asyncio.run, server.ensure()).result()
        yield info
    finally:
        server.stop()


@pytest.fixture(scope="session")
def temporal(tmp_path_factory):
    """One for each pytest process."""
    yield from serving(tmp_path_factory.mktemp("temporal"))
