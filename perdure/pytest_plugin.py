"""The `harness` fixture. Every pytest session loads this, so its imports wait until it is used."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

try:
    from pytest_asyncio import fixture
except ImportError:  # Then anyio's plugin can run it.
    from pytest import fixture  # type: ignore[no-redef]

if TYPE_CHECKING:
    from perdure.testing import Harness


@fixture
async def harness() -> AsyncIterator["Harness"]:
    """A `perdure.testing.Harness`, closed when the test ends."""
    from perdure.testing import Harness

    async with Harness() as opened:
        yield opened
