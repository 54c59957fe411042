"""The one test with a real model: the one named in MODEL, at OPENAI_BASE_URL."""

import os

import pytest

from tests.support.waiting import eventually

APP = '''
    import os
    from perdure import Context, Model, tool
    from tests.agents.scripts import agent
    from tests.support import bank

    @tool
    def weather(city: str) -> str:
        """Gets the weather in a city."""
        return "Sunny."

    @tool.effect(approval=True, idempotent=True)
    def refund(order_id: str, ctx: Context) -> str:
        """Refunds an order."""
        bank.call("refund", key=ctx.key, order=order_id)
        return f"Order {order_id} was refunded."

    strategy = agent(os.environ["STRATEGY"], weather, refund, model=os.environ["MODEL"])
'''


@pytest.mark.model
@pytest.mark.timeout(900)
async def test_a_real_model_refunds_once_across_an_approval_and_a_kill(client, project, bank):
    assert "MODEL" in os.environ, "Set MODEL, and OPENAI_BASE_URL or OPENAI_API_KEY."
    first = await project.worker(project.write("app.py", APP))
    question = {"role": "user", "content": "Please refund order A1."}
    run = await client.start(project.name, {"messages": [question]})
    status = await run.wait()
    assert [request.shown for request in status.approvals] == [{"order_id": "A1"}], (
        status.reason or await run.state()
    )

    bank.hold("refund")
    await run.approve(by="tester")
    await eventually(lambda: bank.calls("refund"))
    first.kill()
    bank.release("refund")
    await project.worker("app.py")
    status = await run.wait()

    messages = (await run.state())["messages"]
    print(*messages, status.usage, sep="\n")
    assert status.status == "completed", status.reason
    assert [call["order"] for call in bank.done("refund")] == ["A1"]
    assert messages[-1]["content"]
    assert status.usage.tokens > 0
