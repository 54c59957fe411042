import asyncio
import http.client
from contextlib import closing

from tests.support.waiting import eventually


async def get(port, path, headers=None):
    """The status and text of a page on loopback, or None if nothing listens yet."""

    def fetch():
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            try:
                connection.request("GET", path, headers=headers or {})
            except ConnectionRefusedError:
                return None
            response = connection.getresponse()
            return response.status, response.read().decode().strip()

    return await asyncio.to_thread(fetch)


async def answers(port, path, expected):
    async def matches():
        return await get(port, path) == expected

    await eventually(matches)
