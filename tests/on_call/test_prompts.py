"""`prompt` shows what a model got. The model is a stand-in."""

import pytest

from perdure import END, START, InvalidValue, MCPTools, Message, Model, Strategy, Window, tool
from perdure.standin import Raw, calls
from perdure.testing import replay
from tests.agents.scripts import MCP_SERVER
from tests.on_call.orders import Order

SECRET = "Never mention the moon. " * 5


@tool
def stock(sku: str) -> int:
    """How many are left."""
    return 3


def helper(instructions=SECRET, tools=(stock,), history=None, **options):
    strategy = Strategy("order", Order, **options)
    model = Model("m", settings={"temperature": 0}, headers={"X-Key": "hush"})
    agent = strategy.agent(
        "help", model=model, instructions=instructions, tools=tools, history=history
    )
    strategy.chain(START, agent, END)
    return strategy


async def served(harness, strategy, turns=1, said=("Lamps?",)):
    sent = []

    def script(request):
        sent.append(request.body)
        return "Three." if len(sent) > turns else calls(("stock", {"sku": "lamp"}))

    harness.model = harness.model or script
    first = Order(number=1, lines=[], messages=[*map(Message.user, said)])
    await (run := await harness.start(strategy, first)).wait()
    return run, sent


def stored_bytes(harness):
    return b"".join(
        e.SerializeToString() for x in harness._server.executions.values() for e in x.history
    )


async def test_a_request_is_rebuilt_and_its_instructions_are_not_stored(harness):
    run, sent = await served(harness, strategy := helper())
    first = next(entry.step for entry in await run.log() if entry.node == "help/model")
    for at, body in ((first, sent[0]), (None, sent[1]), ("help", sent[1])):
        found = await run.prompt(at, strategy=strategy)
        assert (found.source, found.matches, found.node) == ("rebuilt", True, "help/model")
        assert [found.instructions, *(m.get("content") for m in found.messages)] == [
            message.get("content") for message in body["messages"]
        ]
        assert found.tools[0]["parameters"] == body["tools"][0]["function"]["parameters"]
        assert (found.model, found.settings) == ("m", {"temperature": 0})
        assert "hush" not in found.model_dump_json()
    assert b"moon" not in stored_bytes(harness) and "moon" not in str(await run.recording())
    other = await run.prompt(strategy=helper("Be brief."))
    assert (other.matches, other.differs, len(sent)) == (False, ["instructions"], 2)
    with pytest.raises(InvalidValue, match="give the code of 'order' as TARGET"):
        await run.prompt()
    with pytest.raises(InvalidValue, match=rf"at the steps {first} \(help/model\), "):
        await run.prompt(0, strategy=strategy)


async def test_a_recorded_request_needs_no_code_and_each_part_is_stored_once(harness):
    run, sent = await served(harness, helper(record_prompts=True), turns=12, said=["Hi. " * 5_000])
    found = await run.prompt()
    assert (found.source, found.instructions) == ("recorded", SECRET)
    assert len(found.messages) == len(sent[-1]["messages"]) - 1
    recording = await run.recording()
    assert list(recording["prompts"].values()).count(SECRET) == 1
    changed = await replay(helper(SECRET.replace("moon", "sun")), recording)
    assert 'was "Never mention the moon. ' in changed.reason
    store = harness._connection.blobs.store
    addresses = [job["prompt"]["addresses"] for job in recording["jobs"] if "prompt" in job]
    assert len(addresses) == 13 and len({each["instructions"] for each in addresses}) == 1
    await harness.erase(run.id)
    assert await store.get({address for each in addresses for address in each.values()}) == {}


async def test_a_request_that_failed_is_shown_as_it_was_last_sent(harness):
    sent = []

    def too_long(request):
        sent.append(request.messages)
        error = '{"error": {"code": "context_length_exceeded"}}'
        return Raw(error, status=400) if len(sent) == 1 else Raw("{}", status=401)

    harness.model, strategy = too_long, helper(history=Window(messages=100))
    run, _ = await served(harness, strategy, said=[f"Question {n}" for n in range(8)])
    found = await run.prompt(strategy=strategy)
    assert found.matches and len(found.messages) == len(sent[1]) - 1 < 8


async def test_no_mcp_server_is_asked(harness, tmp_path):
    def with_notes(command):
        return helper(tools=[stock, MCPTools("notes", command=command)])

    run, _ = await served(harness, with_notes([*MCP_SERVER, str(tmp_path / "notes")]))
    absent = with_notes([str(tmp_path / "absent")])
    found = await run.prompt(strategy=absent)
    assert (found.matches, found.lacks_mcp_tools, len(found.tools)) == (True, True, 1)
    assert (await replay(absent, await run.recording())).verdict == "same"
