"""Checks each request's credential, rate and body before it reaches a route.

A path needs a credential unless it is listed as open, so a new route cannot forget to ask.
"""

import math
import re
import time
from urllib.parse import unquote

from fastapi import HTTPException, Request
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.api.access import Credentials
from perdure.api.errors import problem_for
from perdure.api.oidc import BadToken
from perdure.api.settings import Settings
from perdure_protocol.errors import PerdureError

_STATIC = re.compile(r"/|/healthz|/console/[\w.-]+|/openapi\.json")
_OPEN = re.compile(r"/readyz|/api/sign-in|(/a2a/[^/]+)?/\.well-known/agent-card\.json")

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
}


class RateLimit:
    """A bucket for each caller, which holds a minute's worth of requests and refills evenly."""

    _CALLERS = 10_000

    def __init__(self, per_minute: int) -> None:
        self._most = per_minute
        self._buckets: dict[str, tuple[float, float]] = {}

    def count(self, who: str) -> None:
        now = time.monotonic()
        left, then = self._buckets.pop(who, (self._most, now))
        left = min(self._most, left + (now - then) * self._most / 60)
        self._buckets[who] = (left - 1 if left >= 1 else left), now
        if len(self._buckets) > self._CALLERS:
            del self._buckets[next(iter(self._buckets))]
        if left < 1:
            seconds = math.ceil((1 - left) * 60 / self._most)
            raise HTTPException(
                429,
                f"That is more than {self._most} requests a minute. Try again in {seconds} s.",
                {"Retry-After": str(seconds)},
            )


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, credentials: Credentials) -> None:
        self._app, self._settings, self._credentials = app, settings, credentials
        self._rate = RateLimit(settings.requests_per_minute)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["path"] = _routable(scope)
        static = _STATIC.fullmatch(scope["path"])

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS | {"Cache-Control": "no-cache" if static else "no-store"})
            await send(message)

        app = self._app
        if not static:
            request = Request(scope, receive)
            try:
                await self._admit(request)
                receive = _replaying(await self._body(request), receive)
            except (HTTPException, PerdureError) as error:
                app = problem_for(error)
            except ClientDisconnect:
                return None
        return await app(scope, receive, send_with_headers)

    async def _admit(self, request: Request) -> None:
        # Anonymous requests count separately, so they cannot lock out callers behind one proxy.
        stranger = f"address {request.client.host if request.client else ''}"
        if _OPEN.fullmatch(request.scope["path"]):
            return self._rate.count(stranger)
        try:
            caller = await self._credentials.identify(request.headers.get("Authorization", ""))
        except BadToken:
            self._rate.count(stranger)
            raise
        request.state.caller = caller
        return self._rate.count(f"caller {caller.name}")

    async def _body(self, request: Request) -> bytes:
        most, body = self._settings.body_bytes, bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                raise HTTPException(
                    413, f"A request holds at most {most} bytes. See PERDURE_API_BODY_BYTES."
                )
        if body:
            kind = request.headers.get("Content-Type", "").partition(";")[0].strip().lower()
            if kind != "application/json":
                raise HTTPException(415, "Send JSON, with `Content-Type: application/json`.")
            try:  # Stricter than the routes' parser, which lets in NaN and broken Unicode.
                from_json(body, allow_inf_nan=False)
            except ValueError as error:
                raise HTTPException(400, f"The body is not JSON: {error}.") from None
        return bytes(body)


def _routable(scope: Scope) -> str:
    """The path with `%2F` left as it is, so that a run's id may hold a slash."""
    if not scope.get("raw_path"):
        return str(scope["path"]).replace("%", "%25")
    segments = scope["raw_path"].partition(b"?")[0].decode(errors="replace").split("/")
    return "/".join(unquote(each).replace("%", "%25").replace("/", "%2F") for each in segments)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
