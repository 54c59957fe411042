"""The embedded server: Temporal's own dev server, in the background, with its data in a folder.

The server inherits a lock on `server.pid` and holds it for as long as it lives. The kernel drops
that lock however the server ends, so a pid read under it is never a stale or a recycled one.
"""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

from perdure_protocol.errors import Unavailable
from perdure_workflows.temporal.ports import HOST, answers, free_port

if sys.platform != "win32":
    import fcntl

logger = logging.getLogger("perdure.server")

RETENTION = timedelta(days=30)
START_TIMEOUT_S = 60
STOP_TIMEOUT_S = 10

_POLL_S = 0.03

# Together with SQLite's WAL, these make a step four times as quick as on a stock dev server.
_TUNING = {
    "system.enableActivityEagerExecution": True,
    "history.transferProcessorMaxPollRPS": 1000,
    # Otherwise no timer fires in under a second, which delays noticing a lost worker.
    "history.timerProcessorMaxTimeShift": "100ms",
    # A run is deleted only once its close is acknowledged. By default `erase` would take 30 s.
    "history.transferProcessorUpdateAckInterval": "1s",
    # Otherwise a run that fills a history in under a second waits for that second to end.
    "history.workflowIdReuseMinimalInterval": "0s",
    "matching.enableFairness": True,
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
}


@dataclass(frozen=True)
class ServerInfo:
    address: str
    ui_url: str
    pid: int
    started: bool = False
    """Whether the call that returned this is the one that started the server."""


def default_folder() -> Path:
    return Path(os.environ.get("PERDURE_HOME") or ".perdure")


class EmbeddedServer:
    """The one server of a folder, shared by every process that names the folder."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = (folder or default_folder()).expanduser().absolute()
        self.log_file = self.folder / "server.log"
        self._pid_file = self.folder / "server.pid"
        self._ports_file = self.folder / "server.json"
        self._ready_file = self.folder / "server.ready"

    @property
    def store_url(self) -> str:
        return f"sqlite:///{self.folder / 'store.db'}"

    def info(self) -> ServerInfo | None:
        """The server, if it is up and ready."""
        pid, ports = self._living_pid(), self._saved_ports()
        if pid is None or ports is None or not self._ready_file.exists():
            return None
        return ServerInfo(f"{HOST}:{ports[0]}", f"http://{HOST}:{ports[1]}", pid)

    async def ensure(self) -> ServerInfo:
        """The server, started if need be. It outlives this process."""
        if sys.platform == "win32":
            raise Unavailable(
                "The embedded server needs Linux, macOS or WSL. "
                "Run `temporal server start-dev` and set TEMPORAL_ADDRESS to its address."
            )
        if info := await self._serving():
            return info
        try:
            self._create_folder()
            async with self._turn_to_start():
                return await self._serving() or await self._start()
        except OSError as error:
            raise Unavailable(
                f"Cannot start the embedded server in {self.folder}: {error}. "
                "Set PERDURE_HOME to a folder that you can write to."
            ) from error

    def stop(self) -> bool:
        """Stops the server and keeps its data. False if none was running."""
        pid = self._living_pid()
        if pid is None:
            return False
        self._ready_file.unlink(missing_ok=True)
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.kill(pid, ending)
            deadline = time.monotonic() + STOP_TIMEOUT_S
            while time.monotonic() < deadline:
                if self._living_pid() != pid:
                    return True
                time.sleep(_POLL_S)
        raise Unavailable(f"The embedded server (pid {pid}) does not stop. See {self.log_file}.")

    async def _serving(self) -> ServerInfo | None:
        """Like `info`, but waits out a server that was just killed and still holds its lock."""
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while (info := self.info()) and not await answers(info.address):
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"The embedded server (pid {info.pid}) does not answer at {info.address}. "
                    "Run `perdure server stop`, then try again."
                )
            await asyncio.sleep(_POLL_S)
        return info

    def _create_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError), (self.folder / ".gitignore").open("x") as file:
            file.write("*\n")

    @asynccontextmanager
    async def _turn_to_start(self) -> AsyncIterator[None]:
        with (self.folder / "start.lock").open("a") as file:
            while not _try_lock(file.fileno(), fcntl.LOCK_EX):
                await asyncio.sleep(_POLL_S)
            try:
                yield
            finally:  # Closing is not enough: a child forked meanwhile would keep the lock.
                fcntl.flock(file, fcntl.LOCK_UN)

    async def _start(self) -> ServerInfo:
        from perdure_workflows.temporal.binary import ensure_temporal

        # A server that is alive but not ready was left by a process that died while starting it.
        await asyncio.to_thread(self.stop)
        binary = await ensure_temporal()
        port, ui_port = await asyncio.to_thread(self._choose_ports)
        self._spawn(binary, port, ui_port)
        try:
            await self._prepare(f"{HOST}:{port}")
        except BaseException:
            await asyncio.to_thread(self.stop)
            raise
        self._ready_file.touch()
        if info := self.info():
            return replace(info, started=True)
        raise self._failure("ended as it started")

    def _choose_ports(self) -> tuple[int, int]:
        """Reuses the last start's ports if possible, since running workers reconnect to them."""
        last_port, last_ui_port = self._saved_ports() or (None, None)
        port = free_port(preferred=last_port)
        ui_port = free_port(preferred=last_ui_port, other_than=port)
        if last_port not in (None, port):
            logger.warning(
                "Port %s is taken, so the embedded server moves to %s. Restart its workers.",
                last_port,
                port,
            )
        self._ports_file.write_text(json.dumps({"port": port, "ui_port": ui_port}))
        return port, ui_port

    def _spawn(self, binary: Path, port: int, ui_port: int) -> None:
        command = [str(binary), "server", "start-dev", "--log-level=error"]
        command += [f"--ip={HOST}", f"--port={port}", f"--ui-port={ui_port}"]
        command += ["--db-filename=temporal.db", "--sqlite-pragma=journal_mode=WAL"]
        command += [f"--dynamic-config-value={k}={json.dumps(v)}" for k, v in _TUNING.items()]
        # The server needs none of this process's credentials, nor its settings for other servers.
        environment = {k: v for k, v in os.environ.items() if k in ("PATH", "HOME", "TMPDIR")}

        self._ready_file.unlink(missing_ok=True)
        with self._pid_file.open("w") as pid_file, self.log_file.open("w") as log:
            fcntl.flock(pid_file, fcntl.LOCK_EX)
            # The shell exits at once, so the server is nobody's child and leaves no zombie here.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" & echo $! > "$0"', self._pid_file, *command],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[pid_file.fileno()],
                start_new_session=True,
                check=True,
            )

    async def _prepare(self, address: str) -> None:
        """Waits until the server answers with its retention and search attributes in place."""
        deadline = time.monotonic() + START_TIMEOUT_S
        while not await _try_to_configure(address):
            if self._living_pid() is None:
                raise self._failure("ended as it started")
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready in {START_TIMEOUT_S} s")
            await asyncio.sleep(_POLL_S)

    def _failure(self, what: str) -> Unavailable:
        last_words = self.log_file.read_text(errors="replace").strip().rpartition("\n")[2]
        return Unavailable(
            f"The embedded server {what}: {last_words[:300] or 'it logged nothing'}. "
            f"See {self.log_file}, or set TEMPORAL_ADDRESS to use another server."
        )

    def _living_pid(self) -> int | None:
        try:
            with self._pid_file.open() as file:
                if not _try_lock(file.fileno(), fcntl.LOCK_SH):
                    return int(file.read())
                fcntl.flock(file, fcntl.LOCK_UN)  # As in `_turn_to_start`.
                return None
        except (OSError, ValueError):
            return None

    def _saved_ports(self) -> tuple[int, int] | None:
        try:
            saved = json.loads(self._ports_file.read_text())
            return int(saved["port"]), int(saved["ui_port"])
        except (OSError, ValueError, KeyError, TypeError):
            return None


async def _try_to_configure(address: str) -> bool:
    from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest
    from temporalio.client import Client
    from temporalio.service import RPCError

    from perdure_workflows.temporal.fresh_runtime import on_own_runtime
    from perdure_workflows.temporal.search_attributes import OF_LABELS, ensure_search_attributes

    request = UpdateNamespaceRequest(namespace="default")
    request.config.workflow_execution_retention_ttl.FromTimedelta(RETENTION)
    try:
        async with asyncio.timeout(10):
            client = await on_own_runtime(lambda: Client.connect(address))
            await client.workflow_service.update_namespace(request)
            await ensure_search_attributes(client, OF_LABELS)
            return await ensure_search_attributes(client)
    except (RuntimeError, RPCError, TimeoutError, Unavailable):
        return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
