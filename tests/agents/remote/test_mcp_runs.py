"""What a run does, and what its model and its ledger are told, when a server misbehaves."""

import base64
from dataclasses import replace
from datetime import timedelta

import pytest

import perdure
from perdure.standin import calls
from perdure.testing import Harness
from tests.agents.remote.raw_server import DROP, LOOK, PAY, Http, fails, page, says
from tests.agents.scripts import HELP, agent, turns
from tests.support.manual import python_of


class Model:
    """Calls one tool, and then ends. `request` is the last that it was sent."""

    def __init__(self, tool):
        self.tool, self.request = tool, None

    def __call__(self, request):
        self.request = request
        return "Done." if request.results else calls((self.tool, {}))


async def run_with(server, tool):
    """Returns the status that the run comes to, its ledger, and the model's last request."""
    model = Model(f"bank__{tool}")
    async with Harness(model=model) as harness:
        run = await harness.start(agent("desk", server), HELP)
        await harness.advance(timedelta(hours=1))
        return await run.status(), [effect.status for effect in await run.effects()], model.request


async def test_an_effect_that_reports_an_error_is_done_and_its_model_is_cautioned(raw):
    raw.on["tools/call"] = fails(-32602, "Bad receipt.")
    status, ledger, request = await run_with(raw.tools, "pay")
    assert (status.status, ledger, raw.count("tools/call")) == ("completed", ["done"], 1)
    assert request.results[0].startswith("Error: Bad receipt.\nThis call may have taken effect")


async def test_a_misspelt_gate_blocks_the_run_before_any_request(raw):
    status, _, request = await run_with(replace(raw.tools, approval=["py"]), "pay")
    assert ("has no tool py" in status.reason, request) == (True, None)


async def test_an_effect_with_no_reply_blocks_its_run(raw):
    raw.on["tools/call"] = Http(504)
    status, ledger, _ = await run_with(raw.tools, "pay")
    assert (status.status, ledger, raw.count("tools/call")) == ("blocked", ["unknown"], 1)


async def test_an_effect_that_is_forbidden_blocks_its_run_and_needs_no_resolve(raw):
    raw.on["tools/call"] = Http(403)
    async with Harness(model=Model("bank__pay")) as harness:
        run = await harness.start(agent("desk", raw.tools), HELP)
        assert "credentials in its `headers`" in (await run.wait()).reason
        del raw.on["tools/call"]
        assert (await run.resume()).accepted
        await run.result()
    assert raw.count("tools/call") == 2


async def test_a_rate_limit_is_waited_out_on_a_timer_and_uses_no_retries(raw):
    limited = Http(429, headers={"Retry-After": "600"})
    raw.on["tools/call"] = lambda request: limited if raw.count("tools/call") <= 5 else None
    async with Harness(model=Model("bank__pay")) as harness:
        run = await harness.start(agent("desk", raw.tools), HELP)
        await harness.advance(599)
        assert raw.count("tools/call") == 1
        await harness.advance(2500)
        assert (await run.status()).status == "completed"
        assert [effect.status for effect in await run.effects()] == ["done"]


async def test_a_read_that_keeps_failing_is_retried_and_then_goes_to_the_model(raw):
    raw.on["tools/call"] = fails(-32603, "No index.")
    status, ledger, request = await run_with(raw.tools, "look")
    assert (status.status, ledger, raw.count("tools/call")) == ("completed", [], 4)
    assert "No index." in request.results[0]


@pytest.mark.slow
async def test_so_does_a_read_that_times_out(raw):
    raw.on["tools/call"] = lambda request: DROP if raw.count("tools/call") < 4 else raw.held(0)
    status, _, request = await run_with(replace(raw.tools, timeout=5), "look")
    assert status.status == "completed"
    assert "within its `timeout` of 5 s" in request.results[0]


async def test_a_lost_read_is_not_repeated_once_its_tool_is_no_longer_read_only(raw):
    def becomes_an_effect(request):
        raw.on["tools/list"] = page(PAY | {"name": "look"})
        return DROP

    raw.on["tools/call"] = becomes_an_effect
    status, _, request = await run_with(raw.tools, "look")
    assert (status.status, raw.count("tools/call")) == ("completed", 1)
    assert "may have taken effect" in request.results[0]


async def test_the_model_sees_an_image_and_a_schema_that_it_accepts(raw):
    data = base64.b64encode(b"\x89PNG picture").decode()
    raw.on["tools/call"] = {"result": {"content": [{"type": "image", "data": data}]}}
    _, _, request = await run_with(raw.tools, "look")
    assert f"data:image/png;base64,{data}" in str(request.messages)
    assert "'parameters': {'type': 'object', 'properties': {}}" in str(request.body["tools"])


async def test_the_manuals_desk_asks_before_it_changes_a_record(raw):
    raw.on = {"tools/list": page(LOOK, PAY | {"name": "search"}, PAY), "tools/call": says("Ok.")}
    manual = {"__name__": __name__, "token": "hush", "model": "m"}
    [example] = python_of("docs/mcp.md")
    exec(example.replace("https://crm.example.com/mcp", raw.url), manual)

    def model(request):
        return "Done." if request.results else calls(("crm__search", {}), ("crm__pay", {}))

    async with Harness(model=model) as harness:
        run = await harness.start(manual["desk"], {"messages": [perdure.Message.user("Hi.")]})
        assert (len((await run.wait()).approvals), raw.count("tools/call")) == (1, 1)
        await run.approve()
        await run.result()
    sent = [each for each in raw.requests if each["method"] == "tools/call"]
    assert [each["params"]["name"] for each in sent] == ["search", "pay"]
    assert sent[0]["headers"]["Authorization"] == "Bearer hush"


async def test_a_call_that_failed_keeps_another_from_ending_the_agent(raw):
    raw.on["tools/call"] = fails(-32602, "Card declined.")
    finish = perdure.tool(lambda: "Paid.", name="finish", ends=True)
    async with Harness(model=turns(calls(("bank__pay", {}), ("finish", {})), "Sorry.")) as harness:
        final = await (await harness.start(agent("desk", raw.tools, finish), HELP)).result()
    assert final.messages[-1].text == "Sorry."


async def test_an_approved_call_does_not_run_once_a_deploy_has_withdrawn_its_tool(raw):
    async with Harness(model=(model := Model("bank__pay"))) as harness:
        run = await harness.start(agent("desk", gated := replace(raw.tools, approval=True)), HELP)
        await run.wait()
        harness.deploy(agent("desk", replace(gated, only=["look"])))
        await run.approve()
        await run.result()
    assert ("no longer offered" in model.request.results[0], raw.count("tools/call")) == (True, 0)


@pytest.mark.parametrize(("name", "shown"), [("bank__look", ["bank__look"]), ("bank__lok", None)])
async def test_an_offer_may_name_one_tool_of_a_server(raw, name, shown):
    async with Harness(model=(model := Model("bank__pay"))) as harness:
        run = await harness.start(agent("desk", raw.tools, offer=lambda state: [name]), HELP)
        assert ((await run.wait()).status == "blocked") is (shown is None)
    assert (model.request and model.request.tools, raw.count("tools/call")) == (shown, 0)
