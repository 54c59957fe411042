"""The supervisor of `worker --reload`. It runs no user code, so no edit can break it.

After each save it runs its own command line again, as a worker (`reloading_worker.py`). It retires
the old worker only once the new one serves. The two talk over a socket, in lines of JSON:

    to a worker     first the modules that steps have imported, then "retire" or "stop"
    from a worker   ["loading", stamps], ["files", stamps], ["imported", path], ["failed", reason],
                    ["serving", line, fields, graphs], ["retired"]
"""

import asyncio
import json
import logging
import os
import socket
import sys
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import typer

from perdure.cli import output, reloading_files
from perdure.cli.connect import open_client
from perdure.cli.ctrl_c import stop_signal
from perdure_protocol.errors import PerdureError, Unavailable

if TYPE_CHECKING:
    from perdure_worker.health import Probes

logger = logging.getLogger("perdure.cli")

_CHANNEL = "PERDURE_RELOAD_CHANNEL"
_SLOW_SECONDS = 2.0  # A reload that waits longer than this for the old worker says so.
_LINE_BYTES = 2**24


def channel_to_supervisor() -> socket.socket | None:
    """None unless a supervisor started this process."""
    if (descriptor := os.environ.pop(_CHANNEL, None)) is None:
        return None
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)
    return channel


async def supervise(health_host: str, health_port: int | None, *, json: bool) -> None:
    if sys.platform == "win32":
        raise Unavailable("--reload needs Linux, macOS or WSL. Leave it out, and restart by hand.")
    if find_spec("watchfiles") is None:
        raise Unavailable("--reload needs a file watcher. Run `pip install 'perdure[reload]'`.")
    async with AsyncExitStack() as stack:
        probes = None
        if health_port is not None:  # Workers overlap, so none of them could hold the port.
            from perdure_worker.health import Probes

            probes = await stack.enter_async_context(Probes(health_host, health_port))
        code = await _Supervisor(probes, as_json=json).run()
    raise typer.Exit(code)


@dataclass(eq=False)
class _Worker:
    process: asyncio.subprocess.Process
    channel: asyncio.StreamWriter
    saved: list[str]
    """The files whose change it was started for."""
    wanted: bool = True
    takes_steps: bool = False
    announcement: tuple[str, dict[str, Any]] | None = None
    """Kept until no older worker takes steps."""
    graphs: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By strategy: its newest version, and that graph's fingerprint."""

    def tell(self, message: object) -> None:
        if not self.channel.is_closing():
            self.channel.write(f"{json.dumps(message)}\n".encode())

    def dismiss(self, how: str) -> None:
        self.wanted = False
        self.tell(how)


class _Supervisor:
    def __init__(self, probes: "Probes | None", *, as_json: bool) -> None:
        self._probes, self._as_json = probes, as_json
        self._stopping, self._tasks, self._code = stop_signal(), asyncio.TaskGroup(), 0
        self._workers: list[_Worker] = []
        self._newest: _Worker | None = None
        self._serving: _Worker | None = None
        self._files: reloading_files.Stamps = {}
        """Those of the newest worker, whether or not it came to serve."""
        self._imported_by_steps: set[str] = set()
        self._graphs: dict[str, list[tuple[int, str]]] = {}
        """By strategy: each graph that has been served, in order."""
        self._announced = False

    async def run(self) -> int:
        async with self._tasks:  # It ends once every worker has.
            watching = self._tasks.create_task(self._start_after_each_save())
            await self._stopping.wait()
            watching.cancel()
            for worker in self._workers:
                worker.dismiss("stop")
            if self._probes:
                self._probes.stopping()
            if any(worker.graphs for worker in self._workers):
                output.note("Stopping once the running steps have finished.")
        return self._code

    async def _start_after_each_save(self) -> None:
        saved: list[str] = []
        while True:
            worker = await self._start(saved)
            saved = await reloading_files.until_changed(self._files)
            if worker.wanted and worker is not self._serving:  # It is out of date before it serves.
                worker.dismiss("retire")
                saved = list(dict.fromkeys([*worker.saved, *saved]))

    async def _start(self, saved: list[str]) -> _Worker:
        # These stand until the worker names its own, in case it dies before that.
        self._newest, self._files = None, reloading_files.stamps(self._files)
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours, limit=_LINE_BYTES)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                *sys.orig_argv[1:],
                env=os.environ | {_CHANNEL: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
            )
        worker = self._newest = _Worker(process, writer, saved)
        worker.tell(sorted(self._imported_by_steps))
        self._workers.append(worker)
        self._tasks.create_task(self._follow(worker, reader))
        return worker

    async def _follow(self, worker: _Worker, reader: asyncio.StreamReader) -> None:
        listening = self._tasks.create_task(self._listen(worker, reader))
        code = await worker.process.wait()
        await asyncio.wait([listening], timeout=0.5)  # A process that it forked may hold its end.
        worker.channel.close()
        self._workers.remove(worker)
        if worker is self._serving:
            self._serving = None
            if self._probes:
                self._probes.stopping()
            if self._stopping.is_set():
                self._code = code if code >= 0 else 128 - code
        if worker.wanted and not self._stopping.is_set():
            if self._files:
                how = f"exited with {code}" if code >= 0 else f"was ended by signal {-code}"
                self._report(worker, f"The worker {how}.")
            else:  # It has refused its flags, which no save can mend.
                self._code = 1
                self._stopping.set()
        self._announce()

    async def _listen(self, worker: _Worker, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionResetError, BrokenPipeError):
            while (line := await reader.readline()).endswith(b"\n"):
                self._take(worker, json.loads(line))

    def _take(self, worker: _Worker, message: list[Any]) -> None:
        match message:
            case ["loading", files] if worker is self._newest:
                self._files.clear()
                self._files |= files
            case ["files", files] if worker is self._newest:
                self._files |= files | self._files  # A file's first reading is the oldest.
            case ["imported", path]:
                self._imported_by_steps.add(path)
            case ["failed", reason] if worker.wanted:
                worker.dismiss("retire")
                if not reloading_files.changed(self._files):  # Else it read half of a save.
                    self._report(worker, reason)
            case ["serving", line, fields, graphs]:
                worker.takes_steps = True
                if worker.wanted:
                    worker.announcement = line, fields
                    worker.graphs = {name: tuple(graph) for name, graph in graphs.items()}
                    self._replace_with(worker)
            case ["retired"]:
                worker.takes_steps = False
                self._announce()

    def _replace_with(self, worker: _Worker) -> None:
        if self._serving:
            self._serving.dismiss("retire")
        elif self._probes:
            self._tasks.create_task(self._be_ready(self._probes))
        self._serving = worker
        for name, graph in worker.graphs.items():
            earlier = self._graphs.setdefault(name, [])
            if earlier[-1:] != [graph]:
                if warning := _what_open_runs_do(name, graph, earlier):
                    logger.warning(warning)
                earlier.append(graph)
        self._announce()
        asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._say_why_slow, worker)

    async def _be_ready(self, probes: "Probes") -> None:
        try:
            client = await open_client()
        except PerdureError as error:
            logger.warning("/readyz cannot ask Temporal: %s", error)
        else:
            if self._serving and self._serving.wanted:
                probes.serving(client.temporal)

    def _say_why_slow(self, worker: _Worker) -> None:
        if worker.wanted and worker is self._serving and worker.announcement:
            logger.info("The new code serves. Waiting for steps that the old code had begun.")

    def _announce(self) -> None:
        worker = self._serving
        if not (worker and worker.wanted and worker.announcement):
            return
        if any(other.takes_steps for other in self._workers if other is not worker):
            return
        (line, fields), worker.announcement = worker.announcement, None
        if self._announced:
            line = f"Reloaded after a change to {_listed(worker.saved)}. {line}"
            fields |= {"message": "Reloaded", "changed": worker.saved}
        self._announced = True
        if self._as_json:
            output.print_json(fields, compact=True)
        else:
            output.say(line)

    def _report(self, worker: _Worker, reason: str) -> None:
        if self._serving and self._serving is not worker:
            message = "The change to %s is not served: %s\nThe last good code keeps serving."
            logger.error(message, _listed(worker.saved), reason)
        else:
            logger.error("%s\nNothing is served. The next save tries again.", reason)


def _what_open_runs_do(name: str, graph: tuple[int, str], earlier: list[tuple[int, str]]) -> str:
    """A warning, if serving `graph` after `earlier` can leave a run with no graph to go on with."""
    version, highest = graph[0], max((number for number, _ in earlier), default=0)
    mend = f"To let it go on, raise version= to {highest + 1}."
    if version < highest:
        return (
            f"'{name}' is back at version {version}. An open run that started on version {highest} "
            f"or moved to it cannot move back, and is blocked at its next step. {mend}"
        )
    same_number = [each for each in earlier if each[0] == version]
    if same_number[-1:] in ([], [graph]):
        return ""
    if graph in earlier:
        return (
            f"'{name}' is back on a graph that it had before as version {version}. An open run "
            f"that moved off this graph cannot move back, and is blocked at its next step. {mend}"
        )
    return (
        f"The graph of '{name}' has changed, and is still version {version}. An open run moves to "
        "it at its next step, or is blocked if it cannot: `perdure check` says which. A run that "
        "has moved does not move back if you undo the change."
    )


def _listed(paths: list[str]) -> str:
    names = [os.path.relpath(path) for path in paths[:3]]
    return ", ".join(names) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
