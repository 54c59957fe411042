"""What a run sends to a model, and what it does with answers and faults."""

import json
import time

import pytest
from pydantic import BaseModel, Field

from perdure import END, START, Model, Plan, Prices, Strategy, Summary, Window, tool
from perdure.standin import Raw, Stream, calls
from tests.agents.scripts import Chat, agent, error, in_order, turns


class Verdict(BaseModel):
    stars: int = Field(le=5)


class Review(Chat):
    product: str = "kettle"
    verdict: Verdict | None = None
    tags: list[str] = []


def long_chat(turns):
    roles = ["user", "assistant"] * turns + ["user"]
    return {"messages": [{"role": role, "content": f"m{n}"} for n, role in enumerate(roles)]}


def texts(request):
    return [message["content"] for message in request.messages]


async def test_instructions_come_from_the_state_and_are_not_stored(start, standin, name):
    strategy = agent(name, state=Review, instructions=lambda state: f"Sell the {state.product}.")
    final = await (await start(strategy)).result()
    assert texts(standin.requests[0]) == ["Sell the kettle.", "Help me."]
    assert [message.role for message in final.messages] == ["user", "assistant"]


async def test_a_typed_answer_is_repaired(start, standin, name):
    standin.script = turns("Great!", '{"stars": 9}', 'Here:\n```json\n{"stars": 5}\n```')
    final = await (await start(agent(name, state=Review, output="verdict"))).result()
    assert final.verdict == Verdict(stars=5)
    assert "field 'stars'" in texts(standin.requests[2])[-1]
    assert standin.requests[0].body["response_format"]["json_schema"]["name"] == "verdict"


async def test_a_single_request_is_told_what_was_wrong_with_its_answer(start, standin, name):
    strategy = Strategy(name, Review)
    tag = strategy.llm("tag", model="m", prompt=lambda s: s.product, output="tags", backoff=0.01)
    strategy.chain(START, tag, END)
    standin.script = in_order('{"tags": [1]}', '{"tags": ["hot"]}')
    run = await start(strategy)
    assert (await run.result()).tags == ["hot"]
    assert "field 'tags.0'" in texts(standin.requests[1])[-1]


async def test_usage_counts_the_tries_that_failed(start, standin, name):
    half = Stream([{"content": "Half of"}], finish_reason=None)
    standin.script = in_order(error(500), Raw("<html>"), half, "A whole answer.")
    model = Model("m", prices=Prices(input=1e6, output=1e6))
    run = await start(agent(name, model=model, stream=True))
    assert [message.text for message in (await run.result()).messages[1:]] == ["A whole answer."]
    usage = (await run.status()).usage
    assert usage.requests == 4
    assert usage.cost == usage.tokens > 0


async def test_retry_after_is_a_wait_that_uses_no_retry(start, standin, name):
    times, script = [], in_order(error(429, {"Retry-After": "1"}), "Done.")
    standin.script = lambda request: times.append(time.monotonic()) or script(request)
    await (await start(agent(name, retries=0))).result()
    assert times[1] - times[0] >= 0.95


async def test_a_bad_key_blocks_at_once_and_stays_out_of_history(
    start, standin, name, client, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-wrong-0123456789")
    standin.script = in_order(error(401, message=f"Incorrect API key: {key}"), "Done.")
    run = await start(agent(name))
    status = await run.wait()
    assert (status.status, len(standin.requests)) == ("blocked", 1)
    assert "Set OPENAI_API_KEY" in status.reason

    await run.resume()
    await run.result()
    history = await client.temporal.get_workflow_handle(run.id).fetch_history()
    recorded = b"".join(event.SerializeToString() for event in history.events)
    assert b"Set OPENAI_API_KEY" in recorded
    assert key.encode() not in recorded


async def test_a_refusal_takes_the_agents_error_edge(start, standin, name):
    strategy = agent(name, state=Review)

    @strategy.node
    def apologize(state, ctx):
        state.tags = [ctx.error.type]

    strategy.edge("support", apologize, on="error")
    strategy.edge(apologize, END)
    standin.script = turns({"refusal": "I will not."})
    assert (await (await start(strategy)).result()).tags == ["ModelRefused"]


async def test_a_window_keeps_the_question_and_whole_calls(start, standin, name):
    @tool
    def look() -> str:
        return "Seen."

    standin.script = in_order(*[calls(("look", {}), ("look", {})) for _ in range(2)], "Done.")
    run = await start(agent(name, look, history=Window(messages=2)), long_chat(3))
    assert len((await run.result()).messages) == 5
    assert texts(standin.requests[-1]) == ["m6", None, "Seen.", "Seen."]


async def test_a_summary_is_a_step_of_its_own_and_replaces_old_messages(start, standin, name):
    standin.script = in_order("They counted.", "Done.")
    run = await start(agent(name, history=Summary(messages=6, model="cheap")), long_chat(3))
    await run.result()
    summary, turn = standin.requests
    assert summary.body["model"] == "cheap"
    assert texts(summary)[-1] == "user: m0\n\nassistant: m1\n\nuser: m2\n\nassistant: m3"
    assert texts(turn) == ["Summary of the conversation so far:\nThey counted.", "m4", "m5", "m6"]
    paid = [entry.node for entry in await run.log() if entry.usage and entry.usage.requests]
    assert paid == ["support/summarize", "support/model"]


@pytest.mark.parametrize(
    ("history", "status"), [(None, "blocked"), (Window(messages=99), "completed")]
)
async def test_an_overflow_shortens_the_prompt_only_where_history_may_be_cut(
    start, standin, name, history, status
):
    overflow = error(400, code="context_length_exceeded")
    standin.script = lambda request: overflow if len(request.messages) > 3 else "Done."
    run = await start(agent(name, history=history), long_chat(5))
    assert (await run.wait()).status == status


class Quest(BaseModel):
    plan: Plan = Plan()


def planner(name, **options):
    strategy = Strategy(name, Quest)
    solve = strategy.planner("solve", model="m", goal="Win.", backoff=0.01, **options)
    strategy.chain(START, solve, END)
    return strategy


async def test_a_planner_replans_and_must_say_when_it_has_finished(start, standin, name):
    standin.script = in_order(
        json.dumps({"tasks": ["Knock", "Walk in"]}),
        "It is locked.",
        json.dumps({"action": "replan", "tasks": ["Climb in"]}),
        "Inside.",
        json.dumps({"action": "continue"}),
        json.dumps({"action": "finish", "answer": "By the window."}),
    )
    plan = (await (await start(planner(name), Quest())).result()).plan
    assert [(each.task, each.result) for each in plan.done] == [
        ("Knock", "It is locked."),
        ("Climb in", "Inside."),
    ]
    assert (plan.todo, plan.answer) == ([], "By the window.")
    assert "No tasks remain" in texts(standin.requests[-1])[-1]


async def test_a_planner_that_never_finishes_stops_at_max_tasks(start, standin, name):
    standin.script = lambda request: json.dumps({"action": "replan", "tasks": ["Try again"]})
    status = await (await start(planner(name, max_tasks=2), Quest())).wait()
    assert "has not finished in 2 tasks" in status.reason
    assert len(standin.requests) == 5
