"""Lists and `check` see every run: unindexed, mistyped, untaken or on the move."""

import uuid
from contextlib import suppress
from unittest.mock import AsyncMock

import pytest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.service import RPCError, RPCStatusCode

import perdure
from perdure import END, START, Strategy, Unavailable
from perdure.api import pages
from perdure_workflows.runs.listing import Filter
from perdure_workflows.temporal import search_attributes, visibility
from perdure_workflows.temporal.search_attributes import (
    ensure_search_attributes,
    has_search_attributes,
)
from tests.runs.helpers import Order, note
from tests.support.waiting import eventually
from tests.temporal.support import left_waiting, lists, replays, reviewed


def failing(status, message="no"):
    return AsyncMock(side_effect=RPCError(message, status, b""))


@pytest.fixture
async def unindexed(client, temporal):
    """A client of a new namespace, which has no search attributes."""
    request = RegisterNamespaceRequest(namespace=f"test-{uuid.uuid4().hex}")
    request.workflow_execution_retention_period.FromSeconds(86_400)
    await client.temporal.workflow_service.register_namespace(request)

    async def connected():
        with suppress(Unavailable):
            return await perdure.connect(temporal.address, namespace=request.namespace)

    return await eventually(connected)


async def indexed_as(client, run, status):
    query = f"WorkflowId = '{run.id}' AND PerdureStatus = '{status}' AND {visibility.RUNNING}"
    await eventually(lambda: visibility.count(client.temporal, query))


async def test_a_run_from_before_the_attributes_is_found_and_then_indexed(
    unindexed, serve, name, monkeypatch
):
    client, strategy = unindexed, reviewed(name)
    monkeypatch.setattr(search_attributes, "_LOOKS_EVERY_SECONDS", 0.05)
    with monkeypatch.context() as patch:
        denied = failing(RPCStatusCode.PERMISSION_DENIED)
        patch.setattr(client.temporal.operator_service, "add_search_attributes", denied)
        await serve(client, strategy, segment_events=5)
        run = await client.start(strategy, Order())
        await run.wait()
    await eventually(lambda: has_search_attributes(client.temporal))
    await lists(client, {run.id: "waiting"}, status="waiting")
    inbox = await pages.runs(client.temporal, Filter(asking=True, version=1), 10, None)
    assert [each.id for each in inbox.items] == [run.id]

    async def indexed_by_next_work():
        await run.pause()
        return await visibility.count(client.temporal, "PerdureStatus = 'paused'")

    await eventually(indexed_by_next_work)
    await replays(client, strategy, run)
    for _ in range(3):  # The run continues as new on the way.
        await run.resume()
        await run.pause()
    await run.resume()
    await indexed_as(client, run, "waiting")
    await replays(client, strategy, run)


@pytest.mark.parametrize("call", ["count_workflow_executions", "list_search_attributes"])
async def test_a_rate_limit_says_nothing_about_the_attributes(client, monkeypatch, call):
    temporal = client.temporal
    service = temporal.workflow_service if "workflow" in call else temporal.operator_service
    monkeypatch.setattr(service, call, failing(RPCStatusCode.RESOURCE_EXHAUSTED, "rate limit"))
    for ask in (has_search_attributes, ensure_search_attributes):
        with pytest.raises(Unavailable, match="rate limit"):
            await ask(temporal)


async def test_a_run_with_a_mistyped_type_is_a_run_of_its_queue(client, serve, name):
    strategy = reviewed(name)
    await client.temporal.start_workflow("mistyped", {}, id=name, task_queue=name)

    async def findings():
        return (await client.check(strategy)).findings

    [finding] = await eventually(findings)
    assert (finding.kind, finding.runs) == ("not_checked", 1) and "'mistyped'" in finding.reason

    await serve(client, strategy)
    await lists(client, {name: "waiting"}, strategy=name)
    assert (await client.run(name).status()).strategy == name
    without_review = Strategy(name, Order, version=2)
    without_review.chain(START, note(without_review, "first"), END)
    report = await client.check(without_review)
    assert [(each.id, each.verdict) for each in report.runs] == [(name, "blocked")]


async def test_a_run_that_has_no_summary_yet_is_checked(client, name):
    await client.temporal.start_workflow(name, {}, id=name, task_queue=name)
    await lists(client, {name: "working"}, strategy=name)
    assert [each.id for each in (await client.check(reviewed(name))).runs] == [name]


@pytest.mark.slow
async def test_a_run_that_continues_as_new_during_the_listing_is_checked(
    client, serve, name, monkeypatch
):
    await serve(client, strategy := reviewed(name), segment_events=5)
    run = await client.start(strategy, Order())
    await run.wait()
    for _ in range(3):
        await run.pause()
        await run.resume()
    continued = f"WorkflowId = '{run.id}' AND ExecutionStatus = 'ContinuedAsNew'"
    await eventually(lambda: visibility.count(client.temporal, continued))
    page = visibility.page

    async def without_open_executions(temporal, query, size, token):
        return await page(temporal, f"{query} AND ExecutionStatus != 'Running'", size, token)

    monkeypatch.setattr(visibility, "page", without_open_executions)
    assert [each.id for each in (await client.check(strategy)).runs] == [run.id]


async def test_check_fails_when_temporal_cannot_list_or_describe(client, name, monkeypatch):
    run = await left_waiting(client, strategy := reviewed(name))
    await lists(client, {run.id: "waiting"}, strategy=name)
    service = client.temporal.workflow_service
    with monkeypatch.context() as patch:
        patch.setattr(service, "list_workflow_executions", failing(RPCStatusCode.NOT_FOUND))
        with pytest.raises(Unavailable):
            await client.check(strategy)
    with pytest.raises(RPCError) as raised:
        config = client.temporal.config() | {"namespace": "gone"}
        await type(client.temporal)(**config).get_workflow_handle(run.id).describe()
    monkeypatch.setattr(service, "describe_workflow_execution", AsyncMock(side_effect=raised.value))
    assert [each.verdict for each in (await client.check(strategy)).runs] == ["blocked"]


@pytest.mark.slow
async def test_a_server_that_knows_no_pause_still_lists(client, name, monkeypatch):
    run = await client.start(reviewed(name), Order())
    service = client.temporal.workflow_service
    answer = service.list_workflow_executions

    async def as_an_old_server(request, **options):
        request.query = request.query.replace("Paused", "Unknown")
        return await answer(request, **options)

    monkeypatch.setattr(service, "list_workflow_executions", as_an_old_server)
    await lists(client, {run.id: "working"}, strategy=name, only_open=True)
