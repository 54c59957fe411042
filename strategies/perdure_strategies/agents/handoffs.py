"""Defines a handoff: a tool by which a model takes an edge out of its agent.

Which one it took is read from the conversation, so a rollback or a fork routes by its own branch.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from perdure_protocol.errors import InvalidValue
from perdure_strategies.agents.messages import Message
from perdure_strategies.agents.models import Schema
from perdure_strategies.agents.tools import NAME_CHARS
from perdure_strategies.graph.nodes import NodeRef


@dataclass(frozen=True)
class Handoff:
    target: NodeRef
    schema: Schema
    note: str
    """The result of a call that took it."""

    @classmethod
    def to(cls, target: NodeRef, purpose: str) -> "Handoff":
        name = getattr(target, "name", None) or getattr(target, "__name__", target)
        if not isinstance(name, str) or not isinstance(purpose, str):
            raise InvalidValue("handoffs= maps a node to the text that says what it is for")
        tool = re.sub(r"[^A-Za-z0-9_-]", "_", f"to_{name}")[:NAME_CHARS]
        parameters = {"type": "object", "properties": {}, "additionalProperties": False}
        schema = Schema(tool, parameters, f"Hands the conversation over to {name}. {purpose}")
        return cls(target, schema, f"Handed over to {name}, which carries on from here.")

    @property
    def name(self) -> str:
        return self.schema.name

    def notes_in(self, messages: Sequence[Message]) -> list[Message]:
        """The results that say it was taken. Another tool's may hold any text, and do not count."""
        calls = {c.id for message in messages for c in message.tool_calls if c.name == self.name}
        return [each for each in messages if each.tool_call_id in calls and each.text == self.note]


def last_turn(messages: Sequence[Message]) -> Sequence[Message]:
    """The model's latest reply, and what follows it."""
    return _from_last("assistant", messages) or []


def since_the_user(messages: Sequence[Message]) -> Sequence[Message]:
    return _from_last("user", messages) or messages


def _from_last(role: str, messages: Sequence[Message]) -> Sequence[Message] | None:
    found = (index for index in reversed(range(len(messages))) if messages[index].role == role)
    return next((messages[index:] for index in found), None)
