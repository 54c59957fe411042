"""Spans of model requests and tool calls. The model is a stand-in, over HTTP."""

import json

import pytest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

import perdure
from perdure import MCPTools, Model, Prices, ToolError, tool
from perdure.standin import Raw, StandIn, calls
from perdure_worker.telemetry.genai import CONTENT_CHARS
from perdure_worker.telemetry.spans import CAPTURE
from tests.agents.scripts import MCP_SERVER, agent, error, turns

CONVENTIONAL = {value for key, value in vars(gen_ai_attributes).items() if key.startswith("GEN_AI")}


@tool
def total(order: str) -> str:
    """Looks an order up."""
    if order == "secret-none":
        raise ToolError("There is no secret-none.")
    return "secret-total " + "9" * CONTENT_CHARS


LOOK_UP = turns(
    calls(("total", {"order": "secret-A1"}), ("total", {"order": "secret-none"}), ("nope", {})),
    "It is secret-answer.",
)


@pytest.fixture
def converse(client, monkeypatch):
    async def converse(strategy, script):
        with StandIn(script) as standin:
            for variable, value in standin.env.items():
                monkeypatch.setenv(variable, value)
            async with perdure.Worker(client, [strategy]):
                asked = {"messages": [{"role": "user", "content": "secret-question"}]}
                run = await client.start(strategy, asked)
                await run.result()
        return await run.status()

    return converse


@pytest.mark.parametrize("stream", [False, True])
async def test_requests_and_calls_follow_the_conventions_and_hold_no_content(
    converse, recorded, name, stream
):
    model = Model("mini", settings={"temperature": 0.2}, prices=Prices(input=1000, output=2000))
    status = await converse(agent(name, total, model=model, stream=stream), LOOK_UP)

    first, second = chats = recorded.named("chat mini")
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "mini",
        "gen_ai.request.temperature": 0.2,
        "gen_ai.response.model": "stand-in",
        "gen_ai.response.finish_reasons": ("tool_calls",),
        "gen_ai.conversation.id": status.id,
        "server.address": "127.0.0.1",
    }
    assert {key: first.attributes[key] for key in expected} == expected
    assert (first.kind, second.attributes["gen_ai.response.id"]) == (SpanKind.CLIENT, "stand-in")
    for kind in ("input", "output"):
        used, label = getattr(status.usage, f"{kind}_tokens"), {"gen_ai.token.type": kind}
        assert sum(span.attributes[f"gen_ai.usage.{kind}_tokens"] for span in chats) == used > 0
        assert recorded.points("gen_ai.client.token.usage", label)[0].sum == used
        assert recorded.total("perdure.tokens", label) == used
    assert recorded.total("perdure.cost") == pytest.approx(status.usage.cost)

    tools = [span for span in recorded.spans if span.name.startswith("execute_tool")]
    assert [span.attributes["gen_ai.tool.name"] for span in tools] == ["total", "total"]
    assert {span.attributes.get("error.type") for span in tools} == {None, "ToolError"}
    names = {span.context.span_id: span.name for span in recorded.spans}
    assert {names[span.parent.span_id] for span in tools} == {"step support/tools/total"}
    assert {names[span.parent.span_id] for span in chats} == {"step support/model"}
    used = {key for span in recorded.spans for key in span.attributes if key.startswith("gen_ai")}
    assert used <= CONVENTIONAL
    assert not any("secret" in span.to_json() for span in recorded.spans)


async def test_content_is_recorded_on_request_and_cut_short(converse, recorded, name, monkeypatch):
    monkeypatch.setenv(CAPTURE, "SPAN_ONLY")
    await converse(agent(name, total), LOOK_UP)
    last = recorded.named("chat stand-in")[-1].attributes
    asked, called, result, *_ = json.loads(last["gen_ai.input.messages"])
    assert asked == {"role": "user", "parts": [{"type": "text", "content": "secret-question"}]}
    assert called["parts"][0]["arguments"] == {"order": "secret-A1"}
    assert result["parts"][0]["id"] == called["parts"][0]["id"]
    assert len(result["parts"][0]["response"]) == CONTENT_CHARS
    [answer] = json.loads(last["gen_ai.output.messages"])
    assert (answer["parts"][0]["content"], answer["finish_reason"]) == (
        "It is secret-answer.",
        "stop",
    )
    [call] = [span.attributes for span in recorded.named("execute_tool total") if span.status.is_ok]
    assert json.loads(call["gen_ai.tool.call.arguments"]) == {"order": "secret-A1"}
    assert len(json.loads(call["gen_ai.tool.call.result"])) == CONTENT_CHARS


async def test_a_failed_request_and_its_fallback_each_have_a_span(converse, recorded, name):
    def script(request):
        return error(500, message="secret-outage") if request.body["model"] == "big" else "Hello."

    await converse(agent(name, model=Model("big", fallback="small")), script)
    [big], [small] = recorded.named("chat big"), recorded.named("chat small")
    assert (big.status.status_code, small.status.is_ok) == (StatusCode.ERROR, True)
    assert "secret" not in big.to_json()
    [failed] = recorded.points("gen_ai.client.operation.duration", {"error.type": "ModelFault"})
    assert failed.attributes["gen_ai.request.model"] == "big"


async def test_cached_and_reasoning_tokens_are_recorded(converse, recorded, name):
    usage = {"prompt_tokens": 90, "completion_tokens": 9, "reasoning_tokens": 7}
    usage["prompt_tokens_details"] = {"cached_tokens": 60, "cache_write_tokens": 20}
    reply = Raw({"choices": [{"message": {"content": "4"}}], "usage": usage})
    await converse(agent(name), lambda request: reply)
    [chat] = recorded.named("chat stand-in")
    kinds = ("cache_read.input", "cache_creation.input", "reasoning.output")
    assert [chat.attributes[f"gen_ai.usage.{kind}_tokens"] for kind in kinds] == [60, 20, 7]
    assert {key for key in chat.attributes if key.startswith("gen_ai")} <= CONVENTIONAL


@pytest.mark.slow
async def test_a_call_of_an_mcp_tool_has_one_span(converse, recorded, name, tmp_path):
    notes = MCPTools("notes", command=[*MCP_SERVER, str(tmp_path / "notes")])
    await converse(agent(name, notes), turns(calls(("notes__add", {"text": "milk"})), "Done."))
    [call] = [span for span in recorded.spans if span.name.startswith("execute_tool")]
    [step] = recorded.named("step support/tools/notes.effect")
    assert (call.name, call.parent.span_id) == ("execute_tool notes__add", step.context.span_id)
