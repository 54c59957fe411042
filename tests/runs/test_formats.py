"""A run's format, on a real Temporal. `tests/compatibility/` has the release itself beside this."""

from datetime import UTC, datetime, timedelta

import pytest
from temporalio import activity, workflow
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import perdure
from perdure import END, START, InvalidValue, Unavailable
from perdure_protocol import wire
from perdure_protocol.formats import FORMAT, worker_identity
from perdure_worker.fleet import Fleet
from perdure_worker.service import Service
from perdure_workflows.temporal.visibility import workers
from tests.runs.helpers import Order, named, note
from tests.support.bank import call
from tests.support.replaying import patient_replayer
from tests.support.waiting import eventually


def refund():
    strategy = named()
    strategy.effect(name="pay")(lambda state: state.notes.append(call("pay")))
    gates = [strategy.approval(name, question="On?") for name in ("review", "close")]
    strategy.chain(START, note(strategy, "look"), gates[0], "pay", gates[1], END)
    return strategy


def workflows_of(strategy):
    return Service([strategy], None, {}).config(strategy.name)["workflows"]


@pytest.fixture
def in_format_1(client, monkeypatch):
    """Makes a client or a worker as a process with PERDURE_FORMAT=1 would."""

    def make(kind, *arguments, **options):
        with monkeypatch.context() as patched:
            patched.setenv("PERDURE_FORMAT", "1")
            return kind(*arguments, **options)

    return make


async def history_of(client, run):
    return await client.temporal.get_workflow_handle(run.id).fetch_history()


async def written(client, run, kind):
    """The last argument of each event of that kind."""
    events = (await history_of(client, run)).events
    found = (getattr(e, f"{kind}_event_attributes").input.payloads for e in events)
    return [wire.decode(payloads[-1]) for payloads in found if payloads]


async def test_a_run_rises_before_its_next_step_on_a_new_worker(client, in_format_1, bank, serve):
    strategy = refund()
    async with in_format_1(perdure.Worker, client, [strategy]):
        run = await in_format_1(perdure.Client, client.temporal).start(strategy, Order())
        await run.wait()
    assert (await run.approve()).accepted
    await serve(strategy)
    await run.wait()
    assert (await run.approve()).accepted
    await run.result()

    jobs = await written(client, run, "activity_task_scheduled")
    assert [(job["task"]["is"], job["format"]) for job in jobs] == [
        *((task, 1) for task in ("Bind", "Act", "Ask")),
        *((task, 2) for task in ("Upgrade", "Conclude", "Perform", "Ask", "Conclude")),
    ]
    commands = await written(client, run, "workflow_execution_signaled")
    assert [command.get("format") for command in commands] == [None, 2]
    assert [e.summary for e in await run.log() if e.kind == "upgrade"] == ["upgraded to format 2"]
    assert bank.names() == ["pay"]
    for workflows in (workflows_of(strategy), in_format_1(workflows_of, strategy)):
        await patient_replayer(workflows=workflows).replay_workflow(await history_of(client, run))


async def test_a_plain_start_is_raised_before_anything_else(client, serve):
    await serve(strategy := refund())
    name = strategy.name
    await client.temporal.start_workflow(name, {}, id=name, task_queue=name)
    await (run := client.run(name)).wait()
    jobs = await written(client, run, "activity_task_scheduled")
    assert {job["format"] for job in jobs} == {FORMAT}
    assert [entry.kind for entry in await run.log()] == ["start", "step", "request"]


@activity.defn
async def idle(): ...


async def test_a_run_starts_in_a_format_that_every_worker_on_its_queue_reads(client):
    strategy = refund()
    async with Worker(client.temporal, task_queue=strategy.name, activities=[idle]):
        await eventually(lambda: workers(client.temporal, strategy.name))
        beside_an_old_worker = await client.start(strategy, Order())
    alone = await client.start(refund(), Order())
    for run, format in ((beside_an_old_worker, 1), (alone, FORMAT)):
        [opening] = await written(client, run, "workflow_execution_started")
        assert opening["format"] == format


def test_a_worker_raises_no_run_while_an_older_one_is_seen_to_poll():
    fleet, then = Fleet("shop", FORMAT), datetime.now(UTC)
    later, peer = then + timedelta(seconds=5), worker_identity("2@host")
    for listed, writes in [
        ({"1@host": then}, FORMAT),  # It may have stopped just before this one began.
        ({"1@host": then, peer: later}, FORMAT),
        ({"1@host": later, peer: later}, 1),
        ({peer: later}, FORMAT),
        ({"3@host": later}, 1),
    ]:
        fleet.saw(listed)
        assert fleet.writes == writes, listed


async def test_what_needs_the_new_format_says_so(client, in_format_1, serve):
    await serve(strategy := refund())
    run = await client.start(strategy, Order())
    await run.wait()
    held_back = in_format_1(perdure.Client, client.temporal)
    with pytest.raises(InvalidValue, match=r"fork .* needs format 2, and PERDURE_FORMAT is 1"):
        await held_back.run(run.id).fork("review", id=f"{run.id}-fork")
    with pytest.raises(InvalidValue, match="checkpoint needs format 2, and PERDURE_FORMAT is 1"):
        await held_back.import_checkpoint(await run.export(), id=f"{run.id}-copy")
    assert (await held_back.run(run.id).reject()).accepted


@pytest.mark.parametrize("given", ["0", "3", "one", "1.0"])
async def test_a_format_that_this_release_does_not_write_is_refused(client, monkeypatch, given):
    monkeypatch.setenv("PERDURE_FORMAT", given)
    for make in (
        lambda: perdure.Client(client.temporal),
        lambda: perdure.Worker(client, [refund()]),
    ):
        with pytest.raises(InvalidValue, match=f"PERDURE_FORMAT is '{given}'.* formats 1 to 2"):
            make()


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ({"format": FORMAT + 1, "answer": {"is": "Done"}}, f"is in format {FORMAT + 1}"),
        ({"format": FORMAT, "answer": {"is": "Unheard"}}, "this Perdure does not know"),
    ],
)
async def test_a_result_from_a_later_release_is_no_crash(client, result, cause):
    strategy = refund()
    run = await client.start(strategy, Order())
    handle = client.temporal.get_workflow_handle(run.id)

    async def scheduled():
        return await written(client, run, "activity_task_scheduled")

    async def failures():
        events = (await handle.fetch_history()).events
        return [m for e in events if (m := e.workflow_task_failed_event_attributes.failure.message)]

    async with Worker(client.temporal, task_queue=strategy.name, workflows=workflows_of(strategy)):
        await eventually(scheduled)
        await client.temporal.get_async_activity_handle(
            workflow_id=run.id, run_id=None, activity_id="1"
        ).complete(result)
        assert cause in (await eventually(failures))[0]
    assert len(await scheduled()) == 1
    with pytest.raises(Unavailable, match=f"{cause}.* Upgrade Perdure"):
        await run.status()


@pytest.mark.parametrize(
    "job",
    [{"format": FORMAT + 1, "task": {"is": "Act"}}, {"format": FORMAT, "task": {"is": "Unheard"}}],
)
async def test_a_job_from_a_later_release_is_handed_back(client, serve, job):
    await serve(strategy := refund())
    async with Worker(
        client.temporal,
        task_queue=f"{strategy.name}-later",
        workflows=[Later],
        workflow_runner=UnsandboxedWorkflowRunner(),
    ) as later:
        report = await client.temporal.execute_workflow(
            Later.run, args=[strategy.name, job], id=later.task_queue, task_queue=later.task_queue
        )
    assert report["answer"]["is"] == "HandedBack" and "Upgrade" in report["answer"]["reason"]


@workflow.defn
class Later:
    """Stands in for a later release's workflow, as far as asking for one job."""

    @workflow.run
    async def run(self, queue: str, job: dict) -> dict:
        time = timedelta(seconds=30)
        return await workflow.execute_activity(
            "look",
            job | {"number": 1},
            task_queue=queue,
            start_to_close_timeout=time,
            heartbeat_timeout=time,
        )


async def test_the_doctor_counts_open_runs_by_format(project, client, in_format_1):
    await in_format_1(perdure.Client, client.temporal).start(project.name, {})

    async def said():
        checks = (await project.perdure("doctor", "--json")).json["checks"]
        [detail] = (each["detail"] for each in checks if each["check"] == "format")
        return "Format 1 has" in detail and detail

    assert "writes format 2" in await eventually(said)
