"""Events, children and turns over HTTP and A2A."""

import asyncio

import pytest
from pydantic import BaseModel

import perdure
from perdure import END, START, Strategy
from tests.api.callers import bearer
from tests.application.orders import Order, awaiting_payment
from tests.application.reports import priority_of
from tests.support import bank as teller
from tests.support.waiting import eventually, is_behind_a_working_run


class Parcel(BaseModel):
    asks: bool = False


def family(name):
    shipping, order = Strategy(f"{name}-shipping", Parcel), Strategy(name, Order)
    pack = shipping.node(name="pack")(lambda state: teller.call("pack") and None)
    shipping.chain(START, pack, shipping.approval("weigh", question="?", show=[]), END)
    order.chain(START, order.child("ship", shipping, input=lambda state: Parcel()), END)
    return order, shipping


async def a2a(api, name, method, **params):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return (await api.post(f"/a2a/{name}", json=body, headers={"A2A-Version": "1.0"})).json()[
        "result"
    ]


async def test_a_webhook_publishes_once_and_a_viewer_lists(serve, client, project):
    order = awaiting_payment(project.name)
    api = await serve(order)
    event = {"strategy": order.name, "key": 1234, "message": {"cents": 5}}

    async def publish(headers=None, **more):
        return await api.post(
            "/api/events", json=event | more, headers=bearer("hook") | (headers or {})
        )

    async def search(**body):
        body = {"strategy": order.name, **body}
        return (await api.post("/api/events/search", json=body, headers=bearer("vera"))).json()

    assert [(await publish(id="e1")).status_code for _ in range(2)] == [201, 200]
    retried = [await publish({"Idempotency-Key": "k"}, key="other") for _ in range(2)]
    assert [each.json()["duplicate"] for each in retried] == [False, True]
    for bad in [{"message": {}}, {"key": ""}, {"key": True}, {"keep": 0}, {"strategy": "none"}]:
        assert (await publish(**bad)).status_code == 422, bad

    async def more_than_one():
        return not (await search(limit=1))["complete"]

    await eventually(more_than_one)
    [found] = (await search(key="1234"))["items"]
    assert (found["id"], found["by"], found["message"]) == ("e1", "hook", {"cents": 5})
    async with perdure.Worker(client, [order]):
        run = await client.start(order, {"order_id": "1234"})
        assert (await run.result()).seen == ["paid 5"]


async def test_a_start_takes_a_message_and_a_priority(serve, client, project):
    api = await serve(awaiting_payment(project.name))
    body = {"strategy": project.name, "input": {"order_id": "1"}, "send": {"cents": 5}}
    body |= {"priority": 1, "fairness_key": "acme"}
    for _ in range(2):
        status = (await api.post("/api/runs", json=body, headers={"Idempotency-Key": "k"})).json()
    assert [(each["message"], each["by"]) for each in status["queued"]] == [({"cents": 5}, "root")]
    assert await priority_of(client, status["id"]) == (1, "acme")
    for bad in [{"send": {"cents": "many"}}, {"priority": 6}, {"fairness_key": "k" * 65}]:
        assert (await api.post("/api/runs", json=body | bad)).status_code == 422, bad


async def test_each_reader_gives_a_parent_the_status_of_its_child(serve, client, project, bank):
    order, shipping = family(project.name)
    api = await serve(order)
    bank.hold("pack")
    async with perdure.Worker(client, [order, shipping]):
        run = await client.start(order, {"order_id": "1"})
        await eventually(bank.names, timeout=60)

        async def seen():
            return (await api.get(f"/api/runs/{run.id}/overview")).json()

        async def says(words):
            return words in ((await seen())["status"]["reason"] or "")

        async def streamed_rest():
            async for event in run.stream():
                if event.type == "status" and event.status.status != "working":
                    return event.status
            return None

        resting = asyncio.create_task(streamed_rest())
        await eventually(lambda: says("which is working"))
        task = await a2a(api, order.name, "GetTask", id=run.id)
        assert task["status"]["state"] == "TASK_STATE_WORKING"
        listed = await a2a(api, order.name, "ListTasks", status="TASK_STATE_WORKING")
        assert [each["id"] for each in listed["tasks"]] == [run.id]
        bank.release("pack")
        assert "which is waiting" in (await resting).reason
        await eventually(lambda: says("which is waiting"))
        [effect] = (await seen())["effects"]
        await client.run(effect["child"]).approve()
        await run.result()
        assert [node["visits"] for node in (await seen())["graph"]["nodes"]] == [1]


@pytest.mark.slow
async def test_a_task_that_waits_its_turn_needs_no_input(serve, client, project, bank):
    desk = Strategy(project.name, Order, exclusive=lambda state: state.customer)
    desk.chain(START, desk.node(name="work")(lambda state: teller.call("work") and None), END)
    api = await serve(desk)
    bank.hold("work")
    async with perdure.Worker(client, [desk]):
        await client.start(desk, {"order_id": "1"})
        await eventually(bank.names, timeout=60)
        message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"data": {"order_id": "2"}}]}
        at_once = {"returnImmediately": True}
        sent = await a2a(api, desk.name, "SendMessage", message=message, configuration=at_once)
        await eventually(lambda: is_behind_a_working_run(client.run(sent["task"]["id"])))
        task = await a2a(api, desk.name, "GetTask", id=sent["task"]["id"])
        assert task["status"]["state"] == "TASK_STATE_WORKING"
        blocking = asyncio.create_task(a2a(api, desk.name, "SendMessage", message=message))
        bank.release("work")
        assert (await blocking)["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
