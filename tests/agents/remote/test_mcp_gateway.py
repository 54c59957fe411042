"""The official MCP client against real server processes."""

import subprocess
import sys

import pytest

from perdure_protocol.errors import NotDone, PermanentError
from perdure_strategies.agents.tools import MCPTools
from perdure_workflows.temporal.ports import free_port
from tests.agents.scripts import MCP_SERVER
from tests.support.waiting import eventually


async def test_a_server_that_dies_in_a_call_leaves_it_in_doubt_and_is_restarted(gateway, tmp_path):
    server = MCPTools("notes", command=[*MCP_SERVER, str(tmp_path / "notes")])
    with pytest.raises(ConnectionError, match="during a call of 'add'"):
        await gateway.call_tool(server, "add", {"text": "last words"})
    assert await gateway.call_tool(server, "notes.read", {}) == "last words\n"


async def test_tools_work_over_http_until_the_server_goes(gateway, tmp_path):
    port = free_port()
    server = MCPTools("notes", url=f"http://127.0.0.1:{port}/mcp?token=hush", headers={"X": "hush"})

    async def tools():
        try:
            return await gateway.list_tools(server)
        except NotDone:
            return None

    with subprocess.Popen([*MCP_SERVER, str(tmp_path / "notes"), str(port)]) as process:
        try:
            offered = await eventually(tools, timeout=90)
            marks = {tool.name: tool.marked_read_only for tool in offered}
            assert marks == {"notes.read": True, "count": False, "add": False}
            assert await gateway.call_tool(server, "add", {"text": "Hi"}) == "Added."
        finally:
            process.kill()
    with pytest.raises(NotDone, match="out of reach") as raised:
        await gateway.call_tool(server, "add", {"text": "Again"})
    assert "hush" not in str(raised.value)


async def test_a_missing_program_is_named(gateway, tmp_path):
    with pytest.raises(NotDone, match=r"FileNotFoundError.*Check its `command`"):
        await gateway.list_tools(MCPTools("notes", command=[str(tmp_path / "absent")]))


async def test_the_missing_extra_names_itself(gateway, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(PermanentError, match=r"pip install 'perdure\[mcp\]'"):
        await gateway.list_tools(MCPTools("notes", command=MCP_SERVER))
