"""Finds what an interrupted reply has shown, from the feed that its watchers read.

The request may stream on until its worker's next heartbeat. So a cut goes into the feed first.
Every reader ignores what follows it, and so the text that is kept is the text that was seen.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress

from perdure_protocol.errors import Unavailable
from perdure_protocol.jobs import Job
from perdure_protocol.store_records import OutputBatch, Showing
from perdure_store.blob_store import BlobStore
from perdure_store.envelope import unwrap, wrap

logger = logging.getLogger("perdure.worker")

_PAGE = 500
_GAP_ENTRIES = 1_000  # The search ends once it has met this many in a row from other visits.
_STORE_SECONDS = 10.0


async def cut(blobs: BlobStore, run_id: str, job: Job, key: str) -> str:
    """Like all live output this is best effort, so a store that is down holds up no interrupt."""
    mark = OutputBatch(uid=job.uid, key=key, job=job.number, at_ms=job.now_ms, number=0, cut=True)
    try:
        async with asyncio.timeout(_STORE_SECONDS):
            await blobs.store.append(run_id, [wrap(mark.to_json(), blobs.keys)])
            batches = await _batches_of(key, blobs, run_id)
    except Exception as error:  # A custom store may raise anything.
        logger.warning("Run %s: what its interrupted reply showed is lost: %r", run_id, error)
        return ""
    showing, texts = Showing(), list[str]()
    for batch in batches:
        if (effect := showing.take(batch)) != "ignore":
            texts = texts if effect == "append" else []
            texts += [data for _, data in batch.items if isinstance(data, str)]
    return "".join(texts)


async def _batches_of(key: str, blobs: BlobStore, run_id: str) -> list[OutputBatch]:
    found, gap = [], 0
    async for entry in _newest_first(blobs, run_id):
        if (gap := gap + 1) > _GAP_ENTRIES:
            break
        with suppress(Unavailable):  # Watchers skip an unreadable entry too.
            if (batch := OutputBatch.model_validate(unwrap(entry, blobs.keys))).key == key:
                found.append(batch)
                gap = 0
    return found[::-1]


async def _newest_first(blobs: BlobStore, run_id: str) -> AsyncIterator[bytes]:
    # A feed is read from a count, and a long conversation's is long. So leap to near its end.
    start, leap = 0, _PAGE
    while leap >= _PAGE:
        if await blobs.store.feed(run_id, start + leap, 1):
            start, leap = start + leap, leap * 2
        else:
            leap //= 2
    for after in range(start, -1, -_PAGE):
        for entry in reversed(await blobs.store.feed(run_id, after, _PAGE)):
            yield entry
