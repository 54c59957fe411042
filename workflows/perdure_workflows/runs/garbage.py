"""Garbage collection: deletes from the store what no run needs, and can erase old closed runs.

A run that Temporal still has keeps all that it owns, however old. A fork owns its own copies, and a
shared value is deleted only with its last owner.
"""

from datetime import UTC, datetime, timedelta

from temporalio.client import Client

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue, Unavailable
from perdure_protocol.records import Duration, View, seconds
from perdure_store.blob_store import BlobStore
from perdure_store.facts import Facts
from perdure_workflows.runs import erasing, subjects
from perdure_workflows.temporal import store_binding
from perdure_workflows.temporal.visibility import search

GRACE = timedelta(hours=1)
"""A run writes to the store before Temporal knows of it, so recent writes are left alone."""

_NOBODY = ""  # No run has this id. Releasing it lets the store finish a crashed cleanup.


class Collected(View):
    """What `gc` deleted, or would delete in a dry run."""

    expired: list[str]
    """Closed runs that were erased for being older than the given age."""
    released: list[str]
    """Runs that Temporal no longer has, whose values, archives and live output are gone."""
    resealed: int
    """How many records were re-encrypted with the newest key."""


async def collect(
    temporal: Client,
    blobs: BlobStore | None,
    older_than: Duration | None,
    dry_run: bool,
    adopt: bool,
) -> Collected:
    if older_than is not None and not 0 <= seconds(older_than) <= limits.WAIT_SECONDS:
        raise InvalidValue("The age of the runs to erase must be between 0 and a hundred years.")
    if blobs is None and older_than is None:
        raise Unavailable("There is no store to collect. Set PERDURE_STORE as the workers have it.")
    now = datetime.now(UTC)
    owners = await blobs.store.owners() if blobs else {}
    if blobs and adopt and not dry_run:
        await store_binding.adopt(temporal, blobs.store)
    elif blobs and owners and not adopt:
        await store_binding.require_bound(temporal, blobs.store)
    expired = []
    if older_than is not None:
        expired = await _expire(temporal, now - timedelta(seconds=seconds(older_than)), dry_run)
    if blobs is None:
        return Collected(expired=expired, released=[], resealed=0)

    released, erased = [], set(expired)
    for run_id, written in sorted(owners.items()):
        if run_id not in erased and written > now - GRACE:
            continue
        gone = (dry_run and run_id in erased) or not await erasing.described(temporal, run_id)
        # A new run may be taking this id right now. If it has written, the release does nothing.
        if gone and (dry_run or await blobs.store.release(run_id, unless_after=written)):
            released.append(run_id)
    if not dry_run:
        await blobs.store.release(_NOBODY)
        await blobs.store.delete_records([])  # Deletes the expired facts.
        await _prune_index(temporal, blobs, erased, now - GRACE)
    stores = Facts(blobs).records, subjects.index(blobs)
    resealed = sum([await records.reencrypt(dry_run=dry_run) for records in stores])
    return Collected(expired=expired, released=released, resealed=resealed)


async def _expire(temporal: Client, before: datetime, dry_run: bool) -> list[str]:
    query = (
        "ExecutionStatus != 'Running' AND ExecutionStatus != 'ContinuedAsNew' "
        f"AND CloseTime < '{before.isoformat()}'"
    )
    listed = {info.execution.workflow_id async for info in search(temporal, query)}
    expired, doomed = [], []
    for run_id in sorted(listed):
        found = await erasing.described(temporal, run_id)  # A rollback may have reopened it.
        if found is None or erasing.is_open(found) or not erasing.is_run(found):
            continue
        if found.workflow_execution_info.close_time.ToDatetime(UTC) < before:
            expired.append(run_id)
            doomed += [] if dry_run else await erasing.delete(temporal, run_id, found)
    await erasing.deleted(temporal, doomed)
    return expired


async def _prune_index(
    temporal: Client, blobs: BlobStore, erased: set[str], before: datetime
) -> None:
    index, owners = subjects.index(blobs), await blobs.store.owners()
    for line in await index.find():
        subject, run_id = line.path
        stale = run_id in erased or line.value < before.timestamp() * 1000
        if stale and run_id not in owners and not await erasing.described(temporal, run_id):
            again = await index.find(subject, run_id)
            await index.remove(each for each in again if each.value == line.value)
