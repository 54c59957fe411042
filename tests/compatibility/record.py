"""Records what a release stores: `python -m tests.compatibility.record`.

It writes the folder of the current format, if that is not there yet. A released folder is never
recorded again: it stands for the runs that users have in flight.
"""

import asyncio
import json
import signal
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from temporalio.client import Client

import perdure
from perdure_strategies.records import FORMAT
from perdure_worker.embedded import EmbeddedServer
from perdure_worker.visibility import executions
from tests.compatibility.row import row
from tests.compatibility.story import story
from tests.support.waiting import eventually

RUN, ROW_RUN = "story-1", "row-1"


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


async def main():
    folder = Path(__file__).parent / f"format-{FORMAT}"
    if folder.exists():
        sys.exit(f"{folder.name} is recorded already.")
    with tempfile.TemporaryDirectory() as scratch:
        server = EmbeddedServer(Path(scratch))
        try:
            address = (await server.ensure()).address
            temporal = await Client.connect(address, identity="recorder")
            heartbeats = await lose_workers(perdure.Client(temporal), address)
            run, checkpoint = await tell(perdure.Client(temporal, store=server.store_url))
            latest = (await temporal.get_workflow_handle(RUN).describe()).run_id

            async def listed():
                return latest in (found := await executions(temporal, RUN)) and found

            histories = {}
            for execution in await eventually(listed):
                history = await temporal.get_workflow_handle(RUN, run_id=execution).fetch_history()
                histories[execution] = history.to_json_dict()
            expected = {
                "state": await run.state(),
                "log": [[e.step, e.kind, e.node, e.by, e.abandoned] for e in await run.log()],
                "effects": [effect.model_dump() for effect in await run.effects()],
            }
            with closing(sqlite3.connect(server.store_url.removeprefix("sqlite:///"))) as store:
                dump = "\n".join(store.iterdump())
        finally:
            server.stop()
    folder.mkdir()
    (folder / "store.sql").write_text(dump + "\n")
    for name, value in {
        "histories": histories,
        "heartbeats": heartbeats.to_json_dict(),
        "checkpoint": checkpoint,
        "expected": expected,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(value, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    asyncio.run(main())
