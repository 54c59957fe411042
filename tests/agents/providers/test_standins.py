"""Drives each stand-in with its provider's own SDK."""

import base64
import json
import urllib.error
import urllib.request
from datetime import date

import pytest

from . import APIS, ENDINGS, FAULTS, Call, Fault, Image, Reply, Usage

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
PNG = b"\x89PNG\xff\xfe"
ENCODED = base64.b64encode(PNG).decode()
DATA_URL = f"data:image/png;base64,{ENCODED}"


class Chat:
    """Each driver holds a conversation. `ask` returns the text, the call ids and the input used."""

    def __init__(self, standin, stream, timeout=10):
        self.model, self.stream, self.extra = standin.model, stream, {}
        self.history = [{"role": "user", "content": "Weather?"}]
        self.client = self.connect(standin.url, standin.key, timeout)

    def connect(self, url, key, timeout):
        import openai

        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=timeout)

    def describe(self):
        return self.client.models.retrieve(self.model)

    def ask(self):
        tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
        asked = {"model": self.model, "messages": self.history, "tools": tools}
        asked |= {"reasoning_effort": "none", "extra_body": self.extra}
        api = self.client.chat.completions
        if self.stream:
            from openai.lib.streaming.chat import ChatCompletionStreamState

            state = ChatCompletionStreamState()
            for chunk in api.create(**asked, stream=True, stream_options={"include_usage": True}):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = api.create(**asked)
        message = reply.choices[0].message
        keep = {"id": True, "type": True, "function": {"name", "arguments"}}
        calls = [call.model_dump(include=keep) for call in message.tool_calls or ()]
        self.history.append({"role": "assistant", "content": message.content, "tool_calls": calls})
        return message.content, [call["id"] for call in calls], reply.usage.prompt_tokens

    def answer(self, ids):
        self.history += [{"role": "tool", "tool_call_id": one, "content": "sun"} for one in ids]
        image = {"type": "image_url", "image_url": {"url": DATA_URL}}
        self.history.append({"role": "user", "content": [image]})


class Responses(Chat):
    def ask(self):
        tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]
        asked = {"model": self.model, "input": self.history, "tools": tools, "store": False}
        asked |= {"reasoning": {"summary": "auto"}, "extra_body": self.extra}
        if self.stream:
            with self.client.responses.stream(**asked) as stream:
                events = list(stream)
            reply = events[-1].response
        else:
            reply = self.client.responses.create(**asked)
        self.history += [item.model_dump(exclude_none=True) for item in reply.output]
        ids = [item.call_id for item in reply.output if item.type == "function_call"]
        return reply.output_text, ids, reply.usage.input_tokens

    def answer(self, ids):
        output = [
            {"type": "input_text", "text": "sun"},
            {"type": "input_image", "image_url": DATA_URL},
        ]
        self.history += [
            {"type": "function_call_output", "call_id": one, "output": output} for one in ids
        ]


class Anthropic(Chat):
    def connect(self, url, key, timeout):
        import anthropic

        return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=timeout)

    def ask(self):
        asked = {"model": self.model, "messages": self.history, "max_tokens": 2000}
        asked |= {"tools": [{"name": "weather", "input_schema": SCHEMA}], "extra_body": self.extra}
        if self.stream:
            with self.client.messages.stream(**asked) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(**asked)
        assert reply.stop_reason
        blocks = [block.model_dump(exclude_none=True) for block in reply.content]
        self.history.append({"role": "assistant", "content": blocks})
        ids = [block["id"] for block in blocks if "id" in block]
        return "".join(block.get("text", "") for block in blocks), ids, reply.usage.input_tokens

    def answer(self, ids):
        source = {"type": "base64", "media_type": "image/png", "data": ENCODED}
        content = [{"type": "text", "text": "sun"}, {"type": "image", "source": source}]
        results = [{"type": "tool_result", "tool_use_id": one, "content": content} for one in ids]
        self.history.append({"role": "user", "content": results})


class Gemini(Chat):
    def connect(self, url, key, timeout):
        from google import genai

        self.history = [{"role": "user", "parts": [{"text": "Weather?"}]}]
        options = {"base_url": url, "timeout": int(timeout * 1000)}
        return genai.Client(vertexai=False, api_key=key, http_options=options)

    def describe(self):
        return self.client.models.get(model=self.model)

    def ask(self):
        config = {
            "tools": [
                {"function_declarations": [{"name": "weather", "parameters_json_schema": SCHEMA}]}
            ],
            "thinking_config": {"include_thoughts": True},
            "http_options": {"extra_body": self.extra},
        }
        asked, api = {"model": self.model, "contents": self.history}, self.client.models
        if self.stream:
            chunks = list(api.generate_content_stream(**asked, config=config))
        else:
            chunks = [api.generate_content(**asked, config=config)]
        assert chunks[-1].candidates[0].finish_reason
        parts = [part for chunk in chunks for part in chunk.parts or ()]
        dumped = [part.model_dump(exclude_none=True) for part in parts]
        self.history.append({"role": "model", "parts": dumped})
        text = "".join(part.text or "" for part in parts if not part.thought)
        ids = [part.function_call.id for part in parts if part.function_call]
        return text, ids, chunks[-1].usage_metadata.prompt_token_count

    def answer(self, ids):
        image = {"inline_data": {"mime_type": "image/png", "data": PNG}}
        result = {"name": "weather", "response": {"output": "sun"}, "parts": [image]}
        parts = [{"function_response": {"id": one, **result}} for one in ids]
        self.history.append({"role": "user", "parts": parts})


DRIVERS = {"chat": Chat, "responses": Responses, "anthropic": Anthropic, "gemini": Gemini}
pytestmark = pytest.mark.slow  # These test the stand-ins, and not Perdure.
every_api = pytest.mark.parametrize("api", APIS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def forecast(request):
    if request.results:
        return Reply(" and ".join(request.results), usage=Usage(70, 9, reasoning=4))
    calls = [Call("weather", {"city": "Oslo"}), Call("weather", {"city": "Rome"})]
    return Reply(calls=calls, thinking="Look it up.")


@every_api
@both_ways
def test_a_tool_loop_with_thinking(api, stream):
    with APIS[api](forecast, shutdown=date(2027, 3, 1)) as standin:
        driver = DRIVERS[api](standin, stream)
        driver.answer(driver.ask()[1])
        assert driver.ask() == ("sun and sun", [], 70)
        assert ("2027-03-01" in driver.describe().model_dump_json()) == (api != "gemini")
    last = standin.requests[-1]
    assert (last.stream, last.tools, last.caching) == (stream, ["weather"], api != "anthropic")
    assert [call.arguments["city"] for call in last.turns[1].calls] == ["Oslo", "Rome"]
    assert last.thinking == ([] if api == "chat" else ["Look it up."])
    assert last.images[0] == Image(PNG, "image/png", "user" if api == "chat" else "tool")


@every_api
@both_ways
def test_every_fault_fails_and_every_ending_fits_the_sdk(api, stream):
    with APIS[api](None) as standin:
        driver = DRIVERS[api](standin, stream)
        impatient = DRIVERS[api](standin, stream, timeout=0.05)
        for kind in FAULTS:
            standin.script = lambda request, kind=kind: Fault(kind)
            with pytest.raises(Exception):  # noqa: B017 (each SDK has its own errors)
                (impatient if "hang" in kind else driver).ask()
            del driver.history[1:]
        for ending in ENDINGS:
            standin.script = lambda request, ending=ending: Reply("Well", ending=ending)
            if (api, ending) != ("chat", "abnormal"):
                driver.ask()
                del driver.history[1:]
    assert not standin.refusals


def extra(**fields):
    return lambda driver: driver.extra.update(fields)


def edit(*path, **fields):
    def spoil(driver):
        target = driver.history
        for step in path:
            target = target[step]
        target.update(fields)

    return spoil


def drop(index):
    return lambda driver: driver.history.pop(index)


LOOSE = {"name": "out", "strict": True, "schema": SCHEMA}
LOOP = {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}
MARKED = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
JSON_LOOP = {"responseMimeType": "application/json", "responseJsonSchema": LOOP}
REFUSALS = [
    ("chat", extra(system="Hi"), "Unknown parameter: 'system'"),
    ("chat", extra(reasoning_effort="low"), "Function tools with reasoning_effort"),
    ("chat", extra(response_format={"type": "json_schema", "json_schema": LOOSE}), "to be false"),
    ("chat", edit(2, content=[{"type": "image_url", "image_url": {"url": "x"}}]), "Invalid value"),
    ("chat", drop(1), "must be a response to"),
    ("chat", drop(2), "must be followed by tool messages"),
    ("responses", extra(max_tokens=5), "Unknown parameter: 'max_tokens'"),
    ("responses", edit(1, encrypted_content=None), "not persisted"),
    ("responses", edit(1, encrypted_content="b3RoZXI="), "could not be verified"),
    ("responses", drop(1), "required 'reasoning' item"),
    ("responses", drop(-1), "No tool output found"),
    ("anthropic", extra(temperature=0), "temperature: Extra inputs"),
    ("anthropic", extra(tool_choice={"type": "any"}), "not supported for this model"),
    ("anthropic", extra(system="New rules."), "bound to a different conversation"),
    ("anthropic", extra(system=[MARKED] * 5), "maximum of 4"),
    ("anthropic", extra(output_config={"format": {"type": "json_schema", "schema": LOOP}}), "Rec"),
    ("anthropic", edit(1, "content", 0, thinking="Other."), "cannot be modified"),
    ("anthropic", edit(1, "content", 0, signature=""), "Invalid `signature`"),
    ("anthropic", edit(0, content=""), "non-empty"),
    ("anthropic", edit(2, content="Well?"), "without `tool_result`"),
    ("anthropic", drop(-1), "prefill"),
    ("gemini", extra(messages=[]), "Unknown name"),
    ("gemini", extra(generationConfig=JSON_LOOP), "cyclic"),
    ("gemini", edit(1, "parts", 1, thought_signature=None), "missing a thought_signature"),
    ("gemini", edit(1, "parts", 1, thought_signature=b"other"), "Corrupted"),
    ("gemini", lambda driver: driver.history[2]["parts"].pop(), "number of function response"),
    ("gemini", drop(0), "function call turn comes"),
]


@pytest.mark.parametrize(("api", "spoil", "words"), REFUSALS)
def test_a_spoiled_request_is_refused(api, spoil, words):
    with APIS[api](forecast) as standin:
        driver = DRIVERS[api](standin, stream=False)
        driver.answer(driver.ask()[1])
        spoil(driver)
        with pytest.raises(Exception, match=r"40[04]"):
            driver.ask()
    assert words in standin.refusals[0]


def test_gemini_takes_the_dummy_signature():
    with APIS["gemini"](forecast) as standin:
        driver = Gemini(standin, stream=False)
        driver.answer(driver.ask()[1])
        edit(1, "parts", 1, thought_signature=b"skip_thought_signature_validator")(driver)
        assert driver.ask()[0] == "sun and sun"


def test_anthropic_refuses_a_tool_loop_that_drops_manual_thinking():
    with APIS["anthropic"](forecast) as standin:
        driver = Anthropic(standin, stream=False)
        driver.model = "claude-haiku-4-5"
        driver.extra["thinking"] = {"type": "enabled", "budget_tokens": 1024}
        driver.answer(driver.ask()[1])
        del driver.history[1]["content"][0]
        with pytest.raises(Exception, match="Expected `thinking`"):
            driver.ask()


def test_anthropic_needs_its_version_header():
    with APIS["anthropic"](forecast) as standin, pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(f"{standin.url}/v1/messages", b"{}")
    assert "anthropic-version" in json.load(caught.value)["error"]["message"]


def test_a_reply_that_does_not_fit_the_sdk_fails_the_test():
    standin = APIS["chat"](lambda request: Reply(calls=[Call(name=None)]))
    with pytest.raises(AssertionError, match="ValidationError"), standin:  # noqa: SIM117
        with pytest.raises(Exception, match="400"):
            Chat(standin, stream=False).ask()
