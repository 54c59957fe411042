"""The real openai client, over HTTP, against a stand-in that misbehaves as real servers do."""

import asyncio
import json
import threading
import time
from email.utils import formatdate

import pytest

from perdure.standin import Raw, Stream, calls
from perdure_activities.models import connections
from perdure_protocol.errors import InvalidValue, PermanentError, RetryAfter
from perdure_strategies.agents.messages import Message, give_distinct_ids
from perdure_strategies.agents.models import (
    ContextOverflow,
    Model,
    ModelFault,
    ModelRefused,
    Prices,
)
from tests.agents.scripts import error

KEY = "sk-test-0123456789"


@pytest.fixture
def ask(standin, complete, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    async def ask(reply=None, model="small", **listeners):
        if reply is not None:
            standin.script = reply if callable(reply) else lambda request: reply
        return await complete(Model.of(model), **listeners)

    return ask


def piece(name=None, arguments=None, **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


async def test_a_reply_carries_its_tokens_and_cost(ask, standin):
    model = Model("small", settings={"temperature": 0}, prices=Prices(input=1e6, output=2e6))
    spent = []
    reply = await ask(model=model, on_usage=spent.append)
    assert reply.message == Message.assistant("Hello there.")
    [usage] = spent
    assert usage.requests == 1
    assert usage.cost == usage.input_tokens + 2 * usage.output_tokens > 0
    assert standin.requests[0].body["temperature"] == 0
    assert standin.requests[0].messages == [{"role": "user", "content": "Hi"}]


async def test_a_streamed_reply_arrives_in_pieces_and_whole(ask):
    pieces, spent = [], []
    reply = await ask(on_text=pieces.append, on_usage=spent.append)
    assert pieces == ["Hello ", "there."]
    assert reply.message.text == "Hello there."
    assert spent[0].output_tokens > 0


async def test_a_server_that_ignores_stream_still_feeds_the_listener(ask):
    pieces = []
    await ask(Raw({"choices": [{"message": {"content": "Whole."}}]}), on_text=pieces.append)
    assert pieces == ["Whole."]


STREAMS = {
    "interleaved": [
        piece("add", "", index=0, id="a"),
        piece("add", '{"n"', index=1, id="b"),
        piece(None, '{"n": 1}', index=0),
        piece(None, ": 2}", index=1),
    ],
    "all index 0": [
        piece("add", '{"n":', index=0, id="a"),
        piece(None, " 1}", index=0),
        piece("add", '{"n": 2}', index=0, id="b"),
    ],
    "no index": [piece("add", '{"n": 1}', id="a"), piece("add", "{", id="b"), piece("", '"n": 2}')],
    "no id": [piece("add", '{"n": 1}', index=0), piece("add", '{"n": 2}', index=1)],
    "no index and no id": [piece("add", '{"n": 1}'), piece("add", ""), piece(None, '{"n": 2}')],
    "one id for all": [piece("add", '{"n": 1}', id="a"), piece("add", '{"n": 2}', id="a")],
    "name in every piece": [
        piece("add", '{"n"', index=0, id="a"),
        piece("add", ": 1}", index=0, id="a"),
        piece("add", "", index=0, id="a"),
        piece("add", '{"n": 2}', index=1, id="b"),
    ],
    "arguments as objects": [piece("add", {"n": 1}, index=0), piece("add", {"n": 2}, index=0)],
}


@pytest.mark.parametrize("deltas", STREAMS.values(), ids=STREAMS)
async def test_streamed_calls_stay_distinct(ask, deltas):
    message = (await ask(Stream(deltas), on_text=print)).message
    give_distinct_ids(message, [])
    assert [(call.name, call.arguments) for call in message.tool_calls] == [
        ("add", {"n": 1}),
        ("add", {"n": 2}),
    ]
    assert len({call.id for call in message.tool_calls} - {""}) == 2


WHOLE = piece("add", '{"n": 1}', index=0, id="a")
NO_ID = piece("add", '{"n": 1}', index=0)
REPEATS = {
    "whole": [WHOLE, WHOLE],
    "after its pieces": [piece("add", '{"n"', index=0, id="a"), piece(None, ":1}", index=0), WHOLE],
    "without its id": [WHOLE, NO_ID],
    "with no id at all": [NO_ID, NO_ID],
    "at another index": [WHOLE, piece("add", {"n": 1}, index=1, id="a")],
}


@pytest.mark.parametrize("deltas", REPEATS.values(), ids=REPEATS)
async def test_a_streamed_call_that_is_repeated_is_one_call(ask, deltas):
    message = (await ask(Stream(deltas), on_text=len)).message
    assert [call.arguments for call in message.tool_calls] == [{"n": 1}]


def chunks(*finish_reasons, **more):
    choices = [{"delta": {"content": "Half"}, "finish_reason": word} for word in finish_reasons]
    body = "".join(f"data: {json.dumps({'choices': [each], **more})}\n\n" for each in choices)
    return Raw(body, 200, {"Content-Type": "text/event-stream"})


async def test_a_closing_stop_hides_no_earlier_ending(ask):
    assert (await ask(chunks("length", "stop"), on_text=len)).cut_off
    with pytest.raises(ModelFault, match=r"abnormally \(error\)"):
        await ask(chunks("error", "stop"), on_text=len)


async def test_a_stream_with_no_usage_is_estimated_and_warned_of_once(ask, caplog):
    model, spent = Model("m", prices=Prices(input=1e6, output=1e6)), []
    groq = chunks("stop", x_groq={"usage": {"prompt_tokens": 100, "completion_tokens": 10}})
    for reply in (groq, chunks("stop"), chunks(*["stop"] * 101)):
        await ask(reply, model, on_text=len, on_usage=spent.append)
    reported, short, long = (usage.cost for usage in spent)
    assert reported == 110 and 0 < short < 20 and long == short + 100
    assert caplog.text.count("estimated") == 1


async def test_a_server_that_refuses_stream_options_is_asked_without(ask, standin):
    refused = Raw({"detail": [{"loc": ["body", "stream_options"], "msg": "Extra inputs"}]}, 422)
    for _ in range(2):
        await ask(lambda r: refused if "stream_options" in r.body else "Fine.", on_text=len)
    assert len(standin.requests) == 3


async def test_a_slow_import_is_reported_and_serves_the_next_attempt(ask, monkeypatch, caplog):
    opened, may_end, open_now = [], threading.Event(), connections._open

    def open_slowly(*arguments):
        opened.append(may_end.wait(60))
        return open_now(*arguments)

    monkeypatch.setattr(connections, "_open", open_slowly)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.2) as timeout:
            await ask(deadline=timeout.when())
    may_end.set()
    await ask()
    assert "Loading the client for model 'small'" in caplog.text and opened == [True]


async def test_a_stream_keeps_the_providers_own_fields(ask):
    signature = {"google": {"thought_signature": "c2ln"}}
    deltas = [
        {"reasoning_content": "Let me "},
        {"reasoning_content": "add.", **piece("add", "{}", id="a")},
        {"tool_calls": [{"extra_content": signature}]},
    ]
    sent_back = (await ask(Stream(deltas), on_text=print)).message.to_openai()
    assert sent_back["reasoning_content"] == "Let me add."
    assert sent_back["tool_calls"][0]["extra_content"] == signature


async def test_a_stream_that_ends_early_is_a_fault_and_not_an_answer(ask, standin):
    with pytest.raises(ModelFault, match="before the answer was finished"):
        await ask(Stream([{"content": "Half"}], None), Model("a", fallback="b"), on_text=print)
    assert len(standin.requests) == 1, "a fallback would have added to the half already shown"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": "99999999"}, 3600),
        ({"Retry-After": "nan"}, 10),
        ({}, 10),
    ],
)
async def test_a_rate_limit_asks_for_a_wait(ask, standin, headers, seconds):
    with pytest.raises(RetryAfter) as raised:
        await ask(error(429, headers))
    assert raised.value.seconds == seconds
    assert len(standin.requests) == 1, "the client must not retry by itself"


async def test_retry_after_may_be_a_date(ask):
    with pytest.raises(RetryAfter) as raised:
        await ask(error(503, {"Retry-After": formatdate(time.time() + 600, usegmt=True)}))
    assert 540 < raised.value.seconds <= 600


ECHO = {"code": "tool_use_failed", "failed_generation": "invalid_api_key, credit balance"}
UPSTREAM = json.dumps({"error": {"code": "context_length_exceeded"}})
TOO_LONG = (
    "This model's maximum prompt length is 8 but the request contains 9 tokens.",
    "Input is too long for requested model.",
    "Invalid request: Your request exceeded model token limit: 262144",
)
FAULTS = [
    (error(401, message=f"Bad key {KEY[:9]}***"), PermanentError, "Set OPENAI_API_KEY"),
    (error(429, type="budget_exceeded"), PermanentError, "Add credit"),
    (Raw({"error": "Your team has used all available credits"}, 429), PermanentError, "Add credit"),
    (error(400, **ECHO), ModelFault, "HTTP 400"),
    (error(400, message="No tool 'get_credit_balance'"), PermanentError, "refused the request"),
    (Raw({"detail": [{"input": "prompt is too long"}]}, 422), PermanentError, "refused the"),
    (error(400, type="exceed_context_size_error"), ContextOverflow, "history="),
    *((error(400, message=words), ContextOverflow, "history=") for words in TOO_LONG),
    (error(429, message="The input or output tokens must be reduced"), ContextOverflow, "history="),
    (error(400, metadata={"raw": UPSTREAM}), ContextOverflow, "history="),
    (error(400, message="Unknown parameter"), PermanentError, "Unknown parameter"),
    ({"content": None, "refusal": "I will not."}, ModelRefused, "I will not."),
    ({"content": "So", "finish_reason": "content_filter"}, ModelRefused, "content filter"),
    ({"content": "Paying now.", "finish_reason": "tool_calls"}, ModelFault, "sent no call"),
    (Raw("<html>Log in</html>"), ModelFault, "not with a completion"),
    (Raw('{"choices": [{"mess'), ModelFault, "not with a completion"),
    (Raw({"choices": []}), ModelFault, "not with a completion"),
    (Raw("[1]"), ModelFault, "not with a completion"),
    (error(200, message="Overloaded"), ModelFault, "Overloaded"),
    (error(200, code=402), PermanentError, "Add credit"),
    (Raw("data: {oops\n\n", 200, {"Content-Type": "text/event-stream"}), ModelFault, "200"),
]


@pytest.mark.parametrize("on_text", [None, len], ids=["whole", "streamed"])
async def test_a_fault_names_its_cause_and_is_counted(ask, on_text):
    """The faults that every API has are in `test_apis`."""
    for reply, kind, words in FAULTS:
        spent = []
        with pytest.raises(Exception) as raised:
            await ask(reply, on_text=on_text, on_usage=spent.append)
        assert type(raised.value) is kind and raised.match(words), reply
        assert KEY[:9] not in str(raised.value)
        assert [usage.requests for usage in spent] == [1], reply


async def test_a_reply_that_ran_out_of_tokens_says_so(ask):
    assert (await ask({**calls(("add", {})), "finish_reason": "length"})).cut_off


async def test_the_fallback_answers_when_the_model_fails(ask):
    spent = []
    reply = await ask(
        lambda request: error(500) if request.body["model"] == "big" else "From small.",
        Model("big", fallback="small"),
        on_usage=spent.append,
    )
    assert reply.message.text == "From small."
    assert [usage.requests for usage in spent] == [1, 1]


async def test_a_run_does_not_block_while_one_model_may_recover(ask):
    with pytest.raises(RetryAfter, match=r"'big'.*not found.*'small'.*wait"):
        await ask(
            lambda request: error(404 if request.body["model"] == "big" else 429),
            Model("big", fallback="small"),
        )


async def test_each_server_gets_only_its_own_key(ask, standin, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "other")
    await ask()
    await ask(model=Model("small", base_url=standin.url))
    await ask(model=Model("small", base_url=standin.url, api_key_env="OTHER_KEY"))
    sent = [request.headers["authorization"] for request in standin.requests]
    assert sent == [f"Bearer {KEY}", "Bearer none", "Bearer other"]


async def test_a_missing_key_names_its_variable(ask):
    with pytest.raises(PermanentError, match="Set ABSENT_KEY"):
        await ask(model=Model("small", api_key_env="ABSENT_KEY"))


def test_a_key_given_in_place_of_its_variable_is_refused_and_not_repeated():
    with pytest.raises(InvalidValue, match="name of an environment variable") as raised:
        Model("small", api_key_env=KEY)
    assert KEY not in str(raised.value)
