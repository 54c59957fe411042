import pytest

from perdure.standin import StandIn


@pytest.fixture(scope="package")
def served():
    with StandIn(lambda request: "") as server:
        yield server


@pytest.fixture(autouse=True)
def standin(served, clean_environment, monkeypatch):
    """Every model client in these tests reads its address from the environment."""
    for name, value in served.env.items():
        monkeypatch.setenv(name, value)
    served.requests.clear()
    return served
