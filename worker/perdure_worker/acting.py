"""Keeps a worker from beginning an effect or an undo that Temporal should not have handed it."""

import asyncio
from collections import OrderedDict

from temporalio import activity
from temporalio.client import Client

from perdure_activities.attempt import Superseded
from perdure_protocol.errors import PerdureError
from perdure_protocol.jobs import Job
from perdure_workflows.temporal.requests import describe

_REMEMBERED_KEYS = 1_000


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


async def run_was_reset(temporal: Client, job: Job, scheduler: str) -> bool:
    """A reset hands out again the jobs that were in flight at its point, done or not.

    `scheduler` is the execution that scheduled the current activity. It is empty if an older
    release did, or if the job came through the store.
    """
    info = activity.info()
    assert info.workflow_id and info.workflow_run_id
    if scheduler:
        return scheduler != info.workflow_run_id
    try:
        found = await describe(temporal, info.workflow_id, info.workflow_run_id)
    except PerdureError:
        raise Superseded from None
    return found.workflow_extended_info.last_reset_time.ToMilliseconds() > job.now_ms
