"""Reads the pages of a server's tools, so that one malformed tool costs only itself."""

import json
import logging
import time
from dataclasses import dataclass, field, replace
from typing import Any

from perdure_strategies.agents.tools import RemoteTool

logger = logging.getLogger("perdure.mcp")

PAGES = 100
MIN_FRESH_SECONDS = 1.0
"""Many servers give every listing a time to live of 0. The calls of one turn still share one."""
MAX_FRESH_SECONDS = 60.0
STALE_SECONDS = 300.0
"""The oldest listing that stands in for one which a busy or failing server cannot give."""


@dataclass
class Listing:
    tools: dict[str, RemoteTool] = field(default_factory=dict)
    ttl_seconds: float = float("inf")
    received: float = 0.0

    @property
    def is_fresh(self) -> bool:
        fresh_seconds = min(max(MIN_FRESH_SECONDS, self.ttl_seconds), MAX_FRESH_SECONDS)
        return time.monotonic() - self.received < fresh_seconds

    @property
    def is_usable(self) -> bool:
        return time.monotonic() - self.received < STALE_SECONDS

    def add(self, server: str, page: dict[str, Any]) -> None:
        self.received = time.monotonic()
        if isinstance(ttl_ms := page.get("ttlMs"), int | float):
            self.ttl_seconds = min(self.ttl_seconds, max(0, min(ttl_ms, 10**9)) / 1000)
        # Half of a surrogate pair would fail every request to the model.
        entries = json.dumps(page["tools"], ensure_ascii=False).encode(errors="replace")
        for entry in json.loads(entries):
            if (tool := _tool(entry)) is None:
                message = "MCP server '%s' lists a malformed tool, which is left out: %.200r"
                logger.warning(message, server, entry)
                continue
            first = self.tools.get(tool.name, tool)
            # Of two tools with one name, nobody knows which a call would reach.
            read_only = first.marked_read_only and tool.marked_read_only
            self.tools[tool.name] = replace(first, marked_read_only=read_only)


def is_page(result: Any) -> bool:
    return isinstance(result, dict) and isinstance(result.get("tools"), list)


def valid_page(result: Any) -> dict[str, Any]:
    """A page that the `mcp` package accepts. From it, that learns which arguments go in headers."""
    tools = []
    for tool in filter(None, map(_tool, result["tools"] if is_page(result) else ())):
        schema = tool.parameters | {"type": "object", "$schema": None}
        tools.append({"name": tool.name, "inputSchema": schema})
    return {"resultType": "complete", "ttlMs": 0, "cacheScope": "private", "tools": tools}


def _tool(entry: Any) -> RemoteTool | None:
    match entry:
        case {"name": str(name)} if name and isinstance(entry.get("inputSchema") or {}, dict):
            description, hints = entry.get("description"), entry.get("annotations")
            return RemoteTool(
                name,
                description if isinstance(description, str) else "",
                entry.get("inputSchema") or {},
                marked_read_only=isinstance(hints, dict) and hints.get("readOnlyHint") is True,
            )
    return None
