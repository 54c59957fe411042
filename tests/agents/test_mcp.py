"""An agent with the tools of a real MCP server process."""

from perdure import MCPTools
from perdure.standin import calls
from tests.agents.scripts import MCP_SERVER, agent, approvals


async def test_mcp_tools_are_effects_unless_marked_or_declared_read_only(
    start, standin, name, tmp_path
):
    def script(request):
        if request.results:
            return "Done."
        [read] = [tool for tool in request.tools if tool.startswith("notes__notes_read")]
        add = [("notes__add", {"text": text}) for text in ("Buy milk", 7)]
        return calls((read, {}), ("notes__count", {}), *add, ("notes__burn", {}))

    standin.script = script
    file = tmp_path / "notes"
    notes = MCPTools("notes", command=[*MCP_SERVER, str(file)], read_only=["count"], approval=True)
    run = await start(agent(name, notes))
    [request] = await approvals(run)
    assert (request.shown, file.exists()) == ({"text": "Buy milk"}, False)
    await run.approve()
    await run.result()

    *results, invalid, unknown = standin.requests[-1].results
    assert results == ["No notes.", "0", "Added."]
    assert "not valid" in invalid
    assert "no tool named 'notes__burn'" in unknown
    assert file.read_text() == "Buy milk\n"
    assert [effect.node for effect in await run.effects()] == ["support/tools[2]/notes.effect"]
