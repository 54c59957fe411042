"""Tools change under a run whose calls are open."""

import pytest

from perdure import Worker, tool
from perdure.standin import calls
from tests.agents.scripts import HELP, agent, approvals, turns

SIGNATURE = {"google": {"thought_signature": "c2lnbmVk"}}


@pytest.fixture
def ran():
    return []


@pytest.fixture
def gated(ran):
    def gated(name):
        @tool.effect(name=name, approval=True)
        def refund(amount: int) -> None:
            ran.append((name, amount))

        return refund

    return gated


@pytest.fixture
async def parked(client, standin, name, gated):
    """A run with one call at its approval and one not yet started, and no worker."""
    reply = calls(("refund", {"amount": 1}), ("refund", {"amount": 2}))
    reply["reasoning_details"] = [{"type": "reasoning.encrypted", "data": "opaque", "id": None}]
    reply["tool_calls"][0]["extra_content"] = SIGNATURE
    standin.script = turns(reply, "Done.")
    old = agent(name, gated("refund"), concurrency=1)
    async with Worker(client, [old]):
        run = await client.start(old, HELP)
        await approvals(run)
    return run


async def test_open_calls_follow_a_renamed_tool_and_provider_fields_survive(
    client, standin, name, parked, gated, ran
):
    new = agent(name, gated("refund_order"), version=2, concurrency=1)
    new.migration(from_version=1, nodes={"support/tools/refund": "support/tools/refund_order"})
    await parked.approve()
    async with Worker(client, [new]):
        [second] = await approvals(parked)
        assert second.node == "support/tools[1]/refund_order.approval"
        await parked.approve(second.id)
        await parked.result()

    assert ran == [("refund_order", 1), ("refund_order", 2)]
    first, last = standin.requests
    assert (last.tools, last.results) == (["refund_order"], ["Done.", "Done."])
    assert last.messages[1] == {"role": "assistant", **standin.script(first)}


async def test_a_removed_tool_blocks_its_open_calls_until_it_is_declared_gone(
    client, standin, name, parked, gated, ran
):
    await parked.approve()
    async with Worker(client, [agent(name, gated("voucher"), version=2)]):
        status = await parked.wait()
    assert status.status == "blocked"
    assert "support/tools/refund" in status.reason

    new = agent(name, gated("voucher"), version=2)
    new.migration(from_version=1, nodes={"support/tools/refund": None})
    async with Worker(client, [new]):
        await parked.resume()
        await parked.result()
    asked, unstarted = standin.requests[-1].results
    assert "no longer offered" in asked
    assert "no tool named 'refund'" in unstarted
    assert ran == []
