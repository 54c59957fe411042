"""Keeps a key's turn from passing while a job of its last holder may still be at work.

A run that is canceled or terminated closes before its worker hears of it. So the waitlist is told
which jobs had begun, and waits one heartbeat timeout for each. A job that is alive says so by then,
and says when it has ended.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Sequence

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
_MOMENT_SECONDS, _LOOKS_EVERY_SECONDS = 1.5, 0.1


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


async def hold_up(
    temporal: Client,
    waitlist: str,
    run_id: str,
    job: int,
    ended: asyncio.Event,
    threads: Sequence[threading.Thread],
) -> None:
    """Holds up the turn until the job has ended, and any thread that it left running."""

    async def say(seconds: int) -> None:
        try:
            await letters.send(
                temporal, waitlist, Linger(job=_name(run_id, job), ms=seconds * 1000)
            )
        except PerdureError as error:
            logger.warning("Run %s: its key's turn may pass too soon: %s", run_id, error)

    async def finish() -> None:
        await ended.wait()
        deadline = time.monotonic() + _LONGEST_THREAD_SECONDS
        while any(each.is_alive() for each in threads) and time.monotonic() < deadline:
            await asyncio.sleep(_LOOKS_EVERY_SECONDS)

    finishing = asyncio.create_task(finish())
    await asyncio.wait([finishing], timeout=_LOOKS_EVERY_SECONDS)
    while not finishing.done():
        await say(_LEASE_SECONDS)
        await asyncio.wait([finishing], timeout=_LEASE_SECONDS / 3)
    await say(0)


def _name(run_id: str, job: int) -> str:
    return f"{run_id} {job}"
