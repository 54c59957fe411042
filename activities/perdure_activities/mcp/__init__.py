"""Lists and calls the tools of MCP servers, through the official `mcp` package."""

from perdure_activities.mcp.gateway import MCPGateway

__all__ = ["MCPGateway"]
