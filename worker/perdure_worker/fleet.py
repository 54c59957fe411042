"""Watches for workers of an older Perdure release on the same task queue.

Such a worker fails every workflow task of a run in a newer format, and Temporal waits longer after
each failure. So no run is upgraded to a format that a live worker on its queue cannot read.
"""

import asyncio
import logging
from datetime import datetime

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.client import Client

from perdure_protocol.errors import PerdureError
from perdure_protocol.formats import format_read_by
from perdure_workflows.temporal.visibility import polls

logger = logging.getLogger("perdure.worker")

_LOOKS_EVERY_SECONDS = 30.0
_LOOKS_EVERY_SECONDS_WHILE_MIXED = 1.0


class Fleet:
    def __init__(self, strategy: str, configured: int) -> None:
        self._strategy, self._configured = strategy, configured
        self._first: dict[str, datetime] | None = None
        self.writes = configured
        """The format to which this worker upgrades runs."""

    async def watch(self, temporal: Client) -> None:
        while True:
            try:
                kind = TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW
                mixed = self.saw(await polls(temporal, self._strategy, kind))
            except PerdureError:
                mixed = False
            await asyncio.sleep(_LOOKS_EVERY_SECONDS_WHILE_MIXED if mixed else _LOOKS_EVERY_SECONDS)

    def saw(self, last_polls: dict[str, datetime]) -> bool:
        """Updates `writes` from the queue's pollers. Returns whether an older worker is listed.

        Temporal lists a worker for a minute after it stops. One counts as alive only if it has
        polled since this worker began, so runs upgrade at once if old workers stopped first.
        """
        first = self._first = last_polls if self._first is None else self._first
        older = [worker for worker in last_polls if format_read_by(worker) < self._configured]
        alive = (worker for worker in older if last_polls[worker] != first.get(worker))
        writes = min(map(format_read_by, alive), default=self._configured)
        if writes < self.writes:
            message = "Runs of '%s' stay in format %d while an older Perdure serves it too."
            logger.warning(message, self._strategy, writes)
        self.writes = writes
        return bool(older)
