"""What every SDK's HTTP client is made to do: keep to one origin, and leave timing to the node."""

import ssl
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

import httpx2

# The SDKs give up after 600 s of silence, though the node's timeout may allow far more.
_TIMEOUT = httpx2.Timeout(None, connect=5)


class Redirected(httpx2.RequestError):
    """The SDKs report this as they would a broken connection, so `NoAnswer` has its name."""


@cache
def certificates() -> ssl.SSLContext:
    """Shared by all clients, since loading them is most of what a new one costs."""
    return httpx2.create_ssl_context()


def hooks(*on_request: Callable[[httpx2.Request], Awaitable[None]]) -> dict[str, list[Any]]:
    return {"request": [_lift_timeout, *on_request], "response": [_stay_at_origin]}


async def _lift_timeout(request: httpx2.Request) -> None:
    request.extensions["timeout"] = _TIMEOUT.as_dict()


async def _stay_at_origin(response: httpx2.Response) -> None:
    """Keys and headers would follow a redirect."""
    if response.has_redirect_location:
        here = response.request.url
        there = here.join(response.headers["location"])
        # A port is None where it is its scheme's own, so a host may move from http to https.
        is_same_server = (there.host, there.port) == (here.host, here.port)
        if not (is_same_server and there.scheme in (here.scheme, "https")):
            raise Redirected("to another origin")
