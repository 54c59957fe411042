"""The release, installed from git, beside this code: each with its own workers and clients."""

import json
import shutil
import subprocess
import sys
import venv
from collections import Counter
from pathlib import Path

import pytest

from tests.compatibility import apps, pydantics, tapes
from tests.compatibility.pydantics import ROOT
from tests.support import bank as bank_module
from tests.support.processes import Project
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

RELEASE = "1a5b965"
HERE = Path(__file__).parent
OLD_FORMAT = {"PERDURE_FORMAT": "1"}
PATIENT = ("--heartbeat-timeout", 20)  # So that a busy machine puts no effect in doubt.


@pytest.fixture(scope="module")
def released_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    venv.create(folder, symlinks=True)
    pins = folder / "constraints.txt"
    pins.write_bytes(subprocess.check_output(["git", "show", f"{RELEASE}:{pins.name}"], cwd=ROOT))
    install = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "-q"]
    wanted = [f"git+{ROOT.as_uri()}@{RELEASE}", "coverage"]
    done = subprocess.run([*install, "-c", pins, *wanted], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return str(folder / "bin/python")


class Side(Project):
    """One Perdure's processes in the user's folder."""

    def __init__(self, project, python):
        folder = project.folder / ("new" if python == sys.executable else "old")
        folder.mkdir()
        for file in (HERE / "released/shop.py", bank_module.__file__):
            shutil.copy(file, folder)
        super().__init__(folder, project.env, python)
        self.env |= {"STRATEGY": project.name, "PYTHONPATH": ""}
        self.prefix = project.name

    def serve(self):
        return self.worker("shop.py", *PATIENT)

    async def do(self, verb, *names):
        """Does that to the runs of those names, all at once, and gives the results in order."""
        done = await self.python("shop.py", verb, *(self.id(name) for name in names))
        assert done.code == 0, done.err
        return list(done.json.values())

    def id(self, name):
        return f"{self.prefix}-{name}"


@pytest.fixture
def sides(project, released_python):
    made = Side(project, released_python), Side(project, sys.executable)
    yield made
    for side in made:
        side.close()


def counted(bank, side):
    return Counter(name.replace(f"{side.prefix}-", "") for name in bank.names())


def once(*runs):
    return Counter(f"{effect} {run}" for run in runs for effect in ("reserve", "pay"))


def batch(label):
    return [f"{label}-{kind}-{number}" for kind in ("map", "pinned") for number in range(5)]


def all_done(names):
    shipped = (f"ship {name}/{item}" for name in names if "map" in name for item in "abcd")
    return once(*names) + Counter(shipped)


ROLLED_BACK = once("rollback") + Counter(["undo pay rollback", "undo reserve rollback"])


async def formats(client, side, *names):
    return [(await client.run(side.id(name))._reader().view()).run.format for name in names]


def test_the_records_cover_the_machine_of_the_release(released_python):
    coverage = [released_python, "-m", "coverage"]
    files = [HERE / f"format-1/{name}.json.xz" for name in ("schedules", "corner_cases")]
    feed = ["run", "--source=perdure_workflows.machine", HERE / "released/feed.py", *files]
    subprocess.run([*coverage, *feed], check=True)
    report = json.loads(subprocess.check_output([*coverage, "json", "-q", "-o", "-"]))
    assert all("site-packages" in file for file in report["files"])
    assert report["totals"]["percent_covered"] >= 95


@pytest.mark.parametrize("keys", [{}, {"PERDURE_KEYS": apps.KEYS}], ids=["plain", "encrypted"])
async def test_runs_that_it_left_read_the_same_and_finish(sides, bank, keys, tmp_path):
    old, new = sides
    old.env |= keys | {"PYTHONPATH": pydantics.install("==2.12.0", tmp_path)}
    new.env |= keys
    names = ["waiting", "pinned", "doubt", "map", "rollback", "killed"]
    worker = await old.worker("shop.py", "--heartbeat-timeout", 5)
    assert await old.do("start", *names) == ["waiting"] * 6
    bank.fail(f"pay {old.id('doubt')}", times=1)
    assert await old.do("approve", "doubt", "map", "rollback") == ["blocked", "waiting", "waiting"]
    for _ in range(2):
        await old.do("approve", "map")
    bank.fail(f"undo reserve {old.id('rollback')}", times=1)
    assert await old.do("roll_back", "rollback") == ["blocked"]
    bank.hold(held := f"pay {old.id('killed')}")
    await old.perdure("approve", old.id("killed"))
    await eventually(lambda: bank.calls(held))
    worker.kill()
    bank.release(held)

    at_rest = names[:-1]
    assert tapes.says_all_of(await new.do("read", *at_rest), await old.do("read", *at_rest))
    report = (await new.perdure("check", "shop.py", "--strict", "--json")).json
    assert [run["verdict"] for run in report["runs"]] == ["current"] * 6
    [versions] = (await new.perdure("versions", "shop.py", "--json")).json["strategies"]
    assert [(row["runs"], row["current"]) for row in versions["versions"]] == [(6, True)]

    await new.serve()
    assert await new.do("rest", "killed") == ["blocked"]
    for name, word in (("doubt", "--retry"), ("rollback", "--retry"), ("killed", "--done")):
        assert (await new.perdure("resolve", new.id(name), word)).code == 0
    assert await new.do("finish", *names) == ["completed"] * 6
    assert counted(bank, new) == all_done(names) + ROLLED_BACK
    for reading in await new.do("read", *names):
        kinds = Counter(entry["kind"] for entry in reading["log"])
        assert (kinds["upgrade"], kinds["migration"]) == (1, 0)
    assert all("Upgrade Perdure" in refusal for refusal in await old.do("read", *names))


async def test_its_checkpoint_and_manifest_files_are_read(sides, bank, tmp_path):
    old, new = sides
    old.env["PYTHONPATH"] = pydantics.install("==2.12.0", tmp_path)
    worker = await old.serve()
    await old.do("start", "pinned-map")
    for _ in range(2):
        await old.do("approve", "pinned-map")
    new.write("run.json", json.dumps(*await old.do("export", "pinned-map")))
    new.write("deployed.json", (await old.perdure("manifest", "shop.py")).out)
    await worker.stop()

    against = ("shop.py", "--against", "deployed.json", "--json")
    assert (await new.perdure("check", *against)).json["findings"] == []
    assert (await new.perdure("diff", *against)).json["diffs"] == []
    await new.serve()
    assert (await new.perdure("import", "run.json", "--id", new.id("copy"))).code == 0
    assert (await new.perdure("resume", new.id("copy"))).code == 0
    assert await new.do("finish", "copy") == ["completed"]
    assert counted(bank, new) == all_done(["pinned-map"])


async def test_its_worker_beside_a_new_one_fails_no_task_and_stalls_no_run(sides, bank, client):
    old, new = sides
    older, newer = await old.serve(), await new.serve()
    await old.do("start", *batch("early"))
    await eventually(lambda: "stay in format 1" in newer.output)
    await new.do("start", *batch("late"))
    names = [*batch("early"), *batch("late")]
    assert await new.do("finish", *names) == ["completed"] * 20
    assert counted(bank, new) == all_done(names)
    assert set(await formats(client, new, *batch("late"))) == {1}
    for name in batch("late"):
        history = await client.temporal.get_workflow_handle(new.id(name)).fetch_history()
        assert not any(e.HasField("workflow_task_failed_event_attributes") for e in history.events)
    assert older.alive


async def test_its_worker_does_no_harm_to_runs_in_format_2(sides, bank, client):
    """Some began in it, and some were raised. Each is in no worker's memory when both come."""
    old, new = sides
    worker = await new.serve()
    await new.do("start", *batch("begun"))
    done = await new.python("shop.py", "start", *map(new.id, batch("raised")), env=OLD_FORMAT)
    assert done.code == 0
    await worker.stop()
    names = [*batch("begun"), *batch("raised")]
    assert set(await formats(client, new, *names)) == {2}

    older, _ = await old.serve(), await new.serve()
    assert await new.do("finish", *names) == ["completed"] * 20
    assert counted(bank, new) == all_done(names)
    assert "Failing workflow task" in older.output


async def test_a_run_that_only_its_workers_serve_says_so_and_goes_on_with_a_new_one(sides, client):
    old, new = sides
    worker = await old.serve()
    assert await new.do("start", "raised") == ["waiting"]
    assert await formats(client, new, "raised") == [1]
    await worker.stop()
    worker = await new.serve()
    await new.do("approve", "raised")
    await worker.stop()

    worker = await old.serve()
    run = client.run(new.id("raised"))
    assert (await run.approve()).accepted

    async def blocked():
        return (status := await run.status()).status == "blocked" and status

    assert "Upgrade Perdure on them" in (await eventually(blocked, timeout=150)).reason
    assert "cannot read format 2" in (await new.perdure("doctor")).out
    await worker.stop()
    await new.serve()

    async def finished():
        return (await run.status()).status == "completed"

    await eventually(finished, timeout=300)


async def test_in_format_1_either_side_does_all_and_the_release_can_come_back(sides, bank, client):
    old, new = sides
    new.env |= OLD_FORMAT
    names = ["pinned-map", "map", "rollback", "closed"]
    worker = await new.worker("shop.py", *PATIENT)
    await new.do("start", *names)
    await old.do("approve", *names)
    await new.do("roll_back", "rollback")
    assert await old.do("finish", "closed") == ["completed"]
    await old.serve()
    await new.do("approve", "pinned-map", "map", "rollback")
    assert tapes.says_all_of(await new.do("read", *names), await old.do("read", *names))
    old.write("run.json", json.dumps(*await new.do("export", "map")))
    assert (await old.perdure("import", "run.json", "--id", old.id("copy"))).code == 0
    manifests = [(await side.perdure("manifest", "shop.py")).json for side in sides]
    assert manifests[0].items() <= manifests[1].items()
    old.write("new.json", json.dumps(manifests[1]))
    against = ("shop.py", "--against", "new.json", "--json")
    assert (await old.perdure("diff", *against)).json["diffs"] == []

    await worker.stop()
    assert await old.do("finish", *names) == ["completed"] * 4
    assert await formats(client, new, *names) == [1] * 4
    assert counted(bank, new) == all_done(names) + ROLLED_BACK
    for reading in await old.do("read", *names):
        assert "migration" not in {entry["kind"] for entry in reading["log"]}
