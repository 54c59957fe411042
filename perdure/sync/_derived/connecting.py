"""`perdure.client.connecting`, blocking.

Written by `python -m tests.application.derive_sync`. Do not edit.
"""

from __future__ import annotations

from pathlib import Path
from typing import cast

from perdure.client.connecting import connect as _connect
from perdure.client.connecting import embedded as _embedded
from perdure.sync._calls import call
from perdure.sync._derived.client import Client
from perdure.sync._wrapping import wrapped
from perdure_store.interface import Store


def connect(
    address: str | None = None,
    *,
    namespace: str | None = None,
    profile: str | None = None,
    store: Store | str | None = None,
) -> Client:
    """Connects to the Temporal that the arguments, the environment or a profile name.

    If none is named, it connects to the embedded server, provided that is running already.
    """
    result = call(_connect(address, namespace=namespace, profile=profile, store=store))
    return cast("Client", wrapped(result))


def embedded(folder: str | Path | None = None, *, store: Store | str | None = None) -> Client:
    """Connects to the embedded server, which it starts in the background if need be.

    The server and its store keep their data in `folder`: by default PERDURE_HOME or `.perdure`.
    """
    result = call(_embedded(folder, store=store))
    return cast("Client", wrapped(result))
