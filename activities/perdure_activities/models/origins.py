"""Marks a reply with its provider, so that the provider's own fields go back to it and no other.

A reply is stored in the shape of Chat Completions. If it holds anything else, or an id that may
carry a signature, it gets one more field: `{"from": provider, "parts": [...]}`. `parts` lays the
reply out in its API's own order. Each is an object, and holds one of these keys or neither:

    "text": n       the next n characters of the message's text
    "call": true    the message's next tool call

So no text is stored twice. A part's other keys belong to the adapter that wrote it.

`"afresh": true` says that the provider had refused its own fields in the replies before this one.
From then on they are left out, and those of this reply and later ones go back.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from perdure_protocol.records import digest
from perdure_strategies.agents.messages import ORIGIN, Function, Message, ToolCall

Part = dict[str, Any]

_PLAIN_ID = re.compile(r"(?:[A-Za-z0-9]+(?:[_-][A-Za-z0-9]+)*)?")
_ID_CHARS = 40
_ANYONES = {"name"}


def mark(reply: Message, provider: str, parts: list[Part], *, afresh: bool) -> None:
    more = {key: value for key, value in (("parts", parts), ("afresh", afresh)) if value}
    if more or _has_own_fields(reply):
        setattr(reply, ORIGIN, {"from": provider, **more})


def for_provider(
    messages: Sequence[Message], provider: str | None, *, owns_unmarked: bool
) -> list[Message]:
    """The messages without what other providers added. With no provider, without what any did."""
    if owns_unmarked and not any(message.__pydantic_extra__ for message in messages):
        return list(messages)  # Most conversations, and each request sends all of one.
    marks = [_mark_of(message) for message in messages]
    fresh = (
        n for n, mark in enumerate(marks) if mark.get("afresh") and mark.get("from") == provider
    )
    stale_before = max(fresh, default=0)

    def is_foreign(index: int) -> bool:
        if marks[index]:
            return index < stale_before or marks[index].get("from") != provider
        return (index < stale_before or not owns_unmarked) and _has_own_fields(messages[index])

    sent: list[Message] = []
    ids: dict[str | None, str] = {}
    for index, message in enumerate(messages):
        if message.role == "assistant":
            ids = {}
            if is_foreign(index):
                ids = {call.id: short_id(call.id) for call in message.tool_calls}
                calls = [_plain_call(call, ids[call.id]) for call in message.tool_calls]
                kept = {k: v for k, v in (message.model_extra or {}).items() if k in _ANYONES}
                text = message.text or None
                message = Message(role="assistant", content=text, tool_calls=calls, **kept)
        elif ids and message.tool_call_id in ids:
            message = message.model_copy(update={"tool_call_id": ids[message.tool_call_id]})
        sent.append(message)
    return sent


def short_id(id: str) -> str:
    """Nine letters and digits, which is the one form of id that every known server accepts."""
    return id if re.fullmatch(r"[A-Za-z0-9]{9}", id) else digest(id)[:9]


def laid_out(reply: Message) -> Iterator[tuple[Part, str | ToolCall | None]]:
    """Each part of a reply, with the text or the call that it stands for.

    A reply with no layout, or one that was edited since, is its text and then its calls.
    """
    parts: list[Part] = _mark_of(reply).get("parts", [])
    text, calls = reply.text, iter(reply.tool_calls)
    counts = sum(part.get("text", 0) for part in parts), sum("call" in part for part in parts)
    if counts != (len(text), len(reply.tool_calls)):
        parts = [{"text": len(text)}] * bool(text) + [{"call": True}] * len(reply.tool_calls)
    for part in parts:
        if "text" in part:
            yield part, text[: part["text"]]
            text = text[part["text"] :]
        else:
            yield part, next(calls) if "call" in part else None


def _mark_of(message: Message) -> dict[str, Any]:
    mark = (message.__pydantic_extra__ or {}).get(ORIGIN)
    return mark if isinstance(mark, dict) else {}


def _has_own_fields(reply: Message) -> bool:
    if isinstance(reply.content, list) or (reply.__pydantic_extra__ or {}).keys() - _ANYONES:
        return True
    return any(
        call.model_extra
        or call.function.model_extra
        or len(call.id) > _ID_CHARS
        or not _PLAIN_ID.fullmatch(call.id)
        for call in reply.tool_calls
    )


def _plain_call(call: ToolCall, id: str) -> ToolCall:
    return ToolCall(id=id, function=Function(name=call.name, arguments=call.function.arguments))
