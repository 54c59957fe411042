"""A stand-in for a model. It is not one: a Python function writes every reply.

It serves Chat Completions over real HTTP on loopback, so all else in a demo or a test is real.

    def script(request: Request) -> Reply:
        if request.results:
            return f"It is {request.results[0]}."
        return calls(("weather", {"city": "Oslo"}))

    with StandIn(script) as standin:
        model = Model("stand-in", base_url=standin.url)  # or standin.env, for another process
"""

import json
import re
import threading
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from typing import Any, Self, TypeAlias

__all__ = ["Raw", "Reply", "Request", "StandIn", "Stream", "calls"]


@dataclass(frozen=True)
class Request:
    """One request as it arrived. Header names are in lower case."""

    body: dict[str, Any]
    headers: Mapping[str, str] = field(repr=False)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(self.body["messages"])

    @property
    def tools(self) -> list[str]:
        """The names of the tools on offer."""
        return [tool["function"]["name"] for tool in self.body.get("tools", [])]

    @property
    def results(self) -> list[str]:
        """The tool results that the prompt ends with, in order."""
        last = takewhile(lambda message: message["role"] == "tool", reversed(self.messages))
        return [message["content"] for message in last][::-1]


@dataclass(frozen=True)
class Raw:
    """An exact HTTP response, for errors and for servers that misbehave. A dict goes as JSON."""

    body: str | dict[str, Any]
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stream:
    """An exact stream of deltas. With no `finish_reason`, it breaks off after the last."""

    deltas: Iterable[dict[str, Any]]
    finish_reason: str | None = "stop"


Reply: TypeAlias = str | dict[str, Any] | Raw | Stream
"""Text, or an assistant message, which may hold a `finish_reason`; or an exact response."""


def calls(*wanted: tuple[str, dict[str, Any]]) -> dict[str, Any]:
    """A reply that calls tools, each given as its name and its arguments."""
    tool_calls = [
        {
            "id": f"call_{uuid.uuid4().hex[:12]}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for name, arguments in wanted
    ]
    return {"content": None, "tool_calls": tool_calls}


class StandIn:
    """Serves `script` until the `with` block ends. It counts four characters as a token.

    Each request has a thread of its own, so a script may block to hold one in flight.
    """

    def __init__(self, script: Callable[[Request], Reply]) -> None:
        self.script = script
        self.requests: list[Request] = []
        self._server = _Server(self)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    @property
    def env(self) -> dict[str, str]:
        """The environment that points a worker at this stand-in."""
        return {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "stand-in"}

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, standin: StandIn) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.standin = standin


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request(body, {name.lower(): value for name, value in self.headers.items()})
        self.server.standin.requests.append(request)
        try:
            reply = self.server.standin.script(request)
        except Exception:
            problem = f"The stand-in's script raised:\n{traceback.format_exc(limit=-1)}"
            reply = Raw({"error": {"message": problem, "code": "script_raised"}}, status=400)
        with suppress(ConnectionError):  # The worker that asked may have been killed.
            self._send(request, reply)

    def _send(self, request: Request, reply: Reply) -> None:
        if isinstance(reply, str):
            reply = {"content": reply}
        if isinstance(reply, dict):
            reply = _dress(request, reply)
        if isinstance(reply, Stream):
            self._begin(200, {"Content-Type": "text/event-stream"})
            for event in _events(request, reply):
                self.wfile.write(f"data: {event}\n\n".encode())
        else:
            text = reply.body if isinstance(reply.body, str) else json.dumps(reply.body)
            self._begin(reply.status, {"Content-Type": "application/json", **reply.headers})
            self.wfile.write(text.encode())

    def _begin(self, status: int, headers: Mapping[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Keeps the access log off the terminal."""


def _dress(request: Request, reply: dict[str, Any]) -> Raw | Stream:
    """Turns a message into a stream or a whole completion, as the request asked."""
    message = {"role": "assistant", **reply}
    finish = message.pop("finish_reason", "tool_calls" if reply.get("tool_calls") else "stop")
    if request.body.get("stream"):
        return Stream(_deltas(message), finish)
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return Raw(_completion("chat.completion", [choice], usage=_usage(request, message)))


def _deltas(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield {key: value for key, value in message.items() if key not in ("content", "tool_calls")}
    content = message.get("content") or ""
    for piece in [content] if isinstance(content, list) else re.findall(r"\S+\s*|\s+", content):
        yield {"content": piece}
    for index, call in enumerate(message.get("tool_calls") or []):
        yield {"tool_calls": [{"index": index, **call}]}


def _events(request: Request, stream: Stream) -> Iterator[str]:
    def chunk(choices: list[dict[str, Any]], **more: Any) -> str:
        return json.dumps(_completion("chat.completion.chunk", choices, **more))

    sent = []
    for delta in stream.deltas:
        sent.append(delta)
        yield chunk([{"index": 0, "delta": delta, "finish_reason": None}])
    if stream.finish_reason:
        yield chunk([{"index": 0, "delta": {}, "finish_reason": stream.finish_reason}])
        if request.body.get("stream_options", {}).get("include_usage"):
            yield chunk([], usage=_usage(request, sent))
        yield "[DONE]"


def _completion(kind: str, choices: list[dict[str, Any]], **more: Any) -> dict[str, Any]:
    about = {"id": "stand-in", "object": kind, "created": 0, "model": "stand-in"}
    return {**about, "choices": choices, **more}


def _usage(request: Request, answer: object) -> dict[str, int]:
    read, written = (len(json.dumps(part)) // 4 for part in (request.messages, answer))
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
