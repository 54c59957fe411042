"""With nothing configured, commands share a server that they start themselves."""

import os
import signal

import pytest

from perdure_workflows.temporal.embedded import EmbeddedServer
from tests.cli.conftest import ORDER, SHOP
from tests.conftest import ROOT
from tests.support.processes import Project
from tests.support.waiting import eventually


@pytest.fixture
def alone(bank, tmp_path):
    project = Project(tmp_path, {"PYTHONPATH": str(ROOT)})
    yield project
    project.close()
    EmbeddedServer(tmp_path / ".perdure").stop()


async def test_a_run_and_its_worker_survive_sigkill_of_the_server(perdure, alone, bank):
    assert not (await perdure.json("server", "status"))["running"]
    worker = await alone.worker(SHOP)
    server = await perdure.json("server", "status")
    assert server["ui_url"] in worker.output and "perdure server stop" in worker.output
    await perdure("start", alone.name, "--input", ORDER, "--id", "r")
    assert (await perdure.json("wait", "r"))["status"] == "waiting"

    os.kill(server["pid"], signal.SIGKILL)
    await eventually(lambda: EmbeddedServer().info() is None)
    assert "Started Temporal" in (await perdure("approve", "r")).err
    assert (await perdure.json("wait", "r"))["status"] == "completed"
    assert bank.names() == ["lookup", "pay", "email"]

    assert await worker.stop() == 0
    assert (await perdure.json("server", "stop"))["stopped"]
    assert "No embedded server" in (await perdure("server", "status")).out
