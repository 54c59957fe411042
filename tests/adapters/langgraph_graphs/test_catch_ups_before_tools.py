"""What a catch-up writes while a model's calls wait. The model is a stand-in, over real HTTP."""

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, before_model
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode

from perdure.standin import StandIn
from tests.adapters.langgraph_graphs.support import blocked, graph_of
from tests.adapters.langgraph_graphs.test_agents import ASKED, Desk, adapted

ASKS = {"refund": {"approval": True}}


@pytest.fixture
def desk():
    desk = Desk()
    desk.wanted = [("refund", {"cents": 500}), ("refund", {"cents": 20})]
    with StandIn(desk.script) as desk.standin:
        yield desk


async def moved(harness, old, new, **migration):
    await (run := await harness.start(old, ASKED)).wait()
    new.migration(from_version=1, **migration)
    harness.deploy(new)
    await harness.migrate(new)
    return run


async def test_an_edit_in_a_catch_up_reaches_each_call(harness, desk):
    new = adapted(desk.agent(middleware=[HumanInTheLoopMiddleware({"refund": True})]), version=2)
    run = await moved(
        harness,
        adapted(desk.agent(), effects=ASKS),
        new,
        catch_up=["HumanInTheLoopMiddleware.after_model"],
        nodes={"tools/refund.approval": "tools/refund", "tools/declined": None},
    )
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"cents": 77}}}
    await run.wait()
    await run.approve(answer={"decisions": [edit, {"type": "approve"}]})
    await run.result()
    assert sorted(desk.paid) == [20, 77]


async def test_a_new_hook_before_the_model_does_not_ask_it_again(harness, desk):
    @before_model
    def note(state, runtime): ...

    new = adapted(desk.agent(middleware=[note]), effects=ASKS, version=2)
    old = adapted(desk.agent(), effects=ASKS)
    run = await moved(harness, old, new, catch_up=["note.before_model"])
    assert (len((await run.wait()).approvals), len(desk.standin.requests)) == (2, 1)


@pytest.mark.parametrize("kept", [0, 1, 2])
async def test_a_guard_does_not_drop_a_call_that_goes_on_all_the_same(harness, desk, kept):
    def guard(state):
        reply = state["messages"][-1]
        return {"messages": reply.model_copy(update={"tool_calls": reply.tool_calls[:kept]})}

    def build(number, path, **nodes):
        nodes["model"] = lambda state: {"messages": bound.invoke(state["messages"])}
        graph = graph_of(nodes | {"tools": ToolNode(desk.tools)}, path, state=MessagesState)
        return adapted(graph.compile(), effects=ASKS, version=number)

    bound = desk.model().bind_tools(desk.tools)
    old, new = build(1, "START model tools"), build(2, "START model guard tools", guard=guard)
    run = await moved(harness, old, new, catch_up=["guard"])
    if kept == 2:
        assert (await run.wait()).status == "waiting"
    else:
        assert "it changes the calls that 'tools' has begun with" in await blocked(run)
