"""The manual's worked example runs as it is printed."""

from unittest.mock import Mock

from perdure.testing import Harness
from tests.support.manual import python_of


async def test_an_order_is_paid_by_an_early_webhook_that_comes_twice_and_ships_once():
    carrier = Mock(**{"book.return_value": "T-1"})
    page = {"__name__": __name__, "carrier": carrier}
    exec(python_of("docs/applications.md")[0], page)
    payload = {"order_id": "1234", "event_id": "evt_1", "amount": 4250}
    async with Harness() as harness:
        for _ in range(2):
            await page["on_webhook"](harness, payload)
        first = await page["checkout"](harness, "1234", "ada")
        second = await page["checkout"](harness, "1235", "ada")
        final = await first.result()
        assert (await second.wait()).at == ["paid"]
        await first.rollback("paid")
        await second.cancel()
        await harness.advance()
    assert (final.cents, final.tracking) == (4250, "T-1")
    assert [name for name, *_ in carrier.mock_calls] == ["book", "cancel"]
