"""What the benchmarks stand on: an embedded server in a scratch folder, and worker processes."""

import asyncio
import os
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from perdure_workflows.temporal.embedded import EmbeddedServer


@dataclass(frozen=True)
class Scratch:
    folder: Path
    address: str
    store_url: str

    def environment(self, **settings):
        """For a process that is to use this server. It has no store, unless a setting names one."""
        return os.environ | {"TEMPORAL_ADDRESS": self.address} | settings


@asynccontextmanager
async def scratch_server():
    with tempfile.TemporaryDirectory() as folder:
        server = EmbeddedServer(Path(folder))
        try:
            yield Scratch(server.folder, (await server.ensure()).address, server.store_url)
        finally:
            server.stop()


@asynccontextmanager
async def worker_process(target, environment):
    """`perdure worker`, once it is serving. Leaving kills it."""
    command = [sys.executable, "-m", "perdure", "worker", target]
    pipe = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    process = await asyncio.create_subprocess_exec(*command, env=environment, **pipe)
    try:
        await process.stdout.readuntil(b"Serving")
        draining = asyncio.create_task(process.stdout.read())  # Or a full pipe would stall it.
        yield process
        draining.cancel()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
