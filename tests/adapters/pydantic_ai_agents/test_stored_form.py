"""What a run stores, as `check`, a replay and the store see it."""

import json

import pytest
from pydantic import TypeAdapter
from pydantic_ai import RunContext, Tool
from pydantic_ai.messages import ModelRequest

from perdure import InvalidValue
from perdure.adapters import from_pydantic_ai
from perdure.adapters.pydantic_ai import stored
from perdure.testing import replay
from perdure_strategies.graph.compiler import compile_strategy
from tests.adapters.pydantic_ai_agents.scripts import ASK, REFUND, agent_with, start, turns


def refund(cents: int) -> str:
    return "re_1"


def desk():
    return from_pydantic_ai("desk", agent_with(Tool(refund, requires_approval=True)))


async def test_check_names_a_run_whose_messages_a_new_framework_cannot_read(
    harness, standin, monkeypatch
):
    standin.script = turns(REFUND)
    await (await harness.start(desk(), ASK)).wait()
    assert not (await harness.check(desk())).findings
    before = compile_strategy(desk()).manifest

    monkeypatch.setattr(stored, "ModelMessagesTypeAdapter", TypeAdapter(list[ModelRequest]))
    [run] = (await harness.check(desk())).runs
    assert run.verdict == "blocked" and "cannot read a message" in run.reason
    assert compile_strategy(desk()).manifest == before


def test_the_manifest_holds_none_of_the_frameworks_classes():
    manifest = compile_strategy(desk()).manifest.model_dump_json()
    assert "first_new_message" in manifest and "part_kind" not in manifest


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"prompt": [{"kind": "smell"}]},
        ASK | {"history": [{"role": "user", "content": "Hello."}]},
        ASK | {"progress": {"format": 2}},
        ASK | {"deps": {}},
    ],
    ids=["no prompt", "bad prompt", "bad history", "later format", "unwanted deps"],
)
async def test_an_input_that_cannot_be_read_starts_no_run(given, harness):
    with pytest.raises(InvalidValue):
        await harness.start(desk(), given)


async def test_a_replay_asks_no_model_and_does_not_vouch_for_the_requests(harness, standin):
    poet = agent_with()

    async def verse(ctx: RunContext) -> str:
        return (await poet.run("Write.")).output

    outer = turns(("verse", {}))
    standin.script = lambda request: outer(request) if request.tools else "Roses are red."
    strategy = from_pydantic_ai("desk", agent_with(verse), read_only=["verse"])
    await (run := await harness.start(strategy, ASK)).result()
    recording = await run.recording()
    standin.requests.clear()
    assert (await replay(strategy, recording)).verdict == "unknown"
    for node in ("model", "tools/verse"):
        assert (await replay(strategy, recording, node=node)).verdict != "same"
    assert not standin.requests


async def test_a_replay_of_a_tool_that_has_not_changed_finds_no_difference(harness, standin):
    standin.script = turns(REFUND)
    strategy = from_pydantic_ai("desk", agent_with(refund), read_only=["refund"])
    await (run := await harness.start(strategy, ASK)).result()
    assert (await replay(strategy, await run.recording(), node="tools/refund")).verdict != "differs"


@pytest.mark.slow
async def test_storage_grows_with_the_turns_and_not_with_their_square(harness, standin):
    async def written(count):
        standin.script = turns(*[REFUND] * count)
        run = await start(harness, agent_with(refund))
        await run.result()
        return len(
            json.dumps([entry.changes for entry in await run.log(changes=True)], default=str)
        )

    assert await written(36) < 3.2 * await written(12)
