"""One tool call on its way through the graph, and what the model is told of its end."""

import json
from typing import Any

from pydantic import BaseModel

from perdure_strategies.records import digest

UNKNOWN = "unknown_tool"
DECLINED = "declined"


class Call(BaseModel):
    """The state of one tool call."""

    tool: str
    """The name that the model used. It picks the first node; after that, only the node counts."""
    arguments: dict[str, Any] = {}
    asked: str = ""
    """A digest of the arguments as the model gave them, by which an edit shows."""
    needs_approval: bool = True
    result: Any = None
    error: str | None = None

    @property
    def was_edited(self) -> bool:
        return self.asked != digest(self.arguments)

    def report(self, tool_exists: bool) -> str:
        if self.error is not None:
            outcome = f"Error: {self.error}"
        elif isinstance(self.result, str):
            outcome = self.result
        elif self.result is not None:
            outcome = json.dumps(self.result, ensure_ascii=False)
        else:
            outcome = "Done." if tool_exists else "No result was recorded, and the tool is gone."
        if not self.was_edited:
            return outcome
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        return f"A reviewer changed this call's arguments to {arguments}.\n{outcome}"


def question(call: Call) -> str:
    return f"Allow this call of {call.tool}?"
