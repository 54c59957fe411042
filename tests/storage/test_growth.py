"""Storage grows with what a run adds. The model here is the stand-in, over real HTTP."""

import gc

import pytest
from pydantic import BaseModel

from perdure import END, START, Message, Model, Strategy, Worker, tool
from perdure.standin import StandIn, calls
from perdure_store.states import States
from perdure_workflows.temporal.requests import describe
from tests.storage.support import chain, noise


class Chat(BaseModel):
    messages: list[Message] = []


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("turns", [8, pytest.param(500, marks=pytest.mark.slow)])
async def test_many_turns_and_one_huge_tool_result_store_little_more_than_their_content(
    client, name, tmp_path, turns
):
    @tool
    def read(page: int) -> str:
        """Reads a page."""
        return noise(5_000_000 if page == turns - 2 else 20_000, page)

    def script(request):
        standin.requests.clear()
        page = sum(message["role"] == "tool" for message in request.messages)
        return calls(("read", {"page": page})) if page < turns else "Done."

    with StandIn(script) as standin:
        strategy = Strategy(name, Chat, max_steps=10 * turns)
        model = Model("stand-in", base_url=standin.url)
        agent = strategy.agent("agent", model=model, tools=[read], max_turns=turns + 1)
        strategy.chain(START, agent, END)
        async with Worker(client, [strategy], segment_events=min(500, 2 * turns)):
            run = await client.start(strategy, Chat(messages=[Message.user("Read it all.")]))
            final = await run.result()

    content = sum(len(message.text) for message in final.messages)
    assert content > 5_000_000 + 20_000 * (turns - 1)
    executions = await chain(client, run.id)
    histories = [(await describe(client.temporal, run.id, each)) for each in executions]
    client._connection.blobs.store.close()  # Which folds SQLite's log into its file.
    stored = sum(each.workflow_execution_info.history_size_bytes for each in histories)
    stored += (tmp_path / "store.db").stat().st_size
    assert len(executions) > 1
    assert 0.7 * content < stored < 1.5 * content


async def test_a_finished_step_lets_go_of_its_states_without_the_garbage_collector(own, name):
    strategy = Strategy(name, Chat)

    @strategy.node
    def speak(state, ctx):
        ctx.emit("Hello")

    strategy.chain(START, speak, END)
    gc.collect()
    gc.disable()
    try:
        async with Worker(own, [strategy]):
            run = await own.start(strategy, Chat())
            await run.result()
        left = [each for each in gc.get_objects() if type(each) is States]
        assert run.id not in [each._run_id for each in left]
    finally:
        gc.enable()
