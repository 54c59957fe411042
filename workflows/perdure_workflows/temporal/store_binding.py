"""Records which Temporal namespace a store belongs to.

A run's values are garbage once Temporal has forgotten the run, but to the wrong namespace every run
looks forgotten. So workers record their namespace in the store, and collection refuses any other.
"""

import asyncio
import logging

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from perdure_protocol import stored_names
from perdure_protocol.errors import InvalidValue
from perdure_store.interface import Store

logger = logging.getLogger("perdure.worker")

_RETRY_SECONDS = 5


async def bind_store(temporal: Client, store: Store) -> None:
    """Records the namespace in the store. It retries forever, so run it as a background task."""
    while True:
        try:
            return await store.put_record(await _namespace_key(temporal), b"")
        except Exception as error:  # Runs that need the store report the outage themselves.
            logger.debug("The store does not know its Temporal yet: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)


async def require_bound(temporal: Client, store: Store) -> None:
    served, mine = (
        set(await store.records(stored_names.NAMESPACE_PREFIX)),
        await _namespace_key(temporal),
    )
    if served != {mine}:
        how = "also served another" if mine in served else "never served this"
        raise InvalidValue(
            f"This store has {how} Temporal namespace, so a run that is unknown here may be alive "
            "elsewhere. Check TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE and PERDURE_STORE. If no other "
            "Temporal uses the store now, run `perdure gc --adopt`."
        )


async def adopt(temporal: Client, store: Store) -> None:
    mine = await _namespace_key(temporal)
    await store.put_record(mine, b"")
    await store.delete_records(set(await store.records(stored_names.NAMESPACE_PREFIX)) - {mine})


async def _namespace_key(temporal: Client) -> str:
    request = DescribeNamespaceRequest(namespace=temporal.namespace)
    described = await temporal.workflow_service.describe_namespace(request, retry=True)
    return stored_names.NAMESPACE_PREFIX + described.namespace_info.id
