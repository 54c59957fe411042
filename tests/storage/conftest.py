import pytest

import perdure
from tests.storage.dict_store import DictStore
from tests.support.server import serving


@pytest.fixture(scope="package")
def temporal(tmp_path_factory):
    """Not the other tests' server, since erasure reads every run that a server has."""
    yield from serving(tmp_path_factory.mktemp("temporal"))


@pytest.fixture(scope="package")
def encrypted(tmp_path_factory):
    """A server for runs under keys, which a client without those keys could not list."""
    yield from serving(tmp_path_factory.mktemp("sealed"))


@pytest.fixture
def store():
    return DictStore()


@pytest.fixture
async def own(temporal, store):
    """A client on a store of the user's own, which a test can break and mend."""
    return await perdure.connect(temporal.address, store=store)


@pytest.fixture
def holding(encrypted, monkeypatch):
    """Connects to the sealed server with those keys."""

    async def holding(keys, store=None):
        monkeypatch.setenv("PERDURE_KEYS", keys)
        return await perdure.connect(encrypted.address, store=store)

    return holding


@pytest.fixture
async def bare(temporal):
    """A client with no store."""
    return await perdure.connect(temporal.address)
