"""The neutral request, reply and fault, and the server that every stand-in runs on."""

import json
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from urllib.parse import parse_qsl, unquote, urlsplit

from perdure.standin import Raw

ENDINGS = ("normal", "length", "refusal", "filtered", "abnormal")
ERRORS = ("bad_key", "no_quota", "unknown_model", "rate_limit", "overloaded", "server_error")
MID_STREAM = (
    "error_event",  # The provider's error event. If no stream was asked for, "overloaded".
    "disconnect",  # The connection drops inside the HTTP body.
    "cut_short",  # The HTTP body ends cleanly, but the reply is not whole.
    "hang_mid_stream",  # Like "hang", it lasts until the stand-in closes.
)
FAULTS = (*ERRORS, "too_long", "hang", *MID_STREAM)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict | str = field(default_factory=dict)  # A str is sent as it is, to be bad JSON.
    id: str | None = None  # By default, a new one in the provider's style.

    @property
    def json(self):
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


@dataclass(frozen=True)
class Image:
    data: bytes | None  # None if it came as a link.
    media_type: str | None
    source: str  # "user" or "tool"
    url: str | None = None


@dataclass
class Turn:
    """One message. Each tool result is a turn of its own, however the API packs them."""

    role: str  # "user", "assistant" or "tool"
    text: str = ""
    calls: list = field(default_factory=list)
    images: list = field(default_factory=list)
    thinking: list = field(default_factory=list)
    call_id: str | None = None
    is_error: bool = False  # Only Anthropic and Gemini can say so.


@dataclass
class Request:
    path: str
    query: dict
    headers: dict = field(repr=False)  # Names are in lower case.
    body: dict
    model: str = ""
    stream: bool = False
    instructions: str = ""
    turns: list = field(default_factory=list)
    tools: list = field(default_factory=list)  # The names on offer.
    schema: dict | None = None  # The output schema asked for.
    caching: bool = True  # Whether the provider would cache this prompt.

    @property
    def results(self):
        """The texts of the tool results since the model's last turn."""
        last = takewhile(lambda turn: turn.role != "assistant", reversed(self.turns))
        return [turn.text for turn in last if turn.role == "tool"][::-1]

    @property
    def images(self):
        return [image for turn in self.turns for image in turn.images]

    @property
    def thinking(self):
        """The thinking of earlier replies that came back intact."""
        return [text for turn in self.turns for text in turn.thinking if text]


@dataclass(frozen=True)
class Usage:
    input: int = 100  # All of it, with `cached` and `cache_write`.
    output: int = 20  # All of it, with `reasoning`.
    cached: int = 0
    cache_write: int = 0
    reasoning: int = 0


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)
    thinking: str = ""
    usage: Usage = Usage()
    ending: str = "normal"  # One of ENDINGS.

    def __post_init__(self):
        assert self.ending in ENDINGS, f"{self.ending!r} is not one of {ENDINGS}"


@dataclass(frozen=True)
class Fault:
    kind: str  # One of FAULTS.
    retry_after_seconds: float = 1  # For "rate_limit".
    reply: Reply = Reply("This reply is never finished.")  # Half is sent before a MID_STREAM fault.

    def __post_init__(self):
        assert self.kind in FAULTS, f"{self.kind!r} is not one of {FAULTS}"


class Refused(Exception):
    """The provider would not take this request. Holds the `Raw` that it would send."""


class StandIn:
    """Serves `script` until the `with` block ends. Each request has a thread of its own.

    A subclass speaks one API. `route` says whether a path is its own and `credential` finds the
    key. `read` fills in the neutral view or raises `Refused`. `whole`, `events`, `error_event`,
    `error` and `describe` write the responses, and check each against the SDK's types.
    """

    prefix = ""

    def __init__(self, script, *, key="stand-in", models=None, shutdown=None):
        self.script, self.key, self.models, self.shutdown = script, key, models, shutdown
        self.requests, self.lookups, self.refusals, self.failures = [], [], [], []
        self.lookup_fault = None
        self.closed = threading.Event()
        self.load_sdk()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.standin = self
        self.url = f"http://127.0.0.1:{self._server.server_port}{self.prefix}"

    @property
    def env(self):
        """The environment that points the provider's SDK at this stand-in."""
        return {self.url_variable: self.url, self.key_variable: self.key}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()
        assert not self.failures, f"The {self.api} stand-in failed:\n" + "\n".join(self.failures)

    def frame(self, event):
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"

    def respond(self, method, request):
        """Returns a `Raw` or a list of stream frames, and the fault that interrupts it, if any."""
        (self.lookups if method == "GET" else self.requests).append(request)
        try:
            self._admit(method, request)
            if method == "GET":
                reply = self.lookup_fault or Raw(self.describe(request.model))
            else:
                self.read(request)
        except Refused as refused:
            self.refusals.append(refused.args[0].body["error"]["message"])
            return refused.args[0], None
        return self._render(request, reply if method == "GET" else self.script(request))

    def _admit(self, method, request):
        if not self.route(method, request):
            raise Refused(Raw({"error": {"message": f"No {method} {request.path} here."}}, 404))
        if self.credential(request) != self.key:
            raise Refused(self.error(Fault("bad_key"), request))
        if self.models is not None and request.model not in self.models:
            raise Refused(self.error(Fault("unknown_model"), request))

    def _render(self, request, reply):
        if isinstance(reply, Raw):
            return reply, None
        fault = None
        if isinstance(reply, Fault):
            if reply.kind == "hang":
                return None, "hang"
            if reply.kind == "error_event" and not request.stream:
                reply = Fault("overloaded")
            if reply.kind not in MID_STREAM:
                return self.error(reply, request), None
            fault, reply = reply.kind, reply.reply
        if isinstance(reply, str):
            reply = Reply(reply)
        if not request.caching:
            reply = replace(reply, usage=replace(reply.usage, cached=0, cache_write=0))
        if not request.stream:
            return self.whole(request, reply), fault
        events = list(self.events(request, reply))
        if fault:
            events = events[: max(1, min(len(events) - 1, (len(events) + 1) // 2))]
        if fault == "error_event":
            events.append(self.error_event(len(events)))
        return [self.frame(event) for event in events], fault


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # With chunks, a client can tell a dropped stream from an end.
    disable_nagle_algorithm = True

    def do_POST(self):
        standin = self.server.standin
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if len(sent) < int(self.headers.get("Content-Length", 0)):
            return  # The worker was killed while it asked.
        url = urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        try:
            body = json.loads(sent or "{}")
            request = Request(unquote(url.path), dict(parse_qsl(url.query)), headers, body)
            response, fault = standin.respond(self.command, request)
        except Exception:
            standin.failures.append(problem := traceback.format_exc())
            response, fault = Raw({"error": {"message": problem}}, status=400), None
        self.close_connection = True
        with suppress(ConnectionError):  # The worker that asked may have been killed.
            if response is not None:
                self._send(response, fault)
            if fault in ("hang", "hang_mid_stream"):
                standin.closed.wait()

    do_GET = do_POST

    def _send(self, response, fault):
        if isinstance(response, Raw):
            text = response.body if isinstance(response.body, str) else json.dumps(response.body)
            chunks = [text[: len(text) // 2] if fault else text]
            status, headers = response.status, {"content-type": "application/json"}
            headers |= {name.lower(): value for name, value in response.headers.items()}
        else:
            chunks, status, headers = response, 200, {"content-type": "text/event-stream"}
        self.send_response(status)
        for name, value in {**headers, "transfer-encoding": "chunked"}.items():
            self.send_header(name, value)
        self.send_header("connection", "close")
        self.end_headers()
        for chunk in filter(None, map(str.encode, chunks)):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        if fault not in ("disconnect", "hang_mid_stream"):
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, format, *args):
        """Keeps the access log off the terminal."""
