"""Runs that a release made on a real Temporal still replay, read the same, and import."""

import sqlite3
from contextlib import closing
from datetime import datetime
from functools import partial

import pytest

import perdure
from perdure.standin import StandIn
from perdure_worker.service import Service
from tests.compatibility import apps, live, playback, tapes
from tests.compatibility.record import RELEASED
from tests.support.replaying import patient_replayer


@pytest.fixture(scope="module", params=RELEASED, ids=lambda folder: folder.name)
def recorded(request):
    return tapes.load(request.param / "live_runs.json.xz")


@pytest.fixture
def histories(recorded):
    return playback.parsed(recorded["runs"])


@pytest.fixture
def reader(recorded, histories, tmp_path, monkeypatch):
    """A client of the recorded histories and store."""
    with closing(sqlite3.connect(tmp_path / "old.db")) as store:
        store.executescript(recorded["store"])
    monkeypatch.setenv("PERDURE_KEYS", apps.KEYS)
    temporal = playback.Playback(histories).client()
    return perdure.Client(temporal, store=f"sqlite:///{tmp_path / 'old.db'}")


async def test_they_replay(histories, reader):
    assert len(histories["stored"]) > 3 and len(histories["encrypted"]) > 1
    workflows = Service([apps.account], None, {}).config("account")["workflows"]
    replayer = patient_replayer(workflows=workflows, data_converter=reader.temporal.data_converter)
    for executions in histories.values():
        for history in executions.values():
            await replayer.replay_workflow(history)


async def test_they_read_the_same(recorded, reader):
    assert recorded["runs"].keys() == {*live.PLAIN, "encrypted"}
    for run_id, run in recorded["runs"].items():
        # A command that no worker has seen is logged at the time of reading.
        then = datetime.fromisoformat(run["reading"]["log"][-1]["at"]).timestamp()
        reader._connection.clock = partial(round, then * 1000)
        assert tapes.says_all_of(await live.reading(reader.run(run_id)), run["reading"]), run_id


async def test_those_that_are_open_are_on_the_graphs_that_they_began_on(reader):
    verdicts = {run.id: run.verdict for run in (await reader.check(*apps.STRATEGIES)).runs}
    parked = {"agent-parked", "planner-parked", "mcp-parked", "pinned", "stored", "encrypted"}
    assert parked <= verdicts.keys() and set(verdicts.values()) == {"current"}


async def test_their_checkpoints_import_and_finish(recorded, client, monkeypatch):
    monkeypatch.setenv("PERDURE_KEYS", apps.KEYS)
    client = perdure.Client(client.temporal, store=client._connection.blobs.store)
    with StandIn(apps.script) as standin:
        for name, value in standin.env.items():
            monkeypatch.setenv(name, value)
        async with perdure.Worker(client, apps.STRATEGIES):
            for run_id in ("agent-parked", "planner-parked", "mcp-parked", "stored", "encrypted"):
                source = recorded["runs"][run_id]
                run = await client.import_checkpoint(source["checkpoint"], id=f"from-{run_id}")
                assert await run.state() == source["reading"]["state"]
                await run.resume()
                await live.approve_all(run)
                assert "migration" not in {entry.kind for entry in await run.log()}
                assert (await run.effects())[-1].status == "done"
