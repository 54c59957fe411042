"""A command that only reads a run loads nothing that it does not need."""

import subprocess
import sys

UNNEEDED = (
    "perdure.api",
    "perdure.client.branching",
    "perdure.client.erasing",
    "perdure.client.streaming",
    "perdure.versions",
    "perdure_strategies.agents",
    "perdure_strategies.compiler",
    "perdure_strategies.migration",
    "jsonschema",
    "openai",
    "opentelemetry",
    "sqlalchemy",
)


def test_the_command_and_the_client_load_without_the_heavy_parts():
    code = "import sys, perdure.cli, perdure.client.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "perdure.client.run" in loaded
    assert [module for module in loaded if module.startswith(UNNEEDED)] == []
