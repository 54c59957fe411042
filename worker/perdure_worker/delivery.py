"""Gets a job's report to its run, however long Temporal is out of reach.

The SDK gives up on a result after a few tries, and does not say whether the server took it. So a
job that acted or was slow completes its own activity. If Temporal has given up on that activity,
the report of an effect or an undo goes to the run as a late result.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from temporalio.client import AsyncActivityHandle, Client
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from perdure_protocol.errors import PerdureError, Unavailable
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import Job
from perdure_protocol.results import Interrupted, LateResult, Report
from perdure_store.blob_store import BlobStore
from perdure_workflows.runs import erasing, late_results

logger = logging.getLogger("perdure.worker")

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 2.0
_FIRST_LEASE_SECONDS, _LONGEST_LEASE_SECONDS = 30, 600
_HOPELESS = (RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT)


async def complete(handle: AsyncActivityHandle, payload: RawValue) -> bool:
    """Returns False if the server no longer wants the result."""
    try:
        await _persistently(lambda: handle.complete(payload))
    except (RPCError, PerdureError):
        return False
    return True


@dataclass
class Latecomer:
    """An attempt at an effect or an undo, which Temporal has given up on."""

    temporal: Client
    blobs: BlobStore | None
    run_id: str
    job: Job

    async def say_it_still_runs(self, mark: str) -> None:
        """Keeps the run from retrying it, or asking a person. Cancel this once it has ended."""
        cut_off = Interrupted(reason="its worker lost touch with Temporal", mark=mark)
        lease = _FIRST_LEASE_SECONDS
        while await self._send(Report(format=self.job.format, result=cut_off), lease * 1000):
            await asyncio.sleep(lease / 2)
            lease = min(2 * lease, _LONGEST_LEASE_SECONDS)

    async def report(self, report: Report) -> bool:
        """Returns whether the run was told."""
        bare = report.model_copy(update={"riders": [], "final": {}, "options": None})
        told = await self._send(bare, None)
        if not (told or report.untried):
            message = "Run %s takes no late result, so '%s' (key %s) is not on record as: %s"
            fate = getattr(report.result, "fate", None) or report.result.tag.lower()
            key = self.job.place and self.job.place.key
            logger.error(message, self.run_id, self.job.name, key, fate)
        if not told and self.job.place:
            wrote = self.blobs, self.run_id, self.job.subject, self.job.place.key
            await _persistently(lambda: erasing.confirm_outlived(self.temporal, *wrote))
        return told

    async def _send(self, report: Report, running_ms: int | None) -> bool:
        job, place = self.job, self.job.place
        if place is None or not Rule.LATE_RESULTS.applies(job):
            return False
        late = LateResult(
            job=job.number,
            key=place.key,
            before=place.state,
            base=place.base,
            report=report,
            running_ms=running_ms,
        )
        try:
            return await _persistently(
                lambda: late_results.send(self.temporal, self.blobs, self.run_id, late)
            )
        except PerdureError as error:
            logger.warning("Run %s: %s", self.run_id, error)
            return False


async def _persistently(send: Callable[[], Awaitable[T]]) -> T:
    pause, tries = _FIRST_PAUSE_SECONDS, 0
    while True:
        tries += 1
        try:
            return await send()
        except (RPCError, Unavailable) as error:
            if isinstance(error, RPCError) and error.status in _HOPELESS:
                raise
            if tries.bit_count() == 1:  # At ever longer intervals.
                logger.warning(
                    "A step's result is still to be delivered (try %d): %s", tries, error
                )
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
