from unittest.mock import Mock

from tests.adapters.pydantic_ai_agents.scripts import ASK, model, turns
from tests.support.manual import python_of


async def test_the_pages_desk_asks_before_it_refunds_under_the_effects_key(harness, standin):
    payments = Mock(**{"refund.return_value": "re_1"})
    page = {"__name__": __name__, "orders": {"A1": 4200}, "payments": payments, "model": model()}
    exec(python_of("docs/pydantic-ai.md")[0], page)
    standin.script = turns(
        ("order_total", {"order_id": "A1"}),
        lambda request: ("refund", {"order_id": "A1", "cents": int(request.results[0])}),
        lambda request: ("final_result", {"receipt": request.results[0]}),
    )
    run = await harness.start(page["desk"], ASK)
    assert (await run.wait()).approvals and not payments.mock_calls
    await run.approve()
    assert (await run.result()).output == page["Resolution"](receipt="re_1")
    [effect] = await run.effects()
    payments.refund.assert_called_once_with("A1", 4200, key=effect.key)
