import asyncio
import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from perdure.cli import output, targets
from perdure.cli.app import build_app
from tests.support.processes import Finished

SHOP = str(Path(__file__).with_name("shop.py"))
CHAT = str(Path(__file__).with_name("chat.py"))
ORDER = '{"order_id": "A1"}'


class Command:
    """The real command, called in this process, which spares each call a second of imports."""

    async def __call__(self, *arguments, code=0, stdin=None):
        words = list(map(str, arguments))
        result = await asyncio.to_thread(
            CliRunner().invoke, build_app(*words[:1]), words, input=stdin, catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return Finished(result.exit_code, result.stdout, result.stderr)

    async def json(self, *arguments):
        return json.loads((await self(*arguments, "--json")).out)

    async def refusal(self, *arguments):
        """What a command that must exit with 1 says on standard error."""
        return (await self(*arguments, code=1)).err


@pytest.fixture
def perdure(monkeypatch, tmp_path):
    monkeypatch.setattr(output, "start_logging", lambda: None)  # pytest's handlers stay.
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(targets, "_folders", [])
    yield Command()
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def cli(perdure, project, monkeypatch):
    """The command, on the server and store of `project`."""
    for name in ("TEMPORAL_ADDRESS", "PERDURE_STORE"):
        monkeypatch.setenv(name, project.env[name])
    return perdure


@pytest.fixture
async def worker(project):
    """A worker process for the shop. It is patient, since no test here waits for a takeover."""
    return await project.worker(SHOP, "--heartbeat-timeout", 30, "--sticky-timeout", 10)


@pytest.fixture
async def waiting(cli, project, worker):
    """The id of a refund that waits for its approval."""
    run = f"{project.name}-A1"
    await cli("start", project.name, "--input", ORDER, "--id", run)
    assert (await cli.json("wait", run))["status"] == "waiting"
    return run


@pytest.fixture
async def finished(cli, waiting):
    """The id of a refund that has been paid, and its email sent."""
    await cli("approve", waiting)
    assert (await cli.json("wait", waiting))["status"] == "completed"
    return waiting
