"""Existing activities and workflows, on a real server, with a worker that knows no Perdure."""

import math
import sys
from pathlib import Path

import pytest
from temporalio.worker import Worker

import perdure
from perdure import END, START, Fail, Strategy
from perdure_protocol import limits
from perdure_protocol.results import Unstarted
from perdure_store.keys import Keyring
from perdure_worker.peers import TemporalPeers
from perdure_worker.service import Service
from tests.application.apps import plain_worker
from tests.application.apps.billing import REFUNDED, Bill, billing
from tests.runs.conftest import serve
from tests.runs.helpers import arrives, closed, logged
from tests.runs.test_resets import reset, tasks_of
from tests.support.processes import Process
from tests.support.replaying import patient_replayer
from tests.support.waiting import eventually

__all__ = ["serve"]

slow = pytest.mark.slow
BILLING = Path(__file__).parent / "apps" / "billing.py"


@pytest.fixture
def name(project):
    return project.name


@pytest.fixture
def theirs(project):
    """Starts the other worker."""

    async def start():
        command = [sys.executable, "-m", plain_worker.__name__, f"billing-{project.name}"]
        log = project.folder / f"process-{len(project.processes)}.log"
        project.processes.append(process := Process(command, project.env, project.folder, log))
        await eventually(lambda: "Serving" in process.output or not process.alive, timeout=60)
        assert process.alive, process.output
        return process

    return start


async def ledger(run):
    return [effect.status for effect in await run.effects()]


async def says(run, words):
    async def found():
        status = await run.status()
        return words in (status.reason or "") and status

    return await eventually(found, timeout=60)


async def replays(client, run, strategy):
    history = await client.temporal.get_workflow_handle(run.id).fetch_history()
    workflows = Service([strategy], None, {}).config(strategy.name)["workflows"]
    replayer = patient_replayer(workflows=workflows, data_converter=client.temporal.data_converter)
    await replayer.replay_workflow(history)


def recall_too_late(monkeypatch):
    """Runs are told that their jobs still lie in their queues, as they did a moment before."""

    async def stale(self, errands):
        return Unstarted(jobs=list(range(self.job)))

    monkeypatch.setattr(TemporalPeers, "run_errands", stale)


async def test_a_charge_is_made_and_undone_by_their_activities(client, name, bank, serve, theirs):
    options = {"not_done": ["CardDeclined"], "retries": 1, "backoff": 0, "on_error": True}
    await serve(strategy := billing(name, asks=["before"], **options, **REFUNDED))
    await theirs()
    runs = [await client.start(strategy, Bill(cents=cents)) for cents in (100, -1, -2)]
    for run in runs:
        await run.wait()
        assert not bank.calls()
    for run in runs:
        await run.approve()
    paid, *declined = [await run.result() for run in runs]
    assert [each.error for each in declined] == ["CardDeclined: no funds"] * 2
    assert len(bank.calls("declined")) == 3  # The error that is not retryable came once.
    await runs[0].rollback(to=0)
    await runs[0].wait()
    assert [each["of"] for each in bank.calls("refund")] == [paid.receipt]
    assert [await ledger(run) for run in runs] == [["undone"], ["not_done"], ["not_done"]]
    await replays(client, runs[1], strategy)


@slow
@pytest.mark.parametrize("effect", [False, True])
async def test_any_result_is_taken_or_named(client, name, serve, theirs, effect):
    strategy, got = Strategy(name, Bill), []
    given = lambda state: () if state.receipt is None else state.receipt  # noqa: E731
    give = strategy.activity(
        "give",
        "Give",
        task_queue=f"billing-{name}",
        input=given,
        output=lambda state, result: got.append(result),
        effect=effect,
    )
    strategy.chain(START, give, END)
    await serve(strategy)
    await theirs()
    for what in (None, "nan"):
        await (await client.start(strategy, Bill(receipt=what))).result()
    assert got[0] is None and math.isnan(got[1])
    for what, said in {"bytes": "it is not JSON", "huge": "it is over 1 MB"}.items():
        status = await (await client.start(strategy, Bill(receipt=what))).wait()
        assert said in status.reason and ("did happen" in status.reason) == effect


@slow
@pytest.mark.parametrize("kind", ["bare", "idempotent", "reconciled"])
@pytest.mark.parametrize("end", ["killed", "timeout"])
async def test_a_call_that_is_cut_off_never_pays_twice(
    client, name, bank, serve, theirs, kind, end
):
    options = {
        "bare": {},
        "idempotent": {"idempotent": True, "input": lambda state, ctx: (state.cents, ctx.key)},
        "reconciled": {"reconcile": lambda state: bool(bank.done("charge"))},
    }[kind] | {"heartbeat_timeout" if end == "killed" else "timeout": 3}
    await serve(strategy := billing(name, **options))
    worker = await theirs()
    bank.hold("charge")
    run = await client.start(strategy, Bill())
    await arrives(bank, "charge")
    if end == "killed":
        worker.kill()
        await theirs()
    await logged(run, "its activity failed")
    bank.release("charge")
    if kind == "bare":
        status = await run.wait()
        assert "may or may not have happened" in status.reason and "Timeout" in status.reason
        await run.resolve(done=True)
    await run.result()
    assert len(bank.done("charge")) == 1 and await ledger(run) == ["done"]
    assert (len(bank.calls("charge")) > 1) == (kind == "idempotent")
    await replays(client, run, strategy)


@slow
@pytest.mark.parametrize("moment", ["input", "charge", "output"])
async def test_perdures_worker_is_killed_at_each_moment(client, project, bank, theirs, moment):
    worker = await project.worker(BILLING)
    await theirs()
    bank.hold(moment)
    run = await client.start(project.name, {})
    await arrives(bank, moment)
    worker.kill()
    bank.release(moment)
    await project.worker(BILLING)
    receipt = (await run.result())["receipt"]
    assert [each["receipt"] for each in bank.calls("charge")] == [receipt]


@pytest.fixture
async def flying(client, name, bank, theirs):
    """A run whose charge has reached the bank and not returned, and that no worker serves."""
    await theirs()
    bank.hold("charge")
    async with perdure.Worker(client, [strategy := billing(name, asks=["after"], **REFUNDED)]):
        run = await client.start(strategy, Bill())
        await arrives(bank, "charge")
    return run


@slow
@pytest.mark.parametrize("command", ["cancel", "rollback", "migrate", "pause"])
async def test_a_command_waits_for_the_call_in_flight(client, name, bank, serve, flying, command):
    await serve(
        new := billing(name, asks=["after"], version=1 + (command != "rollback"), **REFUNDED)
    )
    if command == "migrate":
        assert (await client.migrate(new, wait=0.1)).runs[0].outcome == "pending"
    elif command == "rollback":
        await client.temporal.get_workflow_handle(flying.id).signal(
            "rollback", {"id": "back", "to": 0, "intents": 1}
        )
    else:
        await (flying.cancel(undo=True) if command == "cancel" else flying.pause())

    async def has_asked_if_it_began():
        history = await client.temporal.get_workflow_handle(flying.id).fetch_history()
        return (
            sum(e.HasField("activity_task_completed_event_attributes") for e in history.events) > 2
        )

    await eventually(has_asked_if_it_began)
    bank.release("charge")
    await flying.wait()
    expected = {"cancel": ["undone"], "rollback": ["undone", "done"]}.get(command, ["done"])
    assert await ledger(flying) == expected
    assert len(bank.calls("charge")) == len(expected)
    assert len(bank.calls("refund")) == expected.count("undone")
    await replays(client, flying, new)


@slow
async def test_a_call_that_begins_just_before_its_recall_is_in_doubt(
    client, name, serve, flying, monkeypatch
):
    recall_too_late(monkeypatch)
    await serve(strategy := billing(name, asks=["after"], **REFUNDED))
    await flying.cancel()
    assert "The outcome of charge is unknown" in (await closed(flying)).reason
    assert await ledger(flying) == ["unknown"]
    await replays(client, flying, strategy)


@slow
async def test_an_export_in_flight_is_in_doubt(client, name, bank, serve, flying):
    checkpoint = await flying.export()
    bank.release("charge")
    await serve(billing(name, asks=["after"], **REFUNDED))
    copy = await client.import_checkpoint(checkpoint, id=f"{name}-copy")
    await copy.resume()
    assert "may or may not have happened" in (await copy.wait()).reason
    assert (await flying.wait()).at == ["after"] and len(bank.calls("charge")) == 1


@slow
@pytest.mark.parametrize("ended", [False, True])
async def test_a_terminate_says_what_is_known_of_the_call(client, bank, flying, ended):
    handle = client.temporal.get_workflow_handle(flying.id)

    async def has_ended():
        return not (await handle.describe()).raw_description.pending_activities

    if ended:
        bank.release("charge")
        await eventually(has_ended)
    await handle.terminate()
    said = "did happen" if ended else "may or may not have happened"
    assert said in (await closed(flying)).reason and await ledger(flying) == ["unknown"]


@slow
@pytest.mark.parametrize("to", ["before the call", "during the call"])
async def test_a_reset_in_flight_leaves_a_doubt_and_tells_of_a_repeat(
    client, name, bank, serve, flying, to
):
    await serve(billing(name, asks=["after"], **REFUNDED))
    _, earlier = await tasks_of(client, flying)
    await flying.set_budget(perdure.Budget(tokens=1))

    async def one_more_task():
        return len((found := await tasks_of(client, flying))[1]) > len(earlier) and found

    execution, tasks = await eventually(one_more_task)
    await reset(client, flying, execution, tasks[-1] if to == "during the call" else earlier[-1])
    await says(flying, "A reset undoes no effect")
    bank.release("charge")
    await flying.resume()
    status = await flying.wait()
    assert status.unresolved and await ledger(flying) == ["unknown"]
    if to == "during the call":  # Temporal hands the call out again, and nothing can stop that.
        assert "called once more" in status.warnings[0]
    else:
        assert len(bank.calls("charge")) == 1 and not status.warnings


@slow
@pytest.mark.own_server
async def test_with_keys_their_worker_needs_plain_arguments(
    temporal, store_url, name, bank, theirs, monkeypatch
):
    await theirs()
    monkeypatch.setenv("PERDURE_KEYS", Keyring.generate("k"))
    client = await perdure.connect(temporal.address, store=store_url)
    async with perdure.Worker(client, [strategy := billing(name)]):
        run = await client.start(strategy, Bill(error="a secret"))
        status = await run.wait()
    assert "Give 'charge' encrypt=False" in status.reason and not status.unresolved
    async with perdure.Worker(client, [billing(name, encrypt=False)]):
        await run.resume()
        assert (await run.result()).receipt
    history = await client.temporal.get_workflow_handle(run.id).fetch_history()
    assert not any(b"a secret" in event.SerializeToString() for event in history.events)
    assert len(bank.calls("charge")) == 1


async def test_a_call_that_nobody_serves_says_so_and_is_taken_back(client, name, serve):
    await serve(strategy := billing(name))
    run = await client.start(strategy, Bill())
    await says(run, f"No worker serves the queue 'billing-{name}'")
    await run.cancel()
    assert (await closed(run)).reason == "Canceled." and await ledger(run) == ["not_done"]
    await replays(client, run, strategy)


@slow
async def test_an_activity_that_their_worker_lacks_is_not_in_doubt(client, name, serve, theirs):
    await serve(strategy := billing(name, activity="Chrage", retries=0))
    await theirs()
    status = await (await client.start(strategy, Bill())).wait()
    assert "Chrage" in status.reason and "not registered" in status.reason
    assert not status.unresolved


@slow
async def test_perdures_own_worker_never_answers_for_an_activity(client, name, bank):
    strategy = billing(name, task_queue=name)
    async with perdure.Worker(client, [strategy]):
        run = await client.start(strategy, Bill())
        status = await run.wait()
    assert "has no activity 'Charge'" in status.reason and not status.unresolved
    plugins = [perdure.Plugin([strategy])]
    async with Worker(
        client.temporal, task_queue=name, activities=[plain_worker.charge], plugins=plugins
    ):
        await run.resume()
        assert (await run.result()).receipt == bank.calls("charge")[0]["receipt"]


@slow
async def test_a_workflow_calls_a_strategy_as_its_child(client, name, serve, theirs):
    strategy = Strategy(name, Bill)

    @strategy.node
    def look(state):
        if state.cents < 0:
            raise Fail("no funds")
        state.receipt = "r" * state.cents

    strategy.chain(START, look, strategy.approval("ok", question="?", show=["cents"]), END)
    await serve(strategy, segment_events=5)
    await theirs()

    async def call(id, **state):
        id, queue = f"{name}-{id}", f"billing-{name}"
        parent = await client.temporal.start_workflow(
            "Checkout", args=[name, state], id=id, task_queue=queue
        )

        async def started():
            events = (await parent.fetch_history()).events
            return any(
                e.HasField("child_workflow_execution_started_event_attributes") for e in events
            )

        await eventually(started)
        await (run := client.run(f"{id}-run")).wait()
        return parent, run

    parent, run = await call("yes", cents=2)
    for _ in range(6):  # It continues as new meanwhile.
        await run.set_budget(perdure.Budget(tokens=1))
    await run.approve()
    state = {"cents": 2, "receipt": "rr", "error": None}
    assert await parent.result() == {"status": "completed", "reason": None, "state": state}
    parent, run = await call("large", cents=40_000)
    await run.approve()
    assert (await parent.result())["state"] is None and (await run.result())["receipt"]
    parent, run = await call("no", cents=2)
    await run.reject()
    assert (await parent.result())["status"] == "rejected"
    for id, cents, reason in (("fails", -1, "no funds"), ("invalid", "x", "not a valid Bill")):
        failed = await (await call(id, cents=cents))[0].result()
        assert failed["raised"] == "RunFailed" and reason in failed["details"][0]["reason"]
    parent, run = await call("stopped", cents=2)
    await run.cancel()
    assert (await parent.result())["raised"] == "CancelledError"
    for end in ("cancel", "terminate"):
        parent, run = await call(end, cents=2)
        await getattr(parent, end)()
        assert (await closed(run)).reason == "Canceled through Temporal."


@slow
async def test_a_recheck_is_made_again_while_its_call_lies_in_the_queue(
    client, name, bank, serve, theirs, monkeypatch
):
    monkeypatch.setattr(limits, "RECHECK_SECONDS", 1)
    strategy, owed = Strategy(name, Bill), [True]
    ok = strategy.approval("ok", question="Pay?", recheck=lambda state: owed[0])
    queue, given = f"billing-{name}", lambda state: state.cents
    pay = strategy.activity("pay", "Charge", task_queue=queue, input=given, effect=True)
    strategy.chain(START, ok, pay, END)
    await serve(strategy)
    run = await client.start(strategy, Bill(cents=100))
    await run.wait()
    await run.approve()
    await says(run, "No worker serves the queue")
    owed[0] = False
    assert (await run.wait(30)).approvals and await ledger(run) == ["not_done"]
    await theirs()
    assert not bank.calls()
    await replays(client, run, strategy)
