"""What servers of OpenAI's two APIs do in their own ways. A function plays the server."""

import json
import re

import pytest
from pydantic import BaseModel

from perdure import END, START, Message, Model, Strategy, Summary, Usage, Worker, connect, tool
from perdure.cli import doctor_models
from perdure.cli.status_output import spending
from perdure.demo import CURRENT_MODEL
from perdure.standin import Raw, Stream, calls
from perdure_activities.models.chat import ChatAdapter
from perdure_activities.models.endpoints import Endpoint
from perdure_protocol.errors import InvalidValue, PermanentError, RetryAfter
from perdure_strategies.agents.models import ModelFault, ModelReply
from perdure_strategies.agents.replies import Form
from perdure_strategies.agents.shortening import SUMMARY_HEADING
from tests.agents import providers
from tests.agents.scripts import HELP, Chat, agent, error, in_order
from tests.agents.serving import HI, WEATHER, continued
from tests.conftest import ROOT
from tests.support.manual import python_of

ELSEWHERE = "http://127.0.0.1:1/v1"  # Never reached: the harness answers for every model.


class Grade(BaseModel):
    score: int
    note: str = ""


class Graded(Chat):
    answer: str = ""
    grade: Grade | None = None


@tool
def double(n: int) -> int:
    """Doubles a number."""
    return 2 * n


def always(reply):
    return lambda request: reply


@pytest.mark.parametrize(
    ("model", "api"),
    [
        (Model("m"), "responses"),
        (Model("m", base_url="https://eu.api.openai.com/v1"), "responses"),
        (
            Model("m", settings={"reasoning_effort": "low", "max_completion_tokens": 99}),
            "responses",
        ),
        (Model("m", settings={"presence_penalty": 0, "stop": None}), "responses"),
        (Model("m", settings={"seed": 0}), "chat"),
        (Model("m", settings={"stop": ["END"]}), "chat"),
        (Model("m", settings={"max_tokens": 1}), "chat"),
        (Model("gpt-4o-search-preview"), "chat"),
        (Model("m", api="chat"), "chat"),
        (Model("m", base_url="https://notapi.openai.com.example/v1"), "chat"),
    ],
)
def test_responses_is_the_default_only_at_openai_and_where_the_settings_allow(model, api):
    assert Endpoint.of(model).api == api


async def test_the_organization_goes_only_to_openai(monkeypatch):
    """No request is sent."""
    monkeypatch.setenv("OPENAI_ORG_ID", "org-mine")
    for url, is_sent in (("", True), (ELSEWHERE, False)):
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        adapter = ChatAdapter(Endpoint.of(Model("m")))
        assert ("org-mine" in adapter._client.default_headers.values()) == is_sent
        await adapter.aclose()


async def test_azure_gets_its_version_and_its_key(serve, complete):
    provider = serve("chat", "Hello.")
    await complete(provider.model(base_url=f"{provider.standin.url}/?api-version=2026-01-01"))
    [request] = provider.requests
    assert request.query == {"api-version": "2026-01-01"}
    assert request.headers["api-key"] == provider.standin.key


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"api": "gemini"}, "api must be one of"),
        ({"output": "json"}, "output must be one of"),
        ({"headers": {"X-Key": "s3cret\nmore"}}, "header 'X-Key'"),
        ({"headers": {"X-Key: s3cret": ""}}, "a name in `headers`"),
        ({"headers": "s3cret"}, "must be a dict"),
        ({"api": "responses", "settings": {"previous_response_id": "r"}}, "Remove it"),
        ({"api": "anthropic", "settings": {"max_retries": 3}}, "Remove it"),
    ],
)
def test_a_faulty_model_is_refused_where_it_is_defined(options, words):
    with pytest.raises(InvalidValue, match=words) as raised:
        Model("m", **options)
    assert "s3cret" not in str(raised.value)


def asked_by(request):
    wanted = request.body.get("response_format", {}).get("json_schema")
    return "prompt" if wanted is None else "strict" if wanted.get("strict") else "loose"


@pytest.mark.parametrize(
    ("takes", "refusal", "tried"),
    [
        ("strict", "response_format.json_schema.strict: Field required", ["loose", "strict"]),
        ("prompt", "This response_format type is unavailable now", ["loose", "strict", "prompt"]),
    ],
)
async def test_a_refused_schema_is_asked_for_in_another_way_from_then_on(
    standin, complete, takes, refusal, tried
):
    standin.script = lambda r: (
        '{"score": 4}' if asked_by(r) == takes else error(400, message=refusal)
    )
    for _ in range(2):
        await complete(Model("m"), HI, (), Form("grade", Grade).schema)
    assert [asked_by(request) for request in standin.requests] == [*tried, takes]


@pytest.mark.parametrize("refusal", ["Invalid schema for function 'weather'", "Bad temperature"])
async def test_a_refusal_of_something_else_is_not_sent_again(standin, complete, refusal):
    standin.script = always(error(400, message=refusal))
    with pytest.raises(PermanentError, match=refusal):
        await complete(Model("m", output="schema"), HI, [WEATHER], Form("grade", Grade).schema)
    assert len(standin.requests) == 1


def replies_of(request):
    return [message for message in request.messages if message["role"] == "assistant"]


DEMANDS = {
    "Function call is missing a thought_signature in functionCall parts.": lambda r: (
        "extra_content" in replies_of(r)[0]["tool_calls"][0]
    ),
    "The `reasoning_content` in the thinking mode must be passed back to the API.": lambda r: (
        replies_of(r)[0].get("reasoning_content")
    ),
    "Tool call id was call_1 but must be a-z, A-Z, 0-9, with a length of 9.": lambda r: (
        len(r.messages[2]["tool_call_id"]) == 9
        and r.messages[2]["tool_call_id"] == r.messages[1]["tool_calls"][0]["id"]
    ),
    "Unexpected role 'user' after role 'tool'": lambda r: (
        [message["role"] for message in r.messages][2:] == ["tool", "assistant", "user"]
    ),
}


@pytest.mark.parametrize("refusal", DEMANDS, ids=["Gemini", "DeepSeek", "Mistral ids", "Mistral"])
async def test_a_server_that_demands_more_takes_anothers_history(standin, complete, refusal):
    refused = Raw(json.dumps([{"error": {"message": refusal}}]), 400)
    standin.script = lambda request: "Fine." if DEMANDS[refusal](request) else refused
    reply = ModelReply(Message(role="assistant", **calls(("weather", {}))))
    messages = [*continued(HI, reply), *HI, *HI]
    before = [message.model_copy(deep=True) for message in messages]
    for _ in range(2):
        await complete(Model("m"), messages, [WEATHER])
    assert len(standin.requests) == 3, "the second request starts from what the first learned"
    assert messages == before


async def test_a_server_may_refuse_its_own_fields(standin, complete):
    refused = error(400, message="'messages.1' : property 'channel' is unsupported")
    standin.script = lambda r: (
        refused if "channel" in r.body["messages"][-1] else {"content": "A", "channel": "x"}
    )
    await complete(Model("m"), continued(HI, await complete(Model("m"))))
    assert len(standin.requests) == 3


@pytest.mark.parametrize(
    ("second", "kept"),
    [
        (Model("maker/second"), True),
        (Model("other/second"), False),
        (Model("maker/second", base_url=ELSEWHERE), False),
        (Model("maker/second", api="anthropic"), False),
    ],
    ids=["same provider", "another maker", "another server", "another API"],
)
async def test_in_the_harness_a_model_counts_as_its_own_providers(harness, second, kept):
    seen = []

    def script(request):
        if request.body["model"] == "maker/first":
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Mine."}]}
            first = {**calls(("double", {"n": 2})), "content": [thought], "reasoning": "Mine."}
            return error(503) if request.results else first
        seen.append(request)
        return request.results[0]

    harness.model = script
    run = await harness.start(agent("s", double, model=Model("maker/first", fallback=second)), HELP)
    assert (await run.result()).messages[-1].text == "4"
    assert json.dumps(seen[0].messages).count("Mine.") == (2 if kept else 0)
    assert "perdure" not in json.dumps(seen[0].messages)


async def test_a_reply_that_an_older_release_stored_is_sent_as_it_was(standin, complete):
    stored = {"role": "assistant", **calls(("weather", {})), "reasoning_content": "Mine."}
    stored["tool_calls"][0]["id"] = "functions.weather:0"
    standin.script = in_order(error(500), "Done.")
    model = Model("first", fallback="other/second")
    await complete(model, continued(HI, ModelReply(Message(**stored))))
    assert standin.requests[0].messages[1] == stored
    assert "reasoning_content" not in standin.requests[1].messages[1]


async def test_a_run_of_format_1_stores_nothing_that_its_older_workers_do_not_know(
    serve, temporal, store_url, name, monkeypatch
):
    monkeypatch.setenv("PERDURE_FORMAT", "1")
    provider = serve("chat", providers.Reply("Hello.", usage=providers.Usage(cached=60)))
    strategy = agent(name, model=Model("m", base_url=provider.standin.url, api_key_env="TEST_KEY"))
    client = await connect(temporal.address, store=store_url)
    async with Worker(client, [strategy]):
        run = await client.start(strategy, HELP)
        assert (await run.result()).messages[-1].model_extra == {"annotations": []}
    usage = (await run.status()).usage
    assert (usage.input_tokens, usage.cached_tokens) == (100, 0)


async def test_watchers_drop_the_half_reply_of_a_model_that_hung(serve, start, name):
    hanging, spare = serve("chat", providers.Fault("hang_mid_stream")), serve("chat", "Whole.")
    model = hanging.model(fallback=spare.model())
    run = await start(agent(name, model=model, stream=True, timeout=3))
    shown = ""
    async for event in run.stream():
        shown = "" if event.type == "reset" else shown + getattr(event, "text", "")
    assert shown == (await run.result()).messages[-1].text == "Whole."


@pytest.mark.parametrize(
    ("usage", "counts"),
    [
        (
            {"total_tokens": 915, "completion_tokens_details": {"reasoning_tokens": 900}},
            (10, 905, 0, 900),
        ),
        ({"total_tokens": 18, "completion_tokens_details": {"reasoning_tokens": 3}}, (10, 8, 0, 3)),
        ({"total_tokens": 15, "completion_tokens_details": {"reasoning_tokens": 3}}, (10, 5, 0, 3)),
        ({"total_tokens": 915}, (10, 905, 0, 900)),
        ({"reasoning_tokens": 900}, (10, 905, 0, 900)),
        ({"total_tokens": 15, "prompt_cache_hit_tokens": 8}, (10, 5, 8, 0)),
        (
            {"prompt_tokens_details": {"cached_tokens": 0}, "cache_read_input_tokens": 8},
            (10, 5, 8, 0),
        ),
        ({"total_tokens": 95, "cache_read_input_tokens": 80}, (90, 5, 80, 0)),
        ({"total_tokens": "many", "prompt_tokens_details": 7, "cached_tokens": -1}, (10, 5, 0, 0)),
    ],
)
async def test_tokens_count_once_however_they_are_reported(standin, complete, usage, counts):
    usage, spent = {"prompt_tokens": 10, "completion_tokens": 5, **usage}, []
    standin.script = always(Raw({"choices": [{"message": {"content": "4"}}], "usage": usage}))
    await complete(Model("m"), on_usage=spent.append)
    [u] = spent
    assert (u.input_tokens, u.output_tokens, u.cached_tokens, u.reasoning_tokens) == counts


def test_a_status_tells_cached_and_reasoning_tokens_apart():
    usage = Usage(input_tokens=2000, cached_tokens=1500) + Usage(
        output_tokens=9, reasoning_tokens=7
    )
    assert spending(usage).startswith("2,009 tokens (1,500 cached, 7 reasoning)")


def details(*pieces):
    return [{"reasoning_details": [piece]} for piece in pieces]


@pytest.mark.parametrize(
    ("deltas", "whole"),
    [
        (
            details({"text": "A"}, {"text": "B"}, {"signature": "1"}, {"text": "C"}),
            [{"text": "AB", "signature": "1"}, {"text": "C"}],
        ),
        (
            details(
                *({"index": n, "summary": text} for n, text in zip((0, 1, 0), "ABC", strict=True))
            ),
            [{"index": 0, "summary": "AC"}, {"index": 1, "summary": "B"}],
        ),
        (
            details({"index": 0, "data": "A"}, {"index": 0, "data": "B"}),
            [{"index": 0, "data": "A"}, {"index": 0, "data": "B"}],
        ),
        (
            details({"text": "A"}, {"text": "B"}, {"text": "AB", "signature": "1"}),
            [{"text": "AB", "signature": "1"}],
        ),
        (details({"text": "\ud83d"}, {"text": "\ude00"}), [{"text": "\U0001f600"}]),
    ],
    ids=["no index", "interleaved", "encrypted", "repeated", "an emoji"],
)
async def test_streamed_reasoning_is_joined_item_by_item(standin, complete, deltas, whole):
    standin.script = always(Stream([*deltas, {"content": "4"}]))
    assert (await complete(Model("m"), on_text=len)).message.reasoning_details == whole


async def test_streamed_text_may_come_as_parts_and_in_half_characters(standin, complete):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    contents = ["", [thought], [thought], [{"type": "text", "text": "A\ud83d"}], "\ude00", "\udc00"]
    standin.script, shown = always(Stream([{"content": each} for each in contents])), []
    message = (await complete(Model("m"), on_text=shown.append)).message
    assert shown == ["A", "\U0001f600", "\ufffd"] and message.text == "".join(shown)
    assert message.content[0]["thinking"] == [{"type": "text", "text": "HmHm"}]


async def test_arguments_that_were_encoded_twice_are_decoded(standin, complete):
    standin.script = always(calls(("a", '{"n": 1}'), ("b", "text"), ("c", "")))
    found = [call.arguments for call in (await complete(Model("m"))).message.tool_calls]
    assert found == [{"n": 1}, None, {}]


@pytest.mark.parametrize(
    "word", ["insufficient_system_resource", "abort", "network_error", "error"]
)
async def test_a_reply_that_ends_in_an_unknown_way_is_a_fault(standin, complete, word):
    standin.script = always({**calls(("refund", {})), "finish_reason": word})
    with pytest.raises(ModelFault, match=word):
        await complete(Model("m"))


def response(*output, status="completed", **more):
    return providers.Raw({"status": status, "output": list(output), **more})


def said(text, **more):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **more}


async def test_commentary_is_no_part_of_the_answer_but_goes_back(serve, complete):
    both = response(said("Let me see.", phase="commentary"), said("4", phase="final_answer"))
    provider = serve("responses", both)
    reply = await complete(provider.model())
    assert reply.message.text == "4"
    await complete(provider.model(), [*continued(HI, reply), *HI])
    back = [(item["content"], item["phase"]) for item in provider.requests[1].body["input"][1:3]]
    assert back == [("Let me see.", "commentary"), ("4", "final_answer")]


async def test_reasoning_that_the_server_would_have_to_look_up_is_not_sent(serve, complete):
    bare = {"type": "reasoning", "id": f"rs_{'a' * 24}", "summary": []}
    provider = serve("responses", response(bare, said("4", id=f"msg_{'a' * 24}r1")))
    await complete(provider.model(), [*continued(HI, await complete(provider.model())), *HI])
    assert not provider.standin.refusals


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ({"status": "cancelled"}, ModelFault),
        ({"status": "incomplete", "incomplete_details": {"reason": "steered"}}, ModelFault),
        ({"status": "failed", "error": {"code": "rate_limit_exceeded"}}, RetryAfter),
        ({"status": "failed", "error": {"code": "invalid_image"}}, PermanentError),
    ],
)
async def test_a_response_that_did_not_complete_is_no_answer(serve, complete, ending, kind):
    with pytest.raises(kind):
        await complete(serve("responses", response(said("The refund is"), **ending)).model())


COMMENT = said("Let me check.", phase="commentary")
CUT = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
HALF_CALL = {"type": "function_call", "call_id": "c", "name": "refund", "status": "incomplete"}


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (response(COMMENT), ModelFault, "commentary, but no answer"),
        (response(COMMENT, **CUT), PermanentError, "ran out of tokens"),
        (response(HALF_CALL), ModelFault, "unfinished"),
        (response(said("The refund is", status="incomplete")), ModelFault, "unfinished"),
    ],
)
async def test_an_item_that_is_not_final_is_no_answer(serve, complete, reply, kind, words):
    with pytest.raises(kind, match=words):
        await complete(serve("responses", reply).model())


def test_a_setting_that_responses_reserves_is_refused_where_that_api_is_the_default(monkeypatch):
    """No request is sent."""
    monkeypatch.setenv("OPENAI_BASE_URL", "")
    model = Model("m", settings={"background": True})
    with pytest.raises(PermanentError, match="Perdure sets background"):
        Endpoint.of(model).check(model)


async def test_the_doctor_reads_a_bare_list_of_models(serve):
    provider = serve("chat", "")
    provider.standin.respond = lambda method, request: (
        Raw('[{"id": "m"}]') if request.path == "/v1/models" else Raw({}, 404),
        None,
    )
    assert (await doctor_models.examine([provider.model("m")]))[1].result == "ok"


async def test_a_model_that_says_nothing_is_asked_again(harness):
    strategy = Strategy("s", Graded)
    strategy.chain(START, strategy.agent("a", model="m", output="answer"), END)
    harness.model = in_order({"content": None}, "<think>Hm.</think>\nFour.")
    assert (await (await harness.start(strategy, HELP)).result()).answer == "Four."


@pytest.mark.parametrize(
    ("reply", "cause"),
    [("", "it is empty"), ({**calls(("double", {})), "finish_reason": "length"}, "was cut off")],
)
async def test_running_out_of_turns_names_its_cause(harness, reply, cause):
    harness.model = always(reply)
    run = await harness.start(agent("s", double, state=Graded, output="answer", max_turns=1), HELP)
    assert cause in (await run.wait()).reason


async def test_only_a_whole_summary_replaces_the_conversation(harness):
    cut_off = {"content": "They", "finish_reason": "length"}
    harness.model = in_order(cut_off, "<think>Hm.</think>", "Hm.</think>They talked.", "Done.")
    run = await harness.start(agent("s", history=Summary(messages=4)), Chat(messages=HI * 5))
    assert (await run.result()).messages[0].text == f"{SUMMARY_HEADING}They talked."


async def test_a_scripts_failed_assertion_is_not_hidden_by_a_second_request(standin, complete):
    def script(request):
        assert "response_format" not in request.body
        return "{}"

    standin.script = script
    with pytest.raises(PermanentError, match="script raised"):
        await complete(Model("m"), HI, (), Form("grade", Grade).schema)


def test_the_manual_and_the_examples_name_one_openai_model():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "examples").glob("*.py")]
    named = {name for page in pages for name in re.findall(r"gpt-[\w.-]+", page.read_text())}
    assert named == {CURRENT_MODEL}
    defined = {}
    exec("".join(python_of("docs/models.md")), defined)
    assert defined["gpt"].fallback.api == "anthropic"
