"""Reshapes a conversation for servers that want the user and the model to take turns."""

from collections.abc import Sequence
from typing import Any

from perdure_strategies.agents.messages import Message

GO_ON = "Continue."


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
