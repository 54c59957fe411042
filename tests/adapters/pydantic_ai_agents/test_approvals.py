"""Each way in which the framework asks for approval opens a request."""

import pytest
from pydantic_ai import ApprovalRequired, DeferredToolRequests, RunContext, Tool
from pydantic_ai.toolsets import FunctionToolset

from perdure.adapters import from_pydantic_ai
from perdure.testing import crash_everywhere
from tests.adapters.pydantic_ai_agents.scripts import REFUND, agent_with, results, start, turns

WITH_EDITS = pytest.mark.parametrize("way", ["required", "raised"])


def asking(way, paid, name="refund", **options):
    """An agent, and the options of its strategy."""

    def check(ctx, **_):
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"reason": "over the limit"})

    def refund(ctx: RunContext, cents: int, currency: str = "EUR") -> str:
        if way == "raised":
            check(ctx)
        paid.append(cents)
        return f"Paid {cents}."

    tool = Tool(
        refund,
        name=name,
        requires_approval=way in ("required", "dynamic"),
        args_validator=check if way == "validator" else None,
    )
    toolset = FunctionToolset([tool])
    toolsets = {"toolset": toolset.approval_required(), "dynamic": lambda ctx: toolset}
    options.setdefault("output_type", [str, DeferredToolRequests])
    agent = agent_with(toolsets=[toolsets.get(way, toolset)], **options)
    return agent, {"effects": {name: {"approval": True}}} if way == "option" else {}


async def opened(harness, standin, way, *replies, **options):
    standin.script, paid = turns(*replies or [REFUND]), []
    agent, options = asking(way, paid, **options)
    run = await start(harness, agent, **options)
    [request] = (await run.wait()).approvals
    assert not paid
    return run, request, paid


@pytest.mark.parametrize("way", ["required", "raised", "validator", "toolset", "dynamic", "option"])
async def test_the_tool_runs_after_a_yes_to_what_it_will_get(way, harness, standin):
    run, request, paid = await opened(harness, standin, way)
    assert request.shown == {"cents": 500} | ({} if way == "dynamic" else {"currency": "EUR"})
    assert ("over the limit" in request.question) is (way in ("raised", "validator"))
    await run.approve()
    assert ((await run.result()).output, paid) == ("Paid 500.", [500])


@WITH_EDITS
async def test_the_tool_gets_the_approvers_edit_and_the_model_is_told(way, harness, standin):
    run, _, paid = await opened(harness, standin, way)
    assert (await run.approve(edit={"cents": 200})).accepted
    assert ((await run.result()).output, paid) == ("Paid 200.", [200])
    assert '"cents": 200' in standin.requests[-1].messages[-1]["content"]


@pytest.mark.parametrize("way", ["required", "raised"])
async def test_a_rejection_is_told_to_the_model(way, harness, standin):
    run, _, paid = await opened(harness, standin, way)
    await run.reject(comment="Out of warranty.")
    assert "Out of warranty." in (await run.result()).output and not paid


@WITH_EDITS
async def test_an_edit_that_is_not_valid_leaves_a_request_open(way, harness, standin):
    run, _, paid = await opened(harness, standin, way)
    verdict = await run.approve(edit={"cents": "plenty"})
    [request] = (await run.wait()).approvals
    assert "valid integer" in f"{verdict.reason} {request.question}" and not paid
    assert (await run.approve(request.id)).accepted
    assert ((await run.result()).output, paid) == ("Paid 500.", [500])


async def test_nobody_is_asked_about_invalid_arguments(harness, standin):
    _, request, _ = await opened(harness, standin, "required", ("refund", {"cents": "all"}), REFUND)
    assert request.shown["cents"] == 500 and "valid integer" in results(standin.requests[1])[0]


async def test_a_raised_approval_takes_no_edit_that_a_reconcile_would_miss(harness, standin):
    standin.script = turns(REFUND)
    effects = {"refund": {"reconcile": lambda cents: None}}
    run = await start(harness, asking("raised", [])[0], effects=effects)
    assert (await run.wait()).approvals[0].editable == []


async def test_a_tool_that_always_raises_does_not_ask_for_ever(harness, standin):
    def refund(cents: int):
        raise ApprovalRequired

    standin.script = turns(REFUND)
    run = await start(harness, agent_with(refund))
    await run.wait()
    await run.approve()
    assert "check ctx.tool_call_approved" in (await run.wait()).reason


async def test_an_output_in_the_same_reply_does_not_outlive_a_rejection(harness, standin):
    claim, admission = (("final_result", {"response": cents}) for cents in (500, 0))
    run, _, _ = await opened(
        harness, standin, "required", [REFUND, claim], admission, output_type=int
    )
    await run.reject()
    assert (await run.result()).output == 0
    assert "not used" in results(standin.requests[1])[1]


@pytest.mark.parametrize("way", ["required", "raised"])
async def test_a_call_that_waits_follows_its_tool_to_a_new_name(way, harness, standin):
    run, _, old = await opened(harness, standin, way)
    renamed = from_pydantic_ai("desk", asking(way, new := [], "pay_back")[0], version=2)
    assert not (await harness.check(renamed)).ok

    renamed = from_pydantic_ai("desk", asking(way, new, "pay_back")[0], version=2)
    renamed.migration(from_version=1, nodes={"tools/refund": "tools/pay_back"})
    assert (await harness.check(renamed)).ok
    harness.deploy(renamed)
    assert (await run.approve()).accepted
    assert ((await run.result()).output, old, new) == ("Paid 500.", [], [500])


async def test_a_deploy_that_adds_an_approval_holds_for_a_call_in_doubt(harness, standin):
    standin.script, paid = turns(REFUND), []
    harness.crash(at="tools/refund", moment="during")
    run = await start(harness, asking("none", paid)[0])
    await run.wait()
    harness.deploy(from_pydantic_ai("desk", asking("toolset", paid)[0]))
    await run.resolve(done=False)
    assert (await run.wait()).approvals and not paid


@pytest.mark.slow
@WITH_EDITS
async def test_no_crash_loses_an_edit_or_pays_twice(way, standin):
    async def scenario(harness):
        standin.script, paid = turns(REFUND), []
        run = await start(harness, asking(way, paid)[0])
        await run.wait()
        await run.approve(edit={"cents": 200})
        return (await run.result()).output, paid

    assert (await crash_everywhere(scenario)).outcome == ("Paid 200.", [200])
