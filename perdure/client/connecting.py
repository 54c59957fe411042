"""Defines `connect` and `embedded`, which find a Temporal and give a `Client` of it."""

import os
from pathlib import Path

from perdure.client.client import Client
from perdure_store.interface import Store
from perdure_store.keys import Keyring
from perdure_workflows.temporal.connection import configured_address, connect_temporal
from perdure_workflows.temporal.embedded import EmbeddedServer


async def connect(
    address: str | None = None,
    *,
    namespace: str | None = None,
    profile: str | None = None,
    store: Store | str | None = None,
) -> Client:
    """Connects to the Temporal that the arguments, the environment or a profile name.

    If none is named, it connects to the embedded server, provided that is running already.
    """
    server = EmbeddedServer()
    address = address or configured_address(profile)
    running = server.info()
    if running is not None and address in (None, running.address):
        address, store = running.address, store or _default_store(server)
    keys = Keyring.from_env()
    temporal = await connect_temporal(
        address=address, namespace=namespace, profile=profile, keys=keys
    )
    client = Client(temporal, store=store)
    client._embedded = running is not None and address == running.address
    return client


async def embedded(folder: str | Path | None = None, *, store: Store | str | None = None) -> Client:
    """Connects to the embedded server, which it starts in the background if need be.

    The server and its store keep their data in `folder`: by default PERDURE_HOME or `.perdure`.
    """
    server = EmbeddedServer(None if folder is None else Path(folder))
    address = (await server.ensure()).address
    client = await connect(address, namespace="default", store=store or _default_store(server))
    client._embedded = True
    return client


def _default_store(server: EmbeddedServer) -> str:
    return os.environ.get("PERDURE_STORE") or server.store_url
