from unittest.mock import Mock

from agents import function_tool

from tests.adapters.openai_agents_sdk.scripts import desk, then_echo
from tests.support.manual import python_of


async def test_the_pages_desk_asks_pays_and_migrates(harness, model):
    payments = Mock(**{"refund.return_value": "re_1"})
    example, migration = python_of("docs/openai-agents.md")
    page = {"__name__": __name__, "orders": {"A1": 4200}, "payments": payments}
    exec(example, page)
    order = {"order_id": "A1"}
    model.script = then_echo(("order_total", order), ("refund", order | {"cents": 4200}))
    run, parked = [await harness.start(page["desk"], {"prompt": "Refund A1."}) for _ in range(2)]
    assert (await run.wait()).approvals and not payments.mock_calls
    await run.approve()
    assert (await run.result()).output == "4200 | re_1"
    payments.refund.assert_called_once_with("A1", 4200, key=(await run.effects())[0].key)

    await parked.wait()
    paid = []

    @function_tool(needs_approval=True)
    def pay_back(order_id: str, cents: int) -> None:
        paid.append(cents)

    page["renamed_agent"] = desk(page["order_total"], pay_back, name="Helpdesk")
    exec(migration, page)
    harness.deploy(page["desk"])
    await parked.approve()
    assert ((await harness.run(parked.id).result())["agent"], paid) == ("Helpdesk", [4200])
