"""What must start quickly loads nothing that it does not need."""

import subprocess
import sys

import pytest

from perdure import adapters

UNNEEDED = (
    "perdure.api",
    "perdure_workflows.runs.rollback",
    "perdure_workflows.runs.erasing",
    "perdure_workflows.runs.streaming",
    "perdure_workflows.versions",
    "perdure_strategies.agents",
    "perdure_strategies.graph.compiler",
    "perdure_strategies.migration",
    "anthropic",
    "jsonschema",
    "openai",
    "opentelemetry",
    "pydantic_ai",
    "sqlalchemy",
)


def loaded_by(modules):
    code = f"import sys, {modules}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_the_commands_entry_point_loads_nothing_heavy():
    assert not {"temporalio", "pydantic", "rich", "sqlalchemy", "openai"} & loaded_by("perdure.cli")


def test_the_command_and_the_client_load_without_the_heavy_parts():
    loaded = loaded_by("perdure.cli, perdure.client.connecting")
    assert "perdure.client.run" in loaded
    assert [module for module in loaded if module.startswith(UNNEEDED)] == []


def test_no_framework_is_loaded_until_its_adapter_is_used():
    loaded = loaded_by("perdure.adapters, perdure.testing, perdure_worker.service")
    assert not {"langgraph", "langchain_core", "agents", "pydantic_ai"} & loaded


@pytest.mark.parametrize(
    ("function", "package", "extra"),
    [
        ("from_langgraph", "langgraph", "langgraph"),
        ("from_openai_agents", "agents", "openai-agents"),
        ("from_pydantic_ai", "pydantic_ai", "pydantic-ai"),
    ],
)
def test_an_adapter_names_the_extra_that_it_lacks(monkeypatch, function, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"pip install 'perdure\[{extra}\]'"):
        getattr(adapters, function)


def test_the_pytest_plugin_loads_nothing_heavy():
    assert not {"temporalio", "pydantic", "perdure.testing"} & loaded_by("perdure.pytest_plugin")
