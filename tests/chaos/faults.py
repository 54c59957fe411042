"""Two workers, a Temporal and a PostgreSQL of the chaos run's own, and what is done to them.

Faults overlap, but each worker and each server has one at a time.
"""

import asyncio
import signal
import time
from collections import defaultdict

from benchmarks import outages
from tests.support.waiting import eventually

WORKERS = 2
FAULTS = {
    "kill": 8,
    "freeze": 6,
    "hold_gil": 5,
    "deploy": 1,
    "stall_temporal": 2,
    "restart_temporal": 2,
    "slow_link": 3,
    "restart_postgres": 2,
}
"""How often each kind comes, relative to the others."""
GIL_SECONDS = 5
_SERVER_AWAY = ("Cannot reach Temporal", "is unavailable")


class Fleet:
    def __init__(self, rng, project, temporal, link, postgres):
        self.rng, self.project, self.link = rng, project, link
        self.temporal, self.postgres = temporal, postgres
        self.version, self.workers = 1, []
        self.killed_at = {}
        """By pid, for each worker that was sent SIGKILL."""
        self._turns = defaultdict(asyncio.Lock)

    async def start(self):
        self.workers = [await self._new_worker() for _ in range(WORKERS)]

    def check(self):
        for worker in self.workers:
            ended = not worker.alive and worker.popen.pid not in self.killed_at
            assert not ended, f"{worker.log.name} ended by itself: {worker.popen.returncode}"

    async def _new_worker(self):
        """A worker exits if a server is away as it starts. Like a supervisor, this tries again."""
        arguments = ("tests.chaos.orders", "--segment-events", "10", *outages.SHORT_TIMEOUT)
        while True:
            worker = self.project.spawn("worker", *arguments, env={"VERSION": str(self.version)})
            await eventually(lambda w=worker: "Serving" in w.output or not w.alive, timeout=120)
            if worker.alive:
                return worker
            assert any(words in worker.output for words in _SERVER_AWAY), worker.output

    def _slot(self):
        """A worker that has no fault now, if there is one."""
        free = [slot for slot in range(WORKERS) if not self._turns[slot].locked()]
        return self.rng.choice(free or range(WORKERS))

    async def kill(self):
        async with self._turns[slot := self._slot()]:
            self.check()
            self.killed_at[self.workers[slot].popen.pid] = time.time()
            self.workers[slot].kill()
            self.workers[slot] = await self._new_worker()

    async def freeze(self):
        async with self._turns[slot := self._slot()]:
            await outages.stall(self.workers[slot].popen.pid, self.rng.uniform(1, 6))

    async def hold_gil(self):
        async with self._turns[slot := self._slot()]:
            self.workers[slot].signal(signal.SIGUSR1)  # `orders` has the handler.
            await asyncio.sleep(GIL_SECONDS)

    async def deploy(self):
        """Rolls the next version out, so that two serve at once for a while."""
        self.version += 1
        for slot in range(WORKERS):
            async with self._turns[slot]:
                self.check()
                old, self.workers[slot] = self.workers[slot], await self._new_worker()
            await old.stop()

    async def stall_temporal(self):
        async with self._turns["temporal"]:
            await outages.stall(self.temporal.info().pid, self.rng.uniform(2, 8))

    async def restart_temporal(self):
        async with self._turns["temporal"]:
            await outages.restart(self.temporal)

    async def slow_link(self):
        async with self._turns["link"]:
            self.link.delay_seconds = 1
            await asyncio.sleep(self.rng.uniform(2, 6))
            self.link.delay_seconds = 0

    async def restart_postgres(self):
        async with self._turns["postgres"]:
            await asyncio.to_thread(self.postgres.stop)
            await asyncio.sleep(self.rng.uniform(0, 3))
            await asyncio.to_thread(self.postgres.start)
