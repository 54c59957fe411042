"""An outage, on a real Temporal with real workers. The model is a stand-in."""

import shutil
import signal
from pathlib import Path

import pytest

from perdure.standin import Raw, StandIn
from perdure_workflows.temporal.visibility import workers
from tests.compatibility.test_upgrade import released_python, sides
from tests.support import bank as bank_module
from tests.support.waiting import eventually

__all__ = ["released_python", "sides"]

pytestmark = pytest.mark.slow

ASKER = Path(__file__).with_name("asker.py")


def down(request):
    return Raw('{"error": {"message": "overloaded"}}', status=503)


async def blocked(client, name, numbers):
    runs = [await client.start(name, {"number": number}) for number in numbers]
    assert {(await run.wait()).status for run in runs} == {"blocked"}
    return runs


async def test_runs_go_on_by_themselves_though_their_worker_was_killed(project, client, bank):
    for file in (ASKER, bank_module.__file__):
        shutil.copy(file, project.folder)
    with StandIn(down) as model:
        worker = await project.worker("asker.py", env=model.env)
        await blocked(client, project.name, range(10))
        worker.signal(signal.SIGKILL)
        model.script = lambda request: "Yes."
        await project.worker("asker.py", env=model.env)
        await eventually(lambda: len(bank.calls()) == 10, timeout=60)
    assert sorted(each["number"] for each in bank.calls()) == [*range(10)]


async def test_runs_that_the_release_blocked_are_grouped_resumed_and_replayed(sides, client, bank):
    old, new = sides
    for side in sides:
        shutil.copy(ASKER, side.folder)
    with StandIn(down) as model:
        worker = await old.worker("asker.py", env=model.env)
        await eventually(lambda: workers(client.temporal, old.prefix))  # Or they start in format 2.
        earlier = await blocked(client, old.prefix, range(3))
        await worker.stop()
        await new.worker("asker.py", env=model.env)
        await blocked(client, old.prefix, range(3, 5))

        async def grouped():
            return [each for each in await client.causes(strategy=old.prefix) if each.runs == 5]

        [cause] = await eventually(grouped)
        assert (cause.node, cause.error, cause.retrying) == ("ask", "ModelFault", 2)
        assert (await client.usage(strategy=old.prefix)).uncounted == 3
        assert len((await old.perdure("list", "--strategy", old.prefix, "--json")).json) == 5
        model.script = lambda request: "Yes."
        assert (await client.resume_all(cause=cause.id)).ok
        await eventually(lambda: len(bank.calls()) == 5)
        for run in earlier:
            await run.result()
        asked = len(model.requests)
        replayed = (await new.perdure("replay", "asker.py", "--json", env=model.env)).json["runs"]
        assert [each["verdict"] for each in replayed] == ["same"] * 5
        assert (len(model.requests), len(bank.calls())) == (asked, 5)
