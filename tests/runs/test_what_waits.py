"""Decisions that wait for a worker, and messages that wait for a node, are in the status."""

from typing import Annotated, Literal
from unittest.mock import AsyncMock

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from perdure import END, START, InvalidValue, Strategy
from perdure.api.a2a.tasks import status_of
from perdure_protocol.events import Signaled
from perdure_protocol.schema_checks import check_value
from perdure_workflows.runs import sending
from tests.runs.helpers import Order


@pytest.fixture(params=[1, 2], ids="format{}".format)
def format(request, harness):
    harness._connection.format = harness._server.writes = request.param
    return request.param


class Paid(BaseModel):
    kind: Literal["paid"] = "paid"
    payment: str


class Shipped(BaseModel):
    kind: Literal["shipped"] = "shipped"
    parcel: str


def listener():
    strategy = Strategy("listener", Order)
    for name, message in {"paid": Paid, "shipped": Shipped}.items():
        strategy.receive(message, name=name)(lambda state, message: None)
    strategy.chain(START, strategy.approval("gate", question="Go?"), "paid", "shipped", END)
    return strategy


async def test_a_pending_decision_is_shown_and_a_later_one_is_told_who_is_ahead(
    harness, format, monkeypatch
):
    strategy = Strategy("refund", Order)
    strategy.approval("review", question="Pay?", show=["amount"], editable=["amount"], expires=60)
    strategy.chain(START, "review", END)
    await (run := await harness.start(strategy, Order(amount=5))).wait()
    harness._workers.clear()
    monkeypatch.setattr(sending, "workers", AsyncMock(return_value=[]))  # Or time would be skipped.

    first = await run.approve(by="ada", edit={"amount": 9000}, comment="More")
    later = await run.reject(by="bob", command_id="no")
    assert (first.outcome, first.reason, later.outcome) == ("pending", None, "pending")
    assert 'ada approved, with the edit {"amount":9000}' in later.reason
    assert await run.reject(by="bob", command_id="no") == later

    await harness.advance(120)
    [request] = [each async for each in harness.approvals()]
    assert (await run.status()).approvals == [request] and request.expires_at < harness.now
    assert [(each.by, each.outcome, each.edit, each.comment) for each in request.pending] == [
        ("ada", "approved", {"amount": 9000}, "More"),
        ("bob", "rejected", None, None),
    ]
    told = status_of(await run.status(), None).message.parts[0].text
    assert told.endswith('{"amount":9000}\n- bob rejected')
    harness.deploy(strategy)
    assert (await run.result()).amount == 9000
    assert (await run.reject(by="bob", command_id="no")).decided_by == "ada"


async def test_queued_messages_are_shown_until_they_are_taken(harness, format):
    run = await harness.start(listener(), Order())
    await run.send(Paid(payment="m1"), command_id="small")
    await run.send({"parcel": "p" * 300_000}, command_id="large")
    assert [(each.id, each.message) for each in (await run.wait()).queued] == [
        ("small", {"kind": "paid", "payment": "m1"}),
        ("large", None),
    ]
    events = (await run._reader().view()).fold.events
    types = [event.body.get("type") for event in events if isinstance(event, Signaled)]
    assert types == ["Paid" if format > 1 else None, None]
    await run.approve()
    assert (await run.wait()).queued == []


async def test_a_message_that_fits_no_node_is_refused_even_right_after_the_start(harness, format):
    run = await harness.start(listener(), Order())
    reason = (await run.send({"parcle": "p1"})).reason
    assert "As Paid: 'payment' is a required" in reason and "As Shipped: 'parcel' is a" in reason
    assert (await run.wait()).queued == []


@pytest.mark.parametrize(
    "union", [Paid | Shipped, Annotated[Paid | Shipped, Field(discriminator="kind")]]
)
def test_a_union_is_checked_kind_by_kind(union):
    schema = TypeAdapter(union).json_schema()
    check_value({"kind": "shipped", "parcel": "p1"}, schema, "It")
    with pytest.raises(InvalidValue, match=r"As Paid: .*As Shipped: there is no field 'wieght'"):
        check_value({"parcel": "p1", "wieght": 2}, schema, "It")
