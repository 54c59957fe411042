"""A real worker that lives, and that Temporal takes for dead. The bank counts what ran."""

import signal

import pytest

from tests.runs.helpers import APPS
from tests.support.waiting import eventually
from tests.workflows.helpers import statuses

REFUND = APPS / "refund.py", "--heartbeat-timeout", 1


@pytest.fixture
async def frozen_in_its_payment(project, client, bank, freezable):
    """A run that a second worker has blocked, and the first worker, which is stopped."""
    first, freeze = await freezable(*REFUND)
    bank.hold("pay")
    run = await client.start(project.name, {})
    await eventually(lambda: bank.done("pay"))
    freeze()
    await project.worker(*REFUND)
    assert (await run.wait()).unresolved
    return run, first


async def says(run, words):
    status = await run.status()
    return words in " ".join([status.reason or "", *status.warnings])


async def test_an_effect_is_not_cut_and_its_run_goes_on_with_no_person(frozen_in_its_payment, bank):
    run, first = frozen_in_its_payment
    first.signal(signal.SIGCONT)
    await eventually(lambda: says(run, "still at work"))
    assert not (await run.resolve(done=False)).accepted
    bank.release("pay")
    [payment] = bank.done("pay")
    assert (await run.result())["receipt"] == payment["receipt"]
    assert await statuses(run) == ["done"] and len(bank.calls("pay")) == 1


async def test_a_run_that_closed_meanwhile_learns_that_it_paid_twice(
    frozen_in_its_payment, project, bank
):
    run, first = frozen_in_its_payment
    bank.release("pay")
    await run.resolve(done=False)
    final = await run.result()
    first.signal(signal.SIGCONT)
    await eventually(lambda: says(run, "happened twice"))
    assert await run.result() == final
    assert await statuses(run) == ["done", "done"] and len(bank.done("pay")) == 2
    assert "happened twice" in (await project.perdure("status", run.id)).out


@pytest.mark.parametrize("kind", ["bare", "idempotent"])
async def test_a_lone_worker_runs_no_retry_beside_the_attempt(project, client, bank, kind):
    worker = await project.worker(*REFUND, env={"KIND": kind})
    bank.hold("pay")
    run = await client.start(project.name, {})
    await eventually(lambda: bank.done("pay"))
    worker.signal(signal.SIGSTOP)
    handle = client.temporal.get_workflow_handle(run.id)

    async def timed_out():
        events = (await handle.fetch_history()).events
        return any(each.HasField("activity_task_timed_out_event_attributes") for each in events)

    await eventually(timed_out)
    worker.signal(signal.SIGCONT)
    bank.release("pay")
    assert (await run.result())["receipt"]
    assert len(bank.calls("pay")) == 1
    assert not any(entry.kind == "blocked" for entry in await run.log())
