from contextlib import AsyncExitStack

import pytest

import perdure
from perdure_workflows.temporal import embedded
from tests.support.server import serving


@pytest.fixture(scope="package")
def temporal(tmp_path_factory):
    """A server on which workflows can be paused."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(embedded._TUNING, "frontend.WorkflowPauseEnabled", True)
        info = next(server := serving(tmp_path_factory.mktemp("temporal")))
    yield info
    server.close()


@pytest.fixture
async def serve():
    """Starts a worker in this process, until the test ends."""
    async with AsyncExitStack() as stack:

        async def serve(client, strategy, **options):
            patient = {"heartbeat_timeout": 20, "sticky_timeout": 10, "graceful_timeout": 0}
            await stack.enter_async_context(perdure.Worker(client, [strategy], **patient | options))

        yield serve
