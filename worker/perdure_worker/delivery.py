"""Gets a job's report to its run, however long Temporal is out of reach.

The SDK gives up on a result after a few tries, and does not say whether the server took it. So a
job that acted or was slow completes its own activity. If Temporal has given up on that activity,
the report of an effect or an undo goes to the run as a late result.
"""

import asyncio
import logging
from collections import OrderedDict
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
from perdure_workflows.runs import late_results

logger = logging.getLogger("perdure.worker")

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 2.0
_FIRST_LEASE_SECONDS, _LONGEST_LEASE_SECONDS = 30, 600
_REMEMBERED_KEYS = 1_000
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
        told = await self._send(report.model_copy(update={"riders": [], "options": None}), None)
        if not (told or report.untried):
            message = "Run %s takes no late result, so '%s' (key %s) is not on record as: %s"
            fate = getattr(report.result, "fate", None) or report.result.tag.lower()
            key = self.job.place and self.job.place.key
            logger.error(message, self.run_id, self.job.name, key, fate)
        return told

    async def _send(self, report: Report, running_ms: int | None) -> bool:
        job, place = self.job, self.job.place
        if place is None or not Rule.LATE_RESULTS.applies(job):
            return False
        late = LateResult(
            job=job.number, key=place.key, before=place.state, report=report, running_ms=running_ms
        )
        try:
            return await _persistently(
                lambda: late_results.send(self.temporal, self.blobs, self.run_id, late)
            )
        except PerdureError as error:
            logger.warning("Run %s: %s", self.run_id, error)
            return False


class Acting:
    """The effects and undos that this worker has in hand, so that it runs no retry beside one."""

    def __init__(self) -> None:
        self._attempts: OrderedDict[str, asyncio.Future[bool]] = OrderedDict()

    async def begin(self, key: str) -> bool:
        """Waits for any earlier attempt. False if that answers this one, by its late result."""
        while (earlier := self._attempts.get(key)) is not None:
            if await asyncio.shield(earlier) and self._attempts.get(key) is earlier:
                del self._attempts[key]
                return False
        self._attempts[key] = asyncio.get_running_loop().create_future()
        return True

    def end(self, key: str, *, answers_retry: bool) -> None:
        """With `answers_retry`, the key is remembered: a retry may be on its way already."""
        self._attempts[key].set_result(answers_retry)
        if not answers_retry:
            del self._attempts[key]
        elif len(self._attempts) > _REMEMBERED_KEYS:
            del self._attempts[next(key for key, each in self._attempts.items() if each.done())]


async def _persistently(send: Callable[[], Awaitable[T]]) -> T:
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return await send()
        except (RPCError, Unavailable) as error:
            if isinstance(error, RPCError) and error.status in _HOPELESS:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
