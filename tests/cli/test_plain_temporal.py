"""Temporal's own command starts and approves a run, exactly as the manual says."""

import asyncio
import re
import shlex
import subprocess

import pytest

from perdure_workflows.temporal.binary import find_temporal
from tests.conftest import ROOT

MANUAL = ROOT / "docs/command.md"


@pytest.fixture
def temporal_command(project):
    async def call(*arguments):
        command = [find_temporal(), *arguments]
        return await asyncio.to_thread(subprocess.check_output, command, env=project.env, text=True)

    return call


async def test_the_documented_recipe_pays_once(cli, project, worker, temporal_command, bank):
    recipe = re.search(r"```sh\n(temporal workflow start.*?)```", MANUAL.read_text(), re.S)[1]
    for line in recipe.replace("refund", project.name).splitlines():
        program, *arguments = shlex.split(line)
        printed = await {"temporal": temporal_command, "perdure": cli}[program](*arguments)
    assert '"status":"completed"' in printed
    assert bank.names() == ["lookup", "pay", "email"]


async def test_malformed_signals_are_refused_and_harm_nothing(cli, waiting, temporal_command, bank):
    before = await cli.json("status", waiting)
    signals = [
        ["--name", "aprove"],
        ["--name", "approve", "--input", '"yes"'],
        ["--name", "approve", "--input", '{"eidt": {"amount": 1}}'],
        ["--name", "approve", "--input", "{}", "--input", "{}"],
        ["--name", "approve", "--input", "yes", "--input-meta", "encoding=binary/plain"],
        ["--name", "cancel", "--input", '{"undo": []}'],
        ["--name", "rollback", "--input", '{"to": -1}'],
    ]
    for signal in signals:
        await temporal_command("workflow", "signal", "--workflow-id", waiting, *signal)
    assert await cli.json("wait", waiting) == before
    log = await cli.json("log", waiting)
    assert sum("refused" in entry["summary"] for entry in log) == len(signals)
    await cli("approve", waiting)
    assert (await cli.json("wait", waiting))["status"] == "completed"
    assert len(bank.calls("pay")) == 1
