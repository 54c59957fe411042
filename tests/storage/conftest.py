import uuid

import pytest

import perdure
from tests.storage.support import DictStore


@pytest.fixture
def name():
    """For a strategy or a run. Each test has its own, and so a task queue of its own."""
    return f"s{uuid.uuid4().hex[:8]}"


@pytest.fixture
def store():
    return DictStore()


@pytest.fixture
async def own(temporal, store):
    """A client on a store of the user's own, which a test can break and mend."""
    return await perdure.connect(temporal.address, store=store)


@pytest.fixture
async def bare(temporal):
    """A client with no store."""
    return await perdure.connect(temporal.address)
