"""Real worker processes, killed with SIGKILL in the middle of an agent's work."""

import json
import re
import threading
from collections import Counter
from contextlib import aclosing

import pytest

from perdure import Budget
from perdure.standin import Stream, calls
from tests.agents.scripts import HELP, approvals, turns
from tests.support.waiting import eventually

PREAMBLE = """
    import os
    from pydantic import BaseModel
    from perdure import END, START, Message, Plan, Strategy, tool
    from tests.agents.scripts import Chat, agent
    from tests.support import bank

    NAME = os.environ["STRATEGY"]
"""


@pytest.fixture
def worker(project, standin):
    return lambda source: project.worker(
        project.write("app.py", PREAMBLE + source), env=standin.env
    )


MIXED = """
    @tool
    def look() -> str:
        return bank.call("look")

    @tool.effect(reconcile=lambda: bank.calls("email")[0]["receipt"])
    def email() -> str:
        return bank.call("email")

    @tool.effect(approval=True)
    def refund() -> str:
        return bank.call("refund")

    strategy = agent(NAME, refund, look, email)
"""


async def test_gated_and_ungated_calls_of_one_turn_each_run_once_across_a_kill(
    client, project, worker, standin, bank
):
    standin.script = turns(calls(("refund", {}), ("look", {}), ("email", {})), "Done.")
    bank.hold("email")
    first = await worker(MIXED)
    run = await client.start(project.name, HELP)

    async def only_the_email_is_in_flight():
        status = await run.status()
        return bank.calls("email") and status.approvals and len(status.at) == 2

    await eventually(only_the_email_is_in_flight)
    first.kill()
    bank.release("email")
    await worker(MIXED)
    await approvals(run)
    assert bank.calls("refund") == []
    await run.approve()
    await run.result()

    receipts = [[c["receipt"] for c in bank.calls(name)] for name in ("refund", "look", "email")]
    assert receipts == [[result] for result in standin.requests[-1].results]
    assert len(standin.requests) == 2


NESTED = """
    @tool
    def dig() -> str:
        return bank.call("deep" if bank.calls() else "dig")

    digger = agent("digger", dig, model="inner")

    @digger.as_tool(output=lambda chat: chat.messages[-1].text)
    def delegate() -> Chat:
        return Chat(messages=[Message.user("Dig.")])

    strategy = agent(NAME, delegate)
"""


@pytest.mark.slow
async def test_a_parents_budget_stops_a_nested_agent_across_a_kill(
    client, project, worker, standin, bank
):
    standin.script = lambda request: calls((request.tools[0], {}))
    bank.hold("deep")
    first = await worker(NESTED)
    run = await client.start(project.name, HELP, budget=Budget(requests=5))
    await eventually(lambda: bank.calls("deep"))
    first.kill()
    bank.release("deep")
    assert len(standin.requests) == 3

    await worker(NESTED)
    status = await run.wait()
    assert (status.status, status.usage.requests, len(standin.requests)) == ("blocked", 5, 5)
    assert "budget of 5 requests" in status.reason

    standin.script = lambda request: "Enough."
    await run.set_budget(Budget(requests=7))
    assert (await run.result())["messages"][-1]["content"] == "Enough."


PLANNER = """
    class Quest(BaseModel):
        plan: Plan = Plan()

    @tool
    def lay(brick: int) -> str:
        return bank.call("lay", brick=brick)

    strategy = Strategy(NAME, Quest)
    strategy.chain(START, strategy.planner("build", model="m", goal="A wall", tools=[lay]), END)
"""


@pytest.mark.slow
async def test_a_twelve_task_planner_killed_at_the_ninth_repeats_nothing_that_had_finished(
    client, project, worker, standin, bank
):
    at_nine, killed = threading.Event(), threading.Event()

    def script(request):
        prompt = next(m["content"] for m in request.messages if m["role"] == "user")
        if request.tools:
            brick = int(re.search(r"\d+$", prompt)[0])
            if request.results and brick == 9:
                at_nine.set()
                killed.wait()
            return "Laid." if request.results else calls(("lay", {"brick": brick}))
        if "Finished tasks" not in prompt:
            return json.dumps({"tasks": [f"Lay brick {n}" for n in range(1, 13)]})
        action = "continue" if "Remaining tasks" in prompt else "finish"
        return json.dumps({"action": action, "answer": "The wall stands."})

    standin.script = script
    first = await worker(PLANNER)
    run = await client.start(project.name, {})
    await eventually(at_nine.is_set, timeout=120)
    first.kill()
    killed.set()
    in_flight = json.dumps(standin.requests[-1].body)
    assert len((await run.state())["plan"]["done"]) == 8

    await worker(PLANNER)
    assert (await run.result())["plan"]["answer"] == "The wall stands."
    assert [call["brick"] for call in bank.calls("lay")] == list(range(1, 13))
    sent = Counter(json.dumps(request.body) for request in standin.requests)
    assert len(sent) == 1 + 12 * 3
    assert {body: count for body, count in sent.items() if count > 1} == {in_flight: 2}


DESK = """
    from tests.agents.desk import desk

    @tool.effect(approval=True)
    def refund() -> str:
        return bank.call("refund")

    strategy = desk(refund, name=NAME, stream=True)
"""


@pytest.mark.slow
async def test_an_interrupt_needs_no_worker_and_keeps_what_a_killed_one_had_shown(
    client, project, worker, standin, bank
):
    killed = threading.Event()

    def words():
        yield {"content": "I will refund "}
        killed.wait(60)

    standin.script = turns(Stream(words()), calls(("refund", {})), "Stopped.")
    first = await worker(DESK)
    run = await client.start(project.name, {})
    await run.send({"text": "Refund A1."})
    async with aclosing(run.stream()) as events:
        await anext(event async for event in events if event.type == "text")
    first.kill()
    killed.set()
    assert (await run.send({"text": "I mean A2."}, interrupt=True)).accepted

    second = await worker(DESK)
    [request] = await approvals(run)
    second.kill()
    assert (await run.approve(request.id)).accepted
    assert (await run.send({"text": "No wait!"}, interrupt=True)).accepted
    await worker(DESK)
    await run.wait()
    said = [message["content"] for message in (await run.state())["messages"]]
    assert said[1:3] + said[-2:] == ["I will refund ", "I mean A2.", "No wait!", "Stopped."]
    assert bank.calls("refund") == []
