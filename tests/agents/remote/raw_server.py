"""An MCP server written by hand, so that it starts quickly and can misbehave.

Over HTTP it runs in the test's process. As a program, `raw_server.py FILE [modern]` speaks
stdio, handles one request at a time, and writes each one to FILE.
"""

import json
import os
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODERN = "2026-07-28"
PAY = {"name": "pay", "inputSchema": {"type": "object"}}
LOOK = {"name": "look", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
CHANGED = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
DROP = object()
"""Closes the socket with no response."""


@dataclass
class Http:
    """Any HTTP response. A dict as its body is sent as JSON-RPC, and a list as events."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


def says(text):
    return {"result": {"resultType": "complete", "content": [{"type": "text", "text": text}]}}


def fails(code, message="No."):
    return {"error": {"code": code, "message": message}}


def page(*tools, **more):
    return {"result": {"tools": list(tools), **more}}


def events(*messages):
    return Http(200, list(messages), {"Content-Type": "text/event-stream"})


def usual(request, modern):
    about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "raw", "version": "1"}}
    match request["method"]:
        case "server/discover" if modern:
            hints = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
            return {"result": {"supportedVersions": [MODERN], **about, **hints}}
        case "initialize":
            return {"result": {"protocolVersion": "2025-11-25", **about}}
        case "ping":
            return {"result": {}}
        case "tools/list":
            return page(PAY, LOOK)
        case "tools/call":
            return says("Paid.")
    return fails(-32601)


class Server(ThreadingHTTPServer):
    """Set `on[METHOD]` to a reply, or to a function of the request. None is the usual reply."""

    request_queue_size = 64

    def __init__(self, modern=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.modern, self.session, self.on, self.requests = modern, "first", {}, []
        self.release = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/hush?token=hush"
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def count(self, method):
        return sum(request.get("method") == method for request in self.requests)

    def held(self, request):
        """Gives the usual reply once `release` is set."""
        self.release.wait()

    def stop_listening(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # A client that gave up is expected.
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers.get("Mcp-Session-Id", server.session) != server.session:
            return self._respond(Http(404), None)
        server.requests.append(request := request | {"headers": self.headers, "path": self.path})
        reply = server.on.get(request.get("method"))
        reply = reply(request) if callable(reply) else reply
        if "id" not in request or "method" not in request:
            return self._respond(Http(202), None)
        return self._respond(reply or usual(request, server.modern), request["id"])

    def do_GET(self):
        self._respond(Http(405), None)

    do_DELETE = do_GET

    def _respond(self, reply, id):
        if reply is DROP:
            return
        reply = reply if isinstance(reply, Http) else Http(200, reply)
        body, headers = reply.body, dict(reply.headers)
        if isinstance(body, dict):
            body = json.dumps({"jsonrpc": "2.0", "id": id, **body})
            headers["Content-Type"] = "application/json"
        if isinstance(body, list):
            messages = [each if "method" in each else {"id": id, **each} for each in body]
            body = "".join(f"data: {json.dumps({'jsonrpc': '2.0', **m})}\n\n" for m in messages)
        if not self.server.modern:
            headers["Mcp-Session-Id"] = self.server.session
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(body.encode()), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def serve_stdio(log, modern):
    """A call's arguments say what it does: `wait` for a file, `die`, or `reply` with that."""
    print("Listening on stdio...", flush=True)  # Real servers also print what is not JSON.
    for line in sys.stdin:
        request = json.loads(line)
        with log.open("a") as file:
            print(os.getpid(), request["method"], file=file)
        arguments = request.get("params", {}).get("arguments", {})
        while "wait" in arguments and not Path(arguments["wait"]).exists():
            time.sleep(0.01)
        if "die" in arguments:
            os._exit(1)
        if "id" in request:
            reply = arguments.get("reply") or usual(request, modern)
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


if __name__ == "__main__":
    serve_stdio(Path(sys.argv[1]), modern=sys.argv[2:] == ["modern"])
