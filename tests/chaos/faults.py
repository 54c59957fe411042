"""Two workers, a Temporal and a PostgreSQL of the chaos run's own, and what is done to them."""

import asyncio
import os
import signal
import time

WORKERS = 2
FAULTS = {"kill": 5, "freeze": 3, "deploy": 1, "restart_temporal": 1, "restart_postgres": 1}
_WAKING_SECONDS = 8


class Fleet:
    def __init__(self, rng, project, temporal, postgres):
        self.rng, self.project, self.temporal, self.postgres = rng, project, temporal, postgres
        self.version, self.workers = 1, []
        self._awake_at = 0.0

    @property
    def awake(self):
        """No worker may still make a call that it had begun before it was frozen."""
        return time.monotonic() > self._awake_at

    async def fill(self):
        for worker in self.workers:
            assert worker.alive, f"{worker.log.name} ended by itself: {worker.popen.returncode}"
        while len(self.workers) < WORKERS:
            await self._add()

    async def _add(self):
        arguments = ("tests.chaos.orders", "--segment-events", "10")
        self.workers.append(
            await self.project.worker(*arguments, env={"VERSION": str(self.version)})
        )

    async def kill(self):
        self.workers.pop(self.rng.randrange(WORKERS)).kill()

    async def freeze(self):
        worker, self._awake_at = self.rng.choice(self.workers), float("inf")
        worker.signal(signal.SIGSTOP)
        await asyncio.sleep(self.rng.uniform(1, 8))
        worker.signal(signal.SIGCONT)
        self._awake_at = time.monotonic() + _WAKING_SECONDS

    async def deploy(self):
        """Rolls the next version out, so that two serve at once for a while."""
        self.version += 1
        for _ in range(WORKERS):
            await self._add()
            await self.workers.pop(0).stop()

    async def restart_temporal(self):
        os.kill(self.temporal.info().pid, signal.SIGKILL)
        await self.temporal.ensure()

    async def restart_postgres(self):
        await asyncio.to_thread(self.postgres.stop)
        await asyncio.sleep(self.rng.uniform(0, 3))
        await asyncio.to_thread(self.postgres.start)
