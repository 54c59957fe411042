import itertools
import textwrap

import pytest

from perdure.testing import Harness
from tests.support.waiting import eventually
from tests.versions.building import World

HEADER = "from tests.versions.refunds import *\n"


@pytest.fixture
def source(project):
    """Writes a file of the user's, which has all of `refunds` at hand."""
    numbers = itertools.count(1)
    return lambda text: project.write(f"deploy{next(numbers)}.py", HEADER + textwrap.dedent(text))


@pytest.fixture
def listed(client, project):
    """Waits until Temporal's list, which lags, has that many open runs."""

    async def listed(count):
        async def complete():
            runs = client.runs(strategy=project.name, only_open=True)
            return len([each async for each in runs]) == count

        await eventually(complete)

    return listed


@pytest.fixture
async def harness():
    """The real machine, executor and client, on a server in memory."""
    async with Harness() as made:
        yield made


@pytest.fixture
def world():
    return World()
