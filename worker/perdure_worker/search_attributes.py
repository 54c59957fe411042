"""The search attributes that make listing runs quick. Runs work without them.

They are stored in plain text, so they never hold user data.
"""

import asyncio
import time
from datetime import timedelta

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import (
    AddSearchAttributesRequest,
    ListSearchAttributesRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

TYPES = {
    "PerdureStatus": IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD,
    "PerdureVersion": IndexedValueType.INDEXED_VALUE_TYPE_INT,
    "PerdureAsking": IndexedValueType.INDEXED_VALUE_TYPE_BOOL,
}

_PROBE = "PerdureStatus = 'none' AND PerdureVersion = 0 AND PerdureAsking = true"
_RPC_TIMEOUT = timedelta(seconds=5)
_SPREAD_TIMEOUT_S = 15


async def has_search_attributes(client: Client) -> bool:
    """Whether all three can be used now. It changes nothing and needs no operator's rights."""
    try:
        await client.count_workflows(_PROBE, rpc_timeout=_RPC_TIMEOUT)
    except RPCError:
        return False
    return True


async def ensure_search_attributes(client: Client) -> bool:
    """Registers those that are missing. False where the server does not allow it."""
    if await has_search_attributes(client):
        return True
    if not await _register(client):
        return False
    # A registration takes a moment to reach the server's caches, and an early upsert would fail.
    deadline = time.monotonic() + _SPREAD_TIMEOUT_S
    while time.monotonic() < deadline:
        if await has_search_attributes(client):
            return True
        await asyncio.sleep(0.05)
    return False


def search_attributes_mend(namespace: str) -> str:
    """What to tell someone whose server lacks them."""
    pairs = " ".join(
        f"--name {name} --type {IndexedValueType.Name(kind).rpartition('_')[2].title()}"
        for name, kind in TYPES.items()
    )
    return (
        "Runs work without search attributes, but listing them is slower. Have an operator run "
        f"`temporal operator search-attribute create --namespace {namespace} {pairs}` "
        "(on Temporal Cloud, add them in the namespace's settings), then restart the workers."
    )


async def _register(client: Client) -> bool:
    operator = client.operator_service
    try:
        listed = await operator.list_search_attributes(
            ListSearchAttributesRequest(namespace=client.namespace), timeout=_RPC_TIMEOUT
        )
        known = listed.custom_attributes
        if any(known.get(name, kind) != kind for name, kind in TYPES.items()):
            return False
        if missing := {name: kind for name, kind in TYPES.items() if name not in known}:
            await operator.add_search_attributes(
                AddSearchAttributesRequest(namespace=client.namespace, search_attributes=missing),
                timeout=_RPC_TIMEOUT,
            )
    except RPCError as error:
        # Another worker may have registered them in the meantime.
        return error.status == RPCStatusCode.ALREADY_EXISTS
    return True
