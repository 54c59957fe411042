"""Deploys under live runs, replays, and what a run stores."""

import json
from typing import Literal, Required, TypedDict

import agents
import pytest
from agents import GuardrailFunctionOutput, OutputGuardrail, function_tool, handoff
from agents.extensions.handoff_filters import remove_all_tools
from openai.types.responses import EasyInputMessageParam

from perdure.adapters import from_openai_agents
from perdure.testing import Harness, migrate_everywhere
from perdure_protocol.errors import DefinitionError
from perdure_strategies.graph.compiler import programs_by_name
from tests.adapters.openai_agents_sdk.scripts import GO, PAY, calls, desk, paying, then_echo, turns
from tests.agents.providers import Fault

OVER = ("transfer_to_billing", {})


def version(number, agent, **options):
    return from_openai_agents("desk", agent, version=number, **options)


def manifest_of(strategy):
    [[program]] = programs_by_name([strategy]).values()
    return program.manifest


async def waiting(harness, strategy):
    run = await harness.start(strategy, GO)
    assert (await run.wait()).approvals
    return run


async def refusal(harness, strategy):
    """Why `check` would block the one run, or None."""
    report = await harness.check(strategy)
    return None if report.ok else json.dumps(report.model_dump(mode="json"))


async def finish(harness, run, strategy):
    assert await refusal(harness, strategy) is None
    harness.deploy(strategy)
    await run.approve()
    return await harness.run(run.id).result()


async def test_a_tool_is_renamed_under_an_open_approval(harness, model):
    model.script, paid = then_echo(PAY), []
    run = await waiting(harness, version(1, desk(paying([], needs_approval=True))))
    renamed = version(2, desk(paying(paid, name="pay_back", needs_approval=True)))
    assert "tools/refund" in await refusal(harness, renamed)
    renamed.migration(from_version=1, nodes={"tools/refund": "tools/pay_back"})
    assert ((await finish(harness, run, renamed))["output"], paid) == ("Paid 500.", [500])


async def test_a_first_handoff_takes_a_mapping_of_the_tools(harness, model):
    model.script, tool = turns(calls(PAY), calls(OVER), "Hi."), paying([], needs_approval=True)
    run = await waiting(harness, version(1, desk(tool)))
    grown = version(2, desk(tool, handoffs=[desk(name="Billing")]))
    grown.migration(from_version=1, nodes={"tools/refund": "tools/desk.refund"})
    assert (await finish(harness, run, grown))["agent"] == "Billing"
    assert model.requests[1].results == ["Paid 500."]


async def test_a_renamed_agent_is_refused_until_the_run_is_converted(harness, model):
    model.script, tool = turns(calls(OVER), calls(PAY), "Done."), paying([], needs_approval=True)
    run = await waiting(harness, version(1, desk(handoffs=[desk(tool, name="Billing")])))
    renamed = version(2, desk(handoffs=[desk(tool, name="Invoices")]))
    assert "agent" in await refusal(harness, renamed)

    @renamed.migration(from_version=1, nodes={"tools/billing.refund": "tools/invoices.refund"})
    def rename(old):
        return old | {"agent": old["agent"].replace("Billing", "Invoices")}

    assert (await finish(harness, run, renamed))["agent"] == "Invoices"


async def test_a_rename_just_after_a_handoff_does_not_repeat_its_callback(harness, model):
    def build(number, name):
        way = handoff(desk(name=name), on_handoff=tickets.append, input_filter=remove_all_tools)
        return version(number, desk(handoffs=[way]))

    def down(request):
        return calls(OVER) if request.tools else Fault("unknown_model")

    model.script, tickets = down, []
    run = await harness.start(build(1, "Billing"), GO)
    assert (await run.wait()).status == "blocked"
    renamed = build(2, "Invoices")
    assert "next_agent" in await refusal(harness, renamed)
    renamed.migration(from_version=1)(lambda old: old | {"next_agent": "Invoices"})
    harness.deploy(renamed)
    model.script = lambda request: "Hello."
    await run.resume()
    final = await harness.run(run.id).result()
    assert (final["agent"], len(final["items"]), len(tickets)) == ("Invoices", 2, 1)


async def test_an_undo_stays_with_its_tool_when_another_agent_gets_one_of_that_name(harness, model):
    def build(number, *own, **effects):
        effects["billing.refund"] = {"undo": lambda cents: undone.append(("card", cents))}
        return version(number, desk(*own, handoffs=[billing]), effects=effects)

    model.script, undone = turns(calls(OVER), calls(PAY), calls(("close", {"cents": 0}))), []
    billing = desk(paying([]), paying([], name="close", needs_approval=True), name="Billing")
    run = await waiting(harness, build(1))
    harness.deploy(build(2, paying([]), refund={"undo": lambda: undone.append("voucher")}))
    await run.cancel(undo=True)
    assert ((await run.wait()).status, undone) == ("canceled", [("card", 500)])


@pytest.mark.parametrize("change", ["moved", "no longer shared", "new first agent"])
async def test_check_refuses_a_deploy_that_takes_an_open_call_from_its_agent(
    harness, model, change
):
    model.script, tool = then_echo(PAY), paying([], needs_approval=True)
    billing, other = desk(tool, name="Billing"), paying([], needs_approval=True)
    before, after = {
        "moved": (desk(tool, handoffs=[desk(name="Billing")]), desk(handoffs=[billing])),
        "no longer shared": (desk(tool, handoffs=[billing]), desk(handoffs=[billing])),
        "new first agent": (billing, desk(other, handoffs=[billing])),
    }[change]
    await waiting(harness, version(1, before))
    assert "refund.approval', and version 2 has no such" in await refusal(
        harness, version(2, after)
    )


def test_a_name_that_two_tools_have_does_not_make_both_read_only():
    agent = desk(paying([]), handoffs=[desk(paying([]), name="Billing")])
    with pytest.raises(DefinitionError, match=r"Say which: desk.refund, billing.refund"):
        version(1, agent, read_only=["refund"])


async def test_check_refuses_an_sdk_that_cannot_read_what_a_run_holds(harness, model, monkeypatch):
    class Newer(TypedDict, total=False):
        type: Required[Literal["function_call"]]
        signature: Required[str]

    def upgraded(items):
        monkeypatch.setattr(agents, "TResponseInputItem", items)
        return version(1, agent)

    model.script, agent = then_echo(PAY), desk(paying([], needs_approval=True))
    await waiting(harness, before := version(1, agent))
    wider = upgraded(agents.TResponseInputItem | Newer)
    assert await refusal(harness, wider) is None
    stricter = upgraded(EasyInputMessageParam | Newer)
    assert "cannot read an item of this shape" in await refusal(harness, stricter)
    assert manifest_of(before) == manifest_of(wider) == manifest_of(stricter)


def test_a_later_stored_form_is_not_read():
    with pytest.raises(ValueError, match="format"):
        version(1, desk()).state.model_validate(GO | {"progress": {"format": 2}})


def test_one_agent_has_the_nodes_of_perdures_own():
    nodes = manifest_of(version(1, desk(paying([])))).nodes
    assert sorted(nodes) == ["model", "tools", "tools/other_tool", "tools/refund"]


@pytest.mark.slow
async def test_a_rename_may_come_at_any_point(model):
    def script(request):
        has_paid = request.results == ["Paid 5."]  # A call that is not yet open is made again.
        return "Paid 5." if has_paid else calls((request.tools[0], {"cents": 5}))

    async def scenario(harness):
        paid.clear()
        run = await harness.start(version(1, desk(paying(paid))), GO)
        return (await harness.run(run.id).result())["output"], list(paid)

    model.script, paid = script, []
    renamed = version(2, desk(paying(paid, name="pay_back")))
    renamed.migration(from_version=1, nodes={"tools/refund": "tools/pay_back"})
    assert (await migrate_everywhere(scenario, to=renamed)).outcome == ("Paid 5.", [5])


async def test_a_replay_reaches_no_model_and_does_not_say_same(harness, model):
    def check(context, agent, output):
        checked.append(output)
        return GuardrailFunctionOutput(None, False)

    def script(request):
        return calls(("clerk", {"input": "Hi."})) if request.tools else "Hello."

    model.script, checked = script, []
    agent = desk(
        desk(name="Clerk").as_tool("clerk", ""),
        tool_use_behavior="stop_on_first_tool",
        output_guardrails=[OutputGuardrail(check)],
    )
    strategy = version(1, agent, read_only=["clerk"])
    await (await harness.start(strategy, GO)).result()
    assert [run.verdict for run in (await harness.replay(strategy)).runs] == ["unknown"]
    accepted = await harness.replay(strategy, recorded_nodes=["model", "answer"])
    assert [run.verdict for run in accepted.runs] == ["same"]
    for node in ("model", "answer", "tools/clerk"):
        await harness.replay(strategy, node=node)
    assert (len(model.requests), checked) == (2, ["Hello."])


@pytest.mark.slow
async def test_storage_grows_with_what_a_run_adds(model):
    @function_tool
    def read(page: int) -> str:
        return f"Page {page}. " + "word " * 100

    async def stored(pages):
        model.script = turns(*[calls(("read", {"page": n})) for n in range(pages)], "Done.")
        async with Harness() as harness:
            run = await harness.start(version(1, desk(read), max_turns=None), GO)
            await run.result()
            return len(json.dumps(await run.recording()))

    assert await stored(60) < 3.3 * await stored(20)
