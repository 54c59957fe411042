"""Lets a node open a request from inside its function.

The node stops there, and its visit waits. After a yes it runs again from the top, under the same
key, and this time gets the decision. So nothing before the question may act on the world.
"""

from typing import Any

from pydantic_core import to_json

from perdure_protocol import limits
from perdure_protocol.decisions import Decision, Terms
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json
from perdure_strategies.context import Context

_GO_ON = Terms(
    question="The node no longer asks what was answered, and would go on without that answer. "
    "May it?"
)


class Asking(BaseException):
    """Stops a node at a question. No `except Exception` can swallow it."""

    def __init__(self, terms: Terms, holding: int, *, again: bool) -> None:
        super().__init__(f"the question {terms.question!r}")
        self.terms = terms
        self.holding = holding
        """How many of the visit's answers came before this question."""
        self.again = again
        """An answer was given here, but it does not hold."""


def ask(ctx: Context[Any], terms: Terms) -> Decision:
    """The yes to exactly these terms. If there is none yet, it raises Asking.

    Only a node with `asks` may call it. A rejection never comes back here: it takes the node's
    "rejected" edge, or ends the run.
    """
    index = ctx._asked
    if index < len(ctx._answers) and ctx._answers[index].binding == terms.binding:
        ctx._asked += 1
        return ctx._answers[index].decision
    if index >= limits.ANSWERS:
        raise InvalidValue(
            f"it has asked {limits.ANSWERS} questions in one visit. Loop by an edge instead"
        )
    check_size(terms.question, terms.shown)
    raise Asking(terms, index, again=index < len(ctx._answers))


def unheeded(ctx: Context[Any]) -> str | None:
    """The request whose answer the node has not asked for in this attempt. That may be a no."""
    left = ctx._answers[ctx._asked :]
    if left and left[-1].binding == _GO_ON.binding:
        return None
    return next((e.decision.request for e in left if e.decision.answer is not None), None)


def require_heeded(ctx: Context[Any]) -> None:
    """Call it once the node can ask no more. Raises Asking, for leave to drop such an answer."""
    if unheeded(ctx):
        raise Asking(_GO_ON, len(ctx._answers), again=False)


def ask_again(ctx: Context[Any], terms: Terms) -> Asking:
    """What to raise if the answer that `ask` last gave turns out to be of no use."""
    return Asking(terms, ctx._asked - 1, again=True)


def check_size(question: str, shown: Json) -> None:
    if len(to_json([question, shown])) > limits.SHOWN_BYTES:
        raise InvalidValue(
            f"its question and shown values are over {limits.SHOWN_BYTES // limits.KB} KB. "
            "Show a summary or a link"
        )
