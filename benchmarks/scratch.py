"""What the benchmarks stand on: servers in scratch folders, and worker processes."""

import asyncio
import os
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from temporalio.testing import WorkflowEnvironment

from perdure_workflows.temporal.binary import ensure_temporal
from perdure_workflows.temporal.embedded import EmbeddedServer


@dataclass(frozen=True)
class Scratch:
    folder: Path
    address: str
    store_url: str

    def environment(self, **settings):
        """For a process that is to use this server. It has no store, unless a setting names one."""
        return os.environ | {"TEMPORAL_ADDRESS": self.address} | settings

    def remote_environment(self, **settings):
        """For a worker with default settings, which does not take this for its embedded server."""
        elsewhere = {"PERDURE_HOME": str(self.folder / "unused"), "PERDURE_STORE": self.store_url}
        environment = self.environment(**elsewhere | settings)
        environment.pop("PERDURE_HEARTBEAT_TIMEOUT", None)
        return environment


@asynccontextmanager
async def scratch_server():
    with tempfile.TemporaryDirectory() as folder:
        server = EmbeddedServer(Path(folder))
        try:
            yield Scratch(server.folder, (await server.ensure()).address, server.store_url)
        finally:
            server.stop()


@asynccontextmanager
async def stock_server(*flags):
    """Temporal's dev server on a file, with none of the embedded server's tuning."""
    with tempfile.TemporaryDirectory() as folder:
        async with await WorkflowEnvironment.start_local(
            dev_server_existing_path=str(await ensure_temporal()),
            dev_server_database_filename=f"{folder}/temporal.db",
            dev_server_log_level="never",
            dev_server_extra_args=flags,
        ) as server:
            address = server.client.service_client.config.target_host
            yield Scratch(Path(folder), address, f"sqlite:///{folder}/store.db")


@asynccontextmanager
async def worker_process(target, environment, *flags):
    """`perdure worker`, once it is serving. Leaving kills it."""
    command = [sys.executable, "-m", "perdure", "worker", target, *flags]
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
