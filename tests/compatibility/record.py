"""Records what a release stores and does: `python -m tests.compatibility.record`.

It writes the files that the folder of the current format lacks. A file is never recorded again:
it stands for the runs that users have in flight.
"""

import asyncio
import json
import logging
import signal
import sqlite3
import sys
import tempfile
from contextlib import asynccontextmanager, chdir, closing
from pathlib import Path

from temporalio.client import Client

import perdure
from perdure_protocol.formats import FORMAT
from perdure_workflows.temporal.embedded import EmbeddedServer
from tests.compatibility import corners, fields, live, pydantics, tapes
from tests.compatibility.row import row
from tests.compatibility.story import story
from tests.simulation.schedule import simulate

RELEASED = sorted(Path(__file__).parent.glob("format-*"))
RUN, ROW_RUN = "story-1", "row-1"
SEEDS = range(0, 2_000, 5)  # Two schedules of each of 200 graphs.
PYDANTICS = ("2.12.0", "2.13.5", "2.14.4")


async def tell(client):
    """Returns the run, and a checkpoint from before its migration."""
    async with perdure.Worker(client, [story(1)], segment_events=20):
        run = await client.start("story", {"dollars": 5}, id=RUN)
        await run.send({"text": "hello"})
        await run.wait()
    checkpoint = await run.export()
    await client.temporal.get_workflow_handle(RUN).signal("approve", "malformed")
    await run.approve(by="finance")
    async with perdure.Worker(client, [story(2)]):
        await run.wait()
        await run.resolve(done=True)
        await run.result()
        await run.rollback("pay", keep=["email"])
        await run.wait()
        await run.approve(by="finance", edit={"cents": 300}, comment="Less.")
        await run.wait()
        await run.rollback("pay", keep=["email"])
        assert (await run.wait()).status == "waiting"
    return run, checkpoint


async def lose_workers(client, address):
    """Returns the history of a run that lost two workers, each after a checkpoint."""
    run = await client.start("row", {}, id=ROW_RUN)
    for fatal_visit in ("5", "8"):
        command = (sys.executable, "-m", "tests.compatibility.row", address, fatal_visit)
        worker = await asyncio.create_subprocess_exec(*command)
        assert await worker.wait() == -signal.SIGKILL
    async with perdure.Worker(client, [row()]):
        await run.result()
    return await client.temporal.get_workflow_handle(ROW_RUN).fetch_history()


def dump(store_url):
    with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as store:
        return "\n".join(store.iterdump())


@asynccontextmanager
async def new_server():
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        server = EmbeddedServer(Path(scratch))
        try:
            yield (await server.ensure()).address, server.store_url
        finally:
            server.stop()


async def record_story(folder):
    async with new_server() as (address, store):
        temporal = await Client.connect(address, identity="recorder")
        heartbeats = await lose_workers(perdure.Client(temporal), address)
        run, checkpoint = await tell(perdure.Client(temporal, store=store))
        histories = await live.histories(temporal, RUN)
        expected = {
            "state": await run.state(),
            "log": [[e.step, e.kind, e.node, e.by, e.abandoned] for e in await run.log()],
            "effects": [effect.model_dump() for effect in await run.effects()],
        }
        (folder / "store.sql").write_text(dump(store) + "\n")
    for name, value in {
        "histories": histories,
        "heartbeats": heartbeats.to_json_dict(),
        "checkpoint": checkpoint,
        "expected": expected,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(value, separators=(",", ":")) + "\n")


async def schedules():
    found = []
    for seed in SEEDS:
        with tapes.recording(f"seed {seed}", found):
            await simulate(seed)
    return found


async def corner_cases():
    found = []
    for corner in corners.CORNERS:
        with tapes.recording(corner.__name__, found):
            await corners.play(corner)
    return found


async def live_runs():
    async with new_server() as (address, store):
        return {"runs": await live.record(address, store), "store": dump(store)}


async def manifests():
    with tempfile.TemporaryDirectory() as scratch:
        folders = {version: pydantics.install(f"=={version}", scratch) for version in PYDANTICS}
        return {v: pydantics.python(folders[v], "-m", fields.__name__) for v in PYDANTICS}


async def main():
    logging.getLogger("perdure").setLevel(logging.CRITICAL)
    folder = Path(__file__).parent.absolute() / f"format-{FORMAT}"
    folder.mkdir(exist_ok=True)
    if not (folder / "histories.json").exists():
        await record_story(folder)
    for make in (schedules, corner_cases, live_runs, manifests):
        if not (file := folder / f"{make.__name__}.json.xz").exists():
            tapes.save(file, await make())


if __name__ == "__main__":
    asyncio.run(main())
