"""Strict stand-ins for four model APIs, written from the providers' docs and SDKs.

    def script(request):
        if request.results:
            return f"It is {request.results[0]}."
        return Reply(calls=[Call("weather", {"city": "Oslo"})], thinking="Look it up.")

    @pytest.mark.parametrize("api", APIS)  # "chat", "responses", "anthropic", "gemini"
    def test_weather(api):
        with APIS[api](script) as standin:
            ...  # Ask standin.model at standin.url with standin.key, or pass on standin.env.
        assert standin.requests[-1].results == ["sunny"]
        assert not standin.refusals

`url` is what the provider's own SDK takes as its base URL, so only OpenAI's ends in /v1.

A script gets a `Request` and returns text, a `Reply`, a `Fault` or a `Raw`. `shared.py` lists
their fields. A request that the provider would refuse never reaches the script: the client gets
the provider's error, and `standin.refusals` gets its message. If the script raises, or a reply
does not fit the SDK's types, leaving the `with` block raises AssertionError.

    Reply("Half a sen", ending="length", usage=Usage(100, 20, cached=60, reasoning=5))
    Fault("rate_limit", retry_after_seconds=7)
    Raw("<html>Bad gateway</html>", status=502)
    APIS[api](script, key="secret", models=["only-this"], shutdown=date(2027, 3, 1))

`standin.requests` keeps every request for a reply, refused ones too. `standin.lookups` keeps those
to "get one model". Set `standin.lookup_fault` to a `Fault` or a `Raw` to make lookups fail.

Some rules depend on the model's name, as they do at the provider. `standin.model` is a current
model that has most of them. An invented name has none. Error messages are shortened, and some
are in our own words, so a client should go by the status and the code where there is one.

Where the providers differ:

- Chat Completions sends no thinking. With `standin.model`, it takes tools only if
  `reasoning_effort` is "none". It has no abnormal ending, so that is a server error. An image
  that a client moved from a tool's result to a user message counts as the user's.
- The others send thinking only while it is on, and show its text only if the request asks.
  `request.thinking` is read from the signatures, so it holds the script's text either way.
- Anthropic caches only when asked: see `request.caching`. Without it, cache counts are zero.
  It refuses dropped thinking only under a manual budget, so assert on `request.thinking` too.
- Gemini counts no cache writes and streams each call whole. Its shutdown date comes with each
  reply (`modelStatus`), not with the model.
"""

from perdure.standin import Raw

from .anthropic_messages import AnthropicMessages
from .gemini import Gemini
from .openai_chat import OpenAIChat
from .openai_responses import OpenAIResponses
from .shared import ENDINGS, FAULTS, Call, Fault, Image, Reply, Request, Turn, Usage

APIS = {kind.api: kind for kind in (OpenAIChat, OpenAIResponses, AnthropicMessages, Gemini)}

__all__ = [
    "APIS",
    "ENDINGS",
    "FAULTS",
    "AnthropicMessages",
    "Call",
    "Fault",
    "Gemini",
    "Image",
    "OpenAIChat",
    "OpenAIResponses",
    "Raw",
    "Reply",
    "Request",
    "Turn",
    "Usage",
]
