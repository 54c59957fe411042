import asyncio
import uuid
from contextlib import suppress
from unittest.mock import AsyncMock

import pytest
from temporalio import workflow
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.common import SearchAttributeKey
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from perdure_protocol.errors import Unavailable
from perdure_workflows.temporal.connection import connect_temporal
from perdure_workflows.temporal.search_attributes import (
    OF_LABELS,
    OF_STATUS,
    ensure_search_attributes,
    has_search_attributes,
    search_attributes_mend,
)
from tests.support.waiting import eventually


@workflow.defn(sandboxed=False)
class Upsert:
    @workflow.run
    async def run(self) -> None:
        workflow.upsert_search_attributes(
            [
                SearchAttributeKey.for_keyword("PerdureStatus").value_set("working"),
                SearchAttributeKey.for_int("PerdureVersion").value_set(1),
                SearchAttributeKey.for_bool("PerdureAsking").value_set(False),
            ]
        )


@pytest.fixture
async def client(temporal):
    """A client of a new namespace, which has no search attributes."""
    request = RegisterNamespaceRequest(namespace=f"test-{uuid.uuid4().hex}")
    request.workflow_execution_retention_period.FromSeconds(86_400)
    default = await connect_temporal(address=temporal.address, keys=None)
    await default.workflow_service.register_namespace(request)

    async def connected():
        with suppress(Unavailable):
            return await connect_temporal(
                address=temporal.address, namespace=request.namespace, keys=None
            )

    return await eventually(connected)


async def register(client, attributes):
    await client.operator_service.add_search_attributes(
        AddSearchAttributesRequest(namespace=client.namespace, search_attributes=attributes)
    )


async def test_workers_that_register_at_once_can_upsert_at_once(client):
    assert not await has_search_attributes(client)
    async with Worker(client, task_queue="queue", workflows=[Upsert]):
        assert all(await asyncio.gather(*(ensure_search_attributes(client) for _ in range(3))))
        run = await client.start_workflow(Upsert.run, id="run", task_queue="queue")
        await run.result()

    events = (await run.fetch_history()).events
    assert not any(event.HasField("workflow_task_failed_event_attributes") for event in events)


async def test_with_no_free_slot_the_answer_is_no(client):
    await register(client, {f"Flag{n}": IndexedValueType.INDEXED_VALUE_TYPE_BOOL for n in range(3)})
    assert not await ensure_search_attributes(client)


async def test_a_name_that_is_taken_with_another_type_does_not_count(client):
    await register(
        client,
        {
            "PerdureStatus": IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD,
            "PerdureVersion": IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD,
            "PerdureAsking": IndexedValueType.INDEXED_VALUE_TYPE_BOOL,
        },
    )
    assert not await ensure_search_attributes(client)


async def test_without_an_operators_rights_the_answer_is_no(client, monkeypatch):
    denied = AsyncMock(side_effect=RPCError("denied", RPCStatusCode.PERMISSION_DENIED, b""))
    monkeypatch.setattr(client.operator_service, "list_search_attributes", denied)
    assert not await ensure_search_attributes(client)


def test_the_mend_is_a_command_for_the_namespace():
    mend = search_attributes_mend("billing", OF_STATUS, OF_LABELS)
    assert "--namespace billing --name PerdureStatus --type Keyword " in mend
    assert "--name PerdureLabels --type KeywordList`" in mend
