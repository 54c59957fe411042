"""The inbox's speed and a worker's memory with many runs parked: `python -m benchmarks.inbox`.

It asks a fresh `perdure api` over HTTP, with no worker up. The first request counts too, cold as it
is. Then it reads every page, to see that each request comes exactly once.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time

import httpx

from benchmarks.parking import parked

TARGET_SECONDS, SEARCH_SECONDS, TARGET_MB, FLAT_RATIO = 1, 2, 300, 1.1
SECRET = "only-for-this-benchmark"


async def timed(http, path, **parameters):
    began = time.perf_counter()
    page = (await http.get(path, params=parameters)).raise_for_status().json()
    return time.perf_counter() - began, page


async def measure(http, runs, repeats):
    firsts = [(await timed(http, "/api/approvals"))[0] for _ in range(repeats)]
    print(
        f"First page of the inbox, with {runs} parked runs: {statistics.median(firsts):.3f} s "
        f"(cold {firsts[0]:.3f}, slowest of {repeats} {max(firsts):.3f})"
    )
    found, times, cursor = [], [], ""
    while cursor is not None:
        seconds, page = await timed(http, "/api/approvals", cursor=cursor)
        found += [request["run"] for request in page["items"]]
        times.append(seconds)
        cursor = page["next"]
    print(f"Slowest of all {len(times)} pages: {max(times):.3f} s, for {len(set(found))} requests")
    print(f"First page of runs: {(await timed(http, '/api/runs'))[0]:.3f} s")
    print(f"Runs by version: {(await timed(http, '/api/versions'))[0]:.3f} s")
    is_quick = max(firsts) < TARGET_SECONDS and len(found) == len(set(found)) == runs
    return await search(http, runs) and is_quick


async def search(http, runs):
    """The first search has to list every run. The second, as when a person types on, need not."""
    met = True
    for which, number in (("first", runs // 2 + 7), ("second", runs - 3)):
        seconds, page = await timed(http, "/api/approvals/search", q=f"A{number}", order="deadline")
        print(f"The {which} search for one request: {seconds:.3f} s")
        found = [request["run"] for request in page["items"]]
        met &= found == [f"refund-{number}"] and seconds < SEARCH_SECONDS
    return met


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2_000)
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()
    async with parked(options.runs) as (environment, memory):
        print(
            f"Worker's memory by quarter of the runs: {', '.join(f'{mb:.0f}' for mb in memory)} MB"
        )
        lean = max(memory) < TARGET_MB and memory[-1] <= FLAT_RATIO * memory[1]
        api = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "perdure", "api", "--port", "0", "--json"),
            env=environment | {"PERDURE_API_TOKENS": f"benchmark:view:{SECRET}"},
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            url = json.loads(await api.stdout.readline())["url"]
            headers = {"Authorization": f"Bearer {SECRET}"}
            async with httpx.AsyncClient(base_url=url, headers=headers, timeout=60) as http:
                return 0 if await measure(http, options.runs, options.repeats) and lean else 1
        finally:
            api.kill()
            await api.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
