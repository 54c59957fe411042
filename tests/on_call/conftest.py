import pytest

from perdure.testing import Harness


@pytest.fixture
async def harness():
    async with Harness() as made:
        yield made
