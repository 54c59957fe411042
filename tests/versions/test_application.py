"""What `check` and `diff` say of children, turns and events."""

from pydantic import BaseModel

from perdure import END, START, Queue, Strategy
from perdure_protocol import manifest_file
from perdure_strategies.graph.compiler import compile_strategy
from tests.application.orders import Order, Paid, Shipped
from tests.versions.test_offline import compared, filed, findings


class PaidInFull(BaseModel):
    cents: int
    currency: str = "EUR"


def listening(event=Paid, *, keyed=True, **options):
    order = Strategy("order", Order, **options)
    key = (lambda state: state.order_id) if keyed else None
    order.chain(START, order.receive(event, name="paid", key=key)(lambda s, event: None), END)
    return order


def starting(child, version, *, wait=True):
    order = Strategy("order", Order, version=version)
    order.chain(START, order.child("ship", child, input=lambda state: state, wait=wait), END)
    return order


def test_a_manifest_file_keeps_every_option():
    order = Strategy("order", Order, exclusive=lambda state: state.customer)
    order.chain(
        START,
        order.receive(Paid, name="paid", key=lambda state: state.order_id)(lambda s, event: None),
        order.child("ship", "shipping", input=lambda state: state, wait=False),
        order.node(name="embed", queue=Queue("gpu", per_second=5))(lambda state: None),
        order.activity("charge", "Charge", task_queue="pay", heartbeat_timeout=5, encrypt=False),
        END,
    )
    assert manifest_file.read(filed(order), "old.json") == [compile_strategy(order).manifest]


def test_a_run_that_waits_for_its_child_cannot_move_to_another_child():
    old, new = starting("post", 1), starting("courier", 2)
    assert findings(old, new) == [("position", "blocks", ["ship"])]
    assert compared(old, new)[0].children == {"ship": ("post", "courier")}
    assert findings(old, starting("post", 2)) == []
    assert findings(starting("post", 1, wait=False), new) == []


def test_the_graphs_alone_tell_of_new_turns_and_of_events_that_may_be_stranded():
    stranded = [("state", "warning", [])]
    assert findings(listening(), listening(Shipped)) == stranded
    assert findings(listening(), listening(keyed=False)) == stranded
    assert findings(listening(Paid | Shipped), listening(Paid)) == stranded
    assert findings(listening(), listening(Shipped | Paid)) == []
    assert findings(listening(), listening(PaidInFull)) == []
    assert findings(listening(), listening(exclusive=str)) == [("position", "note", [])]


async def test_a_live_check_tries_the_events_that_wait_and_counts_the_runs(harness):
    old = listening()
    await (await harness.start(old, Order(order_id="1"))).wait()
    await harness.publish(old, Paid(cents=5), key="2", id="e1")
    assert (await harness.check(listening(Shipped | Paid))).findings == []
    report = await harness.check(listening(Shipped, exclusive=lambda state: state.customer))
    turns, events = report.findings
    assert report.ok and (turns.level, turns.runs) == ("note", 1)
    assert events.level == "warning"
    assert "event 'e1': it is of the class Paid, not Shipped" in events.reason
