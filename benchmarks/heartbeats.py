"""Counts the heartbeats of one 10 s effect, by the server's own metrics. `faults` runs it."""

import asyncio
import http.client
import re
from contextlib import closing

import perdure
from benchmarks.in_flight import Task, in_flight
from benchmarks.scratch import stock_server, worker_process
from perdure_workflows.temporal.ports import HOST, free_port

TARGET = 3
_COUNTER = re.compile(
    r'^service_requests\{(?=.*operation="RecordActivityTaskHeartbeat)'
    r'(?=.*service_name="frontend").* (\d+)$',
    re.MULTILINE,
)


def received(port):
    with closing(http.client.HTTPConnection(HOST, port)) as connection:
        connection.request("GET", "/metrics")
        return sum(map(int, _COUNTER.findall(connection.getresponse().read().decode())))


async def measure():
    """Prints the count, and returns whether it met the target."""
    port = free_port()
    async with (
        stock_server(f"--metrics-port={port}") as server,
        worker_process("benchmarks.in_flight", server.remote_environment()),
    ):
        client = await perdure.connect(server.address, store=server.store_url)
        task = Task(node="ten_second_effect", diary=server.folder / "diary")
        assert (await (await client.start(in_flight, task)).result(timeout=120)).worked
        await asyncio.sleep(2)  # The server publishes its counters once a second.
        count = received(port)
    assert count, "Every effect begins with a heartbeat, so the server's counter was not found."
    verdict = "met" if count <= TARGET else "MISSED"
    print(f"Heartbeats for a 10 s effect, by default: {count}; target {TARGET}: {verdict}")
    return count <= TARGET
