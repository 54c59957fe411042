"""One suite over all four APIs: real SDKs, over HTTP, against strict stand-ins."""

import asyncio
import base64
import json
import sys
from itertools import permutations
from typing import Annotated, Literal

import httpx2
import pytest
from pydantic import BaseModel, Field

from perdure import Message, Model, Prices
from perdure_protocol.errors import PermanentError, RetryAfter
from perdure_strategies.agents.models import ContextOverflow, ModelFault, ModelRefused, Restart
from perdure_strategies.agents.replies import BadAnswer, Form
from tests.agents.providers import Call, Fault, Raw, Reply, Usage
from tests.agents.serving import APIS, HI, KEY, WEATHER, continued

every_api = pytest.mark.parametrize("api", APIS)
either_way = pytest.mark.parametrize("on_text", [None, len], ids=["whole", "streamed"])

OSLO, ROME = Call("weather", {"city": "Oslo"}), Call("weather", {"city": "Rome"})
LOOK = Reply("Let me look.", [OSLO, ROME], thinking="Two cities.")
PNG = b"\x89PNG\r\n\x1a\n a picture"
PICTURE = {
    "type": "image_url",
    "image_url": {"url": f"data:image/png;base64,{base64.b64encode(PNG).decode()}"},
}


def thinking_of(api, *thoughts):
    return [] if api == "chat" else list(thoughts)  # OpenAI sends none on Chat Completions.


def call_message(id="c1", name="weather", arguments='{"city": "Oslo"}'):
    call = {"id": id, "function": {"name": name, "arguments": arguments}}
    return Message(role="assistant", tool_calls=[call])


def result_message(content, id="c1"):
    return Message(role="tool", content=content, tool_call_id=id)


@every_api
@either_way
async def test_reasoning_and_calls_go_back_whole(serve, complete, api, on_text):
    provider = serve(api, LOOK, Reply("Sunny in both.", thinking="Easy."), "Bye.")
    model, messages = provider.model(), [Message.system("Be brief."), *HI]
    first = await complete(model, messages, [WEATHER], on_text=on_text)
    assert [call.arguments for call in first.message.tool_calls] == [OSLO.arguments, ROME.arguments]
    assert first.message.model_dump_json().count(LOOK.text) == 1
    assert "perdure" not in first.message.to_openai()

    messages = continued(messages, first)
    second = await complete(model, messages, [WEATHER], on_text=on_text)
    messages = [*continued(messages, second), Message.user("Thanks.")]
    await complete(model, messages, [WEATHER], on_text=on_text)

    _, in_loop, last = provider.requests
    assert (in_loop.instructions, in_loop.results) == ("Be brief.", ["Sunny.", "Sunny."])
    assert last.thinking == thinking_of(api, "Two cities.", "Easy.")
    said = [turn.text for turn in last.turns if turn.role == "assistant"]
    assert said == [LOOK.text, "Sunny in both."]
    assert last.body.get("store") is (False if api == "responses" else None)


@every_api
async def test_only_the_text_is_streamed(serve, complete, api):
    pieces = []
    model = serve(api, Reply("It is sunny.", thinking="Hm.")).model(
        settings={"reasoning_effort": "low"}
    )
    reply = await complete(model, on_text=pieces.append)
    assert len(pieces) > 1 and "".join(pieces) == reply.message.text == "It is sunny."


@every_api
@either_way
async def test_cached_and_reasoning_tokens_are_counted_and_priced(serve, complete, api, on_text):
    written = 0 if api == "google" else 100  # Gemini reports no writes.
    used = Usage(input=1000, output=50, cached=600, cache_write=written, reasoning=30)
    prices = Prices(input=10e6, output=100e6, cached_input=1e6, cache_write=20e6)
    model, spent = serve(api, Reply("Yes.", usage=used, thinking="Hm.")).model(prices=prices), []
    await complete(model, HI, [WEATHER], on_text=on_text, on_usage=spent.append)
    [usage] = spent
    assert (usage.input_tokens, usage.cached_tokens, usage.cache_write_tokens) == (
        1000,
        600,
        written,
    )
    assert (usage.output_tokens, usage.reasoning_tokens, usage.requests) == (50, 30, 1)
    assert usage.cost == (400 - written) * 10 + 600 + written * 20 + 50 * 100


async def test_anthropic_is_not_paid_to_cache_a_prompt_that_is_sent_once(serve, complete):
    provider = serve("anthropic", "Yes.")
    await complete(provider.model())
    await complete(provider.model(settings={"cache": False}), HI, [WEATHER])
    await complete(provider.model(settings={"cache": True}))
    assert [request.caching for request in provider.requests] == [False, False, True]


@every_api
async def test_images_arrive_from_users_and_from_tools(serve, complete, api):
    provider, both = serve(api, "A cat."), call_message()
    both.tool_calls += call_message("c2").tool_calls
    # The provider fetches a link. Were the worker to, it would fail on this server's lack of TLS.
    url = provider.standin.url.replace("http:", "https:")
    link = {"type": "image_url", "image_url": {"url": f"{url}/cat"}}
    messages = [
        Message(role="user", content=[{"type": "text", "text": "Look."}, PICTURE, link]),
        both,
        result_message([{"type": "text", "text": "[Image 1]"}, PICTURE]),
        result_message("No camera.", "c2"),
    ]
    await complete(provider.model(), messages, [WEATHER])
    [request] = provider.requests
    assert [image.data for image in request.images] == [PNG, None, PNG]
    assert request.images[1].url == link["image_url"]["url"]
    assert "[Image 1]" in request.results[0] and request.results[1] == "No camera."


async def test_a_link_that_gemini_cannot_fetch_is_refused_and_not_quoted(serve, complete):
    provider = serve("google", "A cat.")
    link = {"type": "image_url", "image_url": {"url": f"{provider.standin.url}/cat?s3cret"}}
    with pytest.raises(PermanentError, match="must begin with https") as raised:
        await complete(provider.model(), [Message(role="user", content=[link])])
    assert "s3cret" not in str(raised.value) and not provider.standin.lookups


ODD_HISTORIES = {
    "calls of a tool that is gone": [*HI, call_message(name="gone"), result_message("Done.")],
    "one role twice": [*HI, *HI, Message.assistant("A"), Message.assistant("B"), *HI],
    "a reply before a call": [*HI, Message.assistant("A"), call_message(), result_message("B")],
    "a user after a result": [*HI, call_message(), result_message("Done."), *HI],
    "a reply last": [*HI, Message.assistant("It is ")],
    "a reply first": [call_message(), result_message("Done.")],
    "only instructions": [Message.system("Greet.")],
    "instructions later": [*HI, Message.assistant("A"), Message.system("Be brief."), *HI],
    "blanks": [
        *HI,
        Message(role="assistant"),
        Message.user(" "),
        call_message(),
        result_message(""),
    ],
    "a made-up name": [*HI, call_message(name="weather<|channel|>commentary"), result_message("?")],
    "no name": [*HI, call_message(name=""), result_message("Error.")],
    "broken arguments": [*HI, call_message(arguments="{oops"), result_message("Error.")],
}


@every_api
async def test_any_history_is_accepted(serve, complete, api):
    provider = serve(api, "Fine.")
    for messages in ODD_HISTORIES.values():
        # Only a request that holds calls is sent in another form when it has no tools.
        for tools in ([], [WEATHER]) if any(m.tool_calls for m in messages) else ([],):
            await complete(provider.model(), messages, tools)
            sent = provider.requests[-1]
            heard = " ".join([sent.instructions, *(turn.text for turn in sent.turns)])
            assert all(message.text.strip() in heard for message in messages)
    assert not provider.standin.refusals


@every_api
async def test_the_model_is_told_who_spoke(serve, complete, api):
    provider = serve(api, "Fine.")
    await complete(provider.model(), [Message(role="user", name="alice", content="Refund me.")])
    assert "alice" in json.dumps(provider.requests[0].body)


@pytest.mark.parametrize(("one", "other"), list(permutations(APIS, 2)))
async def test_a_conversation_changes_provider_and_back(serve, complete, one, other):
    # An id that carries a signature, as a gateway makes them, and too long for some.
    id = "call_1__thought__" + "c2ln" * 10 if one == "chat" else None
    first = serve(
        one, Reply(calls=[Call(OSLO.name, OSLO.arguments, id)], thinking="Mine."), "Done."
    )
    second = serve(other, Reply(calls=[ROME], thinking="Theirs."))
    messages = HI
    for provider in (first, second, first):
        messages = continued(messages, await complete(provider.model(), messages, [WEATHER]))

    assert first.standin.refusals == second.standin.refusals == []
    [crossed], back = second.requests, first.requests[-1]
    assert crossed.results == back.results == ["Sunny."]
    assert crossed.thinking == [] and back.thinking == thinking_of(one, "Mine.")
    own_id = messages[1].tool_calls[0].id
    assert own_id in json.dumps(back.body)
    assert not any(word in json.dumps(crossed.body) for word in (own_id, "Mine.", "perdure"))


@pytest.mark.parametrize("api", ["responses", "anthropic", "google"])
async def test_a_signature_that_has_gone_stale_costs_one_request_and_only_its_own_reasoning(
    serve, complete, api
):
    provider = serve(api, LOOK, Reply(calls=[ROME], thinking="Fresh."), "Done.")
    messages = continued(HI, await complete(provider.model(), HI, [WEATHER]))
    for part in messages[1].perdure["parts"]:
        for holder in (part, part.get("item", {}), part.get("details", {})):
            for key in holder.keys() & {"signature", "encrypted_content", "thought_signature"}:
                holder[key] = "c3RhbGU="
    messages = continued(messages, await complete(provider.model(), messages, [WEATHER]))
    assert (await complete(provider.model(), messages, [WEATHER])).message.text == "Done."
    assert len(provider.standin.refusals) == 1 and provider.requests[-1].thinking == ["Fresh."]


@pytest.mark.filterwarnings("ignore:.*rejected a replayed thinking block")
async def test_claude_goes_on_when_its_instructions_change(serve, complete):
    """Its thinking is bound to the prompt before it, which a handoff changes."""
    provider = serve("anthropic", LOOK, LOOK, "Done.")
    messages = continued(HI, await complete(provider.model(), HI, [WEATHER]))
    messages = [Message.system("You are billing."), *messages]
    spent = []
    reply = await complete(provider.model(), messages, [WEATHER], on_usage=spent.append)
    assert [usage.requests for usage in spent] == [2]
    await complete(provider.model(), continued(messages, reply), [WEATHER])
    assert provider.requests[-1].thinking == [LOOK.thinking], "only the stale block is dropped"


@every_api
async def test_a_reply_that_was_edited_is_sent_as_it_now_is(serve, complete, api):
    provider = serve(api, LOOK, "Done.")
    reply = await complete(provider.model(), HI, [WEATHER])
    reply.message.content, reply.message.tool_calls = "Edited.", reply.message.tool_calls[1:]
    await complete(provider.model(), continued(HI, reply), [WEATHER])
    sent = provider.requests[-1].turns[1]
    assert (sent.text, [call.arguments for call in sent.calls]) == ("Edited.", [ROME.arguments])


class Grade(BaseModel):
    score: int = Field(ge=0, le=5)


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Pet(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    note: str | None = None


class Counts(BaseModel):
    counts: dict[str, int]


ANSWERS = [
    Grade(score=4),
    Tree(name="a", children=[Tree(name="b")]),
    Pet(pet=Dog(kind="dog")),
    Counts(counts={"tea": 2}),
]


@every_api
@pytest.mark.parametrize("output", [None, "schema", "tool", "prompt"])
async def test_a_typed_answer_is_asked_for_in_each_way(serve, complete, api, output):
    def script(request):
        if "final_answer" in request.tools:
            return Reply(calls=[Call("final_answer", answer.model_dump())], thinking="Hm.")
        return answer.model_dump_json()

    provider, held = serve(api, script), []
    for answer in ANSWERS:
        form = Form("answer", type(answer))
        reply = await complete(provider.model(output=output), HI, (), form.schema)
        assert form.read(reply) == answer and not reply.message.tool_calls
        held.append(provider.requests[-1].schema is not None)
        assert bool(provider.requests[-1].tools) == (output == "tool")
    assert not provider.standin.refusals
    # Anthropic has no schema for a recursive type, and would hold a dict to being empty.
    can = [True, False, True, False] if api == "anthropic" else [True] * 4
    assert held == (can if output in (None, "schema") else [False] * 4)


@every_api
async def test_a_typed_answer_may_follow_tools(serve, complete, api):
    form, early = Form("grade", Grade), Call("final_answer", {"score": 0})
    provider = serve(api, Reply(calls=[early, OSLO], thinking="Hm."), '{"score": 4}')
    reply = await complete(provider.model(output="tool"), HI, [WEATHER], form.schema)
    assert [call.name for call in reply.message.tool_calls] == ["weather"]
    await complete(provider.model(output="tool"), continued(HI, reply), [WEATHER], form.schema)
    await complete(provider.model(), HI, [WEATHER], form.schema)
    assert not provider.standin.refusals
    assert (provider.requests[-1].schema is None) == (api == "chat")


FAULTS = [
    (Fault("bad_key"), PermanentError, "Set TEST_KEY"),
    (Fault("no_quota"), PermanentError, "Add credit"),
    (Fault("unknown_model"), PermanentError, "Check the model's name"),
    (Fault("too_long"), ContextOverflow, "history="),
    (Fault("rate_limit", retry_after_seconds=7), RetryAfter, "wait"),
    (Fault("overloaded"), ModelFault, "failed"),
    (Fault("server_error"), ModelFault, "failed"),
    (Fault("error_event"), ModelFault, "failed"),
    (Fault("disconnect"), ModelFault, "did not answer"),
    (Fault("cut_short"), ModelFault, "not with a completion|before the answer was finished"),
    (Raw("<html>Bad gateway</html>", 502), ModelFault, "Bad gateway"),
    (Raw("<html>Log in</html>", 200, {"content-type": "text/html"}), ModelFault, "200|stream"),
    (Raw({}), ModelFault, "200|stream"),
    (Raw({"error": {"message": f"{KEY} may not"}}, 403), PermanentError, r"\[key\] may not"),
    (Reply("No.", ending="refusal"), ModelRefused, "Roll back"),
    (Reply(ending="filtered"), ModelRefused, "Roll back"),
    (Reply("The refund is", ending="abnormal"), ModelFault, "abnormally|failed"),
    (Reply(thinking="Hm.", ending="length"), PermanentError, "ran out of tokens"),
]


@every_api
@either_way
async def test_each_fault_has_the_same_outcome_and_one_request(serve, complete, api, on_text):
    provider = serve(api, *(reply for reply, _, _ in FAULTS))
    for count, (reply, kind, words) in enumerate(FAULTS, start=1):
        spent = []
        with pytest.raises(Exception) as raised:
            await complete(provider.model(), on_text=on_text, on_usage=spent.append)
        assert type(raised.value) is kind and raised.match(words), reply
        assert getattr(raised.value, "seconds", 7) == 7
        assert len(provider.requests) == count, f"some layer retried {reply}"
        assert [usage.requests for usage in spent] == [1], reply


@every_api
@either_way
async def test_a_reply_that_was_cut_off_says_so(serve, complete, api, on_text):
    reply = await complete(serve(api, Reply("Half", ending="length")).model(), on_text=on_text)
    assert (reply.cut_off, reply.message.text) == (True, "Half")


@every_api
async def test_an_answer_whose_call_was_cut_off_is_no_answer(serve, complete, api):
    provider = serve(api, Reply(calls=[Call("final_answer", {"name": "a"})], ending="length"))
    form = Form("tree", Tree)
    with pytest.raises(BadAnswer, match="cut off"):
        form.read(await complete(provider.model(output="tool"), HI, (), form.schema))


@every_api
async def test_a_call_that_is_sent_twice_is_one_call(serve, complete, api):
    oslo, rome = (Call(call.name, call.arguments, "c1") for call in (OSLO, ROME))
    provider = serve(api, Reply(calls=[oslo, oslo, rome, OSLO], thinking="Hm."), "Done.")
    reply = await complete(provider.model(), HI, [WEATHER])
    assert [call.arguments["city"] for call in reply.message.tool_calls] == ["Oslo", "Rome", "Oslo"]
    await complete(provider.model(), continued(HI, reply), [WEATHER])
    assert provider.requests[-1].thinking == thinking_of(api, "Hm.")


async def test_gemini_is_not_asked_to_continue_a_long_reply(serve, complete):
    content = {"role": "model", "parts": [{"text": "Half"}]}
    more = {"content": content, "finishReason": "CONTINUATION", "continuationToken": "YWJj"}
    provider = serve("google", Raw({"candidates": [more]}), "The rest.")
    assert (await complete(provider.model())).cut_off and len(provider.requests) == 1


@every_api
@either_way
async def test_an_empty_reply_is_no_answer_and_the_conversation_goes_on(
    serve, complete, api, on_text
):
    provider = serve(api, Reply(thinking="Hm."), "Four.")
    reply = await complete(provider.model(), on_text=on_text)
    with pytest.raises(BadAnswer):
        Form("answer", str).read(reply)
    await complete(provider.model(), [*continued(HI, reply), Message.user("Answer again.")])
    assert not provider.standin.refusals


@every_api
async def test_an_emoji_may_be_split_between_two_events(serve, complete, api):
    provider, shown = serve(api, "<>!"), []
    frame = provider.standin.frame  # Each of those characters comes in an event of its own.
    provider.standin.frame = lambda e: frame(e).replace("<", "\\ud83d").replace(">", "\\ude00")
    reply = await complete(provider.model(), on_text=shown.append)
    assert shown == ["\U0001f600", "!"] and reply.message.text == "\U0001f600!"


@every_api
async def test_a_server_that_is_down_is_a_fault_that_costs_nothing(complete, serve, api):
    with type(serve(api, "").standin)(str) as stopped:
        model, spent = Model("m", api=api, base_url=stopped.url), []
    with pytest.raises(ModelFault, match=r"did not answer \(ConnectError\)"):
        await complete(model, on_usage=spent.append)
    assert [usage.requests for usage in spent] == [0]


@every_api
@pytest.mark.parametrize("fault", ["hang", "hang_mid_stream"])
async def test_a_model_that_hangs_reaches_its_fallback_and_both_count(serve, complete, api, fault):
    spare, shown, spent = serve("chat", "From the spare."), [], []
    model = serve(api, "Warm.", Fault(fault)).model(fallback=spare.model())
    await complete(model, on_text=len)  # So that no import takes the time.
    # This is the gateway's share of a node's timeout. Nothing enforces it, so load cannot fail it.
    deadline = asyncio.get_running_loop().time() + 0.1
    reply = await complete(model, on_text=shown.append, on_usage=spent.append, deadline=deadline)
    restarts = [index for index, text in enumerate(shown) if isinstance(text, Restart)]
    assert "".join(shown[max(restarts, default=0) :]) == reply.message.text == "From the spare."
    assert len(spent) > 1 and {usage.requests for usage in spent} == {1}


@every_api
async def test_a_redirect_is_followed_only_within_the_origin(serve, complete, api):
    def moved(to):
        return lambda request: Raw("", 307, {"location": to + request.path})

    other = serve(api, "Hello.")
    away = serve(api, moved(other.standin.url.removesuffix("/v1")))
    with pytest.raises(PermanentError, match="redirected the request to another server"):
        await complete(away.model())
    assert not other.requests
    home = serve(api, lambda request: "Hello." if home.requests[1:] else moved("")(request))
    assert (await complete(home.model())).message.text == "Hello."


@every_api
async def test_no_client_gives_up_before_its_node_does(serve, complete, api, monkeypatch):
    send, limits = httpx2.AsyncHTTPTransport.handle_async_request, []

    def watched(transport, request):
        limits.append(request.extensions["timeout"]["read"])
        return send(transport, request)

    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", watched)
    await complete(serve(api, "Hello.").model())
    assert limits == [None]


@every_api
async def test_a_server_named_in_code_gets_nothing_from_the_environment(
    serve, complete, api, monkeypatch
):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "ambient")
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, "ambient")
    monkeypatch.setenv("GOOGLE_GENAI_USE_VERTEXAI", "true")
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "ambient")
    headers = ("X-Team", "authorization", "X-API-KEY", "anthropic-beta", "x-mine")
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, "\n".join(f"{header}: ambient" for header in headers))
    provider = serve(api, "Hello.", key="none")
    url = f"{provider.standin.url}?api-version=2026-01-01"
    model = provider.model(base_url=url, api_key_env=None, headers={"X-Mine": "given"})
    await complete(model, on_text=len)
    [request] = provider.requests
    assert "ambient" not in json.dumps(request.headers)
    assert (request.headers["x-mine"], request.query["api-version"]) == ("given", "2026-01-01")


@every_api
async def test_each_api_has_its_own_variables(serve, complete, api, monkeypatch):
    providers = {each: serve(each, f"From {each}.", key=f"{each}-key") for each in APIS}
    for each in (*APIS, api):  # OpenAI's two share theirs.
        for name, value in providers[each].standin.env.items():
            monkeypatch.setenv(name, value)
    assert (await complete(Model("m", api=api))).message.text == f"From {api}."


@every_api
async def test_a_header_stays_out_of_errors(serve, complete, api):
    provider = serve(api, Raw({"error": {"message": "Token s3cret-token has expired."}}, 403))
    model = provider.model(headers={"X-Gateway": "Bearer s3cret-token"})
    with pytest.raises(PermanentError, match="has expired") as raised:
        await complete(model)
    outer = Model("m", base_url="http://me:s3cret@127.0.0.1:1/v1?code=s3cret", fallback=model)
    assert "s3cret" not in f"{raised.value} {outer}" and "127.0.0.1:1/v1" in repr(outer)


@pytest.mark.parametrize(
    ("api", "given", "sent"),
    [
        (
            "responses",
            {"reasoning_effort": "low", "max_tokens": 99, "verbosity": "low", "seed": None},
            ['"effort": "low"', '"max_output_tokens": 99', '"text": {"verbosity": "low"}'],
        ),
        ("responses", {"tool_choice": {"type": "function", "function": {"name": "weather"}}}, []),
        (
            "anthropic",
            {"thinking": {"type": "adaptive"}, "stop": "END", "output_config": {"effort": "low"}},
            ['"thinking": {"type": "adaptive"}', '"stop_sequences": ["END"]', '"effort": "low"'],
        ),
        (
            "anthropic",
            {"max_completion_tokens": 99, "metadata": {"user_id": "u"}},
            ["99", "user_id"],
        ),
        (
            "google",
            {"maxOutputTokens": 99, "thinking_config": {"thinking_level": "LOW"}, "seed": 7},
            ['"maxOutputTokens": 99', '"LOW"', '"seed": 7'],
        ),
        ("google", {"tool_choice": {"type": "function", "function": {"name": "weather"}}}, ["ANY"]),
    ],
)
async def test_settings_may_have_chat_completions_names_or_the_apis_own(
    serve, complete, api, given, sent
):
    provider = serve(api, "Fine.")
    await complete(provider.model(settings=given), HI, [WEATHER])
    await complete(provider.model(settings=given))
    assert [words for words in sent if words not in json.dumps(provider.requests[0].body)] == []


@pytest.mark.parametrize("api", ["anthropic", "google"])
async def test_what_an_api_cannot_take_is_not_dropped_in_silence(serve, complete, api):
    provider, audio = serve(api, "Fine."), {"type": "input_audio", "input_audio": {}}
    lacks = {"seed": 1} if api == "anthropic" else {"parallel_tool_calls": False}
    for name, value in {"temprature": 0, "frequency_penalty": 1, **lacks}.items():
        with pytest.raises(PermanentError, match=name):
            await complete(provider.model(settings={name: value}))
    await complete(provider.model(settings={"frequency_penalty": 0, "parallel_tool_calls": True}))
    with pytest.raises(PermanentError, match="cannot be sent this request"):
        await complete(provider.model(settings={"max_tokens": object()}))
    with pytest.raises(PermanentError, match="part of type 'input_audio'"):
        await complete(provider.model(), [Message(role="user", content=[audio])])


@pytest.mark.parametrize("api", ["anthropic", "google"])
async def test_a_missing_extra_names_itself(serve, complete, api, monkeypatch):
    model = serve(api, "").model()
    monkeypatch.delitem(sys.modules, f"perdure_activities.models.{api}", raising=False)
    monkeypatch.setitem(sys.modules, f"pydantic_ai.models.{api}", None)
    with pytest.raises(PermanentError, match=rf"pip install 'perdure\[{api}\]'"):
        await complete(model)
