import agents
import pytest

from tests.agents.providers import OpenAIResponses


@pytest.fixture(autouse=True)
def no_tracing(clean_environment):
    """The SDK reads its switch once, so an earlier use in this process could have left it on."""
    agents.set_tracing_disabled(True)


@pytest.fixture(autouse=True)
def model(clean_environment, monkeypatch):
    """A stand-in for the Responses API, which every client that a test makes will ask."""
    with OpenAIResponses(lambda request: "Done.") as standin:
        for name, value in standin.env.items():
            monkeypatch.setenv(name, value)
        yield standin
    assert standin.refusals == []
