"""Runs on a user's own Temporal set-up: their codec, external storage, versioning and archival."""

import asyncio
import uuid
from contextlib import suppress

import pytest
import temporalio.client
from temporalio.api.common.v1 import Payload
from temporalio.api.workflowservice.v1 import SetWorkerDeploymentCurrentVersionRequest
from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.converter import (
    DataConverter,
    ExternalStorage,
    PayloadCodec,
    StorageDriver,
    StorageDriverClaim,
    WithSerializationContext,
)
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker, WorkerDeploymentConfig

import perdure
from perdure import Unavailable
from perdure_workflows.temporal.visibility import workers
from tests.runs.helpers import Order
from tests.storage.support import chain
from tests.support.waiting import eventually
from tests.temporal.support import lists, reviewed


class BoundCodec(PayloadCodec, WithSerializationContext):
    """Decodes a payload only in the very context that encoded it."""

    def __init__(self, context=None):
        self.context = repr(context).encode()

    def with_context(self, context):
        return BoundCodec(context)

    async def encode(self, payloads):
        marks = {"encoding": b"binary/bound", "context": self.context}
        return [Payload(metadata=marks, data=each.SerializeToString()) for each in payloads]

    async def decode(self, payloads):
        if any(each.metadata["context"] != self.context for each in payloads):
            raise ValueError("wrong context")
        return [Payload.FromString(each.data) for each in payloads]


class Shelf(StorageDriver):
    def __init__(self):
        self.payloads = {}

    def name(self):
        return "shelf"

    async def store(self, context, payloads):
        added = {uuid.uuid4().hex: each.SerializeToString() for each in payloads}
        self.payloads |= added
        return [StorageDriverClaim(claim_data={"key": key}) for key in added]

    async def retrieve(self, context, claims):
        return [Payload.FromString(self.payloads[each.claim_data["key"]]) for each in claims]


async def client_with(temporal, *, codec, shelf):
    storage = ExternalStorage(drivers=[Shelf()], payload_size_threshold=1) if shelf else None
    converter = DataConverter(
        payload_codec=BoundCodec() if codec else None, external_storage=storage
    )
    own = await temporalio.client.Client.connect(temporal.address, data_converter=converter)
    return perdure.Client(own)


@pytest.mark.parametrize(
    ("codec", "shelf"), [(True, True), pytest.param(False, True, marks=pytest.mark.slow)]
)
async def test_a_run_is_read_through_the_users_converter(temporal, serve, name, codec, shelf):
    client = await client_with(temporal, codec=codec, shelf=shelf)
    await serve(client, strategy := reviewed(name), segment_events=5)
    run = await client.start(strategy, Order(notes=["x" * 3000]))
    assert (await run.wait()).at == ["review"]
    await lists(client, {run.id: "waiting"}, strategy=name)
    assert (await run.approve()).accepted
    assert (await run.result()).notes[1:] == ["first", "last"]
    assert (await run.rollback(to="last")).accepted
    assert (await run.wait()).status != "blocked"
    assert (await run.state(at=1)).notes[1:] == ["first"]


async def test_a_client_without_the_external_storage_says_so(temporal, client, name):
    own = await client_with(temporal, codec=False, shelf=True)
    run = await own.start(strategy := reviewed(name), Order())
    with pytest.raises(Unavailable, match="the data converter that its workers have"):
        await client.run(run.id).status()
    await lists(own, {run.id: "working"}, strategy=name)
    assert [each.verdict for each in (await client.check(strategy)).runs] == ["blocked"]


def deployed(client, strategy, build, default):
    """A versioned worker with the plugin."""
    config = WorkerDeploymentConfig(
        version=WorkerDeploymentVersion(strategy.name, build),
        use_worker_versioning=True,
        default_versioning_behavior=default,
    )
    plugins = [perdure.Plugin([strategy], graceful_timeout=0)]
    return Worker(
        client.temporal, task_queue=strategy.name, deployment_config=config, plugins=plugins
    )


async def make_current(client, name, build):
    request = SetWorkerDeploymentCurrentVersionRequest(
        namespace="default", deployment_name=name, build_id=build
    )

    async def accepted():
        with suppress(RPCError):
            await client.temporal.workflow_service.set_worker_deployment_current_version(request)
            return True

    await eventually(accepted)


@pytest.mark.slow
@pytest.mark.parametrize("default", [VersioningBehavior.PINNED, VersioningBehavior.UNSPECIFIED])
async def test_under_worker_versioning_a_run_goes_on_in_the_next_build(client, name, default):
    strategy = reviewed(name)
    async with deployed(client, strategy, "one", default):
        await make_current(client, name, "one")
        run = await client.start(strategy, Order())
        assert (await run.wait()).at == ["review"]
        assert len(await workers(client.temporal, name)) == 1
    async with deployed(client, strategy, "two", default):
        await make_current(client, name, "two")
        await run.approve()
        assert (await asyncio.wait_for(run.result(), 30)).notes == ["first", "last"]


@pytest.mark.slow
async def test_early_history_that_temporals_archive_lacks_is_explained(
    temporal, serve, name, monkeypatch
):
    """The development server has no archival, so this gives the answer of one that has."""
    client = await perdure.connect(temporal.address)
    await serve(client, strategy := reviewed(name), segment_events=5)
    run = await client.start(strategy, Order())
    await run.wait()
    for _ in range(3):
        await run.pause()
        await run.resume()
    await run.wait()
    first, *_ = await chain(client, run.id)
    service = client.temporal.workflow_service
    answer = service.get_workflow_execution_history

    async def past_retention(request, **options):
        if request.execution.run_id == first:
            message = "requested workflow history does not exist"
            raise RPCError(message, RPCStatusCode.INVALID_ARGUMENT, b"")
        return await answer(request, **options)

    monkeypatch.setattr(service, "get_workflow_execution_history", past_retention)
    with pytest.raises(Unavailable, match="past Temporal's retention"):
        await run.log()
