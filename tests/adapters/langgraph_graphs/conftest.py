import pytest

from tests.adapters.langgraph_graphs.support import asked
from tests.adapters.langgraph_graphs.versions import version


@pytest.fixture
def paid():
    return []


@pytest.fixture
def park(harness, paid):
    async def start(*paths, amount=5, **more):
        run = await harness.start(version(1, *paths, paid=paid, **more), {"amount": amount})
        await asked(run)
        return run

    return start


@pytest.fixture
def refusal(harness):
    async def check(strategy):
        [run] = (await harness.check(strategy)).runs
        assert run.verdict == "blocked"
        return run.reason

    return check


@pytest.fixture
def deploy(harness):
    async def checked(strategy):
        [run] = (await harness.check(strategy)).runs
        assert run.verdict == "migrates", run.reason
        harness.deploy(strategy)

    return checked
