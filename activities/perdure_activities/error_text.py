"""Turns exceptions into text that can be stored in history."""

from perdure_protocol import limits
from perdure_protocol.position import NodeError


def described(error: BaseException, node: str = "") -> NodeError:
    return NodeError(node=node, type=type(error).__name__[:60], message=printable(error))


def printable(text: object) -> str:
    """Truncates text for history, and replaces lone surrogates, which JSON cannot hold."""
    try:
        whole = str(text)
    except Exception:
        whole = "its message cannot be printed"
    return whole[: limits.ERROR_CHARS].encode(errors="replace").decode()
