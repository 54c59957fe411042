"""Puts what went wrong into words that history can hold."""

from perdure_protocol import limits
from perdure_protocol.position import NodeError


def described(error: BaseException, node: str = "") -> NodeError:
    return NodeError(node=node, type=type(error).__name__[:60], message=printable(error))


def printable(text: object) -> str:
    """Short enough for history, and free of the lone surrogates that JSON cannot hold."""
    return str(text)[: limits.ERROR_CHARS].encode(errors="replace").decode()
