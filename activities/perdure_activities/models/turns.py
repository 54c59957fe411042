"""Reshapes a conversation to fit what servers accept: its order of turns, and its names."""

import re
from collections.abc import Sequence
from typing import Any

from perdure_strategies.agents.messages import Message
from perdure_strategies.agents.models import Schema

GO_ON = "Continue."

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_NAME_CHARS = 64


def with_valid_names(messages: Sequence[Message], tools: Sequence[Schema]) -> list[Message]:
    """Mends each tool name that a model made up. Servers refuse any prompt that holds one."""
    names = {call.name for message in messages for call in message.tool_calls}
    names -= {tool.name for tool in tools}
    valid = {name: _NOT_IN_A_NAME.sub("_", name)[:_NAME_CHARS] or "unnamed" for name in names}

    def mended(message: Message) -> Message:
        if any(valid.get(call.name, call.name) != call.name for call in message.tool_calls):
            message = message.model_copy(deep=True)
            for call in message.tool_calls:
                call.function.name = valid.get(call.name, call.name)
        return message

    return list(map(mended, messages) if valid else messages)


def named_in_text(messages: Sequence[Message]) -> list[Message]:
    """Puts a speaker's `name` before their words, for the APIs that have no such field."""

    def named(message: Message) -> Message:
        name = (message.model_extra or {}).get("name")
        # A model would copy the form of its own earlier replies, so those stay as they are.
        if not name or message.role in ("assistant", "tool"):
            return message
        if isinstance(message.content, list):
            parts = [{"type": "text", "text": f"{name}: "}, *message.content]
            return Message(role=message.role, content=parts)
        return Message(role=message.role, content=f"{name}: {message.text}")

    return list(map(named, messages))


def taking_turns(messages: Sequence[Message]) -> list[Message]:
    """One system message first, no blank message, and a user's or a tool's before each reply.

    A message gets the same place whatever follows it, so a provider's cache and its signatures
    still match on the next request.
    """
    system = [m.text for m in messages if m.role in ("system", "developer") and m.text.strip()]
    turns: list[Message] = []

    def prompt_a_reply() -> None:
        if not turns or turns[-1].role == "assistant":
            turns.append(Message.user(GO_ON))

    for message in messages:
        if message.role == "tool":
            turns.append(message)
        elif message.role == "assistant" and (message.tool_calls or message.text.strip()):
            prompt_a_reply()
            turns.append(message)
        elif message.role == "user" and (parts := parts_of(message)):
            if turns and turns[-1].role == "user":
                message = _joined([*parts_of(turns.pop()), *parts])
            turns.append(message)
    prompt_a_reply()
    return [Message.system("\n\n".join(system)), *turns] if system else turns


def parts_of(message: Message) -> list[dict[str, Any]]:
    """A message's content as parts, without the blank ones that some servers refuse."""
    content = message.content
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [
        part for part in parts if part.get("type") != "text" or (part.get("text") or "").strip()
    ]


def _joined(parts: list[dict[str, Any]]) -> Message:
    if all(part.keys() == {"type", "text"} for part in parts):
        return Message.user("\n\n".join(part["text"] for part in parts))
    return Message(role="user", content=parts)
