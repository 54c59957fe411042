"""Turns exceptions into text that can be stored in history."""

from perdure_protocol import limits
from perdure_protocol.position import NodeError


class Foreign(Exception):
    """An error that arose elsewhere, and is recorded under its own type."""

    def __init__(self, error: NodeError) -> None:
        super().__init__(str(error))
        self.error = error


def described(error: BaseException, node: str = "") -> NodeError:
    if isinstance(error, Foreign):
        return error.error.model_copy(update={"node": node})
    return NodeError(node=node, type=type(error).__name__[:60], message=printable(error))


def printable(text: object) -> str:
    """Truncates text for history, and replaces lone surrogates, which JSON cannot hold."""
    try:
        whole = str(text)
    except Exception:
        whole = "its message cannot be printed"
    return whole[: limits.ERROR_CHARS].encode(errors="replace").decode()
