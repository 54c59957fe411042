"""Named queues, on a real server."""

import asyncio
import time
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from temporalio import activity
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client as Temporal
from temporalio.worker import Worker

import perdure
from perdure import END, START, Queue, Strategy
from perdure_store.keys import Keyring
from perdure_workflows.temporal.visibility import executions
from tests.application.apps.renders import Film, at_the_bank, film
from tests.application.test_real_activities import ledger, recall_too_late, replays, says
from tests.runs.conftest import serve
from tests.runs.helpers import arrives, closed
from tests.support.waiting import eventually

__all__ = ["serve"]

slow = pytest.mark.slow
ASKED_BACK = PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED
RENDERS = Path(__file__).parent / "apps" / "renders.py"


@pytest.fixture
def name(project):
    return project.name


@pytest.fixture
def gpu(name):
    return f"gpu-{name}"


@pytest.fixture
async def beside(temporal, store_url):
    """Like `serve`, on a connection of its own."""
    async with AsyncExitStack() as stack:

        async def start(*strategies, **options):
            own = await Temporal.connect(temporal.address, identity="beside")
            client = perdure.Client(own, store=store_url)
            await stack.enter_async_context(perdure.Worker(client, strategies, **options))

        yield start


def batch(name, queue, items, act):
    """A map whose items each do one effect on that queue."""
    strategy, item = Strategy(name, Film), Strategy("item", Film)
    item.chain(START, item.effect(name="do", queue=queue)(lambda state: act()), END)
    each = strategy.map("each", item, over=lambda state: [Film()] * items, concurrency=items)
    strategy.chain(START, each, END)
    return strategy


async def lying(client, strategy, **options):
    run = await client.start(strategy, {}, **options)
    await says(run, "No worker serves the queue")
    return run


@pytest.mark.parametrize("command", ["cancel", "pause", pytest.param("rollback", marks=slow)])
async def test_a_command_takes_an_effect_out_of_its_queue(client, name, gpu, serve, command):
    await serve(strategy := film(name, (done := []).append, queue=gpu), queues=[name])
    run = await lying(client, strategy)
    if command == "cancel":
        await run.cancel(undo=True)
        assert (await closed(run)).reason == "Canceled."
        assert done == ["cut", "uncut"] and await ledger(run) == ["undone", "not_done"]
    else:
        await run.pause()
        assert (await run.wait()).status == "paused"
        if command == "rollback":
            await run.resume()
            await says(run, "No worker serves the queue")
            assert (await run.rollback(to="cut")).accepted
        await serve(strategy, queues=[gpu])
        await run.resume()
        await run.result()
        assert done[1:] == ["uncut", "cut"] * (command == "rollback") + ["render", "publish"]
    await replays(client, run, strategy)


@slow
async def test_a_cancel_drops_a_plain_node_that_lies_in_a_queue(client, name, gpu, serve):
    strategy, done = Strategy(name, Film), []
    pay = strategy.effect(name="pay", undo=lambda state: done.append("undo"))(lambda state: None)
    strategy.chain(START, pay, strategy.node(name="look", queue=gpu)(done.append), END)
    await serve(strategy, queues=[name])
    run = await lying(client, strategy)
    await run.cancel(undo=True)
    await closed(run)
    assert done == ["undo"]
    await replays(client, run, strategy)


@slow
async def test_workers_that_disagree_on_a_rate_are_told_of(
    project, name, gpu, serve, beside, caplog
):
    await serve(film(name, print, queue=Queue(gpu, per_second=2)))

    async def doctor():
        checks = (await project.perdure("doctor", RENDERS, "--json")).json["checks"]
        return next(each for each in checks if each["check"] == f"queue {gpu}")

    assert (await doctor())["result"] == "ok"
    await beside(film(f"{name}-b", print, queue=gpu))
    await eventually(lambda: "has no rate here, and 2 a second at other workers" in caplog.text)
    assert "disagree on its rate: 2 a second, no rate" in (await doctor())["detail"]


async def test_it_does_not_act_after_a_cancel_that_no_worker_has_seen(client, name, gpu, serve):
    strategy = film(name, (done := []).append, queue=gpu)
    async with perdure.Worker(client, [strategy], queues=[name]):
        run = await lying(client, strategy)
    await run.cancel()
    await serve(strategy, queues=[gpu])

    async def given_back():
        described = await client.temporal.get_workflow_handle(run.id).describe()
        return not described.raw_description.pending_activities

    await eventually(given_back)
    await serve(strategy, queues=[name])
    await closed(run)
    assert done == ["cut"] and await ledger(run) == ["done", "not_done"]


@slow
async def test_an_effect_that_begins_just_before_its_recall_finishes(
    client, name, gpu, bank, serve, monkeypatch
):
    recall_too_late(monkeypatch)
    await serve(strategy := film(name, at_the_bank, queue=gpu), heartbeat_timeout=4)
    bank.hold("render")
    run = await client.start(strategy, {})
    await arrives(bank, "render")
    await run.cancel(undo=True)

    async def beats():
        described = await client.temporal.get_workflow_handle(run.id).describe()
        pending = described.raw_description.pending_activities
        heard.update(
            each.last_heartbeat_time.ToNanoseconds() for each in pending if each.state == ASKED_BACK
        )
        return len(heard) > 2

    heard = set()
    await eventually(beats)
    bank.release("render")
    await closed(run)
    assert bank.names() == ["cut", "render", "unrender", "uncut"]
    assert await ledger(run) == ["undone", "undone"]
    await replays(client, run, strategy)


@slow
async def test_cancels_that_race_a_slow_queue_leave_true_ledgers(client, name, gpu, serve, beside):
    def act():
        done.append(activity.info().workflow_id)

    done, strategy = [], batch(name, Queue(gpu, per_second=15), 15, act)
    await serve(strategy)
    await beside(strategy)
    for number in range(8):
        run = await client.start(strategy, {})
        await eventually(lambda id=run.id, number=number: done.count(id) > number)
        await run.cancel()
        await closed(run)
        found = await ledger(run)
        assert set(found) <= {"done", "not_done"} and found.count("done") == done.count(run.id)
        await replays(client, run, strategy)
    assert len(done) < 8 * 15


@slow
async def test_two_strategies_on_two_workers_never_pass_their_queues_rate(
    client, name, gpu, serve, beside
):
    times, rate, items = [], 5, 10
    note = lambda: times.append(time.monotonic())  # noqa: E731
    strategies = [
        batch(name, Queue(gpu, per_second=rate), items, note),
        batch(f"{name}-b", gpu, items, note),
    ]
    await serve(*strategies)
    await beside(*strategies)
    began = time.monotonic()
    runs = [await client.start(strategy, {}) for strategy in strategies]
    await asyncio.gather(*(run.result() for run in runs))
    # Load only delays a step. Temporal lets one second's worth, and one more, through at once.
    assert len(times) == 2 * items
    assert all(before <= rate * (at - began + 1) for before, at in enumerate(sorted(times)))


@slow
async def test_a_worker_that_lacks_a_strategy_leaves_its_jobs_to_another(
    client, name, gpu, serve, beside
):
    done = []
    ours, other = (film(each, done.append, queue=gpu) for each in (name, f"{name}-b"))
    await serve(ours, queues=[name])
    await serve(other, queues=[gpu])
    run = await client.start(ours, {})
    status = await run.wait()
    assert status.status == "blocked" and f"is of '{name}', which the worker" in status.reason
    with pytest.raises(perdure.InvalidValue, match="Give one Worker all"):
        await serve(ours, queues=[gpu])
    await beside(ours, other, queues=[gpu])
    await closed(run)
    assert done == ["cut", "render", "publish"]


@slow
@pytest.mark.parametrize("ahead", ["queue", "strategy"])
async def test_a_rolling_deploy_may_reach_either_worker_first(client, name, gpu, serve, ahead):
    done = []
    old, new = (film(name, done.append, queue=gpu, version=version) for version in (1, 2))
    first, last = (gpu, name) if ahead == "queue" else (name, gpu)
    await serve(new, queues=[first])
    async with perdure.Worker(client, [old], queues=[last]):
        run = await client.start(name, {})
        assert "has version 1" in (await run.wait()).reason
    await serve(new, queues=[last])
    assert (await closed(run)).version == 2 and done == ["cut", "render", "publish"]


@slow
@pytest.mark.own_server
async def test_priority_keys_and_continue_as_new_hold_on_a_queue(
    temporal, store_url, name, gpu, monkeypatch
):
    monkeypatch.setenv("PERDURE_KEYS", Keyring.generate("k"))
    client, seen = await perdure.connect(temporal.address, store=store_url), []
    strategy = Strategy(name, Film)

    @strategy.effect(queue=gpu)
    def render(state):
        seen.append(activity.info().priority)
        state.notes.append("a secret" * 200)

    strategy.chain(START, render, END)
    strategy.edge(render, render, when=lambda state: len(state.notes) < 12)
    async with (
        perdure.Worker(client, [strategy], queues=[name], segment_events=5),
        perdure.Worker(client, [strategy], queues=[gpu]),
    ):
        run = await client.start(strategy, {}, priority=1, fairness_key="acme")
        assert len((await run.result()).notes) == 12
    assert len(seen) == 12 and all(each.priority_key == 1 and each.fairness_key for each in seen)
    found = await executions(client.temporal, run.id)
    assert len(found) > 1
    for execution in found:
        history = await client.temporal.get_workflow_handle(
            run.id, run_id=execution
        ).fetch_history()
        assert not any(b"a secret" in event.SerializeToString() for event in history.events)


@slow
async def test_an_urgent_runs_step_passes_those_that_wait_in_the_queue(client, name, gpu, serve):
    order = []
    strategy = batch(name, gpu, 1, lambda: order.append(activity.info().workflow_id))
    await serve(strategy, queues=[name])
    runs = [await lying(client, strategy, priority=priority) for priority in (5, 5, 5, 5, 5, 1)]
    await serve(strategy, queues=[gpu], max_concurrent_steps=1)
    await asyncio.gather(*(run.result() for run in runs))
    assert order[-1] != runs[-1].id


@pytest.mark.parametrize("busy", [False, True])
async def test_a_plugin_may_serve_a_named_queue_alone(client, name, gpu, serve, busy):
    @activity.defn
    async def own():
        pass

    await serve(strategy := film(name, [].append, queue=gpu), queues=[name])
    elsewhere = film(name, (there := []).append, queue=gpu)
    plugins = [perdure.Plugin([elsewhere], queues=[gpu])]
    async with Worker(client.temporal, task_queue="own", activities=[own] * busy, plugins=plugins):
        await (await client.start(strategy, {})).result()
    assert there == ["render"]


@slow
async def test_an_unknown_queue_is_refused_with_the_known_ones(project, name, gpu):
    finished = await project.perdure("worker", RENDERS, "--queue", "gpu")
    said = " ".join(finished.err.split())
    assert finished.code == 1 and "Traceback" not in said
    assert f"no queue 'gpu'. Their own are: {name}. Their nodes name: {gpu}." in said


@slow
async def test_the_advice_of_status_and_doctor_works_and_a_kill_repeats_nothing(
    client, project, name, gpu, bank
):
    main = await project.worker(RENDERS, "--queue", name, env={"WHO": "main"})
    assert f"Its queues: {name}." in main.output
    run = await lying(client, name)
    advice = f"`perdure worker TARGET --queue {gpu}`"
    assert advice in (await run.status()).reason
    for target in ([], [RENDERS]):
        checks = (await project.perdure("doctor", *target, "--json")).json["checks"]
        assert advice in next(each for each in checks if each["check"] == f"queue {gpu}")["detail"]
    bank.hold("render")
    worker = await project.worker(RENDERS, "--queue", gpu, env={"WHO": "gpu", "RATE": "2.5"})
    assert f"Its queues: {gpu} (2.5 a second)." in worker.output
    await arrives(bank, "render")
    worker.kill()
    bank.release("render")
    await project.worker(RENDERS, env={"WHO": "gpu", "PERDURE_QUEUE": gpu})
    assert "may or may not have happened" in (await run.wait()).reason
    await run.resolve(done=True)
    await run.result()
    done = [(each["name"], each["by"]) for each in bank.calls()]
    assert done == [("cut", "main"), ("render", "gpu"), ("publish", "main")]


@slow
async def test_the_advice_for_a_queue_that_a_deploy_has_left_works(client, project, name, bank):
    old = await project.worker(RENDERS, "--queue", name)
    run = await lying(client, name)
    old.kill()
    await project.worker(RENDERS, env={"QUEUE": ""})
    assert f"`perdure migrate TARGET --id {run.id}`" in (await run.status()).reason
    for command in (["check", RENDERS], ["migrate", RENDERS, "--id", run.id]):
        finished = await project.perdure(*command, env={"QUEUE": ""})
        assert finished.code == 0, finished
    await run.result()
    assert bank.names() == ["cut", "render", "publish"]
