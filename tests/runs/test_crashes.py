"""Real worker processes, killed with SIGKILL. The bank, in another process, counts what ran."""

import signal
from collections import Counter

import pytest

from tests.runs.helpers import APPS, arrives
from tests.support.bank import call
from tests.support.waiting import eventually

LINE = APPS / "line.py"
STEPS = ["one", "two", "three", "four", "five"]


def ran(bank, run):
    return Counter(each["name"] for each in bank.calls() if each["run"] == run.id)


async def test_a_kill_at_any_boundary_repeats_no_recorded_step_and_changes_no_value(
    project, client, bank
):
    worker = await project.worker(LINE)
    undisturbed = await (await client.start(project.name, {})).result()
    assert (undisturbed["count"], undisturbed["total"]) == (5, "1.10")

    # One run stands at each boundary, its next step begun, when the worker dies.
    runs = {}
    for name in STEPS[::-1]:
        bank.hold(name)
        runs[name] = run = await client.start(project.name, {})
        await eventually(lambda run=run, name=name: ran(bank, run)[name])
    worker.kill()
    for name in STEPS:
        bank.release(name)
    await project.worker(LINE)

    for interrupted, run in runs.items():
        final = await run.result()
        assert final == undisturbed
        assert list(final["parts"]) == STEPS
        assert ran(bank, run) == {name: 1 + (name == interrupted) for name in STEPS}


@pytest.mark.slow
async def test_a_slow_node_runs_once_even_if_it_blocks_the_event_loop(project, client, bank):
    await project.worker(LINE, "--heartbeat-timeout", 2, env={"NAP": "10.5"})
    slow = await client.start(project.name, {"mode": "slow"})
    await arrives(bank, "two")
    blocking = await client.start(project.name, {"mode": "blocking"})
    for run in (slow, blocking):
        await run.result()
        assert ran(bank, run) == dict.fromkeys(STEPS, 1)


async def test_sigterm_lets_the_running_step_finish(project, client, bank):
    worker = await project.worker(LINE)
    bank.hold("two")
    run = await client.start(project.name, {})
    await arrives(bank, "two")
    worker.signal(signal.SIGTERM)
    await eventually(lambda: "Stopping" in worker.output)
    bank.release("two")
    assert await worker.exited() == 0

    await project.worker(LINE)
    await run.result()
    assert ran(bank, run) == dict.fromkeys(STEPS, 1)


@pytest.mark.slow  # Each loss doubles the time until the next is noticed.
async def test_a_node_that_keeps_killing_its_worker_blocks_its_run(project, client, bank):
    run = await client.start(project.name, {"mode": "lethal"})
    worker = None

    async def blocked():
        nonlocal worker
        if worker is None or not worker.alive:
            worker = project.spawn("worker", LINE, "--heartbeat-timeout", 1)
        status = await run.status()
        return status.status == "blocked" and status

    status = await eventually(blocked, timeout=60, progress=lambda: len(bank.calls()))
    assert "'two' lost its worker 5 times" in status.reason
    assert f"perdure resume {run.id}" in status.reason

    assert len(bank.calls("two")) == 6  # The first try leaves no mark, so it is not counted.

    call("mended", run="")
    await run.resume()
    assert (await run.result())["count"] == 5


async def test_branches_that_finished_before_a_kill_appear_once_and_in_order(project, client, bank):
    worker = await project.worker(APPS / "nested.py")
    bank.hold("gather/a")
    run = await client.start(project.name, {"branches": True})

    async def only_a_is_left():
        return (await run.status()).at == ["gather/a"] and bank.calls("gather/a")

    await eventually(only_a_is_left)
    worker.kill()
    bank.release("gather/a")
    await project.worker(APPS / "nested.py")
    assert (await run.result())["found"] == ["gather/a", "gather/b", "gather/c"]
    assert Counter(bank.names()) == {"gather/a": 2, "gather/b": 1, "gather/c": 1}


async def test_an_effect_before_an_approval_in_a_subgraph_is_done_once_across_a_restart(
    project, client, bank
):
    worker = await project.worker(APPS / "nested.py")
    run = await client.start(project.name, {})
    assert (await run.wait()).at == ["book/confirm"]
    worker.kill()
    await project.worker(APPS / "nested.py")
    assert (await run.approve()).accepted
    assert (await run.result())["found"] == [each["receipt"] for each in bank.calls("reserve")]
    assert len(bank.calls("reserve")) == 1


@pytest.mark.parametrize("ballast", [0, 5_000], ids=["small state", "state by reference"])
async def test_a_kill_among_local_nodes_loses_none_before_the_last_checkpoint(
    project, client, bank, ballast
):
    bank.hold("tick 27")
    worker = await project.worker(APPS / "streak.py")
    run = await client.start(project.name, {"ballast": "x" * ballast})
    await arrives(bank, "tick 27")
    assert (await run.status()).step == 0  # No activity has ended: only heartbeats hold its work.
    worker.kill()
    bank.release("tick 27")
    await project.worker(APPS / "streak.py")

    assert list((await run.result())["seen"]) == [str(n) for n in range(1, 41)]
    assert ran(bank, run) == {f"tick {n}": 1 + (20 < n <= 27) for n in range(1, 41)}
    assert len((await run.state(at=1))["seen"]) == 20
    assert "its worker was lost after a checkpoint" in [entry.summary for entry in await run.log()]
