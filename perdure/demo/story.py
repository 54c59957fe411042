"""The demo's story. Each figure is read from the run's history or counted by the shop."""

import asyncio
import subprocess
import time
from dataclasses import dataclass
from typing import Protocol

from perdure.demo.stage import POLL_S, Stage
from perdure_protocol.errors import PerdureError
from perdure_workflows.runs.views import LogEntry, Status

CLAIM = "My teapot (order A1) arrived in pieces. I would like my money back."


class Audience(Protocol):
    def chapter(self, title: str) -> None: ...

    def remark(self, words: str) -> None: ...

    def entry(self, entry: LogEntry) -> None: ...


@dataclass(frozen=True)
class Figures:
    status: str
    version: int | None
    workers_started: int
    workers_killed: int
    seconds_to_resume: float | None
    """From the SIGKILL until the next step was recorded, the new worker's start-up included."""
    model_requests: int
    order_lookups: int
    delivery_checks: int
    migrations: int
    refund_calls: int
    refunds: int
    refunded_cents: int


class Story:
    def __init__(self, stage: Stage, audience: Audience) -> None:
        self._stage, self._audience = stage, audience
        self._run = stage.client.run("refund-A1")
        self._told = 0

    async def tell(self) -> Figures:
        worker = await self._begin()
        worker, seconds_to_resume = await self._crash(worker)
        await self._redeploy(worker)
        status = await self._approve()
        shop, workers = self._stage.shop, self._stage.workers
        return Figures(
            status=status.status,
            version=status.version,
            workers_started=len(workers),
            workers_killed=sum(process.returncode == -9 for process in workers),
            seconds_to_resume=seconds_to_resume,
            model_requests=status.usage.requests,
            order_lookups=shop.calls["order"],
            delivery_checks=shop.calls["delivery"],
            migrations=sum(entry.kind == "migration" for entry in await self._run.log()),
            refund_calls=shop.calls["refund"],
            refunds=len(shop.refunds),
            refunded_cents=sum(shop.refunds.values()),
        )

    async def _begin(self) -> subprocess.Popen[bytes]:
        self._audience.chapter("A customer asks for a refund, and an agent takes the claim.")
        worker = await self._start_worker(version=1)
        self._audience.remark(f'The customer: "{CLAIM}"')
        claim = {"order_id": "A1", "messages": [{"role": "user", "content": CLAIM}]}
        await self._stage.client.start("refund", claim, id=self._run.id)
        while (await self._catch_up()).status == "working":
            if self._stage.shop.holding.is_set():
                break
            await asyncio.sleep(POLL_S * 5)
        await self._catch_up()
        return worker

    async def _crash(
        self, worker: subprocess.Popen[bytes]
    ) -> tuple[subprocess.Popen[bytes], float | None]:
        midway = self._stage.shop.holding.is_set()
        before = await (self._run.status() if midway else self._until("waiting"))
        moment = "in the middle of a tool call" if midway else "while the run waits"
        self._audience.chapter(f"Its worker is killed {moment}. Another takes over.")
        worker.kill()
        worker.wait()
        killed_at = time.time()
        self._audience.remark(f"Sent SIGKILL to process {worker.pid}.")
        successor = await self._start_worker(version=1)
        [request] = (await self._until("waiting")).approvals
        self._audience.remark(f"It waits at '{request.node}' with {request.shown['proposal']}.")
        steps = (e for e in await self._run.log() if e.kind == "step" and e.step > before.step)
        return successor, next((round(e.at.timestamp() - killed_at, 1) for e in steps), None)

    async def _redeploy(self, worker: subprocess.Popen[bytes]) -> None:
        self._audience.chapter(
            "Version 2 is deployed: 'approve' is now 'review', and dollars are now cents."
        )
        worker.terminate()
        while worker.poll() is None:
            await asyncio.sleep(POLL_S)
        self._audience.remark(f"Process {worker.pid} has stopped. The run needs none to wait.")
        await self._start_worker(version=2)

    async def _approve(self) -> Status:
        self._audience.chapter("A person approves. The run moves to version 2, and pays.")
        verdict = await self._run.approve(by="finance")
        if verdict.outcome == "refused":
            raise PerdureError(f"The demo's approval was refused: {verdict.reason}")
        status = await self._until("completed")
        state = await self._run.state()
        self._audience.remark(f"It ends with {state['proposal']} and {state['receipt']}.")
        return status

    async def _start_worker(self, *, version: int) -> subprocess.Popen[bytes]:
        worker = await self._stage.start_worker(version)
        self._audience.remark(f"Process {worker.pid} serves version {version}.")
        return worker

    async def _until(self, wanted: str) -> Status:
        while (status := await self._catch_up()).status == "working":
            await asyncio.sleep(POLL_S * 5)
        if status.status != wanted:
            raise PerdureError(f"The demo's run is {status.status}: {status.reason}")
        return status

    async def _catch_up(self) -> Status:
        """Tells what the log has gained."""
        status, log = await self._run.status(), await self._run.log()
        for entry in log[self._told :]:
            self._audience.entry(entry)
        self._told = max(self._told, len(log))
        return status
