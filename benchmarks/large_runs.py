"""What it costs to read a large run: `python -m benchmarks.large_runs`.

A map has an effect in each item. It is read while paused near its end, and again once closed, by a
fresh `perdure api` over HTTP, and by `perdure log`. The API's cost is the CPU time of its process,
which only Linux gives this precisely.
"""

import argparse
import asyncio
import json
import resource
import statistics
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from pydantic import BaseModel

import perdure
from benchmarks.scratch import scratch_server, worker_process
from perdure import END, START, Strategy

SMALL, LARGE = 1_000, 10_000
SHARE_OF_FIRST, HEALTH_SECONDS = 0.2, 0.2
PAUSED_AT = 0.9
FIRST_LOOKS = 3  # Their mean counts. On a shared machine, even CPU time varies by a third.
SECRET = "only-for-this-benchmark"
WARM_UP = "warm-up"
LOOK, PAGE = "overview?effects=100", "log?order=newest&changes=true&limit=50"


class Letter(BaseModel):
    to: int
    sent: bool = False


class Mailing(BaseModel):
    count: int
    text: str = ""
    sent: int = 0


letter = Strategy("bench-letter", Letter)


@letter.effect
async def post(state, ctx):
    state.sent = True


letter.chain(START, post, END)


def addressed(state):
    return [Letter(to=number) for number in range(state.count)]


def counted(state, letters):
    state.sent = sum(each.sent for each in letters)


mailing = Strategy("bench-mailing", Mailing)
mailing.chain(START, mailing.map("each", letter, over=addressed, into=counted), END)


@dataclass
class Api:
    http: httpx.AsyncClient
    pid: int
    slowest_health: float = 0.0

    def cpu_seconds(self):
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(each.read_text().split()[0]) for each in threads) / 1e9

    def megabytes(self):
        pages = Path(f"/proc/{self.pid}/statm").read_text().split()[1]
        return int(pages) * resource.getpagesize() / 2**20

    async def cost(self, run_id, path):
        """The CPU time of one request, during which `/healthz` is asked ten times a second."""
        before = self.cpu_seconds()
        request = asyncio.create_task(self.http.get(f"/api/runs/{run_id}/{path}"))
        while not (await asyncio.wait([request], timeout=0.1))[0]:
            began = time.perf_counter()
            (await self.http.get("/healthz")).raise_for_status()
            self.slowest_health = max(self.slowest_health, time.perf_counter() - began)
        request.result().raise_for_status()
        return self.cpu_seconds() - before


@asynccontextmanager
async def fresh_api(environment):
    """It has read a tiny run, so that no figure includes what a process does only once."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "perdure", "api", "--port", "0", "--json"),
        env=environment | {"PERDURE_API_TOKENS": f"benchmark:view:{SECRET}"},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        url = json.loads(await process.stdout.readline())["url"]
        headers = {"Authorization": f"Bearer {SECRET}"}
        async with httpx.AsyncClient(base_url=url, headers=headers, timeout=600) as http:
            for path in (LOOK, PAGE):
                await Api(http, process.pid).cost(WARM_UP, path)
            yield Api(http, process.pid)
    finally:
        process.kill()
        await process.wait()


async def command_cost(environment, *words):
    """The CPU time of a command, its start-up included."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "perdure", *words),
        env=environment,
        stdout=asyncio.subprocess.DEVNULL,
    )
    if await process.wait():
        sys.exit(f"`perdure {' '.join(words)}` failed.")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


async def measure(environment, run_id):
    async with fresh_api(environment) as api:
        found = {"cold page": await api.cost(run_id, PAGE)}
        found["same page"], health = await api.cost(run_id, PAGE), api.slowest_health
    async with fresh_api(environment) as api:
        empty = api.megabytes()
        found["first look"] = await api.cost(run_id, LOOK)
        found["second look"] = await api.cost(run_id, LOOK)
        found["oldest page"] = await api.cost(run_id, "log?changes=true&limit=50")
        grown = api.megabytes() - empty
        found["preview"] = await api.cost(run_id, "rollback?to=0")
        found["slowest /healthz"] = max(health, api.slowest_health)
    firsts = [found["first look"]]
    while len(firsts) < FIRST_LOOKS:
        async with fresh_api(environment) as api:
            firsts.append(await api.cost(run_id, LOOK))
    found["first look"] = statistics.mean(firsts)
    found["perdure log"] = await command_cost(environment, "log", run_id)
    found["--last 50"] = await command_cost(environment, "log", run_id, "--last", "50")
    figures = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in found.items())
    print(f"{figures}; the API grew by {grown:.0f} MB", flush=True)
    return found


async def pause_near_end(run, items):
    reader = run._reader()
    while (left := PAUSED_AT * items - (await reader.view()).run.step) > 0:
        await asyncio.sleep(max(0.05, left / 500))
    await run.pause()
    if (await run.wait()).status != "paused":
        sys.exit(f"A map of {items} items ended before it could be paused. Give it more.")


def targets(kind, small, large, growth):
    def cheap(name, than):
        return all(each[name] <= SHARE_OF_FIRST * each[than] for each in (small, large))

    grew = large["first look"] / small["first look"]
    return {
        f"{kind}: a second look costs at most a fifth of the first": cheap(
            "second look", "first look"
        ),
        f"{kind}: so does a page of the log": cheap("same page", "first look")
        and cheap("oldest page", "first look"),
        f"{kind}: so does the newest page of the large run, cold": (
            large["cold page"] <= SHARE_OF_FIRST * large["first look"]
        ),
        f"{kind}: the first look grew {grew:.1f} times, and the run {growth:.1f}": grew <= growth,
        f"{kind}: /healthz answers within {HEALTH_SECONDS} s": all(
            each["slowest /healthz"] <= HEALTH_SECONDS for each in (small, large)
        ),
    }


async def main(sizes):
    found, steps = {"open": [], "closed": []}, {"open": [], "closed": []}
    async with scratch_server() as server:
        client = await perdure.connect(server.address, store=server.store_url)
        environment = server.environment(PERDURE_STORE=server.store_url)
        async with worker_process(f"{__file__}:mailing", environment):
            tiny = {"count": 40, "text": "Long enough to go to the store. " * 500}
            await (await client.start(mailing, tiny, id=WARM_UP)).result()
            for items in sizes:
                run = await client.start(mailing, {"count": items}, id=f"mailing-{items}")
                await pause_near_end(run, items)
                for kind in found:
                    if kind == "closed":
                        await run.resume()
                        await run.result()
                    steps[kind].append((await run.status()).step)
                    print(f"{items} items, {kind} at step {steps[kind][-1]}: ", end="")
                    found[kind].append(await measure(environment, run.id))
    met = {}
    for kind, (fewer, more) in steps.items():
        met |= targets(kind, *found[kind], more / fewer)
    for target, reached in met.items():
        print(f"{'met' if reached else 'MISSED'}: {target}")
    return all(met.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs=2, default=[SMALL, LARGE])
    sys.exit(not asyncio.run(main(parser.parse_args().items)))
