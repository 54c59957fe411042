"""Decides what a request that brought no result means: not done, possibly done, or in doubt.

Only the transport can show that a call did not run. A tool's own code can raise any of JSON-RPC's
standard errors after it has acted, and the official Python server passes those on, with HTTP 400
or 404. The two exceptions are in `_UNREAD`.
"""

import httpx2
from mcp import MCPError, types

from perdure_activities import retry_after
from perdure_activities.error_text import printable
from perdure_activities.mcp.errors import Refused, unreachable
from perdure_activities.mcp.wire import Exchange, HttpResponse
from perdure_protocol.errors import NotDone, RetryAfter
from perdure_strategies.agents.remote_tools import FAILED
from perdure_strategies.agents.tools import MCPTools, ToolError

_UNREAD = (types.HEADER_MISMATCH, types.UNSUPPORTED_PROTOCOL_VERSION)
"""A server must reject a request with these, and may use them for nothing else."""
_FINAL = (
    types.PARSE_ERROR,
    types.INVALID_REQUEST,
    types.METHOD_NOT_FOUND,
    types.INVALID_PARAMS,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.URL_ELICITATION_REQUIRED,
)
"""The server has finished with the request. Other codes may be a gateway's own timeout."""

_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)

_CREDENTIALS = "Check the credentials in its `headers`"
_ADDRESS = "Check that its `url` is the server's streamable HTTP endpoint"
_MOVED = "Set its `url` to the address that it redirects to"
_MENDS = {
    # 302 and 303 are absent, since a server may send them after it has acted.
    **dict.fromkeys((301, 307, 308), _MOVED),
    **dict.fromkeys((401, 403), _CREDENTIALS),
    **dict.fromkeys((400, 404, 405, 406, 410, 414, 415, 421), _ADDRESS),
    407: "Check the credentials of the worker's proxy",
    431: "Shorten its `headers`",
}
"""The statuses that turn a request away unread."""


def of_call(server: MCPTools, tool: str, exchange: Exchange, error: Exception) -> str:
    """Returns what to tell the model of a call that has ended, or raises as the gateway does."""
    http = exchange.http
    # Once there is a response, a failure to connect is about resuming it, and not about the call.
    if not exchange.sent or (http is None and isinstance(error.__cause__, _NEVER_CONNECTED)):
        raise unreachable(server, _cause(exchange, error))
    if http and http.status == 413:
        raise ToolError("The server refused arguments this large, so the call did not run.")
    if http and (refusal := _refusal(server, http)):
        raise refusal
    if isinstance(error, MCPError) and (http is None or (http.is_reply and http.status < 500)):
        if error.code in _UNREAD:
            raise unreachable(server, _cause(exchange, error))
        if error.code in _FINAL:
            return f"{FAILED}{printable(error.message)}"
    raise in_doubt(server, tool, _cause(exchange, error))


def of_other(server: MCPTools, exchange: Exchange, error: BaseException) -> NotDone | RetryAfter:
    """The exception for a handshake or a listing that failed. No tool has been called."""
    http = exchange.http
    if http and http.status == 503 and http.retry_after:
        return _wait(server, http)
    return (http and _refusal(server, http)) or unreachable(server, _cause(exchange, error))


def in_doubt(server: MCPTools, tool: str, cause: str) -> ConnectionError:
    return ConnectionError(
        f"MCP server '{server.name}' failed during a call of '{tool}' ({cause}). "
        "Its log may show whether the call took place."
    )


def _refusal(server: MCPTools, http: HttpResponse) -> NotDone | RetryAfter | None:
    status = http.status
    if status == 429:
        return _wait(server, http)
    # The specification says 404 for a session that has ended, but many servers send 400.
    if http.in_session and (status == 404 or (status == 400 and not http.is_reply)):
        return unreachable(server, f"HTTP {status}: it no longer knows the session")
    if status not in _MENDS or (status in (400, 404) and http.is_reply):
        return None
    if status in (400, 404):  # A proxy also sends these while the server behind it is replaced.
        return NotDone(f"MCP server '{server.name}' answered HTTP {status}. {_MENDS[status]}.")
    return Refused(
        f"MCP server '{server.name}' refused the request (HTTP {status}). {_MENDS[status]}, "
        "and restart the worker."
    )


def _wait(server: MCPTools, http: HttpResponse) -> RetryAfter:
    wait = retry_after.seconds_in({"retry-after": http.retry_after})
    return retry_after.wait_for(
        wait, f"MCP server '{server.name}' asked for a wait (HTTP {http.status})."
    )


def _cause(exchange: Exchange, error: BaseException) -> str:
    """Describes an error without the HTTP client's message, which can quote a URL or a header."""
    if (http := exchange.http) and not http.is_reply:
        return f"HTTP {http.status}, with no MCP reply"
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    is_safe = isinstance(error, MCPError | OSError) and str(error)
    return f"{type(error).__name__}: {str(error)[:400]}" if is_safe else type(error).__name__
