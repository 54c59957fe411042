"""The demo's outside world: a shop, which outlives the workers and counts what they do to it."""

import json
import os
import threading
from collections import Counter
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

SETTING = "DEMO_SHOP"

_ANSWERS = {
    "order": {"item": "teapot", "paid_dollars": 42.5},
    "delivery": {"status": "delivered", "courier_note": "The box was crushed."},
}


def ask(service: str, **fields: Any) -> Any:
    """Calls the shop, from a worker."""
    connection = HTTPConnection(os.environ[SETTING], timeout=60)
    try:
        connection.request("POST", f"/{service}", json.dumps(fields))
        return json.load(connection.getresponse())
    finally:
        connection.close()


class Shop(ThreadingHTTPServer):
    """It never answers the first call about a delivery, so a worker can be killed in mid-step."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.calls: Counter[str] = Counter()
        self.refunds: dict[str, int] = {}
        """Cents, by idempotency key."""
        self.holding = threading.Event()
        self._closing = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self.shutdown()
        self.server_close()

    def answer(self, service: str, fields: dict[str, Any]) -> Any:
        self.calls[service] += 1
        if service == "refund":
            self.refunds.setdefault(fields["key"], fields["cents"])
            return f"receipt-{list(self.refunds).index(fields['key']) + 1}"
        if service == "delivery" and not self.holding.is_set():
            self.holding.set()
            self._closing.wait()
        return _ANSWERS[service]


class _Handler(BaseHTTPRequestHandler):
    server: Shop

    def do_POST(self) -> None:
        fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = self.server.answer(self.path.removeprefix("/"), fields)
        with suppress(ConnectionError):  # The worker that asked was killed.
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def log_message(self, format: str, *args: Any) -> None:
        """Keeps the access log out of the story."""
