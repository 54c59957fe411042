"""The demo, installed as users install it. Its model is the stand-in."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from perdure.demo import agent
from perdure.standin import StandIn
from tests.conftest import ROOT
from tests.support.processes import PERDURE
from tests.support.waiting import eventually

STORY = {
    "status": "completed",
    "version": 2,
    "workers_started": 3,
    "workers_killed": 1,
    "model_requests": 3,
    "order_lookups": 1,
    "delivery_checks": 2,
    "migrations": 1,
    "refunds": 1,
    "refunded_cents": 4250,
}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Where the demo makes its folder. It runs in a user's, whose modules it must not import."""
    for name in ("scratch", "theirs"):
        (tmp_path / name).mkdir()
    for name in ("workflows.py", "activities.py", "worker.py", "strategies.py"):
        (tmp_path / "theirs" / name).write_text("raise SystemExit('The wrong module was loaded.')")
    monkeypatch.chdir(tmp_path / "theirs")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "theirs"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def install(folder, *arguments):
    """The `perdure` of a new virtual environment."""
    venv.create(folder, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", *arguments)
    return folder / "bin/perdure"


def build_wheel(folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def check_story(command, scratch, *arguments):
    done = run(*command, "demo", "--json", *arguments)
    figures = json.loads(done.stdout)
    assert {key: figures[key] for key in STORY} == STORY
    check_nothing_is_left(done.stderr, scratch)
    return done.stderr


def check_nothing_is_left(story, scratch):
    assert not list(scratch.glob("perdure-demo-*")) and not Path(".perdure").exists()
    workers = re.findall(r"Process (\d+) serves", story)
    server = re.search(r"server \(process (\d+)\)", story)[1]
    states = subprocess.run(
        ["ps", "-o", "stat=", "-p", ",".join([server, *workers])], capture_output=True, text=True
    )
    assert workers and all(state.startswith("Z") for state in states.stdout.split())


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_and_leaves_the_users_server_alone(
    tmp_path, scratch, monkeypatch
):
    command = install(tmp_path / "env", "--no-deps", "--no-index", build_wheel(tmp_path / "dist"))
    # It borrows its dependencies. A plain path brings no editable install with it.
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    with socket.socket() as theirs:
        theirs.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{theirs.getsockname()[1]}")
        assert "The model is a stand-in" in check_story([command], scratch)


async def test_ctrl_c_leaves_nothing_behind(tmp_path, scratch):
    log = tmp_path / "demo.log"
    with log.open("w") as file:
        demo = subprocess.Popen([*PERDURE, "demo"], stdout=file, stderr=file, process_group=0)
    try:
        await eventually(lambda: "serves version 1" in log.read_text(), timeout=90)
    finally:
        os.killpg(demo.pid, signal.SIGINT)
    assert demo.wait(60) == 130
    assert "Traceback" not in log.read_text()
    check_nothing_is_left(log.read_text(), scratch)


@pytest.mark.slow
def test_the_demo_asks_the_model_that_it_is_given(scratch, monkeypatch):
    with StandIn(agent.stand_in) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        check_story(PERDURE, scratch, "--model", "theirs")
    assert {request.body["model"] for request in server.requests} == {"theirs"}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_after_a_full_install(tmp_path, scratch, source):
    given = build_wheel(tmp_path / "dist") if source == "wheel" else f"git+{ROOT.as_uri()}"
    check_story([install(tmp_path / "env", given)], scratch)


@pytest.mark.slow
def test_make_demo_works_in_a_fresh_clone_with_only_the_core(tmp_path):
    run("git", "clone", ROOT, tmp_path / "clone")
    told = run("make", "demo", f"PYTHON={sys.executable}", cwd=tmp_path / "clone").stdout
    assert re.search(r"Refunds +1, of 4,250 cents", told)
    assert not (tmp_path / "clone/.venv/bin/pytest").exists()
