import os

import pytest

from tests.support.server import temporal

__all__ = ["temporal"]

SETTINGS = ("TEMPORAL_", "OPENAI_", "PERDURE_STORE", "PERDURE_KEYS", "PERDURE_HOME")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    """No test may reach the developer's own server, store or model."""
    for name in [name for name in os.environ if name.startswith(SETTINGS)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", os.devnull)
