"""Registers a strategy that has keys, and keeps it registered while its worker runs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from temporalio.client import Client

from perdure_protocol.errors import PerdureError
from perdure_strategies.graph.program import Program
from perdure_workflows.waitlists import registration

logger = logging.getLogger("perdure.worker")

_RETRY_SECONDS, _LOOKS_EVERY_SECONDS = 5, 600


@asynccontextmanager
async def registered(temporal: Client, programs: Sequence[Program]) -> AsyncIterator[bool]:
    """Yields whether the strategy may have waitlists. One that has given up its keys still may."""
    manifests, salt = [program.manifest for program in programs], None

    async def register() -> None:
        nonlocal salt
        try:
            found = await registration.register(temporal, manifests, renew=not salt, salt=salt)
            salt = found.salt
        except PerdureError as error:
            logger.warning("'%s' is not registered yet: %s", manifests[0].name, error)

    async def keep_registered() -> None:
        while True:
            await asyncio.sleep(_LOOKS_EVERY_SECONDS if salt else _RETRY_SECONDS)
            await register()

    has_keys = any(manifest.has_keys for manifest in manifests)
    with suppress(PerdureError):
        has_keys = has_keys or await registration.find(temporal, manifests[0].name) is not None
    if not has_keys:
        yield False
        return
    await register()
    keeping = asyncio.create_task(keep_registered())
    try:
        yield True
    finally:
        keeping.cancel()
