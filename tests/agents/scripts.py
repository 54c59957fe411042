"""What the agents' tests share: a state, a strategy of one agent, and scripts for the stand-in."""

import sys
from pathlib import Path

from pydantic import BaseModel

from perdure import END, START, Message, Strategy
from perdure.standin import Raw
from tests.support.waiting import eventually

HELP = {"messages": [{"role": "user", "content": "Help me."}]}
MCP_SERVER = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


class Chat(BaseModel):
    messages: list[Message] = []


def agent(name, *tools, state=Chat, version=1, model="stand-in", **options):
    strategy = Strategy(name, state, version=version)
    support = strategy.agent("support", model=model, tools=tools, **{"backoff": 0.01, **options})
    strategy.chain(START, support, END)
    return strategy


def turns(*replies):
    """Gives the nth reply to a prompt that holds n earlier ones, so a retry gets the same."""
    return lambda request: replies[sum(m["role"] == "assistant" for m in request.messages)]


def in_order(*replies):
    """Gives each reply once, whatever is asked."""
    remaining = list(replies)
    return lambda request: remaining.pop(0)


def error(status, headers=(), **fields):
    return Raw({"error": {"message": "No.", **fields}}, status, dict(headers))


async def approvals(run, count=1):
    """Waits until that many requests are open and nothing else is going on."""

    async def found():
        status = await run.wait()
        assert status.status == "waiting", status.reason
        return len(status.approvals) == count and status.approvals

    return await eventually(found)
