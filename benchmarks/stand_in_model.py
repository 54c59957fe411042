"""The stand-in model of `agents`, in a process of its own. It is a script, not a model.

It calls the tool once in each of ten replies, and then gives the sum of the tool's results.
"""

import asyncio
import sys
from contextlib import asynccontextmanager

from perdure.standin import StandIn, calls

CALLS = 10


def script(request):
    results = [int(each["content"]) for each in request.messages if each["role"] == "tool"]
    if len(results) < CALLS:
        [name] = request.tools
        return calls((name, {"number": len(results) + 1}))
    return str(sum(results))


@asynccontextmanager
async def serving():
    """Yields its URL."""
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", __name__, **pipes)
    try:
        yield (await process.stdout.readuntil()).decode().strip()
    finally:
        process.stdin.close()
        await process.wait()


if __name__ == "__main__":
    with StandIn(script) as standin:
        print(standin.url, flush=True)
        sys.stdin.read()
