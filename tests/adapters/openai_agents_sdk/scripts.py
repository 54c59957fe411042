"""Scripts for the stand-in, and a way to run one agent both natively and through the adapter."""

import copy
import json
import re

from agents import Agent, Runner, function_tool

from perdure.adapters import from_openai_agents
from tests.agents.providers import Call, Reply

GO = {"prompt": "Go."}
PAY = ("refund", {"cents": 500})


def calls(*wanted):
    return Reply(calls=[Call(*each) for each in wanted])


def turns(*replies):
    """Gives the nth reply to a prompt that holds n earlier ones, so a retry gets the same."""
    return lambda request: replies[sum(turn.role == "assistant" for turn in request.turns)]


def then_echo(*wanted):
    """Makes the calls, and answers with their results."""
    return lambda request: " | ".join(request.results) if request.results else calls(*wanted)


def desk(*tools, name="Desk", **options):
    return Agent(name=name, model="stand-in", tools=list(tools), **options)


def paying(paid, error=None, name="refund", **options):
    """A tool that adds to `paid`, and then raises `error`."""

    async def refund(cents: int) -> str:
        paid.append(cents)
        if error:
            raise error
        return f"Paid {cents}."

    return function_tool(refund, name_override=name, **options)


async def start(harness, agent, given=GO, **options):
    return await harness.start(from_openai_agents("desk", agent, **options), given)


async def ledger(run):
    return [(effect.node, effect.status) for effect in await run.effects()]


def without_ids(value):
    """The stand-in makes new ids for each reply. Each becomes the number of its first mention."""
    numbers = {}

    def visit(part, key=None):
        if key in ("id", "call_id", "tool_call_id", "encrypted_content"):
            return numbers.setdefault(json.dumps(part), len(numbers))
        if isinstance(part, str):  # A nested history quotes them.
            return re.sub(r"(msg|fc)_[0-9a-f]{24}", "", part)
        if isinstance(part, dict):
            return {name: visit(part[name], name) for name in sorted(part)}
        return [visit(each) for each in part] if isinstance(part, list) else part

    return visit(value)


async def both_ways(harness, model, agent, prompt="Go.", context=None, read_only=(), **options):
    """Requires the same requests, output, last agent and context. Returns the final state."""
    stream, native_context = options.pop("stream", False), copy.deepcopy(context)
    if stream:
        native = Runner.run_streamed(agent, prompt, context=native_context, **options)
        assert [event async for event in native.stream_events()]
    else:
        native = await Runner.run(agent, prompt, context=native_context, **options)
    sent, model.requests[:] = [request.body for request in model.requests], []

    given = {"prompt": prompt} | ({"context": vars(context)} if context else {})
    options |= {"context": type(context)} if context else {}
    run = await start(harness, agent, given, read_only=read_only, stream=stream, **options)
    final = await run.result()
    assert without_ids([request.body for request in model.requests]) == without_ids(sent)
    assert (final.output, final.agent) == (native.final_output, native.last_agent.name)
    assert final.context == (native_context or {})
    return final
