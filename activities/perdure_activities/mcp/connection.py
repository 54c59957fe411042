"""Holds one connection to a server: its listing, its calls, and the test of whether it is alive.

A connection that stops working is retired. It then takes no new call, and closes once its calls
in flight have ended.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, Self, TypeVar

from mcp import Client, ClientSession, MCPError, types
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic_core import to_json

from perdure_activities.mcp import content, listing, outcomes
from perdure_activities.mcp.errors import Refused, busy, unreachable
from perdure_activities.mcp.listing import Listing
from perdure_activities.mcp.wire import Exchange, Wire
from perdure_protocol.errors import NotDone, RetryAfter
from perdure_strategies.agents.remote_tools import FAILED
from perdure_strategies.agents.tools import MCPTools, RemoteTool, ToolError

CONNECT_SECONDS = 60.0
LIST_SECONDS = 30.0
"""A server that takes longer to list its tools is hung, unless it has a call to work on."""
PING_SECONDS = 1.0
ROUNDS = 10
"""The most requests in one call, for a server that asks to have it continued."""
ROUND_PAUSE_SECONDS = 0.1

T = TypeVar("T")


class Connection:
    def __init__(self, server: MCPTools, replaces: "Connection | None") -> None:
        self.is_open = False
        """Its handshake succeeded, though it may have been retired since."""
        self.is_retired = False
        self._server = server
        self._wire = Wire(server, on_end=self._retire, on_tools_changed=self._forget_listing)
        self._session: ClientSession
        self._failure: Exception = unreachable(server, "its connection closed")
        self._opened = asyncio.Event()
        self._closing = False
        self._calls = 0
        self._listing: Listing | None = None
        self._changes = 0
        """Counts the times that the listing was found to be out of date."""
        self._refresh: asyncio.Task[Listing | None] | None = None
        # A client must close in the task that opened it, so it has a task of its own.
        self._holder = _background(self._hold(replaces))
        self._holder.add_done_callback(self._ended)

    @property
    def is_closed(self) -> bool:
        return self._holder.done()

    def close(self) -> None:
        self.is_retired = True
        if not self._closing:  # A second cancel would interrupt the stopping of the process.
            self._closing = True
            self._holder.cancel()

    async def closed(self) -> None:
        await asyncio.wait(filter(None, [self._holder, self._refresh]))

    async def tools(self) -> list[RemoteTool]:
        await self._open()
        known = self._listing
        if known and not known.is_fresh and known.is_usable and self._calls:
            # A server that does one thing at a time will not answer until its call has ended.
            await asyncio.wait([self._refreshing()], timeout=PING_SECONDS)
            known = self._listing
        elif known and not known.is_fresh:
            known = None
        known = known or await asyncio.shield(self._refreshing())
        if known is None:
            raise busy(self._server)
        return list(known.tools.values())

    async def checked(self) -> Self:
        """Waits until the server answers, so that one which is already dead is sent no call."""
        await self._open()
        if self._listing is None or not await self._answers_ping():
            while await asyncio.shield(self._refreshing()) is None:
                pass
        if self.is_retired:
            raise self._failure
        return self

    async def call(self, name: str, arguments: dict[str, Any]) -> object:
        try:
            to_json(arguments)
        except ValueError:  # In the transport, this would end every call on the connection.
            raise ToolError("The arguments hold text that is not valid Unicode.") from None
        self._calls += 1
        try:
            return await self._call_in_rounds(name, arguments)
        except (ConnectionError, asyncio.CancelledError):
            self._forget_listing()  # So a call is repeated only if its tool is still read-only.
            raise
        except (Refused, ToolError):
            raise
        except NotDone:  # The server has gone, or its session, protocol or tools have changed.
            self.is_retired = True
            raise
        finally:
            self._calls -= 1
            if self.is_retired:
                self._retire()

    async def _call_in_rounds(self, name: str, arguments: dict[str, Any]) -> object:
        state: str | None = None
        for _ in range(ROUNDS):
            # Not `Client.call_tool`, which resends a call by itself.
            request = self._session.call_tool(
                name, arguments, request_state=state, allow_input_required=True
            )
            exchange = Exchange()
            error = await self._send(request, exchange)
            if error and not exchange.has_result:
                try:
                    return outcomes.of_call(self._server, name, exchange, error)
                except (NotDone, RetryAfter) as refusal:
                    if state is None:
                        raise
                    cause = f"it began the call, and then: {refusal}"
                    raise outcomes.in_doubt(self._server, name, cause) from None
            match exchange.result:
                case {"resultType": "input_required", "inputRequests": asked} if asked:
                    return (
                        f"{FAILED}The tool stopped to ask its client for input, such as a person's "
                        "answer or a model's reply. This client gives none."
                    )
                case {"resultType": "input_required", "requestState": str(state)}:
                    await asyncio.sleep(ROUND_PAUSE_SECONDS)
                case result:
                    return content.for_model(result)
        raise outcomes.in_doubt(self._server, name, f"it had not finished after {ROUNDS} requests")

    async def _answers_ping(self) -> bool:
        session, exchange = self._session, Exchange()
        # Protocol 2026-07-28 has no ping.
        version = self._modern_version
        request = session.send_discover(version) if version else session.send_ping()
        try:
            async with asyncio.timeout(PING_SECONDS):
                error = await self._send(request, exchange)
        except TimeoutError:
            return False
        if error is None or exchange.has_result:
            return True
        if isinstance(wait := outcomes.of_other(self._server, exchange, error), RetryAfter):
            raise wait
        was_answered = exchange.http is None or exchange.http.is_reply
        return was_answered and _has_code(error, types.METHOD_NOT_FOUND)

    def _refreshing(self) -> "asyncio.Task[Listing | None]":
        """The one listing under way, which goes on though any of its callers may give up."""
        if self._refresh is None or self._refresh.done():
            self._refresh = _background(self._list_or_retire())
        return self._refresh

    async def _list_or_retire(self) -> Listing | None:
        """Returns None if the server is busy."""
        changes, had_calls = self._changes, self._calls > 0
        try:
            async with asyncio.timeout(LIST_SECONDS):
                found = await self._list()
        except TimeoutError:
            if had_calls or self._calls:
                return None
            self._failure = unreachable(self._server, f"no answer in {LIST_SECONDS:g} s")
        except NotDone as error:
            # A new connection would lose what the server holds for this one.
            if self._listing and self._listing.is_usable and await self._answers_ping():
                return self._listing
            self._failure = error
        else:
            if changes == self._changes:
                self._listing = found
            return found
        self._retire()
        raise self._failure

    async def _list(self) -> Listing:
        found, cursors = Listing(), list[str | None]([None])
        while len(cursors) <= listing.PAGES:
            exchange = Exchange(rewrite=listing.valid_page if self._modern_version else None)
            params = types.PaginatedRequestParams(cursor=cursors[-1])
            error = await self._send(self._session.list_tools(params=params), exchange)
            if not listing.is_page(page := exchange.result):
                # An empty cursor is a valid one, but some servers mean the end by it.
                if cursors[-1] == "" and _has_code(error, types.INVALID_PARAMS):
                    return found
                if error and not exchange.has_result:
                    raise outcomes.of_other(self._server, exchange, error)
                raise unreachable(self._server, "its listing has no list of tools")
            found.add(self._server.name, page)
            cursor = page.get("nextCursor")
            if not isinstance(cursor, str) or cursor in cursors:
                return found
            cursors.append(cursor)
        raise Refused(
            f"MCP server '{self._server.name}' lists more than {listing.PAGES} pages of tools. "
            "Have it give larger pages, or fewer tools."
        )

    def _forget_listing(self) -> None:
        self._listing = None
        self._changes += 1

    async def _send(self, request: Awaitable[object], exchange: Exchange) -> Exception | None:
        """Makes a request. Returns what the client raised, and leaves the rest in `exchange`."""
        with self._wire.watching(exchange):
            try:
                await request
            except Exception as error:
                return error
        return None

    @property
    def _modern_version(self) -> str | None:
        """The protocol's version, unless it is one of those that have sessions."""
        version = self._session.protocol_version
        return version if version in MODERN_PROTOCOL_VERSIONS else None

    async def _open(self) -> None:
        await self._opened.wait()
        if self.is_retired:
            raise self._failure

    async def _hold(self, replaces: "Connection | None") -> None:
        if replaces and not replaces._calls:  # Its process may hold a lock or a port.
            await replaces.closed()
        del replaces
        handshake = Exchange()
        try:
            async with AsyncExitStack() as stack:
                # A result that fails its outputSchema is still all that is known of the call.
                client = Client(self._wire.transport(), cache=None, validate_tool_results=False)
                with self._wire.watching(handshake):
                    async with asyncio.timeout(CONNECT_SECONDS):
                        await stack.enter_async_context(client)
                if self.is_retired:  # The process ended as the handshake did.
                    return
                self._session, self.is_open = client.session, True
                self._opened.set()
                await _subscribe(client, stack)
                await asyncio.Event().wait()
        except Exception as error:
            self._failure = outcomes.of_other(self._server, handshake, error)

    def _retire(self) -> None:
        self.is_retired = True
        if self.is_open and not self._calls:
            self.close()

    def _ended(self, _: object) -> None:
        self.is_retired = True
        self._opened.set()


async def _subscribe(client: Client, stack: AsyncExitStack) -> None:
    """Asks to hear when the tools change. Servers with sessions say so unasked."""
    tools = client.server_capabilities.tools
    if tools and tools.list_changed and client.protocol_version in MODERN_PROTOCOL_VERSIONS:
        with suppress(Exception):  # The listing's age still bounds how wrong it can be.
            await stack.enter_async_context(client.listen(tools_list_changed=True))


def _has_code(error: Exception | None, code: int) -> bool:
    return isinstance(error, MCPError) and error.code == code


def _background(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Starts a task that outlives its caller, and so must not be a part of that job's trace."""
    task = asyncio.create_task(work, context=contextvars.Context())
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return task
