"""What turns, events, children and others' activities add to spans, metrics and logs."""

import logging

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

import perdure
from perdure import END, START, Context, Strategy, Usage
from tests.application.orders import Order, Paid
from tests.operations.test_runs import roots


async def test_each_token_step_and_try_counts_once_and_no_key_shows(client, recorded, name, caplog):
    caplog.set_level(logging.DEBUG, "perdure")
    child, tries = Strategy(f"{name}-child", Order), []
    order = Strategy(name, Order, exclusive=lambda state: state.customer)

    @child.node
    def think(state: Order, ctx: Context) -> None:
        ctx.spend(Usage(input_tokens=100, cost=0.5))

    @activity.defn(name="Charge")
    async def charge() -> None:
        tries.append(1)
        if len(tries) == 1:
            raise ApplicationError("try later", type="Busy")

    child.chain(START, think, END)
    order.chain(
        START,
        order.receive(Paid, name="paid", key=lambda state: state.order_id)(lambda s, event: None),
        order.activity("charge", "Charge", task_queue=f"{name}-billing", backoff=0),
        order.child("ship", child, input=lambda state: state),
        END,
    )
    billing = Worker(client.temporal, task_queue=f"{name}-billing", activities=[charge])
    async with perdure.Worker(client, [order, child]), billing:
        await client.publish(order, Paid(cents=1), key="secret order")
        run = await client.start(order, Order(order_id="secret order", customer="secret person"))
        await run.result()
        status = await run.status()
    assert status.usage.input_tokens == recorded.total("perdure.tokens") == 100
    assert recorded.total("perdure.cost") == 0.5
    assert recorded.total("perdure.steps", {"perdure.strategy": name}) == status.step
    assert (recorded.total("perdure.retries"), recorded.total("perdure.tries.lost")) == (1, 0)
    for node, count in {"paid": 1, "charge": 2, "ship": 1}.items():
        timed = recorded.points("perdure.try.duration", {"perdure.node": node})
        assert sum(point.count for point in timed) == count, node
    calls = recorded.named("call charge")
    assert [span.attributes.get("error.type") for span in calls] == ["Busy", None]
    assert recorded.named("step ship")[0].attributes["perdure.child.id"] == status.children[0]
    assert {span.attributes.get("perdure.parent.id") for span in roots(recorded)} == {None, run.id}
    assert "secret" not in "".join(span.to_json() for span in recorded.spans) + caplog.text
    assert "telemetry" not in caplog.text
