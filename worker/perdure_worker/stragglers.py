"""Keeps a key's turn from passing while a job of its last holder may still be at work.

A run that is canceled or terminated closes before its worker hears of it. So the waitlist is told
which jobs had begun, and waits one heartbeat timeout for each. A job that is alive says so by then,
and says when it has ended.
"""

import asyncio
import contextlib
import logging
import threading
import time
from dataclasses import dataclass, field

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse
from temporalio.client import Client

from perdure_protocol import calls
from perdure_protocol.errors import PerdureError
from perdure_protocol.waitlists import Linger
from perdure_workflows.temporal.requests import describe
from perdure_workflows.waitlists import letters

logger = logging.getLogger("perdure.worker")

_LEASE_SECONDS = 30
_LONGEST_THREAD_SECONDS = 600
_HEARD_SECONDS = 5
_MOMENT_SECONDS, _LOOKS_EVERY_SECONDS = 1.5, 0.1

_tasks: set[asyncio.Task[None]] = set()  # An event loop does not keep its tasks alive.


def begun(found: DescribeWorkflowExecutionResponse, now_ms: int) -> dict[str, int]:
    """The jobs that a worker has taken, each with how long it may still go unheard."""
    info, busy = found.workflow_execution_info, {}
    since_ms = info.close_time.ToMilliseconds() if info.HasField("close_time") else now_ms
    for each in found.pending_activities:
        if each.state != PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED:
            options, number = each.activity_options, calls.job_number(each.activity_id)
            until_ms = since_ms + options.heartbeat_timeout.ToMilliseconds()
            if each.activity_id.startswith(calls.PREFIX):  # Its worker will not say when it ends.
                started_ms = each.last_started_time.ToMilliseconds()
                until_ms = started_ms + options.start_to_close_timeout.ToMilliseconds()
            busy[_name(info.execution.workflow_id, number)] = max(0, until_ms - now_ms)
    return busy


async def after_a_moment(temporal: Client, run_id: str, own: int, *, waits: bool) -> dict[str, int]:
    """Like `begun`, for an open run. A quick job ends without a word, so this waits for those."""
    deadline = time.monotonic() + _MOMENT_SECONDS * waits
    while True:
        busy = begun(await describe(temporal, run_id), time.time_ns() // 1_000_000)
        busy.pop(_name(run_id, own), None)
        if not busy or time.monotonic() >= deadline:
            return busy
        await asyncio.sleep(_LOOKS_EVERY_SECONDS)


@dataclass
class Straggler:
    """One job, which holds up the turn until it has ended, and any thread that it left running."""

    temporal: Client
    waitlist: str | None
    run_id: str
    job: int
    threads: list[threading.Thread] = field(default_factory=list)
    _ended: asyncio.Event = field(default_factory=asyncio.Event)
    _heard: asyncio.Event = field(default_factory=asyncio.Event)
    _holding: bool = False

    def hold_up(self) -> None:
        """The run may have closed, and the next one of its key must not overlap with this job."""
        if self.waitlist and not self._holding:
            self._holding = True
            _tasks.add(task := asyncio.create_task(self._hold(self.waitlist)))
            task.add_done_callback(_tasks.discard)

    def end(self) -> None:
        self._ended.set()
        if self.threads:
            self.hold_up()

    async def until_heard(self) -> None:
        """Await this before reporting. A job that has reported no longer counts as begun."""
        if self.threads and self._holding:
            with contextlib.suppress(asyncio.CancelledError, TimeoutError):
                await asyncio.wait_for(self._heard.wait(), _HEARD_SECONDS)

    async def _hold(self, waitlist: str) -> None:
        finishing = asyncio.create_task(self._finish())
        await asyncio.wait([finishing], timeout=_LOOKS_EVERY_SECONDS)
        while not finishing.done():
            await self._say(waitlist, _LEASE_SECONDS)
            await asyncio.wait([finishing], timeout=_LEASE_SECONDS / 3)
        await self._say(waitlist, 0)

    async def _finish(self) -> None:
        await self._ended.wait()
        deadline = time.monotonic() + _LONGEST_THREAD_SECONDS
        while any(each.is_alive() for each in self.threads) and time.monotonic() < deadline:
            await asyncio.sleep(_LOOKS_EVERY_SECONDS)

    async def _say(self, waitlist: str, seconds: int) -> None:
        linger = Linger(job=_name(self.run_id, self.job), ms=seconds * 1000)
        try:
            await letters.send(self.temporal, waitlist, linger)
        except PerdureError as error:
            logger.warning("Run %s: its key's turn may pass too soon: %s", self.run_id, error)
        self._heard.set()


def _name(run_id: str, job: int) -> str:
    return f"{run_id} {job}"
