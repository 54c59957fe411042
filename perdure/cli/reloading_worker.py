"""A worker under `worker --reload`. `reloading.py` starts it, and tells it when to go.

A retired worker differs from one that is stopped: its effects and undos that have begun get all
the time that they need. Otherwise a save could leave one in doubt. Temporal's worker has one grace
period for all, so that is made endless, and this module cuts steps off itself.
"""

import asyncio
import json
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from temporalio import activity

from perdure.cli import reloading_files
from perdure.cli.targets import AnyGraph, parted, place_of
from perdure.client.client import Client
from perdure.worker import Worker
from perdure_activities import effects
from perdure_activities.attempt import Attempt, Superseded
from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue, PerdureError
from perdure_protocol.jobs import Job
from perdure_protocol.records import seconds
from perdure_protocol.results import Report
from perdure_worker.service import WorkerOptions, checked_options

logger = logging.getLogger("perdure.worker")

_CLOSING_SECONDS = 10.0  # After its steps, for lifespans to close and users' threads to end.
_POLL_SECONDS = 0.02


class Supervised:
    def __init__(self, channel: socket.socket, options: WorkerOptions) -> None:
        self._channel, self._sending = channel, threading.RLock()
        self._lines = channel.makefile()
        self._grace_seconds = seconds(checked_options(options)["graceful_timeout"])
        self._loop, self._main = asyncio.get_running_loop(), asyncio.current_task()
        self._graphs: dict[str, tuple[int, str]] = {}
        self._jobs: dict[asyncio.Task[Any], Callable[[], bool]] = {}
        """Each job in hand, with a test of whether it is an effect or an undo that has begun."""
        self._serves = False
        self._loaded = threading.Event()
        self._orders: set[str] = set()
        self._unwanted, self._leaving = threading.Event(), asyncio.Event()

    async def run(self, targets: list[str], serve: Callable[..., Awaitable[None]]) -> None:
        imported_by_steps = json.loads(self._lines.readline() or "[]")
        self._take_signals()
        for watcher in (self._listen, self._end_if_stuck):
            # Threads, because an import or a node may block the event loop.
            threading.Thread(target=watcher, daemon=True).start()
        sources = (Path(parted(target)[0]).expanduser().absolute() for target in targets)
        self._send("loading", reloading_files.stamps([*map(str, sources), *imported_by_steps]))
        reloading_files.follow_imports(self._reads, self._misses)
        self._loop.call_soon(self._loaded.set)  # Loading never yields to the loop.
        try:
            for path in filter(os.path.isfile, imported_by_steps):
                _check_syntax(path)
            await serve(self._worker, self._until_stopped)
        except asyncio.CancelledError:
            if not self._orders:
                raise
        except (Exception, SystemExit) as error:
            if self._serves:
                raise
            self._send("failed", _described(error))

    def _send(self, *message: object) -> None:
        with self._sending, suppress(OSError):  # `_listen` sees to a supervisor that has gone.
            self._channel.sendall(f"{json.dumps(message)}\n".encode())

    def _reads(self, path: str) -> None:
        self._send("files", reloading_files.stamps([path]))
        if self._serves:
            self._send("imported", path)

    def _misses(self, paths: list[str]) -> None:
        self._send("files", reloading_files.stamps(paths))

    def _worker(
        self, client: Client, strategies: Sequence[AnyGraph], **options: Unpack[WorkerOptions]
    ) -> Worker:
        options["graceful_timeout"] = limits.WAIT_SECONDS
        worker = Worker(client, strategies, **options)
        for name, executor in worker._service._executors.items():
            executor.run = partial(self._run_job, executor.run)  # type: ignore[method-assign]
            newest = worker._service.programs[name][-1].manifest
            self._graphs[name] = newest.version, newest.fingerprint
        return worker

    async def _run_job(
        self, run: Callable[[Job, Attempt], Awaitable[Report]], job: Job, attempt: Attempt
    ) -> Report:
        if self._orders:  # A poll that was still open has brought it. It goes to the next worker.
            await activity.wait_for_worker_shutdown()
            raise Superseded
        task = asyncio.current_task()
        assert task
        self._jobs[task] = partial(effects.began, job, attempt)
        task.add_done_callback(self._jobs.pop)
        return await run(job, attempt)

    async def _until_stopped(self, line: str, fields: dict[str, Any]) -> None:
        self._serves = True
        self._take_signals()  # Again, since a user's module may have taken them.
        self._send("serving", line, fields, self._graphs)
        await self._leaving.wait()

    def _take_signals(self) -> None:
        """Ctrl-C reaches the supervisor too, and it counts them."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._obey("stop"))

    def _listen(self) -> None:
        order = None
        with suppress(OSError):
            for line in self._lines:
                self._obey(order := json.loads(line))
                if order == "retire" or not self._serves:
                    self._unwanted.set()
        if order == "stop":  # The supervisor has had a second signal.
            os._exit(1)
        self._obey("stop")
        self._unwanted.set()

    def _obey(self, order: str) -> None:
        if not self._loaded.is_set():  # Nothing is open yet, and an import may hang.
            os._exit(0)
        if order not in self._orders:
            self._orders.add(order)
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._leave, order)

    def _leave(self, order: str) -> None:
        if self._main and not (self._serves or self._leaving.is_set()):
            self._main.cancel()
        self._leaving.set()
        self._loop.call_later(self._grace_seconds, self._cut_off, order)
        if order == "retire":
            self._say_when_retired()

    def _cut_off(self, order: str) -> None:
        for task, has_begun_to_act in self._jobs.items():
            if order == "stop" or not has_begun_to_act():
                task.cancel()

    def _say_when_retired(self) -> None:
        """Any other job could yet start a step, as a batch of local nodes does."""
        if not all(has_begun_to_act() for has_begun_to_act in self._jobs.values()):
            self._loop.call_later(_POLL_SECONDS, self._say_when_retired)
            return
        if count := len(self._jobs):
            logger.info("Effects that the old code had begun will finish on it: %d.", count)
        self._send("retired")

    def _end_if_stuck(self) -> None:
        """For a worker that was retired, has no supervisor, or was stopped as it started."""
        self._unwanted.wait()
        cut_off = time.monotonic() + self._grace_seconds
        while (jobs := [*self._jobs.values()]) and (
            time.monotonic() < cut_off
            or ("stop" not in self._orders and any(has_begun() for has_begun in jobs))
        ):
            time.sleep(_POLL_SECONDS)
        time.sleep(_CLOSING_SECONDS)
        os._exit(1)


def _check_syntax(path: str) -> None:
    """A module that only a step imports would otherwise fail after the good code has gone."""
    try:
        compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise InvalidValue(f"Cannot load {path}: {type(error).__name__}: {error}") from None


def _described(error: BaseException) -> str:
    text = str(error) if isinstance(error, PerdureError) else f"{type(error).__name__}: {error}"
    place = place_of(error.__cause__ or error)
    return text if text.endswith(place) else text + place
