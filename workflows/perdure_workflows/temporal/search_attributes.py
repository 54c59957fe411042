"""Optional search attributes that speed up listing. They are unencrypted, so hold no user data."""

import asyncio
import hashlib
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import (
    AddSearchAttributesRequest,
    ListSearchAttributesRequest,
)
from temporalio.client import Client
from temporalio.common import SearchAttributeKey
from temporalio.service import RPCError, RPCStatusCode

from perdure_protocol import wire
from perdure_protocol.errors import Unavailable
from perdure_store.keys import Keyring
from perdure_workflows.temporal.requests import translated


class Attributes(NamedTuple):
    """Some attributes that are of use only together."""

    keys: list[SearchAttributeKey[Any]]
    probe: str
    """A query that needs them all."""

    @property
    def types(self) -> dict[str, IndexedValueType.ValueType]:
        return {key.name: IndexedValueType.ValueType(key.indexed_value_type) for key in self.keys}


OF_STATUS = Attributes(
    [wire.STATUS, wire.VERSION, wire.ASKING],
    "PerdureStatus = 'none' AND PerdureVersion = 0 AND PerdureAsking = true",
)
OF_LABELS = Attributes([wire.LABELS], "PerdureLabels = 'none'")
"""Apart from the others, since an operator may have registered only those."""

_RPC_TIMEOUT = timedelta(seconds=5)
_SPREAD_TIMEOUT_S = 15
_LOOKS_EVERY_SECONDS = 10.0
# Any other error, such as a rate limit, says nothing about the attributes.
_REFUSALS = (
    RPCStatusCode.INVALID_ARGUMENT,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.UNAUTHENTICATED,
    RPCStatusCode.UNIMPLEMENTED,
)


UNKEYED = "unkeyed"
"""Marks the labels of a worker that has no keys, since a search with keys must not guess those."""


def label_term(name: str, value: str, keys: Keyring | None, key_id: str | None = None) -> str:
    """What the index has of a label. With `keys`, nobody who lacks them can test a guess."""
    text = f"label {name}={value}".encode()
    return (keys.digest(text, key_id) if keys else hashlib.sha256(text).digest()).hex()[:24]


async def has_search_attributes(client: Client, wanted: Attributes = OF_STATUS) -> bool:
    """Whether the attributes are usable. It changes nothing and needs no operator rights.

    Raises Unavailable if Temporal cannot say for now.
    """
    try:
        await client.count_workflows(wanted.probe, rpc_timeout=_RPC_TIMEOUT)
    except RPCError as error:
        _require_refusal(error)
        return False
    # A query accepts some wrong types that an upsert rejects, so check the types if permitted.
    return not _clashes(await _registered(client) or {}, wanted)


async def ensure_search_attributes(client: Client, wanted: Attributes = OF_STATUS) -> bool:
    """Registers the missing attributes. Returns False if the server does not allow it."""
    if await has_search_attributes(client, wanted):
        return True
    if not await _register(client, wanted):
        return False
    # A registration takes a moment to reach the server's caches, and an early upsert would fail.
    deadline = time.monotonic() + _SPREAD_TIMEOUT_S
    while time.monotonic() < deadline:
        if await has_search_attributes(client, wanted):
            return True
        await asyncio.sleep(0.05)
    return False


async def until_searchable(client: Client, wanted: Attributes) -> None:
    """Returns once the attributes are usable, as when an operator has registered them."""
    while True:
        await asyncio.sleep(_LOOKS_EVERY_SECONDS)
        with suppress(Unavailable):
            if await ensure_search_attributes(client, wanted):
                return


def search_attributes_mend(namespace: str, *missing: Attributes) -> str:
    keys = (key for each in missing for key in each.keys)
    pairs = " ".join(
        f"--name {key.name} --type {key.indexed_value_type.name.title().replace('_', '')}"
        for key in keys
    )
    return (
        "Runs work without search attributes, but listing them is slower. Have an operator run "
        f"`temporal operator search-attribute create --namespace {namespace} {pairs}` "
        "(on Temporal Cloud, add them in the namespace's settings)."
    )


async def _register(client: Client, wanted: Attributes) -> bool:
    known = await _registered(client)
    if known is None or _clashes(known, wanted):
        return False
    missing = {name: kind for name, kind in wanted.types.items() if name not in known}
    request = AddSearchAttributesRequest(namespace=client.namespace, search_attributes=missing)
    try:
        if missing:
            await client.operator_service.add_search_attributes(request, timeout=_RPC_TIMEOUT)
    except RPCError as error:
        # Another worker may have registered them in the meantime.
        if not wanted.types.keys() <= (await _registered(client) or {}).keys():
            _require_refusal(error)
            return False
    return True


async def _registered(client: Client) -> Mapping[str, int] | None:
    """The namespace's attributes and their types, or None if the server will not say."""
    request = ListSearchAttributesRequest(namespace=client.namespace)
    try:
        listed = await client.operator_service.list_search_attributes(request, timeout=_RPC_TIMEOUT)
    except RPCError as error:
        _require_refusal(error)
        return None
    return dict(listed.custom_attributes)


def _require_refusal(error: RPCError) -> None:
    if error.status not in _REFUSALS:
        raise translated(error, "") from error


def _clashes(known: Mapping[str, int], wanted: Attributes) -> bool:
    return any(known.get(name, kind) != kind for name, kind in wanted.types.items())
