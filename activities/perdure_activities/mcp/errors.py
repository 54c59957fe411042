"""Words the errors that say a call was not made. None of them quotes a URL or a header."""

from perdure_protocol.errors import NotDone, PermanentError, RetryAfter
from perdure_strategies.agents.tools import MCPTools

BUSY_WAIT_SECONDS = 5.0


class Refused(NotDone, PermanentError):
    """The call did not run, and no retry can help until someone mends the cause."""


def unreachable(server: MCPTools, cause: str) -> NotDone:
    return NotDone(
        f"MCP server '{server.name}' is out of reach ({cause}). Check its "
        f"`{'command' if server.command else 'url'}`, and the worker's log."
    )


def busy(server: MCPTools) -> RetryAfter:
    return RetryAfter(
        BUSY_WAIT_SECONDS,
        f"MCP server '{server.name}' is too busy to answer, so no call was sent. If that lasts, "
        "lower the agent's `concurrency`, or raise the server's `timeout`.",
    )
