"""`perdure worker --reload`, with real processes and real saves."""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import suppress

import pytest

from perdure_workflows.temporal.embedded import EmbeddedServer
from perdure_workflows.temporal.ports import free_port
from tests.conftest import ROOT
from tests.operations.probing import answers, get
from tests.support.processes import Project
from tests.support.waiting import eventually

slow = pytest.mark.slow

APP = """\
import os

from pydantic import BaseModel

import words
from perdure import END, START, Strategy
from tests.support.bank import call


class Order(BaseModel):
    said: str = ""


shop = Strategy(os.environ["STRATEGY"], Order, version=1)


@shop.lifespan
async def opened():
    call("open", pid=os.getpid())
    yield
    call("close", pid=os.getpid())


@shop.effect
def pay(state: Order) -> None:
    call("pay", word=words.WORD)


@shop.node
def speak(state: Order) -> None:
    call("speak", word=words.WORD)
    state.said = words.WORD


shop.chain(START, pay, speak, END)
"""
CHAIN = "shop.chain(START, pay, speak, END)"


class Desk:
    """A developer's folder, and the command that watches it."""

    def __init__(self, project, client, bank):
        self.project, self.client, self.bank = project, client, bank
        self.write("app.py", APP)
        self.write("words.py", "WORD = 'one'")

    def write(self, file, source):
        (path := self.project.folder / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        return path

    async def serve(self, *flags, target="app.py", env=None):
        self.command = await self.project.worker(target, "--reload", *flags, env=env)
        return self.command

    async def after(self, change, expected="Reloaded"):
        """Makes the change, and returns what is printed up to `expected`."""
        seen = len(self.command.output)
        change()
        await eventually(lambda: expected in self.command.output[seen:])
        return self.command.output[seen:]

    async def save(self, file, source, expected="Reloaded"):
        return await self.after(lambda: self.write(file, source), expected)

    async def start(self):
        return await self.client.start(self.project.name, {}, id=uuid.uuid4().hex)

    async def said(self):
        return await said_by(await self.start())

    @property
    def pids(self):
        return [each["pid"] for each in self.bank.calls("open")]

    def living(self):
        return [pid for pid in self.pids if is_running(pid)]


async def said_by(run):
    return (await run.result(timeout=30))["said"]


def is_running(pid):
    listed = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return listed.stdout.strip()[:1] not in ("", "Z")


@pytest.fixture
def desk(project, client, bank):
    yield (made := Desk(project, client, bank))
    for process in project.processes:
        process.kill()
    for pid in made.living():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@slow
async def test_a_save_takes_effect_a_mistake_does_not_and_an_effect_in_flight_finishes(desk, bank):
    command = await desk.serve("--graceful-timeout", 0)
    printed = await desk.save("words.py", "\nWORD = = 'two'", "keeps serving")
    assert "SyntaxError" in printed and "words.py, line 2" in printed
    bank.hold("pay")
    run = await desk.start()
    await eventually(lambda: bank.calls("pay"))

    assert "Reloaded after a change to words.py. Serving" in await desk.save(
        "words.py", "WORD = 'two'"
    )
    bank.release("pay")
    assert await said_by(run) == "two"
    assert [each["word"] for each in bank.calls("pay")] == ["one"]
    assert [effect.status for effect in await run.effects()] == ["done"]
    assert await command.stop() == 0
    assert command.output.count("SyntaxError") == 1
    assert len(bank.calls("close")) == 2 and not desk.living()


async def test_without_the_extra_it_names_the_extra(perdure, monkeypatch):
    monkeypatch.setitem(sys.modules, "watchfiles", None)
    monkeypatch.setattr("perdure.cli.output.start_logging", lambda *_, **__: None)
    monkeypatch.setattr("perdure_worker.telemetry.logs.tag_log", lambda **_: None)
    assert "perdure[reload]" in await perdure.refusal("worker", "app.py", "--reload")


@slow
@pytest.mark.parametrize("polling", ["false", "true"])
async def test_every_way_of_saving_takes_effect(desk, tmp_path, polling):
    words = tmp_path / "words.py"
    subprocess.run([sys.executable, "-m", "compileall", "-q", words], check=True)
    first = words.stat()
    await desk.serve(env={"WATCHFILES_FORCE_POLLING": polling})

    def keep_time_and_size():
        words.write_text("WORD = 'two'")
        os.utime(words, ns=(first.st_atime_ns, first.st_mtime_ns))

    await desk.after(keep_time_and_size)
    assert await desk.said() == "two"
    for word in ("renamed", "renamed again"):
        await desk.after(lambda w=word: desk.write("words.tmp", f"WORD = {w!r}").replace(words))
        assert await desk.said() == word

    def link():
        (tmp_path / "link").symlink_to(desk.write("elsewhere/real.py", "WORD = 'linked'"))
        (tmp_path / "link").replace(words)

    await desk.after(link)
    await desk.save("elsewhere/real.py", "WORD = 'through the link'")
    assert await desk.said() == "through the link"
    await desk.save("app.py", APP.replace("said = words.WORD", "said = 'the target'"))
    assert await desk.said() == "the target"
    assert "ERROR" not in desk.command.output and "WARNING" not in desk.command.output


@slow
async def test_a_module_that_is_imported_before_it_is_written_and_whose_folder_is_replaced(desk):
    await desk.serve(target="app:shop")
    await desk.save("words.py", "from kit.deep import WORD", "No module named 'kit'")
    await desk.save("kit/other.py", "", "No module named 'kit.deep'")
    await desk.save("kit/deep.py", "WORD = 'new'")
    assert await desk.said() == "new"
    await desk.after(lambda: shutil.rmtree("kit"), "No module named 'kit'")
    await desk.save("kit/deep.py", "WORD = 'back'")
    await desk.save("kit/deep.py", "WORD = 'still watched'")
    assert await desk.said() == "still watched"


@slow
async def test_a_module_that_only_a_step_imports(desk):
    desk.write("late.py", "WORD = 'late'")
    desk.write("app.py", APP.replace("said = words.WORD", "said = __import__('late').WORD"))
    await desk.serve()
    assert await desk.said() == "late"
    assert "late.py, line 1" in await desk.save("late.py", "WORD = = 1", "keeps serving")
    assert await desk.said() == "late"
    await desk.save("late.py", "WORD = 'later'")
    assert await desk.said() == "later"


@slow
async def test_each_kind_of_mistake_is_reported_once_and_the_good_code_serves(desk, tmp_path):
    command = await desk.serve()
    mistakes = [
        (APP + "def (", "SyntaxError", "app.py, line 36"),
        (APP + "1 / 0", "ZeroDivisionError", "app.py, line 36"),
        (APP + "raise SystemExit(3)", "SystemExit", "app.py, line 36"),
        (APP + "os._exit(7)", "exited with 7", "app.py"),
        (APP + "shop.edge(pay, 'nowhere')", "'nowhere' is not a node", "app.py"),
        (APP.replace("    yield\n", "    {}['db']\n    yield\n"), "KeyError", "app.py, line 20"),
        ("", "has no Strategy", "app.py"),
    ]
    for source, cause, place in mistakes:
        printed = await desk.save("app.py", source, "keeps serving")
        assert cause in printed and place in printed
        assert await desk.said() == "one"
    await desk.after((tmp_path / "app.py").unlink, "There is no file app.py")
    await desk.save("app.py", APP)
    printed = await desk.after((tmp_path / "words.py").unlink, "keeps serving")
    assert "No module named 'words'" in printed and "app.py, line 5" in printed
    assert await desk.said() == "one"
    await desk.save("words.py", "WORD = 'two'")
    assert await desk.said() == "two"
    assert [command.output.count(cause) for _, cause, _ in mistakes] == [1] * len(mistakes)
    assert "Traceback" not in command.output


@slow
async def test_a_mistake_at_the_first_start_and_a_crash_wait_for_a_save(desk, project):
    desk.write("words.py", "1 / 0")
    desk.command = project.spawn("worker", "app.py", "--reload")
    await eventually(lambda: "Nothing is served" in desk.command.output)
    assert "words.py, line 1" in desk.command.output
    assert "Reloaded" not in await desk.save("words.py", "WORD = 'two'", "Serving")
    await desk.after(lambda: os.kill(desk.pids[-1], signal.SIGKILL), "ended by signal 9")
    await desk.after((project.folder / "app.py").touch)
    assert await desk.said() == "two"


@slow
async def test_a_burst_gives_one_reload_and_a_start_that_hangs_gives_way(desk, bank):
    command = await desk.serve()
    await desk.after(lambda: [desk.write("words.py", f"WORD = '{n}'") for n in range(500)])
    assert await desk.said() == "499"
    bank.hold("import")
    desk.write("words.py", "import os, tests.support.bank as b; b.call('import', pid=os.getpid())")
    [hung] = await eventually(lambda: bank.calls("import"))
    await desk.save("words.py", "WORD = 'free'")
    assert await desk.said() == "free"
    assert command.output.count("Reloaded") == 2 and len(desk.pids) == 3
    assert not is_running(hung["pid"]) and "ERROR" not in command.output


@slow
async def test_only_code_causes_a_reload_on_the_embedded_server(bank, tmp_path):
    project = Project(tmp_path, {"PYTHONPATH": f"{ROOT}{os.pathsep}.venv/site-packages"})
    desk = Desk(project, None, bank)
    desk.write(".venv/site-packages/library.py", "")
    desk.write("app.py", APP + "import library")
    try:
        command = await desk.serve("--json")
        others = [".venv/site-packages/library.py", ".git/hook.py", ".perdure/x.py", "unused.py"]
        for file in [*others, "__pycache__/words.cpython-311.pyc", ".words.py.swp", "words.py~"]:
            desk.write(file, "changed = True")
        await project.perdure("start", project.name, "--id", "r")
        assert (await project.perdure("wait", "r", "--json")).json["status"] == "completed"
        await desk.save("words.py", "WORD = 'two'")
        first, second = (json.loads(x) for x in command.output.splitlines() if x.startswith("{"))
        assert second == first | {"message": "Reloaded", "changed": [str(tmp_path / "words.py")]}
        assert len(desk.pids) == 2 and await command.stop() == 0
    finally:
        project.close()
        EmbeddedServer(tmp_path / ".perdure").stop()


@slow
async def test_reloaded_waits_for_a_plain_step_which_is_cut_off_in_the_end(desk, bank):
    await desk.serve("--graceful-timeout", 4)
    bank.hold("speak")
    run = await desk.start()
    await eventually(lambda: bank.calls("speak"))
    assert "Waiting for steps" in await desk.save("words.py", "WORD = 'two'")
    bank.release("speak")
    assert await said_by(run) == "two" and len(bank.calls("pay")) == 1


@slow
async def test_an_old_worker_that_is_stuck_is_ended_but_not_while_it_is_in_an_effect(desk, bank):
    desk.write("app.py", APP + "import threading as t; t.Thread(target=t.Event().wait).start()")
    await desk.serve("--graceful-timeout", 0)
    bank.hold("pay")
    run = await desk.start()
    await eventually(lambda: bank.calls("pay"))
    for word in ("two", "three"):
        await desk.save("words.py", f"WORD = {word!r}")
    paying, idle, newest = desk.pids
    await eventually(lambda: not is_running(idle))  # So the first is past every time limit too.
    assert desk.living() == [paying, newest]
    bank.release("pay")
    assert await said_by(run) == "three" and len(bank.calls("pay")) == 1
    assert [effect.status for effect in await run.effects()] == ["done"]
    await eventually(lambda: desk.living() == [newest])


@slow
async def test_under_load_no_effect_repeats_and_no_step_is_old_after_reloaded(desk, bank):
    loop = """\
shop.chain(START, pay, speak)
shop.edge(speak, END, when=lambda state: state.said == "last")
shop.edge(speak, pay)
"""
    source = APP.replace(CHAIN, loop).replace("def pay(state: Order)", "def pay(state: Order, ctx)")
    desk.write("app.py", source.replace('"pay", word', '"pay", key=ctx.key, word'))
    await desk.serve("--graceful-timeout", 0)
    runs, marks = [await desk.start() for _ in range(3)], []
    for word in ("two", "three", "four", "last"):
        await desk.save("words.py", f"WORD = {word!r}")
        marks.append((len(bank.calls()), word))
    assert [await said_by(run) for run in runs] == ["last"] * 3
    words = ["one", *(word for _, word in marks)]
    for count, word in marks:
        old = [e for e in bank.calls()[count:] if e.get("word") in words[: words.index(word)]]
        # Only an effect that had begun finishes on the old code, and a run has one at a time.
        assert all("key" in each for each in old) and len(old) <= len(runs), old
    assert all(each["done"] for each in bank.calls("pay"))


@slow
async def test_a_graph_that_changes_under_one_version_and_back(desk):
    def graph(*added, version=1):
        waits = [f"shop.approval({name!r}, question='Go?')" for name in ("a", "b", "c", *added)]
        source = APP.replace(CHAIN, f"shop.chain(START, {', '.join(waits)}, pay, speak, END)")
        return source.replace("version=1", f"version={version}")

    async def approved():
        await run.approve()
        return await run.wait(timeout=60)

    desk.write("app.py", graph())
    await desk.serve()
    await (run := await desk.start()).wait()
    assert "does not move back" in await desk.save("app.py", graph("d"))
    assert (await approved()).status == "waiting"
    printed = await desk.save("app.py", graph())
    assert "is blocked at its next step" in printed and "raise version= to 2" in printed
    assert (await approved()).status == "blocked"
    assert "WARNING" not in await desk.save("app.py", graph(version=2))

    async def goes_on():
        return (status := await run.status()).status == "waiting" and status.version == 2

    await eventually(goes_on, timeout=90)
    assert "raise version= to 3" in await desk.save("app.py", graph())
    assert (await approved()).status == "blocked"
    assert "WARNING" not in await desk.save("app.py", graph(version=2))


@slow
@pytest.mark.parametrize("from_terminal", [False, True])
async def test_a_signal_lets_a_step_finish(desk, bank, from_terminal):
    command = await desk.serve()
    bank.hold("pay")
    run = await desk.start()
    await eventually(lambda: bank.calls("pay"))
    for pid in [command.popen.pid, *(desk.pids if from_terminal else [])]:
        os.kill(pid, signal.SIGINT if from_terminal else signal.SIGTERM)
    await eventually(lambda: "Stopping once" in command.output)
    bank.release("pay")
    assert await command.exited() == 0 and not desk.living()
    assert bank.calls("close") and command.output.count("Stopping once") == 1
    await desk.serve()
    assert await said_by(run) == "one" and len(bank.calls("pay")) == 1


@slow
@pytest.mark.parametrize("ending", ["timeout", "second signal", "SIGKILL"])
async def test_no_worker_is_left_behind_though_an_old_one_is_in_an_effect(desk, bank, ending):
    command = await desk.serve("--graceful-timeout", 600 if ending == "second signal" else 1)
    bank.hold("pay")
    await desk.start()
    await eventually(lambda: bank.calls("pay"))
    await desk.save("words.py", "WORD = 'two'")
    assert len(desk.living()) == 2
    if ending == "SIGKILL":
        command.kill()
    elif ending == "timeout":
        assert await command.stop() == 0
    else:
        await desk.after(lambda: command.signal(signal.SIGTERM), "Stopping once")
        assert await command.stop() == 128 + signal.SIGTERM
    await eventually(lambda: not desk.living(), timeout=8)


@slow
async def test_the_other_flags_work(desk, project):
    port = free_port()
    flags = ["--health-port", port, "--queue", project.name, "--log-format", "json"]
    desk.write("words.py", "1 / 0")
    desk.command = project.spawn("worker", "app.py", "--reload", *flags)
    await eventually(lambda: "Nothing is served" in desk.command.output)
    assert json.loads(desk.command.output)["level"] == "ERROR"
    assert await get(port, "/readyz") == (503, "starting")
    await desk.save("words.py", "WORD = 'one'", f"Its queues: {project.name}.")
    await answers(port, "/readyz", (200, "ok"))
    await desk.save("words.py", "WORD = 'two'")
    assert await get(port, "/readyz") == await get(port, "/livez") == (200, "ok")

    for flag, value in [("--health-port", port), ("--heartbeat-timeout", 0)]:
        refused = await project.perdure("worker", "app.py", "--reload", flag, value)
        assert refused.code == 1 and flag[2:] in refused.err.replace("_", "-")
