"""Faults that part a living worker from its Temporal. `tests/chaos` uses them too."""

import asyncio
import ctypes
import os
import signal
import time
from contextlib import closing, suppress

SHORT_TIMEOUT = ("--heartbeat-timeout", "2.5")


async def stall(pid, seconds):
    os.kill(pid, signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


async def restart(server):
    """Kills an `EmbeddedServer`, and starts it again on the same port and data."""
    os.kill(server.info().pid, signal.SIGKILL)
    await server.ensure()


def hold_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)  # Unlike CDLL, PyDLL keeps the GIL during a call.


class SlowLink:
    """A TCP relay on loopback, at `address`. It holds each byte for `delay_seconds`, each way."""

    def __init__(self, target):
        self._host, _, self._port = target.rpartition(":")
        self._connections = set()
        self.delay_seconds = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        self.drop_connections()

    def drop_connections(self):
        for connection in self._connections:
            connection.cancel()

    def _accept(self, reader, writer):
        self._connections.add(connection := asyncio.create_task(self._join(reader, writer)))
        connection.add_done_callback(self._connections.discard)

    async def _join(self, near_reader, near_writer):
        with closing(near_writer), suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(self._host, self._port)
            await asyncio.gather(
                self._carry(near_reader, far_writer), self._carry(far_reader, near_writer)
            )

    async def _carry(self, reader, writer):
        """Reads on while earlier bytes wait, so that the delay does not limit the bandwidth."""
        waiting = asyncio.Queue()

        async def deliver():
            with closing(writer):
                while (chunk := await waiting.get()) and not writer.is_closing():
                    due, data = chunk
                    await asyncio.sleep(due - time.monotonic())
                    writer.write(data)

        async with asyncio.TaskGroup() as group:
            group.create_task(deliver())
            with suppress(OSError):
                while data := await reader.read(65536):
                    waiting.put_nowait((time.monotonic() + self.delay_seconds, data))
            waiting.put_nowait(None)
