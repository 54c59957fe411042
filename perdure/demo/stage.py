"""All that the demo sets up and takes down: a folder, a server, a shop, a model and workers."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from perdure.client.client import Client
from perdure.client.connecting import embedded
from perdure.demo import agent, shop
from perdure.standin import StandIn
from perdure_protocol.errors import PerdureError
from perdure_workflows.temporal import binary
from perdure_workflows.temporal.embedded import EmbeddedServer, ServerInfo

POLL_S = 0.02

_USERS_OWN = ("TEMPORAL_", "PERDURE_", "OTEL_")


@dataclass
class Stage:
    folder: Path
    server: ServerInfo
    client: Client
    shop: shop.Shop
    workers: list[subprocess.Popen[bytes]] = field(default_factory=list)

    async def start_worker(self, version: int) -> subprocess.Popen[bytes]:
        """A real `perdure worker` process, once it is serving."""
        log = self.folder / f"worker-{len(self.workers) + 1}.log"
        command = [sys.executable, "-m", "perdure", "worker", f"perdure.demo.version{version}"]
        with log.open("w") as file:
            process = subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        self.workers.append(process)
        while "Serving" not in log.read_text():
            if process.poll() is not None:
                raise PerdureError(f"The demo's worker did not start:\n{log.read_text()[-2000:]}")
            await asyncio.sleep(POLL_S)
        return process

    def kill_workers(self) -> None:
        for process in self.workers:
            process.kill()
            process.wait()


@asynccontextmanager
async def staged(model: str | None) -> AsyncIterator[Stage]:
    """It changes this process's environment, so that nothing reaches the user's own server."""
    for name in [n for n in os.environ if n.startswith(_USERS_OWN) and n != binary.SETTING]:
        del os.environ[name]
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = ",".join(filter(None, [bypassed, "127.0.0.1"]))
    os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-demo-")))
        the_shop = stack.enter_context(shop.Shop())
        os.environ |= {shop.SETTING: the_shop.address, "PERDURE_HOME": str(folder)}
        if model is None:
            os.environ |= stack.enter_context(StandIn(agent.stand_in)).env
        else:
            os.environ[agent.MODEL_SETTING] = model
        server = EmbeddedServer(folder)
        stack.callback(server.stop)
        stage = Stage(folder, await server.ensure(), await embedded(folder), the_shop)
        stack.callback(stage.kill_workers)
        yield stage
