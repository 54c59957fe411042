import pytest

from perdure.testing import Harness
from tests.support.server import serving


@pytest.fixture
async def harness():
    async with Harness() as harness:
        yield harness


@pytest.fixture
def temporal(temporal, request, tmp_path_factory):
    """Runs under keys stay off the shared server, where a client without them could not list."""
    if request.node.get_closest_marker("own_server"):
        yield from serving(tmp_path_factory.mktemp("temporal"))
    else:
        yield temporal
