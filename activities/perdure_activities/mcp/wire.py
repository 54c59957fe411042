"""Opens a server's transport, and notes what really passes over it for each request.

The `mcp` package reports a refused connection, an HTTP status and a server's own error all as
JSON-RPC errors, and discards a result that fails its validation. Whether a call may have run
depends on those differences.
"""

import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import anyio
import httpx2
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCError, JSONRPCNotification, JSONRPCRequest, JSONRPCResponse
from pydantic import ValidationError

from perdure_protocol import limits
from perdure_strategies.agents.tools import MCPTools

TCP_CONNECT_SECONDS = 20.0
NOTIFY_SECONDS = 5.0

Incoming = SessionMessage | Exception


@dataclass
class HttpResponse:
    status: int
    retry_after: str
    in_session: bool
    is_reply: bool
    """Its body is the server's JSON-RPC reply to the request, or a stream that leads to one."""


@dataclass
class Exchange:
    """What is known of one request."""

    rewrite: Callable[[Any], dict[str, Any]] | None = None
    """Turns the result into the one that the `mcp` package is shown."""
    sent: bool = False
    http: HttpResponse | None = None
    has_result: bool = False
    result: Any = None
    """The result as the server wrote it, whether or not it is valid."""
    ids: list[str] = field(default_factory=list)


_watched: ContextVar[Exchange | None] = ContextVar("perdure_mcp_exchange", default=None)


class Wire:
    def __init__(
        self, server: MCPTools, on_end: Callable[[], None], on_tools_changed: Callable[[], None]
    ) -> None:
        self._server = server
        self._on_end, self._on_tools_changed = on_end, on_tools_changed
        self._exchanges: dict[str, Exchange] = {}

    @contextmanager
    def watching(self, exchange: Exchange) -> Iterator[None]:
        """Notes in `exchange` what becomes of the request that this task makes."""
        token = _watched.set(exchange)
        try:
            yield
        finally:
            _watched.reset(token)
            for id in exchange.ids:
                self._exchanges.pop(id, None)

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[tuple["_Reader", "_Writer"]]:
        server = self._server
        async with AsyncExitStack() as stack:
            if server.url:
                opening = streamable_http_client(
                    server.url,
                    http_client=await stack.enter_async_context(self._http_client()),
                    max_sse_event_size=limits.STATE_BYTES,  # The default is less than one image.
                    keep_open_on_network_error=True,  # Or else one call's error ends them all.
                )
            else:
                program, *args = server.command
                process = StdioServerParameters(command=program, args=args, env=dict(server.env))
                opening = stdio_client(process)
            read, write = await stack.enter_async_context(opening)
            yield _Reader(read, self._receiving, self._on_end), _Writer(write, self._sending)

    def _http_client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=dict(self._server.headers),
            # No limit on reading: the node's own timeout bounds a call.
            timeout=httpx2.Timeout(None, connect=TCP_CONNECT_SECONDS),
            # A call on a kept socket that the server has just closed looks like one that broke.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            event_hooks={"request": [_bound_notification], "response": [self._note_response]},
        )

    def _sending(self, item: SessionMessage) -> None:
        if isinstance(item.message, JSONRPCRequest) and (exchange := _watched.get()):
            exchange.sent, exchange.http = True, None  # A handshake makes several requests.
            exchange.ids.append(str(item.message.id))
            self._exchanges[str(item.message.id)] = exchange

    def _receiving(self, item: Incoming) -> Incoming:
        if isinstance(item, Exception):
            return self._salvaged(item) or item
        match item.message:
            case JSONRPCNotification(method="notifications/tools/list_changed"):
                self._on_tools_changed()
            case JSONRPCResponse(id=id, result=result) if exchange := self._exchanges.get(str(id)):
                exchange.has_result, exchange.result = True, result
                if exchange.rewrite:
                    item.message.result = exchange.rewrite(result)
        return item

    def _salvaged(self, error: Exception) -> SessionMessage | None:
        """Ends the wait of a request whose reply came over stdio, but is not valid JSON-RPC."""
        for problem in error.errors() if isinstance(error, ValidationError) else ():
            line = problem["input"]
            # A missing `method` is reported with the whole line, and tells a reply from a request.
            if problem["type"] != "missing" or problem["loc"][1:] != ("method",):
                continue
            if exchange := self._exchanges.get(id := str(line.get("id"))):
                if _note_result(exchange, line):
                    return SessionMessage(JSONRPCResponse(jsonrpc="2.0", id=id, result={}))
                if "error" in line:
                    said = {"code": 0, "message": json.dumps(line["error"])}
                    reply = {"jsonrpc": "2.0", "id": id, "error": said}
                    return SessionMessage(JSONRPCError.model_validate(reply))
        return None

    async def _note_response(self, response: httpx2.Response) -> None:
        id = _request_id(response.request)
        if id is None or (exchange := self._exchanges.get(id)) is None:
            return
        kind = response.headers.get("content-type", "").lower()
        is_json = kind.startswith("application/json")
        is_stream = kind.startswith("text/event-stream")
        is_ok = response.is_success and response.status_code != 202
        exchange.http = http = HttpResponse(
            status=response.status_code,
            retry_after=response.headers.get("retry-after", ""),
            in_session="mcp-session-id" in response.request.headers,
            # Until a JSON body has been read, it could be a reply.
            is_reply=(is_json and response.is_error) or (is_ok and (is_json or is_stream)),
        )
        if is_json and http.is_reply:
            body = _json_object(await response.aread())
            is_ours = str(body.get("id")) == id
            http.is_reply = is_ours or is_ok
            if is_ours and is_ok:
                _note_result(exchange, body)


class _Reader(ObjectReceiveStream[Incoming]):
    def __init__(
        self, inner: Any, seen: Callable[[Incoming], Incoming], on_end: Callable[[], None]
    ) -> None:
        self._inner, self._seen, self._on_end = inner, seen, on_end

    async def receive(self) -> Incoming:
        try:
            return self._seen(await self._inner.receive())
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            self._on_end()
            raise

    async def aclose(self) -> None:
        await self._inner.aclose()


class _Writer(ObjectSendStream[SessionMessage]):
    def __init__(self, inner: Any, seen: Callable[[SessionMessage], None]) -> None:
        self._inner, self._seen = inner, seen

    async def send(self, item: SessionMessage) -> None:
        self._seen(item)
        await self._inner.send(item)

    async def aclose(self) -> None:
        await self._inner.aclose()


async def _bound_notification(request: httpx2.Request) -> None:
    """The client sends nothing else while a notification, or a session's end, is unanswered."""
    if request.method != "GET" and _request_id(request) is None:
        request.extensions["timeout"] = httpx2.Timeout(NOTIFY_SECONDS).as_dict()


def _request_id(request: httpx2.Request) -> str | None:
    """The id of the JSON-RPC request that this HTTP request carries, if it carries one."""
    # `read`, because a request that follows a redirect has not loaded its body.
    message = _json_object(request.read()) if request.method == "POST" else {}
    return str(message["id"]) if "method" in message and "id" in message else None


def _note_result(exchange: Exchange, reply: dict[str, Any]) -> bool:
    if "result" in reply and reply.get("error") is None:
        exchange.has_result, exchange.result = True, reply["result"]
    return exchange.has_result


def _json_object(text: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}
