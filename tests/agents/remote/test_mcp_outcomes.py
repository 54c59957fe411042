"""What each end of a call is taken to mean. The server counts the calls that reached it."""

import json
import time
from email.utils import formatdate

import pytest

from perdure import ToolError
from perdure_protocol.errors import NotDone, PermanentError, RetryAfter
from tests.agents.remote.conftest import both_eras
from tests.agents.remote.raw_server import DROP, Http, events, fails, page, says
from tests.support.waiting import eventually

SSE = {"Content-Type": "text/event-stream"}
JSON = {"Content-Type": "application/json"}
ASKS = {"resultType": "input_required", "inputRequests": {"q": {"method": "roots/list"}}}
CONTINUE = {"result": {"resultType": "input_required", "requestState": "half"}}

OUTCOMES = {
    "told": [
        *(fails(code) for code in (-32700, -32600, -32601, -32602, -32021, -32042)),
        Http(400, fails(-32602)),
        events(fails(-32602)),
        Http(200, "{not json", JSON),
        {"result": ASKS},
    ],
    "in doubt": [
        *(fails(code) for code in (-32603, -32001, -32000, 0)),
        *(Http(status) for status in (202, 408, 409, 500, 502, 504)),
        Http(503, headers={"Retry-After": "1"}),
        Http(500, fails(-32602)),
        Http(400, fails(-32603)),
        Http(303, {}, {"Location": "/hush"}),
        Http(200, "<html>", {"Content-Type": "text/html"}),
        Http(200, "{", JSON | {"Content-Length": 99}),
        Http(200, "", SSE),
        DROP,
    ],
    "waits": [Http(429), Http(429, fails(-32603))],
    "blocks": [
        Http(401, fails(-32001, "bad token hush")),
        Http(403),
        Http(405),
        Http(301, headers={"Location": "/hush"}),
    ],
    "not run": [Http(413)],
    "retried": [Http(404), Http(400, {"id": None, **fails(-32000)}), Http(400, fails(-32020))],
}


async def outcome(gateway, server):
    try:
        told = await gateway.call_tool(server, "pay", {})
    except Exception as error:
        assert "hush" not in str(error)
        kinds = [
            ((NotDone, PermanentError), "blocks"),
            ((ToolError,), "not run"),
            ((NotDone,), "retried"),
            ((RetryAfter,), "waits"),
            ((ConnectionError,), "in doubt"),
        ]
        return next(name for bases, name in kinds if all(isinstance(error, b) for b in bases))
    return "told" if told.startswith("Error: ") else told


@both_eras("raw")
async def test_each_reply_has_its_outcome_and_no_call_is_sent_twice(gateway, raw):
    for expected, replies in OUTCOMES.items():
        for reply in replies:
            raw.on["tools/call"], before = reply, raw.count("tools/call")
            assert await outcome(gateway, raw.tools) == expected, reply
            assert raw.count("tools/call") == before + 1, reply


@pytest.mark.parametrize("raw", ["modern"], indirect=True)
async def test_a_404_that_carries_the_tools_own_error_may_have_run(gateway, raw):
    raw.on["tools/call"] = Http(404, fails(-32601))
    assert await outcome(gateway, raw.tools) == "told"


async def test_a_wait_is_as_long_as_the_server_asks(gateway, raw):
    date = formatdate(time.time() + 600, usegmt=True)
    for header, seconds in {"7": 7, date: 600, "soon": 10, "nan": 10, "1e9": 3600}.items():
        raw.on["tools/call"] = Http(429, headers={"Retry-After": header})
        with pytest.raises(RetryAfter) as raised:
            await gateway.call_tool(raw.tools, "pay", {})
        assert raised.value.seconds == pytest.approx(seconds, rel=0.05)


async def test_a_refusal_before_the_call_sends_none(gateway, raw):
    for reply, expected in [
        (Http(429), "waits"),
        (Http(503, headers={"Retry-After": "1"}), "waits"),
        (Http(401), "blocks"),
        (Http(502), "retried"),
        (Http(307, headers={"Location": raw.url.replace("127.0.0.1", "localhost")}), "blocks"),
    ]:
        raw.on = dict.fromkeys(["server/discover", "initialize"], reply)
        assert await outcome(gateway, raw.tools) == expected, reply
    assert raw.count("tools/call") == 0


@both_eras("raw")
async def test_a_server_that_died_behind_its_proxy_puts_no_call_in_doubt(gateway, raw):
    assert await outcome(gateway, raw.tools) == "Paid."
    methods = ["ping", "server/discover", "initialize", "tools/list", "tools/call"]
    raw.on = dict.fromkeys(methods, Http(502))
    assert await outcome(gateway, raw.tools) == "retried"
    assert raw.count("tools/call") == 1


async def test_a_connection_refused_just_after_the_ping_is_not_done(gateway, raw):
    await gateway.list_tools(raw.tools)
    raw.on["ping"] = lambda request: raw.stop_listening()
    assert await outcome(gateway, raw.tools) == "retried"


async def test_a_connection_refused_while_a_reply_is_resumed_leaves_a_doubt(gateway, raw):
    def begins_and_dies(request):
        raw.stop_listening()
        return Http(200, "id: 1\nretry: 1\ndata:\n\n", SSE)

    raw.on["tools/call"] = begins_and_dies
    assert await outcome(gateway, raw.tools) == "in doubt"


async def test_a_redirect_within_the_server_is_followed(gateway, raw):
    moved = Http(307, headers={"Location": "/new"})
    raw.on["tools/call"] = lambda request: None if request["path"] == "/new" else moved
    assert await outcome(gateway, raw.tools) == "Paid."


@pytest.mark.parametrize("raw", ["modern"], indirect=True)
async def test_a_call_is_continued_and_once_begun_is_never_taken_as_not_done(gateway, raw):
    for second, expected in [(says("Paid."), "Paid."), (Http(429), "in doubt")]:
        raw.on["tools/call"] = lambda request, second=second: (
            second if request["params"].get("requestState") == "half" else CONTINUE
        )
        assert await outcome(gateway, raw.tools) == expected
    assert raw.count("tools/call") == 4


async def test_a_request_for_input_is_declined_and_the_call_ends(gateway, raw):
    asking = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
    ask = {"id": "ask", "method": "elicitation/create", "params": asking}
    raw.on[None] = lambda answer: raw.release.set()
    raw.on["tools/call"] = events(ask, fails(-32600, "Elicitation not supported"))
    assert await outcome(gateway, raw.tools) == "told"
    await eventually(raw.release.is_set)
    assert ["error" in each for each in raw.requests if each.get("id") == "ask"] == [True]


@pytest.mark.parametrize("raw", ["modern"], indirect=True)
async def test_arguments_arrive_whole_and_in_the_headers_that_the_schema_names(gateway, raw):
    schema = {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    raw.on["tools/list"] = page({"name": "pay", "inputSchema": schema}, {"name": 7})
    arguments = {"region": "eu", "note": None, "name": "Zoë", "more": {"config": None}}
    await gateway.call_tool(raw.tools, "pay", arguments)
    call = raw.requests[-1]
    assert (call["params"]["arguments"], call["headers"]["Mcp-Param-Region"]) == (arguments, "eu")


async def test_over_stdio_a_reply_that_is_not_valid_ends_the_call(gateway, serial):
    async def replying(reply):
        return await gateway.call_tool(serial.tools, "pay", {"reply": reply})

    assert '"Paid."' in await replying({"result": "Paid."})
    assert "null" in await replying({"result": None})
    with pytest.raises(ConnectionError, match="Out of cash"):
        await replying({"error": "Out of cash"})
    with pytest.raises(ToolError, match="not valid Unicode"):
        await replying(json.loads('"\\ud83d"'))
    assert len(serial.pids("tools/call")) == 3
