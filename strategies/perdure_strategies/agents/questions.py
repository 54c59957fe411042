"""Defines `ask_user`, a tool whose node is an approval. Its answer is the tool's result.

A request exists only once it is asked and takes one answer, so no earlier word can answer it.
"""

from typing import Annotated, Any

from pydantic import Field

from perdure_protocol.errors import PerdureError
from perdure_protocol.manifest import END
from perdure_strategies.agents.calls import Call, WayIn
from perdure_strategies.agents.local_tools import LocalTool
from perdure_strategies.agents.tools import tool
from perdure_strategies.context import Context
from perdure_strategies.graph.builder import Graph

QUESTION_CHARS = 4_000


@tool
def ask_user(question: Annotated[str, Field(min_length=1, max_length=QUESTION_CHARS)]) -> str:
    """Asks the user a question, and waits for the answer. Use it for what only they can tell."""
    raise PerdureError("Only a model can call ask_user. In a graph, use an approval with answer=.")


class Question(LocalTool):
    def add_to(self, graph: Graph[Call, Any]) -> list[WayIn]:
        asked = graph.approval(self.name, question=_question, answer=str, into="result")
        asked.arguments = self.arguments.model
        graph.node(name=(declined := f"{self.name}.declined"))(_decline)
        graph.edge(asked, END)
        graph.edge(asked, declined, on="rejected")
        graph.edge(declined, END)
        return [(self.name, lambda call: True)]


def _question(call: Call) -> str:
    return str(call.arguments["question"])


def _decline(call: Call, ctx: Context[Any]) -> None:
    call.error = "The user chose not to answer."
    if ctx.decision and ctx.decision.comment:
        call.error += f" They said: {ctx.decision.comment}"
