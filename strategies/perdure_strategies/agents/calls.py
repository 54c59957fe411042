"""Defines the state of one tool call, and the text that reports its outcome to the model."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeAlias

from pydantic import BaseModel, Field

from perdure_protocol.errors import Abstained
from perdure_protocol.patches import same
from perdure_protocol.records import Json, digest
from perdure_strategies.agents.results import Result
from perdure_strategies.agents.tools import ToolError
from perdure_strategies.agents.writes import Change
from perdure_strategies.state.model import StateModel

UNKNOWN = "unknown_tool"
DECLINED = "declined"
INTERRUPTED = "A new message interrupted this call, so it did not run."
NO_RESULT = "No result was recorded. The call may or may not have run."


class Call(BaseModel):
    """The state of one tool call."""

    __perdure__ = "Call"
    is_adapted: ClassVar[bool] = False
    """Another framework validates the arguments, and runs the tool."""

    tool: str
    """The name that the model used. It picks the first node; after that, only the node counts."""
    arguments: dict[str, Any] = {}
    settled: bool = Field(default=False, exclude_if=lambda settled: not settled)
    """The tool's validators have run on the arguments."""
    unset: list[str] = Field(default=[], exclude_if=lambda unset: not unset)
    """The fields of models among the arguments that were filled in with their defaults."""
    asked: str = ""
    """A digest of the arguments before any edit, by which an edit shows."""
    needs_approval: bool = True
    ran: bool = False
    hands_off: bool = Field(default=False, exclude_if=lambda hands_off: not hands_off)
    failed: bool = Field(default=False, exclude_if=lambda failed: not failed)
    """It ran, and its result is its MCP server's word that it failed."""
    result: Any = None
    images: list[dict[str, Any]] = Field(default=[], exclude_if=lambda images: not images)
    """The pictures in the result, as parts of a message."""
    wrote: str = Field(default="", exclude_if=lambda wrote: not wrote)
    """What the tool changed in the agent's state: a `Change` as text, which no load can alter."""
    error: str | None = None

    @property
    def was_edited(self) -> bool:
        return self.asked != digest(self.arguments)

    @property
    def is_over(self) -> bool:
        return self.ran or self.error is not None

    @property
    def writes(self) -> Change:
        return Change(*json.loads(self.wrote or "[[],[],[]]"))

    def keep(self, writes: Change) -> None:
        text = json.dumps(writes, ensure_ascii=False, separators=(",", ":"))
        self.wrote = text if writes.patch else ""

    def drop(self, *, never_ran: bool) -> None:
        """Marks the first state of a call that has no last."""
        if not self.is_over:
            self.error = INTERRUPTED if never_ran else NO_RESULT

    def mark_resolved(self) -> None:
        """A person has said that its effect is done. For our own agents, `report` infers that."""

    def gist(self, stored: Json) -> Json:
        """What makes it the same call as one whose outcome a rollback has kept.

        A model that is asked again gives its calls new ids, so those are no part of it.
        """
        return {name: value for name, value in stored.items() if name != "id"}

    def is_edited_unlike(self, kept: "Call") -> bool:
        """A kept outcome finds its call by the model's arguments, before any approver's edit."""
        own, theirs = (each.gist({"arguments": each.arguments}) for each in (self, kept))
        return (self.was_edited or kept.was_edited) and not same(own, theirs)

    def lacking(self, model: StateModel[Any]) -> list[str]:
        """The arguments that its tool has gained since, and would fill in."""
        return []

    def take_over(self, kept: "Call") -> None:
        """It has been given the outcome of `kept`, in place of running."""

    def finish(self, returned: object, *, failed: bool = False) -> None:
        result = Result.of(self.tool, returned)
        self.ran, self.result, self.images = True, result.value, result.images
        self.failed = failed

    @contextmanager
    def keeping_errors(self, *, effect: bool = False) -> Iterator[None]:
        """Records a ToolError as the call's outcome. An effect that raises one is not done."""
        try:
            yield
        except ToolError as error:
            self.error = str(error)
            if effect:
                raise Abstained(self.error) from error

    @property
    def text(self) -> str:
        """The result as text."""
        if isinstance(self.result, str) or self.result is None:
            return self.result or ""
        return json.dumps(self.result, ensure_ascii=False)

    def report(self, tool_exists: bool) -> str:
        if self.error is not None:
            outcome = f"Error: {self.error}"
        elif self.result is not None:
            outcome = self.text
        elif self.ran or tool_exists:  # It returned None, or a person resolved it as done.
            outcome = "Done."
        else:
            outcome = f"Error: '{self.tool}' is no longer offered, and this call has no result."
        if not self.was_edited:
            return outcome
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        return f"A reviewer changed this call's arguments to {arguments}.\n{outcome}"


WayIn: TypeAlias = tuple[str, Callable[[Call], bool]]
"""A node at which a call may begin, and the condition for it."""


def question(call: Call) -> str:
    return f"Allow this call of {call.tool}?"


def finish_if_found(call: Call, found: Any) -> bool:
    if found is None or found is False:
        return False
    call.finish(None if found is True else found)
    return True
