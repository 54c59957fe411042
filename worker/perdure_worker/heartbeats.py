"""Sends the heartbeats of all running jobs from a dedicated thread.

A node that blocks the event loop would starve the SDK's heartbeats, and be run a second time.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.workflowservice.v1 import RecordActivityTaskHeartbeatRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

_BEATS_PER_TIMEOUT = 4
_LOOK_EVERY_SECONDS = 0.1
_RETRY_SECONDS = 0.25


@dataclass(eq=False)
class Heartbeat:
    token: bytes
    timeout: float
    unwanted: Callable[[], object]
    """Called, from any thread, once the server no longer wants this attempt."""
    acts: bool = False
    """The job is an effect or an undo, whose mark must not be lost."""
    mark: Sequence[Payload] = ()
    """Sent with every heartbeat, since one without details would erase it on the server."""
    fenced: bool = False
    stray: bool = False
    """A heartbeat with no mark got no answer. It may yet arrive, and erase a later mark."""
    deadline: float = math.inf
    last: float = field(default_factory=time.monotonic)
    sending: threading.Lock = field(default_factory=threading.Lock)


class Heartbeater:
    def __init__(self, temporal: Client) -> None:
        self.heartbeats: set[Heartbeat] = set()
        self._temporal = temporal
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run()), name="perdure-heartbeats", daemon=True
        )

    def __enter__(self) -> "Heartbeater":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()

    async def mark(self, heartbeat: Heartbeat, mark: Sequence[Payload]) -> bool:
        """Sends `mark` in a heartbeat now. Returns whether the server still wants the attempt."""
        # Wait for any heartbeat in flight, which could otherwise arrive later and erase the mark.
        while not heartbeat.sending.acquire(blocking=False):
            await asyncio.sleep(0.005)
        try:
            if heartbeat.stray and heartbeat.acts:
                return False
            heartbeat.mark = mark
            wanted = await self._send(heartbeat, retry=True)
            heartbeat.fenced |= wanted and bool(mark)
            return wanted
        finally:
            heartbeat.sending.release()

    async def _run(self) -> None:
        beats: set[asyncio.Task[None]] = set()
        while not self._stopping.is_set():
            now = time.monotonic()
            for heartbeat in self.heartbeats.copy():
                due = now - heartbeat.last >= heartbeat.timeout / _BEATS_PER_TIMEOUT
                if due and now < heartbeat.deadline and heartbeat.sending.acquire(blocking=False):
                    beats.add(beat := asyncio.create_task(self._beat(heartbeat)))
                    beat.add_done_callback(beats.discard)
            await asyncio.sleep(_LOOK_EVERY_SECONDS)

    async def _beat(self, heartbeat: Heartbeat) -> None:
        try:
            if not await self._send(heartbeat, retry=False) and heartbeat in self.heartbeats:
                heartbeat.deadline = 0
                heartbeat.unwanted()
        except RPCError:
            # The server may come back before the timeout, so try again soon.
            soon = time.monotonic() - heartbeat.timeout / _BEATS_PER_TIMEOUT + _RETRY_SECONDS
            heartbeat.last = soon
        finally:
            heartbeat.sending.release()

    async def _send(self, heartbeat: Heartbeat, *, retry: bool) -> bool:
        heartbeat.last = time.monotonic()
        request = RecordActivityTaskHeartbeatRequest(
            namespace=self._temporal.namespace,
            identity=self._temporal.identity,
            task_token=heartbeat.token,
            details=Payloads(payloads=heartbeat.mark),
        )
        try:
            response = await self._temporal.workflow_service.record_activity_task_heartbeat(
                request, retry=retry, timeout=timedelta(seconds=heartbeat.timeout)
            )
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return False
            heartbeat.stray |= not heartbeat.mark
            raise
        # An effect is never abandoned, so a cancel is a recall that came just too late.
        return not response.cancel_requested or (heartbeat.acts and heartbeat.fenced)
