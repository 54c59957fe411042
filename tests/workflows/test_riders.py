"""A block's entry and exit ride with the step before them, and change nothing else."""

import pytest
from pydantic import BaseModel

from perdure import END, START, Message, Strategy, Usage, Worker, tool
from perdure.standin import calls
from perdure.testing import Harness
from perdure_activities.work import Work
from tests.agents.scripts import HELP, Chat, agent, turns
from tests.workflows.helpers import signal


class Turn(BaseModel):
    text: str


class Tally(BaseModel):
    count: int = 0
    bulk: str = ""


def look() -> str:
    return "Found."


def activities(harness):
    events = (event for each in harness._server.executions.values() for event in each.history)
    names = (event.activity_task_scheduled_event_attributes.activity_type.name for event in events)
    return [name for name in names if name]


@pytest.mark.parametrize("kind", [tool, tool.effect], ids=["tool", "effect"])
async def test_an_agent_takes_one_activity_for_each_request_and_each_call(kind):
    async with Harness(model=turns(*[calls(("look", {}))] * 10, "Done.")) as harness:
        await (await harness.start(agent("desk", kind(look)), HELP)).result()
        loop = ["support/model", "support/tools/look"]
        assert activities(harness) == ["perdure.bind", *loop * 10, "support/model"]


async def test_a_chat_turn_with_one_call_takes_three_beside_its_message():
    chat = Strategy("chat", Chat)
    listen = chat.receive(Turn, name="listen")(
        lambda state, turn: state.messages.append(Message.user(turn.text))
    )
    answer = chat.agent("answer", model="stand-in", tools=[tool(look)])
    chat.chain(START, listen, answer)
    chat.edge(answer, END, when=lambda state: len(state.messages) > 100)
    chat.edge(answer, listen)
    async with Harness(model=turns(calls(("look", {})), "Done.")) as harness:
        run = await harness.start(chat, Chat())
        await run.wait()
        await run.send(Turn(text="Look."))
        await run.wait()
        turn = ["listen", "answer/model", "answer/tools/look", "answer/model"]
        assert activities(harness)[1:] == turn


def nested(*, effect=False, output=lambda outer, inner: setattr(outer, "count", inner.count)):
    def add(tally):
        tally.count += 1

    inner, outer = Strategy("inner", Tally), Strategy("outer", Tally)
    inner.chain(START, (inner.effect if effect else inner.node)(add), END)
    block = outer.subgraph("block", inner, input=lambda tally: tally.model_copy(), output=output)
    outer.node(name="first")(add)
    outer.node(name="last")(add)
    outer.chain(START, "first", block, "last", END)
    return outer


@pytest.mark.parametrize("bulk", ["", "x" * 20_000], ids=["small", "large"])
async def test_each_rider_is_a_step_that_can_be_read_and_rolled_back_to(bulk):
    async with Harness() as harness:
        run = await harness.start(nested(), Tally(bulk=bulk))
        await run.result()
        assert activities(harness) == ["perdure.bind", "first", "block/add", "last"]
        harness.deploy(nested())  # So that the states are read from history.
        assert [(await run.state(step)).count for step in range(6)] == [0, 1, 1, 1, 2, 3]
        for step in (3, 2, 1):
            assert (await run.rollback(step)).accepted
            assert await run.result() == Tally(count=3, bulk=bulk)


async def test_a_pause_stops_the_run_before_a_rider():
    async with Harness() as harness:
        run = await harness.start(nested(), Tally())
        while "first" not in activities(harness):
            await harness._move()
        signal(harness, run, "pause")
        status = await run.wait()
        assert (status.status, status.at, status.step) == ("paused", ["block"], 1)
        await run.resume()
        assert (await run.result()).count == 3 and "block:open" in activities(harness)


async def test_a_rider_that_fails_does_not_fail_the_step_before_it():
    async with Harness() as harness:
        run = await harness.start(nested(output=lambda outer, inner: 1 / 0), Tally())
        status = await run.wait()
        assert status.at == ["block"] and "ZeroDivisionError" in status.reason
        assert activities(harness).count("block/add") == 1


async def test_an_effect_is_recorded_before_any_more_of_the_users_code_runs():
    async with Harness() as harness:
        await (await harness.start(nested(effect=True), Tally())).result()
        assert activities(harness)[2:] == ["block/add", "block:join", "last"]


async def test_a_crash_at_a_block_still_happens():
    async with Harness() as harness:
        harness.crash("block")
        assert (await (await harness.start(nested(), Tally())).result()).count == 3


@pytest.mark.parametrize(("size", "carried"), [(20_000, True), (40_000, False)])
async def test_a_final_state_of_middling_size_is_in_the_workflows_result(
    client, name, size, carried
):
    strategy = Strategy(name, Tally)
    strategy.node(name="add")(lambda tally: setattr(tally, "count", 1))
    strategy.chain(START, "add", END)
    async with Worker(client, [strategy]):
        run = await client.start(strategy, Tally(bulk="x" * size))
        assert await run.result() == (final := Tally(count=1, bulk="x" * size))
    result = await client.temporal.get_workflow_handle(run.id).result()
    assert result["state"] == (final.model_dump() if carried else None)


async def test_a_riders_time_counts_in_the_runs_usage(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(
        Work, "usage", property(lambda work: Usage(seconds=clock.pop() if clock else 0))
    )
    async with Harness() as harness:
        run = await harness.start(nested(output=lambda outer, inner: clock.append(7.0)), Tally())
        assert (await run.wait()).usage.seconds == 7 and "block:join" not in activities(harness)
