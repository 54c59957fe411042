"""A real MCP server, which a lifespan connects."""

import pytest
from agents.mcp import MCPServerStdio

from perdure.adapters import from_openai_agents
from tests.adapters.openai_agents_sdk.scripts import GO, calls, desk, ledger, turns
from tests.agents.scripts import MCP_SERVER

pytestmark = pytest.mark.slow


async def test_its_tools_are_effects_unless_they_are_listed(harness, model, tmp_path):
    notes = tmp_path / "notes.txt"
    server = MCPServerStdio(
        {"command": MCP_SERVER[0], "args": [*MCP_SERVER[1:], str(notes)]},
        cache_tools_list=True,
        client_session_timeout_seconds=30,
        tool_filter={"blocked_tool_names": ["notes.read"]},
        require_approval={"add": "always"},
    )
    strategy = from_openai_agents("desk", desk(mcp_servers=[server]), read_only=["count"])

    @strategy.lifespan
    async def connect():
        async with server:
            yield None

    model.script = turns(
        calls(("add", {"text": "first"})),
        calls(("count", {})),
        calls(("add", {"text": "last words"})),  # The server adds these, and dies.
        "Done.",
    )
    run = await harness.start(strategy, GO)
    for written in ("", "first\n"):
        assert (await run.wait()).approvals
        assert (notes.read_text() if notes.exists() else "") == written
        await run.approve()
    assert (await run.wait()).status == "blocked"
    assert await ledger(run) == [
        ("tools[0]/other_tool", "done"),
        ("tools[0]/other_tool", "unknown"),
    ]
    await run.resolve(done=True)
    await run.result()
    assert [request.results for request in model.requests[1:]] == [["Added."], ["1"], ["Done."]]
    assert notes.read_text() == "first\nlast words\n"
