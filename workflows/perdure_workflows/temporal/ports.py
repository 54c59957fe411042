"""Finds free loopback ports for the embedded server, and checks whether a server responds."""

import asyncio
import ipaddress
import secrets
import socket
import time
from contextlib import closing

from perdure_protocol.errors import Unavailable

HOST = "127.0.0.1"

# Below the ephemeral range used by outgoing connections, so a port stays free for a restart.
_PORTS = range(20_000, 32_000)
_RELEASE_TIMEOUT_S = 1
_ANSWER_TIMEOUT_S = 2
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def free_port(*, preferred: int | None = None, other_than: int | None = None) -> int:
    """Returns the preferred port, waiting briefly for its release, or else any free port."""
    deadline = time.monotonic() + _RELEASE_TIMEOUT_S
    while preferred is not None and preferred != other_than and time.monotonic() < deadline:
        if _is_free(preferred):
            return preferred
        time.sleep(0.02)
    for _ in range(100):
        port = secrets.choice(_PORTS)
        if port != other_than and _is_free(port):
            return port
    raise Unavailable(f"No port on {HOST} is free. Set TEMPORAL_ADDRESS to use another server.")


async def answers(address: str) -> bool:
    """Whether a gRPC server responds. A bare connect would succeed even on a dying one."""
    host, _, port = address.rpartition(":")
    try:
        async with asyncio.timeout(_ANSWER_TIMEOUT_S):
            reader, writer = await asyncio.open_connection(host, int(port))
            with closing(writer):
                writer.write(_HTTP2_PREFACE)
                return bool(await reader.read(1))
    except OSError:
        return False


def _is_free(port: int) -> bool:
    try:
        # Like Temporal's listener, this disregards the lingering connections of a dead server.
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True
