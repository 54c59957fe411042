"""Keeps a worker's connections to MCP servers, and replaces those that stop working."""

import asyncio
import importlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from perdure_activities.mcp.errors import Refused, busy, unreachable
from perdure_protocol.errors import NotDone
from perdure_strategies.agents.remote_tools import call_seconds
from perdure_strategies.agents.tools import MCPTools, RemoteTool

if TYPE_CHECKING:  # It imports `mcp`, which is an extra, and slow to load.
    from perdure_activities.mcp.connection import Connection

T = TypeVar("T")


class MCPGateway:
    """A worker's connections to MCP servers. Each opens at first use, and again if it is lost."""

    def __init__(self) -> None:
        self._current: dict[MCPTools, Connection] = {}
        self._unclosed: set[Connection] = set()

    async def list_tools(self, server: MCPTools) -> list[RemoteTool]:
        return await self._reach(server, lambda connection: connection.tools())

    async def call_tool(self, server: MCPTools, name: str, arguments: dict[str, Any]) -> object:
        """Sends the call at most once. Returns text, or a list of text and images.

        Raises:
            NotDone: The call was never sent, or the server turned it away unread.
            RetryAfter: The same, and the server is busy or has asked for a wait.
            ConnectionError: Nobody knows whether the call took place.
        """
        try:
            # An effect that runs out its timeout is in doubt, so an unsent one must stop sooner.
            async with asyncio.timeout(call_seconds(server) / 2):
                connection = await self._reach(server, lambda connection: connection.checked())
        except TimeoutError:
            if server in self._current and self._current[server].is_open:
                raise busy(server) from None
            raise unreachable(server, "it did not connect within half of `timeout`") from None
        return await connection.call(name, arguments)

    async def aclose(self) -> None:
        closing, self._unclosed, self._current = self._unclosed, set(), {}
        for connection in closing:
            connection.close()
        for connection in closing:
            await connection.closed()

    async def _reach(self, server: MCPTools, step: "Callable[[Connection], Awaitable[T]]") -> T:
        """Takes a step that calls no tool. If an old connection fails it, a new one is tried."""
        if server not in self._current:
            await _import_mcp(server)
        connection = self._connection(server)
        was_open = connection.is_open
        try:
            return await step(connection)
        except NotDone:
            if not was_open or not self._current:  # It is empty once the worker has stopped.
                raise
        return await step(self._connection(server))

    def _connection(self, server: MCPTools) -> "Connection":
        from perdure_activities.mcp.connection import Connection

        old = self._current.get(server)
        if old is None or old.is_retired:
            self._current[server] = new = Connection(server, replaces=old)
            self._unclosed = {new, *(each for each in self._unclosed if not each.is_closed)}
        return self._current[server]


async def _import_mcp(server: MCPTools) -> None:
    try:
        await asyncio.to_thread(importlib.import_module, "mcp")
    except ModuleNotFoundError:
        raise Refused(
            f"MCP server '{server.name}' needs the mcp package. Run `pip install 'perdure[mcp]'` "
            "where the worker runs, and restart the worker."
        ) from None
