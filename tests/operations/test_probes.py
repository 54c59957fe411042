"""A worker's liveness and readiness."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import perdure
from perdure_worker import health
from perdure_worker.health import Probes
from perdure_workflows.temporal.embedded import EmbeddedServer
from perdure_workflows.temporal.ports import free_port
from tests.operations.probing import answers, get
from tests.support.waiting import eventually

OK = (200, "ok")
SLOW = """
    import asyncio, os
    from pydantic import BaseModel
    from perdure import END, START, Strategy
    from tests.support import bank

    class Nothing(BaseModel): ...

    slow = Strategy(os.environ["STRATEGY"], Nothing)

    @slow.lifespan
    async def warm_up():
        await asyncio.to_thread(bank.call, "warm up")
        yield None

    @slow.effect
    def pay(state: Nothing) -> None:
        bank.call("pay")

    slow.chain(START, pay, END)
"""


async def test_a_worker_is_alive_throughout_and_ready_only_while_it_serves(project, client, bank):
    port = free_port()
    bank.hold("warm up")
    bank.hold("pay")
    worker = project.spawn("worker", project.write("slow.py", SLOW), "--health-port", port)
    await eventually(lambda: bank.calls("warm up"), timeout=60)
    assert (await get(port, "/livez"), await get(port, "/readyz")) == (OK, (503, "starting"))
    bank.release("warm up")
    await answers(port, "/readyz", OK)
    assert (await get(port, "/"))[0] == 404

    await client.start(project.name, {})
    await eventually(lambda: bank.calls("pay"))
    worker.signal(signal.SIGTERM)
    await answers(port, "/readyz", (503, "stopping"))
    assert await get(port, "/livez") == OK
    bank.release("pay")
    assert await worker.exited() == 0


@pytest.mark.slow
async def test_without_temporal_a_worker_is_alive_and_not_ready(tmp_path):
    server, port = EmbeddedServer(tmp_path), free_port()
    try:
        client = await perdure.connect((await server.ensure()).address)
        async with Probes("127.0.0.1", port) as probes:
            probes.serving(client.temporal)
            await answers(port, "/readyz", OK)
            await asyncio.to_thread(server.stop)
            await answers(port, "/readyz", (503, "Temporal does not answer"))
            assert await get(port, "/livez") == OK
    finally:
        server.stop()


async def test_a_blocked_event_loop_fails_liveness(monkeypatch):
    monkeypatch.setattr(health, "ANSWER_SECONDS", 0.2)
    async with Probes("127.0.0.1", port := free_port()):
        with ThreadPoolExecutor(1) as thread:  # Waiting for it blocks this loop.
            blocked = thread.submit(asyncio.run, get(port, "/livez")).result()
        assert blocked == (503, "the event loop is blocked")
        await answers(port, "/livez", OK)


async def test_a_port_that_is_taken_or_impossible_is_refused():
    async with Probes("127.0.0.1", port := free_port()):
        with pytest.raises(perdure.Unavailable, match="another --health-port"):
            await Probes("127.0.0.1", port).__aenter__()
    with pytest.raises(perdure.InvalidValue, match="1 to 65535"):
        Probes("127.0.0.1", 70_000)
