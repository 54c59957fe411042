"""`migrate` brings a run the types and rules that were deployed under its own version."""

import pytest
from pydantic import create_model

from perdure import END, START, Strategy
from tests.runs.helpers import Order


def receiving(**fields):
    strategy = Strategy("shop", Order)

    @strategy.receive(create_model("Paid", **fields))
    def paid(state, message):
        state.notes.append(repr(message))

    strategy.chain(START, paid, END)
    return strategy


def asking(**rule):
    strategy = Strategy("shop", Order)
    strategy.chain(START, strategy.approval("gate", question="Close?", **rule), END)
    return strategy


@pytest.mark.parametrize("format", [1, 2])
async def test_a_waiting_run_takes_the_new_type_of_message(harness, format):
    harness._connection.format = harness._server.writes = format
    run = await harness.start(receiving(cents=(int, ...)), Order())
    await run.wait()
    harness.deploy(new := receiving(cents=(int, ...), currency=(str, "EUR")))
    message = {"cents": 5, "currency": "USD"}
    assert "`perdure migrate`" in (await run.send(message)).reason
    for outcome in ("moved", "current"):
        assert [each.outcome for each in (await harness.migrate(new)).runs] == [outcome]
    assert (await run.send(message)).accepted
    assert (await run.result()).notes == ["Paid(cents=5, currency='USD')"]


async def test_paused_runs_take_up_a_rule_when_resumed_and_stop_no_later_batch(harness):
    runs = [await harness.start(asking(), Order()) for _ in range(2)]
    for run in runs:
        await run.wait()
        await run.pause()
    harness.deploy(new := asking(approvers=["ada"]))
    for each in (await harness.migrate(new, batch=1)).runs:
        assert each.outcome == "pending" and "when it is resumed" in each.reason
    await runs[1].resume()
    assert (await runs[1].wait()).approvals[0].approvers == ["ada"]


async def test_a_run_that_is_pinned_to_this_version_is_not_told_to_unpin(harness):
    run = await harness.start(asking(), Order(), pinned=True)
    await run.wait()
    harness.deploy(new := asking(approvers=["ada"]))
    [found] = (await harness.migrate(new)).runs
    assert found.outcome == "pending" and "next job" in found.reason
    await run.approve(by="eve")
    assert (await run.wait()).approvals[0].approvers == ["ada"]
