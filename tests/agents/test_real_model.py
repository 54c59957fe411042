"""The tests with a real model: the one named in MODEL, on each of the APIs in MODEL_APIS.

Each API is asked where its own variables say, such as OPENAI_BASE_URL and OPENAI_API_KEY.
MODEL_OPTIONS holds more arguments of `Model`, as JSON.
"""

import json
import os

import pytest
from pydantic import BaseModel

from perdure import Message, Model
from perdure_strategies.agents.replies import Form, instructed
from tests.support.waiting import eventually

APP = '''
    import json, os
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

    model, stream = Model(**json.loads(os.environ["OPTIONS"])), bool(os.environ["STREAM"])
    strategy = agent(os.environ["STRATEGY"], weather, refund, model=model, stream=stream)
'''

pytestmark = [pytest.mark.model, pytest.mark.timeout(900)]


@pytest.fixture(params=os.environ.get("MODEL_APIS", "").split() or [None])
def options(request):
    assert "MODEL" in os.environ, "Set MODEL, and OPENAI_BASE_URL or OPENAI_API_KEY."
    more = json.loads(os.environ.get("MODEL_OPTIONS", "{}"))
    return {"name": os.environ["MODEL"], "api": request.param, **more}


@pytest.mark.parametrize("stream", ["", "streamed"], ids=["whole", "streamed"])
async def test_a_real_model_refunds_once_across_an_approval_and_a_kill(
    client, project, bank, options, stream
):
    env = {"OPTIONS": json.dumps(options), "STREAM": stream}
    first = await project.worker(project.write("app.py", APP), env=env)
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
    await project.worker("app.py", env=env)
    status = await run.wait()

    messages = (await run.state())["messages"]
    print(*messages, status.usage, sep="\n")
    assert status.status == "completed", status.reason
    assert [call["order"] for call in bank.done("refund")] == ["A1"]
    assert messages[-1]["content"]
    assert status.usage.tokens > 0


class Capital(BaseModel):
    city: str


async def test_a_real_model_gives_a_typed_answer(complete, options):
    form = Form("capital", Capital)
    messages = [*instructed(form.instructions), Message.user("What is the capital of France?")]
    reply = await complete(Model(**options), messages, (), form.schema)
    print(reply.message.text)
    assert form.read(reply) == Capital(city="Paris")
