"""Lists and calls the tools of MCP servers, through the official `mcp` package."""

import asyncio
import importlib
import json
from collections import defaultdict
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

from perdure_protocol.errors import NotDone, PermanentError
from perdure_strategies.agents.tools import MCPTools, RemoteTool, ToolError

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult, ContentBlock

CONNECT_SECONDS = 60.0
LIST_SECONDS = 30.0


class MCPGateway:
    """A worker's connections to MCP servers. Each opens at first use, and again if it is lost."""

    def __init__(self) -> None:
        self._connections: dict[MCPTools, _Connection] = {}
        self._locks: defaultdict[MCPTools, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def list_tools(self, server: MCPTools) -> list[RemoteTool]:
        _, tools = await self._reach(server)
        return tools

    async def call_tool(self, server: MCPTools, name: str, arguments: dict[str, Any]) -> str:
        """Returns the result as text.

        Raises:
            NotDone: The call was never sent, or the server refused it unread. After any other
                exception, nobody knows whether it took place.
        """
        client, _ = await self._reach(server)

        from mcp import MCPError
        from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND

        try:
            return _as_text(await client.call_tool(name, arguments))
        except MCPError as error:
            if error.code in (INVALID_PARAMS, METHOD_NOT_FOUND):
                raise ToolError(error.message) from None
            raise ConnectionError(
                f"MCP server '{server.name}' failed during a call of '{name}': {error.message}"
            ) from None

    async def aclose(self) -> None:
        while self._connections:
            await self._connections.popitem()[1].close()

    async def _reach(self, server: MCPTools) -> "tuple[Client, list[RemoteTool]]":
        """Returns a client that just responded, so an already dead server puts no call in doubt."""
        async with self._locks[server]:
            if connection := self._connections.get(server):
                try:
                    return await connection.list_tools()
                except Exception:
                    await self._connections.pop(server).close()
            await _import_mcp(server)
            connection = self._connections[server] = _Connection(server)
            try:
                return await connection.list_tools()
            except Exception as error:
                await self._connections.pop(server).close()
                raise NotDone(
                    f"MCP server '{server.name}' is out of reach ({_cause(error)}). Check its "
                    f"`{'command' if server.command else 'url'}`, and the worker's log."
                ) from None


class _Connection:
    """Holds a client open in a task of its own, since it must close in the task that opened it."""

    def __init__(self, server: MCPTools) -> None:
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold(server))

    async def list_tools(self) -> "tuple[Client, list[RemoteTool]]":
        client = await asyncio.wait_for(asyncio.shield(self._client), CONNECT_SECONDS)
        tools: list[RemoteTool] = []
        cursor = None
        async with asyncio.timeout(LIST_SECONDS):
            while True:
                page = await client.list_tools(cursor=cursor, cache_mode="refresh")
                for tool in page.tools:
                    marked = bool(tool.annotations and tool.annotations.read_only_hint)
                    description = tool.description or ""
                    tools.append(RemoteTool(tool.name, description, tool.input_schema, marked))
                if not (cursor := page.next_cursor):
                    return client, tools

    async def close(self) -> None:
        self._holder.cancel()
        await asyncio.wait([self._holder])

    async def _hold(self, server: MCPTools) -> None:
        try:
            async with AsyncExitStack() as stack:
                self._client.set_result(await _connect(server, stack))
                await asyncio.Event().wait()
        except Exception as error:
            # If the connection breaks after opening, the next request reports that.
            if not self._client.done():
                self._client.set_exception(error)


async def _import_mcp(server: MCPTools) -> None:
    try:
        await asyncio.to_thread(importlib.import_module, "mcp")
    except ModuleNotFoundError:
        raise PermanentError(
            f"MCP server '{server.name}' needs the mcp package. Run `pip install 'perdure[mcp]'` "
            "where the worker runs, and restart the worker."
        ) from None


async def _connect(server: MCPTools, stack: AsyncExitStack) -> "Client":
    import httpx2
    from mcp import Client, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

    if server.url:
        # No limit on reading: the node's own timeout bounds a call.
        timeout = httpx2.Timeout(CONNECT_SECONDS, read=None)
        http = httpx2.AsyncClient(headers=dict(server.headers), timeout=timeout)
        await stack.enter_async_context(http)
        client = Client(streamable_http_client(server.url, http_client=http))
    else:
        program, *args = server.command
        client = Client(StdioServerParameters(command=program, args=args, env=dict(server.env)))
    return await stack.enter_async_context(client)


def _cause(error: BaseException) -> str:
    """Describes an error without the HTTP client's message, which can quote a URL or a header."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    is_safe = type(error).__module__.partition(".")[0] in ("builtins", "mcp")
    return f"{type(error).__name__}: {error}" if is_safe and str(error) else type(error).__name__


def _as_text(result: "CallToolResult") -> str:
    text = "\n".join(_block_as_text(block) for block in result.content)
    if not text and result.structured_content is not None:
        text = json.dumps(result.structured_content)
    # Not a ToolError: the protocol does not say that a call which failed did nothing.
    return f"Error: {text}" if result.is_error else text


def _block_as_text(block: "ContentBlock") -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[{block.name}]({block.uri})"
    if block.type == "resource" and isinstance(text := getattr(block.resource, "text", None), str):
        return text
    return f"[{block.type} left out: a tool result can hold only text]"
