import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from perdure_protocol.errors import Unavailable
from perdure_workflows.temporal.connection import connect_temporal
from perdure_workflows.temporal.embedded import EmbeddedServer
from perdure_workflows.temporal.ports import HOST
from perdure_workflows.temporal.search_attributes import has_search_attributes

ENSURE = """
import asyncio, dataclasses, json
from perdure_workflows.temporal.embedded import EmbeddedServer
print(json.dumps(dataclasses.asdict(asyncio.run(EmbeddedServer().ensure()))))
"""


@pytest.fixture
def server(tmp_path):
    server = EmbeddedServer(tmp_path / "a home")
    yield server
    if info := server.info():
        os.kill(info.pid, signal.SIGKILL)  # A graceful stop takes seconds.
    server.stop()


async def test_the_server_is_ready_with_its_retention_attributes_and_ui(temporal):
    client = await connect_temporal(address=temporal.address, keys=None)
    namespace = await client.workflow_service.describe_namespace(
        DescribeNamespaceRequest(namespace="default")
    )
    assert namespace.config.workflow_execution_retention_ttl.ToTimedelta().days == 30
    assert await has_search_attributes(client)

    ui = http.client.HTTPConnection(temporal.ui_url.removeprefix("http://"))
    ui.request("GET", "/")
    assert ui.getresponse().status == 200
    ui.close()


def test_two_processes_at_once_share_one_server_that_outlives_them(server):
    environment = os.environ | {"PERDURE_HOME": str(server.folder)}
    starters = [
        subprocess.Popen([sys.executable, "-c", ENSURE], env=environment, stdout=subprocess.PIPE)
        for _ in range(2)
    ]
    answers = [json.loads(starter.communicate()[0]) for starter in starters]

    assert sorted(answer["started"] for answer in answers) == [False, True]
    assert {answer["pid"] for answer in answers} == {server.info().pid}
    assert (server.folder / ".gitignore").read_text() == "*\n"
    assert (server.stop(), server.info(), server.stop()) == (True, None, False)


async def test_a_killed_server_comes_back_on_its_port_with_its_runs(server):
    first = await server.ensure()
    assert await server.ensure() == replace(first, started=False)
    client = await connect_temporal(address=first.address, keys=None)
    run = await client.start_workflow("anything", id="survivor", task_queue="nobody")

    os.kill(first.pid, signal.SIGKILL)
    second = await server.ensure()

    assert second.started and second.pid != first.pid
    assert (second.address, second.ui_url) == (first.address, first.ui_url)
    assert (await run.describe()).status.name == "RUNNING"


async def test_a_server_whose_starter_died_halfway_is_replaced(server):
    first = await server.ensure()
    (server.folder / "server.ready").unlink()
    second = await server.ensure()
    assert second.started and second.address == first.address


async def test_a_recycled_pid_and_a_taken_port_are_left_alone(server):
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander,
        socket.create_server((HOST, 0)) as taken,
    ):
        port = taken.getsockname()[1]
        server.folder.mkdir()
        (server.folder / "server.pid").write_text(str(bystander.pid))
        (server.folder / "server.json").write_text(json.dumps({"port": port, "ui_port": port}))
        (server.folder / "server.ready").touch()
        assert (server.info(), server.stop()) == (None, False)

        info = await server.ensure()
        assert info.started and info.address != f"{HOST}:{port}"
        assert bystander.poll() is None


async def test_a_server_that_cannot_start_says_why_at_once(server, tmp_path, monkeypatch):
    binary = tmp_path / "temporal"
    binary.write_text("#!/bin/sh\necho 'Error: disk is full' >&2\nexit 1\n")
    binary.chmod(0o755)
    monkeypatch.setenv("PERDURE_TEMPORAL_BIN", str(binary))
    with pytest.raises(Unavailable, match=r"ended as it started: .*disk is full.*server\.log"):
        await server.ensure()


async def test_a_folder_that_cannot_be_made_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Unavailable, match="PERDURE_HOME"):
        await EmbeddedServer(tmp_path / "file" / "home").ensure()
