import gc
import os
import signal
import uuid
from pathlib import Path

import pytest

import perdure
from benchmarks.outages import SlowLink
from tests.support.bank import Bank
from tests.support.processes import Project
from tests.support.server import temporal

__all__ = ["temporal"]

ROOT = Path(__file__).parent.parent
MODEL_SETTINGS = ("OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_")
SETTINGS = (
    "TEMPORAL_",
    "LANGCHAIN_",
    "LANGSMITH_",
    *MODEL_SETTINGS,
    "PERDURE_STORE",
    "PERDURE_KEYS",
    "PERDURE_HOME",
    "PERDURE_FORMAT",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests import several frameworks, whose objects the collector need not look at. By
    default it would also take a twentieth of their time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, request, tmp_path):
    """No test may reach the developer's own server, store or model, unless it is marked `model`."""
    spared = MODEL_SETTINGS if request.node.get_closest_marker("model") else ()
    for name in [name for name in os.environ if name.startswith(SETTINGS)]:
        if not name.startswith(spared):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # It would send traces to OpenAI.
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def name():
    """For a strategy or a run. Each test has its own, and so a task queue of its own."""
    return f"s{uuid.uuid4().hex[:8]}"


@pytest.fixture
def bank(monkeypatch):
    """The outside service that counts effects."""
    service = Bank()
    monkeypatch.setenv("BANK", service.url)
    yield service
    service.close()


@pytest.fixture
async def freezable(project, temporal):
    """Starts a worker, and returns it with a function that freezes it.

    That also drops its connections. Otherwise each of its open polls would swallow a task.
    """
    async with SlowLink(temporal.address) as link:

        async def start(*arguments, env=None):
            env = {"TEMPORAL_ADDRESS": link.address, **(env or {})}
            worker = await project.worker(*arguments, env=env)
            return worker, lambda: (worker.signal(signal.SIGSTOP), link.drop_connections())

        yield start


@pytest.fixture
def store_url(tmp_path):
    return f"sqlite:///{tmp_path / 'store.db'}"


@pytest.fixture
async def client(temporal, store_url):
    return await perdure.connect(temporal.address, store=store_url)


@pytest.fixture
def project(temporal, store_url, bank, tmp_path, monkeypatch):
    """A folder for real `perdure` processes, on the same server and store as `client`.

    Strategies take their name from STRATEGY, in this process and in those.
    """
    env = {
        "TEMPORAL_ADDRESS": temporal.address,
        "PERDURE_STORE": store_url,
        "PERDURE_HEARTBEAT_TIMEOUT": "2.5",  # So that a killed worker is soon missed.
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    made = Project(tmp_path, env)
    monkeypatch.setenv("STRATEGY", made.name)
    yield made
    made.close()
