"""Scripts for the stand-in, and the few steps that most of these tests share."""

import json
import os
from functools import cache

from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from perdure.adapters import from_pydantic_ai

ASK = {"prompt": "Refund order A1."}
REFUND = ("refund", {"cents": 500})


def model():
    return _model(os.environ["OPENAI_BASE_URL"])


@cache
def _model(url):
    client = AsyncOpenAI(base_url=url, api_key="stand-in", max_retries=0)
    return OpenAIChatModel("stand-in", provider=OpenAIProvider(openai_client=client))


def agent_with(*tools, **options):
    return Agent(model(), tools=tools, **options)


def turns(*replies):
    """Gives the replies in order, and then says what the last calls returned.

    A reply is text, a call, or a list of calls. A call's id follows from its place.
    """

    def script(request):
        turn = sum(message["role"] == "assistant" for message in request.messages)
        if turn >= len(replies):
            return " | ".join(results(request)) or "Nothing."
        reply = replies[turn]
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, str | dict):
            return reply
        made = [
            {
                "id": f"call_{turn}_{index}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for index, (name, arguments) in enumerate(reply if isinstance(reply, list) else [reply])
        ]
        return {"content": None, "tool_calls": made}

    return script


def results(request):
    """The results of the last reply's calls."""
    last = max((i for i, m in enumerate(request.messages) if m["role"] == "assistant"), default=0)
    return [each["content"] for each in request.messages[last:] if each["role"] == "tool"]


async def start(harness, agent, input=ASK, **options):
    return await harness.start(from_pydantic_ai("desk", agent, **options), input)


async def fates(run):
    return [(effect.node, effect.status) for effect in await run.effects()]


def taken(standin):
    """The bodies of the requests so far, which it then forgets."""
    bodies = [request.body for request in standin.requests]
    standin.requests.clear()
    return bodies


async def both_ways(harness, standin, agent, prompt=ASK["prompt"], **options):
    """Runs the agent natively and as a strategy. Both must send and answer the same."""
    shared = {name: options[name] for name in ("deps", "usage_limits") if name in options}
    native = await agent.run(prompt, infer_name=False, **shared)
    sent = taken(standin)
    run = await start(harness, agent, {"prompt": prompt}, **options)
    state = await run.result()
    assert [request.body for request in standin.requests] == sent
    assert state.output == native.output and type(state.output) is type(native.output)
    usage = (await run.status()).usage
    assert (usage.requests, usage.tokens) == (native.usage.requests, native.usage.total_tokens)
    return run, state
