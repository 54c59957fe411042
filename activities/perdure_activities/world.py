"""The services that one try of one node reaches through its Context."""

from collections.abc import Callable
from typing import Any

from perdure_activities.attempt import Services
from perdure_strategies.agents.models import ModelReply, ModelRequest
from perdure_strategies.agents.tools import MCPTools, RemoteTool
from perdure_strategies.records import Json
from perdure_strategies.usage import Usage


class NodeWorld:
    def __init__(self, services: Services) -> None:
        self._services = services

    def emit(self, data: Json) -> None:
        pass

    async def complete(
        self,
        request: ModelRequest,
        on_text: Callable[[str], None] | None,
        on_usage: Callable[[Usage], None],
    ) -> ModelReply:
        return await self._services.models.complete(request, on_text, on_usage)

    async def list_tools(self, server: MCPTools) -> list[RemoteTool]:
        return await self._services.mcp.list_tools(server)

    async def call_tool(self, server: MCPTools, name: str, arguments: dict[str, Any]) -> str:
        return await self._services.mcp.call_tool(server, name, arguments)
