"""What any release stored still opens, whole. `record.py` says where these files come from."""

import json
import sqlite3
from contextlib import closing

import pytest
from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter

import perdure
from perdure_protocol import wire
from perdure_worker.service import Service
from perdure_workflows.history.execution import History
from perdure_workflows.history.journal import Journal
from perdure_workflows.history.rollback_plan import abandoned_entries
from perdure_workflows.machine.core import Machine
from perdure_workflows.machine.outputs import Schedule
from tests.compatibility.record import RELEASED, ROW_RUN, RUN
from tests.compatibility.row import row
from tests.compatibility.story import story
from tests.support.replaying import patient_replayer

pytestmark = pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def histories(folder):
    """Newest first."""
    return [WorkflowHistory.from_json(RUN, each) for each in read(folder, "histories").values()]


def with_heartbeats(folder):
    return WorkflowHistory.from_json(ROW_RUN, read(folder, "heartbeats"))


async def folded(recorded):
    history = History(recorded.workflow_id, DataConverter.default)
    for event in recorded.events:
        history.take(event, await history.decode(event))
    return history.fold


async def test_recorded_histories_replay(folder):
    service, recorded = Service([story(2), row()], None, {}), histories(folder)
    assert len(recorded) >= 3
    for name, each in (("story", recorded), ("row", [with_heartbeats(folder)])):
        replayer = patient_replayer(workflows=service.config(name)["workflows"])
        for history in each:
            await replayer.replay_workflow(history)


async def test_the_machine_still_asks_for_the_very_same_jobs(folder):
    """A replay compares only the names of activities, and would miss a changed key."""
    for history in (*histories(folder), with_heartbeats(folder)):
        scheduled = (event.activity_task_scheduled_event_attributes for event in history.events)
        recorded = [wire.decode(each.input.payloads[0]) for each in scheduled if each.activity_id]
        machine = Machine(history.workflow_id)
        outputs = [out for event in (await folded(history)).events for out in machine.handle(event)]
        jobs = [wire.wrap(out.data, None) for out in outputs if isinstance(out, Schedule)]
        assert [wire.decode(job.payload) for job in jobs] == recorded


async def test_the_log_ledger_and_state_are_read_from_the_last_history_and_the_store(
    folder, temporal, tmp_path
):
    with closing(sqlite3.connect(tmp_path / "old.db")) as store:
        store.executescript((folder / "store.sql").read_text())
    client = await perdure.connect(temporal.address, store=f"sqlite:///{tmp_path / 'old.db'}")
    fold, expected = await folded(histories(folder)[0]), read(folder, "expected")
    timeline = Journal(client.temporal, client._connection.blobs, RUN, "").timeline_of(fold)

    log = await timeline.log()
    abandoned = abandoned_entries(log)
    assert [[e.step, e.kind, e.path, e.by, i in abandoned] for i, e in enumerate(log)] == expected[
        "log"
    ]
    assert [perdure.Effect.of(e).model_dump() for e in await timeline.ledger()] == expected[
        "effects"
    ]
    assert await timeline.value(fold.run.root.state) == expected["state"]


async def test_what_lost_workers_had_checkpointed_is_read_from_their_heartbeats(folder, client):
    fold = await folded(with_heartbeats(folder))
    timeline = Journal(client.temporal, None, ROW_RUN, "").timeline_of(fold)

    log = await timeline.log()
    assert [e.summary for e in log].count("its worker was lost after a checkpoint") == 2
    steps = [entry for entry in log if entry.summary == "finished"]
    assert [step.also for step in steps] == [["tick", "tick"]] * 3
    assert [await timeline.value(step.after) for step in steps] == [
        {"visits": [1, 2, 3], "ballast": ""},
        {"visits": [1, 2, 3, 4, 5, 6], "ballast": "x" * 2048},
        {"visits": [1, 2, 3, 4, 5, 6, 7, 8, 9], "ballast": "x" * 2048},
    ]


async def test_a_recorded_checkpoint_is_imported_and_migrates(folder, client):
    async with perdure.Worker(client, [story(2)]):
        run = await client.import_checkpoint(read(folder, "checkpoint"), id=folder.name)
        await run.resume()
        [request] = (await run.wait()).approvals
        assert (request.node, request.shown) == ("review", {"cents": 500})
        assert (await run.state())["notes"][1:] == ["left", "right", "A", "B", "hello", "check"]
        await run.cancel()
        await run.wait()
