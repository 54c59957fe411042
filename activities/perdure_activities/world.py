"""The services that one try of one node reaches through its Context."""

from collections.abc import Callable
from typing import Any

from perdure_activities.attempt import Services
from perdure_activities.live import Outlet
from perdure_strategies.agents.models import ModelReply, ModelRequest
from perdure_strategies.agents.tools import MCPTools, RemoteTool
from perdure_strategies.jobs import Job
from perdure_strategies.records import Json
from perdure_strategies.usage import Usage


class NodeWorld:
    def __init__(self, services: Services, run_id: str, job: Job, node: Callable[[], str]) -> None:
        """`node` gives the path of the node that is running, since local nodes share a job."""
        self._services, self._node = services, node
        vault = services.vault
        self._outlet = Outlet(vault, services.feeds, run_id, job) if vault else None

    def emit(self, data: Json) -> None:
        if self._outlet is not None:
            self._outlet.emit(self._node(), data)

    def close(self, *, failed: bool) -> None:
        if self._outlet is not None:
            self._outlet.close(failed=failed)

    async def settled(self) -> None:
        if self._outlet is not None:
            await self._outlet.written()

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
