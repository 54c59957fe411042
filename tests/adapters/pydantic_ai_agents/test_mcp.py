"""The tools of an MCP server."""

import fastmcp
import pytest
from pydantic_ai import ModelRetry

from tests.adapters.pydantic_ai_agents.scripts import (
    REFUND,
    agent_with,
    both_ways,
    fates,
    start,
    turns,
)


def shop(paid):
    from pydantic_ai.mcp import MCPToolset

    server = fastmcp.FastMCP("shop")

    @server.tool
    def refund(cents: int) -> str:
        paid.append(cents)
        if cents > 500:
            raise TimeoutError("The bank did not answer.")
        return "re_1"

    return agent_with(toolsets=[MCPToolset(server)])


async def test_a_servers_tool_is_an_effect(harness, standin):
    standin.script = turns(REFUND)
    run, _ = await both_ways(harness, standin, shop([]))
    assert await fates(run) == [("tools[0]/other_tool", "done")]


@pytest.mark.parametrize(("not_done", "fate"), [([], "unknown"), ([ModelRetry], "not_done")])
async def test_a_servers_error_is_a_doubt_unless_it_is_declared(not_done, fate, harness, standin):
    standin.script, paid = turns(("refund", {"cents": 900})), []
    run = await start(harness, shop(paid), effects={"refund": {"not_done": not_done}})
    await run.wait()
    assert (paid, await fates(run)) == ([900], [("tools[0]/refund", fate)])
