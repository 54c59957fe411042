"""Answers an orchestrator's probes of a worker: /livez and /readyz."""

import asyncio
import socket
import threading
from collections.abc import Callable, Coroutine
from datetime import timedelta
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from perdure_protocol.errors import InvalidValue, Unavailable

ANSWER_SECONDS = 3.0

_Check = Callable[[], Coroutine[None, None, str | None]]


class Probes:
    """Serves the probes from its own thread, so that it can report a stuck event loop.

    Liveness needs only a running event loop: if it needed Temporal, an outage would restart every
    worker. Readiness needs the worker to be serving and Temporal to respond.
    """

    def __init__(self, host: str, port: int | None) -> None:
        """With no port, it does not listen."""
        if port is not None and not 0 < port < 2**16:
            raise InvalidValue(f"--health-port is {port}. Choose one from 1 to 65535.")
        self._host, self._port = host, port
        self._server: _Server | None = None
        self._temporal: Client | None = None
        self._idle = "starting"

    def serving(self, temporal: Client) -> None:
        self._temporal = temporal

    def stopping(self) -> None:
        self._temporal, self._idle = None, "stopping"

    async def __aenter__(self) -> Self:
        if self._port is None:
            return self
        checks: dict[str, _Check] = {"/livez": self._not_alive, "/readyz": self._not_ready}
        try:
            self._server = _Server((self._host, self._port), checks)
        except OSError as error:
            raise Unavailable(
                f"Cannot answer probes on {self._host}:{self._port}: {error.strerror}. "
                "Choose another --health-port or --health-host."
            ) from error
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._server is not None:
            await asyncio.to_thread(self._server.shutdown)
            self._server.server_close()

    async def _not_alive(self) -> str | None:
        return None  # Running at all proves that the event loop is alive.

    async def _not_ready(self) -> str | None:
        if (temporal := self._temporal) is None:
            return self._idle
        try:
            await temporal.workflow_service.describe_namespace(
                DescribeNamespaceRequest(namespace=temporal.namespace),
                timeout=timedelta(seconds=ANSWER_SECONDS - 1),
            )
        except RPCError:
            return "Temporal does not answer"
        return None


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: tuple[str, int], checks: dict[str, _Check]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.checks, self.loop = checks, asyncio.get_running_loop()
        super().__init__(address, _Handler)

    def handle_error(self, *arguments: Any) -> None:
        """Logs nothing, since a prober that disconnects early is harmless."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = ANSWER_SECONDS

    def do_GET(self) -> None:
        check = self.server.checks.get(self.path.partition("?")[0])
        if check is None:
            return self._answer(HTTPStatus.NOT_FOUND, "try /livez or /readyz")
        asked = asyncio.run_coroutine_threadsafe(check(), self.server.loop)
        try:
            trouble = asked.result(ANSWER_SECONDS)
        except TimeoutError:
            trouble = "the event loop is blocked"
        status = HTTPStatus.SERVICE_UNAVAILABLE if trouble else HTTPStatus.OK
        return self._answer(status, trouble or "ok")

    def _answer(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain")
        self.send_header("Content-Length", str(len(text) + 1))
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())

    def log_message(self, *arguments: Any) -> None:
        """Logs nothing, since probes come every few seconds."""
