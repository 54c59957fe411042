"""`exclusive=` on a real Temporal with real workers. The bank counts who is at work."""

import asyncio
import random
from itertools import groupby
from pathlib import Path

import pytest

import perdure
from perdure_protocol.waitlists import Linger
from perdure_workflows.waitlists import letters
from tests.application.orders import strategies_in
from tests.runs.test_resets import reset, tasks_of
from tests.support.waiting import eventually

APP = Path(__file__).parent / "apps" / "accounts.py"


def turns(bank, customer):
    """The runs in the order in which they worked. One that overlapped with another comes twice."""
    calls = (call for call in bank.calls() if call["customer"] == customer)
    return [run for run, _ in groupby(call["run"] for call in calls)]


async def terminate(client, run):
    await client.temporal.get_workflow_handle(run.id).terminate()


@pytest.mark.parametrize(("count", "keys"), [(6, 2), pytest.param(50, 5, marks=pytest.mark.slow)])
async def test_runs_never_overlap_on_a_key_however_their_holders_end(
    count, keys, project, client, bank
):
    [account], rng = strategies_in(APP), random.Random(count)
    small = {"PERDURE_SEGMENT_EVENTS": "5"}
    workers = await asyncio.gather(*(project.worker(APP, env=small) for _ in range(2)))
    fates = [["cancel", "terminate", "migrate", "", "kill"][n // keys % 5] for n in range(count)]
    lines = {f"key {k}": [] for k in range(keys)}
    for number, fate in enumerate(fates):
        id, customer = f"{project.name}-{number}", f"key {number % keys}"
        slow = rng.choice(["read", "write"]) if fate in ("cancel", "terminate", "kill") else ""
        bank.hold(f"slow {id}")
        job = {"customer": customer, "asks": fate == "migrate", "slow": slow}
        lines[customer].append((await client.start(account, job, id=id), fate))
    deploying, version = asyncio.Lock(), 1

    async def redeploy(newer):
        nonlocal workers, version
        async with deploying:
            for worker in workers:
                worker.kill()
            version += newer
            env = small | {"VERSION": str(version)}
            workers = await asyncio.gather(*(project.worker(APP, env=env) for _ in range(2)))

    async def end(run, fate, disturbs):
        if fate == "migrate":
            await eventually(lambda: asks(run), timeout=120)
            await redeploy(1) if disturbs else None
            await run.approve()
        elif fate:
            await eventually(lambda: bank.calls(f"slow {run.id}"), timeout=120)
            if fate == "kill":
                await redeploy(0) if disturbs else None
            else:
                await (run.cancel() if fate == "cancel" else terminate(client, run))
            bank.release(f"slow {run.id}")

    async def asks(run):
        return (await run.status()).approvals

    async def follow(line, disturbs):
        for run, fate in line:
            await end(run, fate, disturbs)
        await line[-1][0].result(timeout=120)

    await asyncio.gather(*(follow(line, key == "key 0") for key, line in lines.items()))
    for customer, line in lines.items():
        assert turns(bank, customer) == [run.id for run, _ in line]
    assert (await lines["key 0"][2][0].status()).version == 2


@pytest.mark.parametrize(
    ("end", "step"),
    [
        ("terminate", "write"),
        pytest.param("terminate", "read", marks=pytest.mark.slow),
        pytest.param("cancel", "read", marks=pytest.mark.slow),
    ],
)
async def test_a_step_that_outlives_its_run_holds_the_turn_up(end, step, project, client, bank):
    [account] = strategies_in(APP)
    await project.worker(APP, env={"PERDURE_HEARTBEAT_TIMEOUT": "2"})
    bank.hold(f"slow {project.name}")
    first = await client.start(account, {"customer": "ada", "slow": step}, id=project.name)
    second = await client.start(account, {"customer": "ada"})
    await eventually(lambda: bank.calls(f"slow {first.id}"))
    await (first.cancel() if end == "cancel" else terminate(client, first))
    with pytest.raises(TimeoutError):  # Longer than it takes to notice, and a heartbeat timeout.
        await second.result(timeout=7)
    bank.release(f"slow {first.id}")
    await second.result(timeout=20)
    assert turns(bank, "ada") == [first.id, second.id]


async def test_a_job_that_leaves_a_thread_does_not_end_before_the_waitlist_knows(
    project, client, bank, monkeypatch
):
    send, lingers = letters.send, []

    async def send_slowly(temporal, waitlist, signal):
        if isinstance(signal, Linger):
            await asyncio.sleep(0.5)
            lingers.append(signal)
        await send(temporal, waitlist, signal)

    monkeypatch.setattr(letters, "send", send_slowly)
    [account] = strategies_in(APP)
    bank.hold(f"slow {project.name}")
    async with perdure.Worker(client, [account], heartbeat_timeout=2):
        first = await client.start(account, {"customer": "ada", "slow": "read"}, id=project.name)
        second = await client.start(account, {"customer": "ada"})
        await eventually(lambda: bank.calls(f"slow {first.id}"))
        await first.cancel()
        await eventually(lambda: lingers)
        with pytest.raises(TimeoutError):
            await second.result(timeout=1)
        bank.release(f"slow {first.id}")
        await second.result(timeout=20)
    assert turns(bank, "ada") == [first.id, second.id]


async def test_runs_that_were_started_by_name_with_no_worker_keep_their_order(
    project, client, bank
):
    runs = [await client.start(project.name, {"customer": "ada"}) for _ in range(6)]
    async with perdure.Worker(client, strategies_in(APP)):
        await runs[-1].result(timeout=60)
    assert turns(bank, "ada") == [run.id for run in runs]


@pytest.mark.slow
async def test_a_terminated_holder_that_is_reset_waits_for_a_new_turn(project, client, bank):
    [account] = strategies_in(APP)
    async with perdure.Worker(client, [account]):
        runs = [await client.start(account, {"customer": "ada", "asks": True}) for _ in range(2)]
        await runs[0].wait()
        await terminate(client, runs[0])
        await eventually(lambda: turns(bank, "ada")[-1] == runs[1].id)
        execution, tasks = await tasks_of(client, runs[0])
        await reset(client, runs[0], execution, tasks[-1])
        await runs[0].wait()
        await runs[0].resume()
        await runs[0].approve()
        assert (await runs[0].wait()).reason.endswith(f"behind run {runs[1].id}.")
        await runs[1].approve()
        await runs[0].result(timeout=30)
    assert turns(bank, "ada") == [runs[0].id, runs[1].id, runs[0].id]
