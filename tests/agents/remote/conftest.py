"""What the MCP tests share: a gateway, and servers that can misbehave."""

import sys

import pytest

from perdure import MCPTools
from perdure_activities.mcp import MCPGateway
from tests.agents.remote import raw_server


@pytest.fixture
async def gateway():
    gateway = MCPGateway()
    yield gateway
    await gateway.aclose()


@pytest.fixture
def raw(request):
    """A server over HTTP, with sessions unless the parameter is "modern"."""
    server = raw_server.Server(modern=getattr(request, "param", "") == "modern")
    server.tools = MCPTools("bank", url=server.url, headers={"Authorization": "hush"})
    yield server
    server.release.set()
    server.stop_listening()


class Serial:
    """A stdio server that handles one request at a time."""

    def __init__(self, folder, era):
        self.log, self.gate = folder / "log", folder / "gate"
        self.command = [sys.executable, "-IS", raw_server.__file__, str(self.log), era]
        self.tools = MCPTools("bank", command=self.command)
        self.slow = {"wait": str(self.gate)}
        """The arguments of a call that lasts until `gate` exists."""

    def pids(self, method):
        """The process that read each such request."""
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return [int(line.split()[0]) for line in lines if line.endswith(f" {method}")]


@pytest.fixture
def serial(request, tmp_path):
    server = Serial(tmp_path, getattr(request, "param", "sessions"))
    yield server
    server.gate.touch()


def both_eras(fixture):
    return pytest.mark.parametrize(fixture, ["sessions", "modern"], indirect=True)
