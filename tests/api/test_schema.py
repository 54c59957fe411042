"""Schemathesis throws generated requests, valid and not, at every operation of the OpenAPI page."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from perdure_workflows.temporal.embedded import EmbeddedServer
from tests.api.callers import secret

CHECKS = "not_a_server_error,status_code_conformance,response_schema_conformance"

# Most ids that it makes up would only be a 404, so it is mostly given real ones.
CONFIG = """
[dictionaries]
runs = {{ values = {runs} }}
agents = {{ values = {agents} }}
requests = {{ values = {requests} }}

[parameters]
"path.id" = {{ dictionary = "runs", probability = 0.8 }}
"path.strategy" = {{ dictionary = "agents", probability = 0.8 }}
"body.request" = {{ dictionary = "requests", probability = 0.8 }}
"""


@pytest.fixture
async def temporal(tmp_path):
    """A server of its own, since Schemathesis acts on every run that it sees listed."""
    server = EmbeddedServer(tmp_path / "temporal")
    try:
        yield await server.ensure()
    finally:
        server.stop()


@pytest.mark.slow
async def test_no_generated_request_gets_a_server_error(serve, world, monkeypatch, tmp_path):
    monkeypatch.setattr("perdure.api.backend.STREAM_SECONDS", 0.05)
    api = await serve(world.refund, PERDURE_API_RATE="1000000")
    (waiting, request), (done, _) = await world.park(), await world.park()
    await done.approve()
    await done.result()
    chat = await world.client.start(world.chat, {})
    known = {"runs": [waiting.id, done.id, chat.id], "agents": [world.refund.name]}
    values = {name: json.dumps(each) for name, each in (known | {"requests": [request]}).items()}
    (tmp_path / "schemathesis.toml").write_text(CONFIG.format(**values))
    process = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("schemathesis"),
        *("run", f"{api.url}/openapi.json", "--seed=7", "--generation-database=none"),
        *("--max-examples=100", "--phases=coverage,fuzzing", f"--checks={CHECKS}"),
        *("--no-color", "--suppress-health-check=all", "--request-timeout=60", "--no-shrink"),
        f"--header=Authorization: Bearer {secret('root')}",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    report = (await process.communicate())[0].decode()
    print(report)
    assert process.returncode == 0
    operations = sum(map(len, api.app.openapi()["paths"].values()))
    # It leaves out no operation.
    assert re.search(rf"Tested: {operations}\b", report)
