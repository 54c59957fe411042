"""Fixtures that put the real gateway before strict stand-ins for the four APIs."""

from contextlib import ExitStack

import pytest

from perdure import Message, Model
from perdure_activities.models.gateway import ModelGateway
from perdure_strategies.agents.messages import give_distinct_ids, result_of
from perdure_strategies.agents.models import ModelRequest, Schema
from tests.agents.providers import AnthropicMessages, Gemini, OpenAIChat, OpenAIResponses

KEY = "sk-test-0123456789"
STAND_INS = {
    "chat": OpenAIChat,
    "responses": OpenAIResponses,
    "anthropic": AnthropicMessages,
    "google": Gemini,
}
APIS = list(STAND_INS)
HI = [Message.user("Hi")]
WEATHER = Schema(
    "weather",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    "Gets the weather.",
)


class Provider:
    """A stand-in, and the definition of a model that it serves."""

    def __init__(self, api, standin):
        self.api, self.standin, self.requests = api, standin, standin.requests
        # OpenAI's current models take tools on Chat Completions only with reasoning off.
        self.settings = {"reasoning_effort": "none"} if api == "chat" else {}

    def model(self, name=None, **options):
        given = {"base_url": self.standin.url, "api_key_env": "TEST_KEY", "settings": self.settings}
        return Model(name or self.standin.model, api=self.api, **given | options)


@pytest.fixture
def serve(monkeypatch):
    """Starts a stand-in that follows a script, or else gives each reply in turn, then the last."""
    monkeypatch.setenv("TEST_KEY", KEY)

    def serve(api, *replies, **options):
        left = list(replies)

        def in_turn(request):
            return left.pop(0) if len(left) > 1 else left[0]

        script = replies[0] if callable(replies[0]) else in_turn
        standin = STAND_INS[api](script, **{"key": KEY, **options})
        return Provider(api, stack.enter_context(standin))

    with ExitStack() as stack:
        yield serve


@pytest.fixture
async def complete():
    gateway = ModelGateway()

    async def complete(model, messages=HI, tools=(), output=None, **listeners):
        return await gateway.complete(ModelRequest(model, messages, tools, output), **listeners)

    yield complete
    await gateway.aclose()


def continued(messages, reply, result="Sunny."):
    """The conversation after a reply and its calls' results, once saved and loaded again."""
    give_distinct_ids(reply.message, messages)
    results = [result_of(call, result) for call in reply.message.tool_calls]
    whole = [*messages, reply.message, *results]
    return [Message.model_validate_json(message.model_dump_json()) for message in whole]
