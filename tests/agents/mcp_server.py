"""A real MCP server that keeps notes in a file. Usage: mcp_server.py FILE [PORT]"""

import os
import signal
import sys
from pathlib import Path

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("notes", log_level="ERROR")
notes = Path(sys.argv[1])


@server.tool(name="notes.read", annotations=ToolAnnotations(read_only_hint=True))
def read() -> str:
    """Reads all notes."""
    return notes.read_text() if notes.exists() else "No notes."


@server.tool()
def count() -> int:
    """Counts the notes. It is read-only, but does not say so."""
    return len(notes.read_text().splitlines()) if notes.exists() else 0


@server.tool()
def add(text: str) -> str:
    """Adds a note."""
    with notes.open("a") as file:
        print(text, file=file)
    if text == "last words":
        os.kill(os.getpid(), signal.SIGKILL)
    return "Added."


if sys.argv[2:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
else:
    server.run()
