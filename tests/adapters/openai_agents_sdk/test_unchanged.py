"""One file that knows nothing of Perdure: natively, through crashes, and under a real SIGKILL."""

import json

import pytest
from agents import OpenAIProvider, RunConfig, get_current_trace

from perdure.adapters import from_openai_agents
from perdure.testing import crash_everywhere
from tests.adapters.openai_agents_sdk import shop
from tests.adapters.openai_agents_sdk.scripts import both_ways, calls, desk, start, turns
from tests.agents.providers import Call, OpenAIChat, Reply
from tests.support.waiting import eventually

OUTCOME = shop.Outcome(refunded_cents=4200, note="Sorry.")
REPLIES = (
    Reply("Let me look.", [Call("order_total", {"order": "A1"})], thinking="It needs a total."),
    calls(("transfer_to_billing", {"topic": "a broken mug"})),
    calls(("refund", {"order": "A1", "cents": 4200})),
    OUTCOME.model_dump_json(),
)
SCRIPT = turns(*REPLIES)
INPUT = {"prompt": "Refund A1.", "context": {"name": "Ada"}}


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("api", ["responses", "chat"])
async def test_it_sends_and_gives_what_it_does_natively(harness, model, bank, api, stream):
    with OpenAIChat(SCRIPT) as chat:
        model.script, options = SCRIPT, {"stream": stream}
        if api == "chat":
            provider = OpenAIProvider(base_url=chat.url, api_key=chat.key, use_responses=False)
            model, options["run_config"] = chat, RunConfig(model_provider=provider)
        final = await both_ways(
            harness, model, shop.triage, context=shop.Customer("Ada"), **options
        )
    assert (final.output, final.agent, len(model.requests)) == (OUTCOME, "Billing", 4)
    assert final.context == shop.Customer("Ada", "a broken mug", ["A1"])
    assert bank.names() == ["refund", "refund"]  # One for each way.


@pytest.mark.parametrize(
    ("first", "skipped", "topic", "items"),
    [("Billing", 2, "", 4), pytest.param("Triage", 0, "a broken mug", 10, marks=pytest.mark.slow)],
)
async def test_no_crash_changes_the_outcome(model, bank, first, skipped, topic, items):
    model.script = turns(*REPLIES[skipped:])

    async def scenario(harness):
        earlier = len(bank.calls())

        def find(cents):
            return f"Refunded {cents} cents." if bank.calls()[earlier:] else None

        run = await start(
            harness,
            shop.triage,
            INPUT | {"agent": first},
            context=shop.Customer,
            read_only=["order_total", "transfer_to_billing"],
            effects={"refund": {"reconcile": find}},
        )
        final = await run.result()
        return final.output, final.context.topic, len(final.items), len(bank.calls()) - earlier

    drill = await crash_everywhere(scenario)
    assert drill.outcome == (OUTCOME, topic, items, 1)
    assert drill.in_doubt == [] and "crash after tools[0]/billing.refund" in drill.passed


APP = """
    import os
    from perdure.adapters import from_openai_agents
    from tests.adapters.openai_agents_sdk import shop
    from tests.support import bank

    def find(order):
        return next((c["receipt"] for c in bank.calls("refund") if c["order"] == order), None)

    desk = from_openai_agents(
        os.environ["STRATEGY"],
        shop.triage,
        context=shop.Customer,
        read_only=["order_total"],
        effects={"refund": {"reconcile": find}},
    )
"""


async def test_a_worker_killed_just_after_paying_pays_once(project, client, model, bank):
    model.script = SCRIPT
    assert project.env["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
    bank.hold("refund")
    first = await project.worker(project.write("app.py", APP), env=model.env)
    started = await project.perdure("start", project.name, "--input", json.dumps(INPUT), "--json")
    await eventually(lambda: bank.calls("refund"))
    first.kill()
    bank.release("refund")
    await project.worker("app.py", env=model.env)
    final = await client.run(started.json["id"]).result()
    assert (final["output"], final["agent"]) == (OUTCOME.model_dump(), "Billing")
    assert len(bank.calls("refund")) == 1
    assert [request.results for request in model.requests[3:]] == [["receipt-0"]]


async def test_the_agents_are_left_as_they_were(harness, model, bank):
    def fields():
        parts = (shop.triage, shop.billing, shop.refund, shop.order_total, *shop.triage.handoffs)
        return [repr(vars(part)) for part in parts]

    model.script, before = SCRIPT, fields()
    strategy = from_openai_agents("desk", shop.triage, context=shop.Customer)
    await (await harness.start(strategy, INPUT)).result()
    assert fields() == before


async def test_these_tests_send_no_traces(harness):
    traces = []
    agent = desk(instructions=lambda context, agent: traces.append(get_current_trace()))
    await (await start(harness, agent)).result()
    assert [type(each).__name__ for each in traces] == ["NoOpTrace"]
