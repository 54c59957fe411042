"""What events, turns and children cost: `python -m benchmarks.keys`.

One worker process serves them. The backlog of one key is measured at two sizes, with no worker up.
"""

import asyncio
import statistics
import time

from pydantic import BaseModel

import perdure
from benchmarks.scratch import scratch_server, worker_process
from perdure import END, START, Strategy

ROUNDS = 30
BACKLOGS = (100, 1_000)


class Order(BaseModel):
    key: str = ""


def with_one_step(name, **options):
    strategy = Strategy(name, Order, **options)
    strategy.chain(START, strategy.node(name="step")(lambda state: None), END)
    return strategy


plain = with_one_step("plain")
exclusive = with_one_step("exclusive", exclusive=lambda state: state.key)
parent = Strategy("parent", Order)
parent.chain(START, parent.child("child", plain, input=lambda state: state), END)
listening = Strategy("listening", Order)
hear = listening.receive(Order, name="hear", key=lambda state: state.key)(lambda state, event: None)
listening.chain(START, hear, END)


async def timed(work):
    began = time.perf_counter()
    await work
    return (time.perf_counter() - began) * 1000


async def whole_run(client, strategy):
    await (await client.start(strategy, Order(key="one"))).result()


async def delivery(client, key, *, by_key):
    run = await client.start(listening, Order(key=key))
    await run.wait()
    closed = asyncio.create_task(client.temporal.get_workflow_handle(run.id).result())

    async def deliver():
        await (client.publish(listening, Order(), key=key) if by_key else run.send(Order()))
        await closed

    return await timed(deliver())


async def line(client, count):
    runs = [await client.start(exclusive, Order(key=f"line {count}")) for _ in range(count)]
    await client.temporal.get_workflow_handle(runs[-1].id).result()


def report(what, times):
    print(f"{what}: {statistics.median(times):.0f} ms ({min(times):.0f} to {max(times):.0f})")


async def main():
    async with scratch_server() as server:
        client = await perdure.connect(server.address, store=server.store_url)
        async with worker_process(__file__, server.remote_environment()):
            for strategy in (plain, exclusive, parent):
                times = [await timed(whole_run(client, strategy)) for _ in range(ROUNDS)]
                report(f"A whole run of '{strategy.name}'", times)
            for what, by_key in {"A message": False, "An event": True}.items():
                times = [
                    await delivery(client, f"{what} {n}", by_key=by_key) for n in range(ROUNDS)
                ]
                report(f"{what}, until its run has closed", times)
            for count in (30, 300):
                each = await timed(line(client, count)) / count
                print(f"{count} runs of one key: {each:.0f} ms each")
        published = 0
        for size in BACKLOGS:
            publish = lambda: timed(client.publish(listening, Order(), key="backlog"))  # noqa: E731
            times = [await publish() for _ in range(size - published)]
            report(f"A publish behind {size} events of its key, with no worker", times[-ROUNDS:])
            published = size


if __name__ == "__main__":
    asyncio.run(main())
