"""Schedules on a real Temporal, and the harness's agreement with it."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
import temporalio.client as sdk
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest
from temporalio.converter import DataConverter
from temporalio.service import RPCError, RPCStatusCode

import perdure
from perdure import END, START, Context, InvalidValue, Strategy
from perdure.testing import Harness
from perdure_store.keys import Keyring
from perdure_workflows.runs import schedules
from perdure_workflows.runs.known import is_known
from perdure_workflows.temporal.requests import describe
from perdure_workflows.temporal.schedule_specs import spec_for
from perdure_workflows.temporal.schedule_times import next_ms
from tests.application.reports import Report, counter, in_cents, priority_of, report, statuses
from tests.cli.conftest import perdure as cli
from tests.support.bank import call
from tests.support.waiting import eventually
from tests.temporal.test_own_setup import BoundCodec

__all__ = ["cli"]

RARELY = "0 0 29 2 *"


@pytest.fixture(autouse=True)
async def no_schedule_is_left(client):
    """Or it would go on starting runs on the server that other tests share."""
    yield
    async for each in await client.temporal.list_schedules():
        handle = client.temporal.get_schedule_handle(each.id)
        await schedules.answer(handle.delete(), RPCStatusCode.NOT_FOUND)


async def shown(client, id):
    return (await schedules.require(client.temporal, id)).public()


async def idle(client, id):
    return not (await schedules.require(client.temporal, id)).described.info.running_workflows


async def fired(client, id, count=1):
    """Waits until it has started that many runs, and returns the last."""

    async def last():
        schedule = await shown(client, id)
        return schedule.started >= count and client.run(schedule.last_run)

    return await eventually(last)


async def test_the_commands_from_adding_to_removing(
    cli, temporal, client, name, monkeypatch, tmp_path
):
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
    source = f"from {report.__module__} import report\nprint('loaded')\nit = report('{name}')"
    (tmp_path / "app.py").write_text(source)
    (tmp_path / "in.json").write_text('{"dollars": 3}')
    flags = ["--id", name, "--every", 1, "--input", "@in.json", "--priority", 2]
    assert "give the TARGET" in await cli.refusal("schedule", "add", name, *flags)
    added = await cli.json("schedule", "add", "app.py", *flags)
    assert (added["strategy"], added["every"], added["overlap"]) == (name, 1, "skip")

    run = await fired(client, name)
    assert await eventually(lambda: statuses(client, strategy=name)) == {run.id: "working"}
    assert run.id in (await cli("list", "--limit", 0)).out
    assert "No worker serves" in (await run.status()).reason
    assert await priority_of(client, run.id) == (2, "") and await is_known(client.temporal, name)
    again = await cli("schedule", "add", name, *flags)
    assert f"(every 1s) next starts {name}" in again.out and "No worker serves" in again.err
    assert "--replace" in await cli.refusal("schedule", "add", name, "--id", name, "--every", "2h")
    await cli("schedule", "add", name, "--id", name, code=2)

    assert "is paused" in (await cli("schedule", "pause", name)).out
    [listed] = await eventually(lambda: cli.json("schedule", "list", "--strategy", name))
    assert (listed["paused"], listed["last_run"]) == (True, run.id)
    assert run.id in (await cli("schedule", "list")).out
    times = ["--cron", "0 9 * * 1", "--timezone", "Asia/Tokyo", "--replace"]
    assert (await cli.json("schedule", "add", name, "--id", name, *times))["paused"]
    assert "T00:00:00" in (await cli.json("schedule", "resume", name))["next_at"]
    assert await cli.json("schedule", "remove", name) == {"id": name, "removed": True}
    assert await cli.json("schedule", "list", "--strategy", name) == []
    assert "There is no schedule" in await cli.refusal("schedule", "remove", name)
    async with perdure.Worker(client, [report(name)]):
        assert (await run.result())["dollars"] == 3


async def test_a_schedule_that_is_not_perdures_is_left_alone(client, name):
    action = sdk.ScheduleActionStartWorkflow(name, id=name, task_queue=name)
    theirs = await client.temporal.create_schedule(name, sdk.Schedule(action, sdk.ScheduleSpec()))

    async def temporal_lists_it():
        return name in [each.id async for each in await client.temporal.list_schedules()]

    await eventually(temporal_lists_it)
    assert await client.schedules.list(strategy=name) == []
    ours = client.schedules
    adding = ours.add(report(name), {}, id=name, every=60, replace=True)
    for change in (adding, ours.pause(name), ours.resume(name), ours.remove(name)):
        with pytest.raises(InvalidValue, match="not one of Perdure's"):
            await change
    assert not (await theirs.describe()).schedule.state.paused


async def test_deploy_scripts_that_race_add_it_once(client, name):
    def add(**more):
        return client.schedules.add(report(name), {}, id=name, **{"cron": RARELY} | more)

    first, *others = await asyncio.gather(*(add() for _ in range(4)))
    assert others == [first] * 3
    lines = [f"{minute} 0 29 2 *" for minute in (1, 2, 3)]
    replaced = await asyncio.gather(*(add(cron=line, replace=True) for line in lines))
    assert [each.cron for each in replaced] == lines


async def test_a_codec_that_goes_by_the_workflows_id_is_refused(temporal, client, name):
    converter = DataConverter(payload_codec=BoundCodec())
    own = perdure.Client(await sdk.Client.connect(temporal.address, data_converter=converter))
    with pytest.raises(InvalidValue, match="could not read their input"):
        await own.schedules.add(report(name), {}, id=name, every=60)
    assert await schedules.find(client.temporal, name) is None


async def test_a_client_that_may_not_list_schedules_can_still_check(
    client, name, monkeypatch, caplog
):
    async def denied(*_, **__):
        raise RPCError("denied", RPCStatusCode.PERMISSION_DENIED, b"")

    with monkeypatch.context() as patch:
        patch.setattr(client.temporal.workflow_service, "list_schedules", denied)
        checked = await client.check(in_cents(name))
        await client.versions(in_cents(name))
    assert checked.ok and [each.kind for each in checked.findings] == ["not_checked"]
    assert "Schedules are left out" in caplog.text


LINES = ["30 1 * * *", "30 2 * * *", "0 0 * * *", "15 * * * sun", "*/30 0-3 * * sat-sun"]
LINES += ["5/20 9-17/4 1,15,31 mar-oct *"]


@pytest.mark.parametrize(
    "zone",
    [
        "Europe/Berlin",
        *(
            pytest.param(zone, marks=pytest.mark.slow)
            for zone in ("America/New_York", "Europe/London", "Australia/Sydney", "UTC")
        ),
    ],
)
async def test_the_harness_has_temporals_times_through_a_year(client, name, zone):
    since, until = datetime(2080, 1, 1, 12, tzinfo=UTC), datetime(2081, 1, 1, 12, tzinfo=UTC)
    for number, cron in enumerate(LINES):
        id = f"{name}-{number}"
        await client.schedules.add(report(name), {}, id=id, cron=cron, timezone=zone)
        spec, ours, theirs = spec_for(cron, None, zone), [round(since.timestamp() * 1000)], []
        while (due := next_ms(spec, ours[-1])) <= until.timestamp() * 1000:
            ours.append(due)
        request = ListScheduleMatchingTimesRequest(namespace="default", schedule_id=id)
        request.end_time.FromDatetime(until)
        while len(theirs) < len(ours) - 1:  # It gives a thousand at a time.
            request.start_time.FromMilliseconds([*ours[:1], *theirs][-1])
            found = await client.temporal.workflow_service.list_schedule_matching_times(request)
            assert found.start_time
            theirs += [each.ToMilliseconds() for each in found.start_time]
        assert ours[1:] == theirs, cron
        await client.schedules.remove(id)


async def overlapping(client, strategy, overlap, until):
    """The first two runs' statuses and distance, when the first waits while two more fall due."""
    name = strategy.name

    async def holds(condition):
        return condition(await shown(client, name))

    async def waits(run):
        return (await run.status()).status in ("waiting", "canceled")

    added = await client.schedules.add(strategy, {"asks": True}, id=name, every=2, overlap=overlap)
    first = client.run(f"{name}-{added.next_at:%Y-%m-%dT%H:%M:%SZ}")
    await until(lambda: holds(lambda now: now.next_at > added.next_at + timedelta(seconds=4)))
    await until(lambda: waits(first))
    alone = (await shown(client, name)).started == 1
    await first.approve()
    await until(lambda: holds(lambda now: now.started > 1))
    skipped = (await shown(client, name)).skipped > 0
    await client.schedules.remove(name)

    async def two():
        found = await statuses(client, strategy=name)
        return len(found) > 1 and found[first.id] in ("completed", "canceled") and found

    found = await until(two)
    due_next = f"{name}-{added.next_at + timedelta(seconds=2):%Y-%m-%dT%H:%M:%SZ}"
    return found[first.id], alone, skipped, due_next in found


@pytest.mark.slow
@pytest.mark.parametrize("overlap", schedules.POLICIES)
async def test_the_harness_overlaps_as_temporal_does(client, name, overlap):
    async def until(check):
        while not (value := await check()):
            await harness.advance(0.5)
        return value

    async with Harness() as harness:
        simulated = await overlapping(harness, report(name), overlap, until)
    async with perdure.Worker(client, [strategy := report(name)]):
        assert await overlapping(client, strategy, overlap, eventually) == simulated


@pytest.mark.slow
async def test_cancel_lets_an_effect_finish_before_the_next_run_starts(client, name, bank):
    strategy = Strategy(name, Report)

    @strategy.effect
    def pay(state: Report, ctx: Context) -> None:
        call("pay", ctx.key)

    async def asked_to_cancel():
        return (await describe(client.temporal, first.id)).workflow_extended_info.cancel_requested

    strategy.chain(START, pay, strategy.sleep("nap", 3600), END)
    bank.hold("pay")
    async with perdure.Worker(client, [strategy]):
        await client.schedules.add(strategy, {}, id=name, every=3, overlap="cancel")
        first = await fired(client, name)
        await eventually(asked_to_cancel)
        assert len(bank.calls()) == (await shown(client, name)).started == 1
        bank.release("pay")
        await fired(client, name, 2)
    assert (await first.status()).status == "canceled"
    assert [each.status for each in await first.effects()] == ["done"]


@pytest.mark.slow
async def test_a_run_that_has_continued_as_new_still_counts_as_open(client, name):
    strategy = counter(name, to=60, seen=(steps := []))
    async with perdure.Worker(client, [strategy], segment_events=5):
        await client.schedules.add(strategy, {}, id=name, every=1, overlap="wait")
        seen = [await fired(client, name), await fired(client, name, 2)]
        await client.schedules.remove(name)
        assert [await run.result() for run in seen] == [{"n": 60}] * 2
    executions = [execution for execution, *_ in steps]
    assert len(set(executions[:60])) > 5 and not set(executions[:60]) & set(executions[60:])
    first, second = [await run.log() for run in seen]
    assert first[-1].at <= second[0].at


@pytest.mark.slow
@pytest.mark.parametrize("format", [1, 2])
async def test_a_run_takes_nothing_from_the_result_or_failure_before_it(
    temporal, name, monkeypatch, format
):
    monkeypatch.setenv("PERDURE_FORMAT", str(format))
    client, strategy = await perdure.connect(temporal.address), report(name)
    inputs = [{"dollars": 5}, {"fails": True}, {"pad": "x" * 255 * 1024}]
    async with perdure.Worker(client, [strategy]):
        for count, (given, status) in enumerate(
            zip(inputs, ["completed", "failed", "completed"], strict=True), start=1
        ):
            await client.schedules.add(strategy, given, id=name, cron=RARELY, replace=True)
            await eventually(lambda: idle(client, name))
            await client.temporal.get_schedule_handle(name).trigger()
            run = await fired(client, name, count)
            assert (await run.wait()).status == status
    [first, *_] = (await client.temporal.get_workflow_handle(run.id).fetch_history()).events
    handed = first.workflow_execution_started_event_attributes
    assert handed.HasField("last_completion_result") and handed.HasField("continued_failure")
    assert await run.state() == Report(**given).model_dump()
    assert (await client._connection.reader(run.id).view()).run.format == format


@pytest.mark.slow
@pytest.mark.own_server
async def test_nothing_is_in_plain_text_and_a_key_can_be_dropped(temporal, name, monkeypatch):
    async def add(keys):
        monkeypatch.setenv("PERDURE_KEYS", keys)
        client = await perdure.connect(temporal.address)
        given = {"id": name, "every": 1, "fairness_key": "tenant-ann"}
        added = await client.schedules.add(strategy, {"pad": "ann's secret"}, **given)
        await client.schedules.resume(name)
        async with perdure.Worker(client, [strategy]):
            await fired(client, name, added.started + 2)
            await client.schedules.pause(name)
            run = await fired(client, name)
            assert (await run.result())["pad"] == "ann's secret"
        history = await client.temporal.get_workflow_handle(run.id).fetch_history()
        kept = [(await schedules.require(client.temporal, name)).described, *history.events]
        stored = b"".join(each.SerializeToString() for each in kept)
        assert b"secret" not in stored and b"tenant-ann" not in stored

    strategy, old, new = report(name), Keyring.generate("old"), Keyring.generate("new")
    for keys in (old, f"{new},{old}", new):
        await add(keys)
    monkeypatch.delenv("PERDURE_KEYS")
    keyless = await perdure.connect(temporal.address)
    assert [each.id for each in await keyless.schedules.list()] == [name]
    [finding] = (await keyless.check(strategy)).findings
    assert "cannot be read" in finding.reason and "PERDURE_KEYS" in finding.reason
