"""The official client against the API."""

import uuid
from contextlib import AsyncExitStack

import httpx
import pytest
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.client.errors import A2AClientError
from a2a.types import TaskState
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.struct_pb2 import Value

from perdure_workflows.temporal.ports import free_port
from tests.api import shop
from tests.api.callers import bearer
from tests.support.waiting import eventually


@pytest.fixture
async def connect():
    async def connect(url, name="root", *, streaming=False):
        http = await stack.enter_async_context(httpx.AsyncClient(headers=bearer(name), timeout=90))
        return await create_client(url, ClientConfig(httpx_client=http, streaming=streaming))

    async with AsyncExitStack() as stack:
        yield connect


def message(*contents, **ids):
    parts = [
        types.Part(text=each)
        if isinstance(each, str)
        else types.Part(data=ParseDict(each, Value()))
        for each in contents
    ]
    ids.setdefault("message_id", uuid.uuid4().hex)
    return types.SendMessageRequest(message=types.Message(role="ROLE_USER", parts=parts, **ids))


async def send(agent, *contents, **ids):
    [answer] = [each async for each in agent.send_message(message(*contents, **ids))]
    return answer.task


def data(holder):
    return MessageToDict(holder.parts[-1].data)


@pytest.mark.slow
async def test_a_task_goes_through_an_approval_while_the_api_is_killed(
    project, spawn_api, bank, connect
):
    await project.worker("tests.api.shop:refund")
    first, told = await spawn_api("tests.api.shop:refund", port=(port := free_port()))
    agent = await connect(told["agents"][0], streaming=True)
    opening = message({"order_id": "A1"})
    events = [each async for each in agent.send_message(opening)]
    task = events[0].task
    asked = events[-1].status_update.status if events[1:] else task.status
    assert asked.state == TaskState.TASK_STATE_INPUT_REQUIRED
    [request] = data(asked.message)["approvals"]
    assert request["question"] == "Refund order A1?"

    first.kill()
    await spawn_api("tests.api.shop:refund", port=port)
    assert [each.task.id async for each in agent.send_message(opening)] == [task.id]
    now = await agent.get_task(types.GetTaskRequest(id=task.id))
    assert data(now.status.message)["approvals"] == [request]

    bank.hold("email")
    decision = {"decision": "approve", "request": request["id"], "edit": {"amount_cents": 1_000}}
    events = []
    async for event in agent.send_message(message(decision, task_id=task.id)):
        events.append(event)
        bank.release("email")
    assert events[0].task.status.state == TaskState.TASK_STATE_WORKING
    assert events[-1].status_update.status.state == TaskState.TASK_STATE_COMPLETED
    assert data(events[-2].artifact_update.artifact)["receipt"] == "receipt-0"
    assert [repr(call["cents"]) for call in bank.calls("pay")] == ["1000"]


async def test_only_a_plain_word_from_an_approver_decides(api, world, connect, bank):
    url = f"{api.url}/a2a/{world.refund.name}"
    ada, otto, vera = [await connect(url, name) for name in ("ada", "otto", "vera")]
    task = await send(otto, {"order_id": "A1"})
    assert "Refund order A1?" in task.status.message.parts[0].text
    for agent, ids in ((otto, {"task_id": task.id}), (vera, {"task_id": task.id}), (ada, {})):
        with pytest.raises(A2AClientError, match="403"):
            await send(agent, "approve", **ids)
    with pytest.raises(A2AClientError, match="403"):
        await ada.cancel_task(types.CancelTaskRequest(id=task.id))
    for unclear in ("yes, but halve it", {"decision": "approve", "edits": {"amount_cents": 1}}):
        with pytest.raises(errors.InvalidParamsError):
            await send(ada, unclear, task_id=task.id)
    assert bank.calls() == []

    for _ in range(2):
        done = await send(ada, "Approve", task_id=task.id, message_id="sent twice")
        assert done.status.state == TaskState.TASK_STATE_COMPLETED
    with pytest.raises(errors.UnsupportedOperationError, match="already approved by ada"):
        await send(ada, "reject", task_id=task.id)
    assert bank.names() == ["pay", "email"]


async def test_a_chat_streams_its_words_and_takes_the_next_turn(api, world, connect, bank):
    url = f"{api.url}/a2a/{world.chat.name}"
    task = await send(await connect(url), "one")
    assert task.status.message.parts[0].text == "You said: one"
    bank.hold("think")
    agent, chunks = await connect(url, streaming=True), []
    async for event in agent.send_message(message("no", task_id=task.id)):
        if event.HasField("artifact_update"):
            update = event.artifact_update
            chunks.append((update.artifact.parts[0].text, update.append))
            bank.release("think")
    assert chunks == [("You said: ", False), ("no", True)]
    assert event.status_update.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
    recent = await agent.get_task(types.GetTaskRequest(id=task.id, history_length=2))
    assert [turn.parts[0].text for turn in recent.history] == ["no", "You said: no"]


async def test_tasks_are_listed_by_context_followed_and_canceled(api, world, connect):
    url = f"{api.url}/a2a/{world.refund.name}"
    agent, context = await connect(url), uuid.uuid4().hex
    ours = [await send(agent, order, context_id=context) for order in ("A1", "A2")]
    other = await send(agent, '{"order_id": "B1"}')
    assert [task.context_id for task in (*ours, other)] == [context, context, other.id]
    assert "order A2" in ours[1].status.message.parts[0].text

    async def listed(**filters):
        request, ids = types.ListTasksRequest(page_size=1, **filters), []
        while True:
            page = await agent.list_tasks(request)
            ids, request.page_token = ids + [task.id for task in page.tasks], page.next_page_token
            if not page.next_page_token:
                return ids

    async def all_listed():
        return len(await listed(status=TaskState.TASK_STATE_INPUT_REQUIRED)) == 3

    await eventually(all_listed)
    assert await listed(context_id=context) == [ours[1].id, ours[0].id]

    watcher = await connect(url, "vera", streaming=True)
    async for event in watcher.subscribe(types.SubscribeToTaskRequest(id=other.id)):
        if event.HasField("task"):
            await agent.cancel_task(types.CancelTaskRequest(id=other.id))
    assert event.status_update.status.state == TaskState.TASK_STATE_CANCELED
    with pytest.raises(errors.TaskNotCancelableError):
        await agent.cancel_task(types.CancelTaskRequest(id=other.id))
    for id in ("missing", (await world.client.start(world.chat, {})).id):
        with pytest.raises(errors.TaskNotFoundError):
            await agent.get_task(types.GetTaskRequest(id=id))


async def test_only_the_extended_card_tells_of_the_strategys_data(serve, connect):
    api = await serve(shop.refund)
    async with httpx.AsyncClient() as http:
        plain = await http.get(f"{api.url}/.well-known/agent-card.json")
    assert plain.json()["name"] == shop.refund.name and "order_id" not in plain.text
    agent = await connect(api.url)
    extended = await agent.get_extended_agent_card(types.GetExtendedAgentCardRequest())
    assert "order_id" in extended.skills[0].description
    with pytest.raises(errors.InvalidParamsError, match="order_id"):
        await send(agent, {"amount_cents": 5})
