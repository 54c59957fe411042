"""Converts messages to and from Pydantic AI's, for the APIs that it speaks for us."""

import mimetypes
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from pydantic_ai import messages as ai

from perdure_activities.models.adapter import Unsendable
from perdure_activities.models.origins import Part, laid_out
from perdure_activities.models.turns import named_in_text, parts_of, taking_turns
from perdure_strategies.agents.messages import Message, ToolCall

Link: TypeAlias = Callable[[str, str], ai.UserContent]
"""Makes an image of a URL and its media type."""

_NO_OUTPUT = "(no output)"
# Once Anthropic has dropped a stale thinking block, each later request must say that it may.
_REPLY_DETAILS = {"input_transformations"}


def history(messages: Sequence[Message], system: str, link: Link) -> list[ai.ModelMessage]:
    """`system` is Pydantic AI's name for the provider, by which it knows its own signatures."""
    converted: list[ai.ModelMessage] = []
    asking: list[ai.ModelRequestPart] = []
    calls: dict[str | None, tuple[int, str]] = {}

    def end_request() -> None:
        # Results come first, and in the order of their calls, as Gemini pairs them by place.
        def place(part: ai.ModelRequestPart) -> int:
            is_result = isinstance(part, ai.ToolReturnPart)
            return calls[getattr(part, "tool_call_id", None)][0] if is_result else len(calls)

        converted.append(ai.ModelRequest(sorted(asking, key=place)))
        asking.clear()

    for message in taking_turns(named_in_text(messages)):
        if message.role == "assistant":
            end_request()
            converted.append(_response(message, system))
            calls = {call.id: (n, call.name) for n, call in enumerate(message.tool_calls)}
        elif message.role == "system":
            asking.append(ai.SystemPromptPart(message.text))
        elif message.role == "tool" and (id := message.tool_call_id or "") in calls:
            asking.append(ai.ToolReturnPart(calls[id][1], _result(message, link), id))
        else:
            asking.append(ai.UserPromptPart(_content(message, link)))
    end_request()
    return converted


def reply(response: ai.ModelResponse) -> tuple[dict[str, Any], list[Part]]:
    """A response as a Chat Completions message, and its layout if it needs one."""
    text, calls = "", []
    parts: list[Part] = []
    for piece in response.parts:
        own: Part = {"details": piece.provider_details} if piece.provider_details else {}
        if isinstance(piece, ai.TextPart):
            text += piece.content
            parts.append({"text": len(piece.content), **own})
        elif isinstance(piece, ai.ToolCallPart):
            function = {"name": piece.tool_name, "arguments": piece.args}
            calls.append({"id": piece.tool_call_id, "function": function})
            parts.append({"call": True, **own})
        elif isinstance(piece, ai.ThinkingPart):
            own |= {key: value for key in ("id", "signature") if (value := getattr(piece, key))}
            parts.append({"thinking": piece.content, **own})
    if kept := {k: v for k, v in (response.provider_details or {}).items() if k in _REPLY_DETAILS}:
        parts.append({"reply": kept})
    needed = any(part.keys() - {"text", "call"} for part in parts)
    return {"content": text or None, "tool_calls": calls}, parts if needed else []


def _response(message: Message, system: str) -> ai.ModelResponse:
    parts: list[ai.ModelResponsePart] = []
    details = None
    for part, piece in laid_out(message):
        own: dict[str, Any] = {"provider_name": system, "provider_details": part.get("details")}
        if isinstance(piece, ToolCall):
            parts.append(ai.ToolCallPart(piece.name, piece.arguments or {}, piece.id, **own))
        elif piece is not None:
            if piece.strip() or "details" in part:  # Anthropic refuses a blank block, even its own.
                parts.append(ai.TextPart(piece, **own))
        elif "thinking" in part:
            own |= {"id": part.get("id"), "signature": part.get("signature")}
            parts.append(ai.ThinkingPart(part["thinking"], **own))
        else:
            details = part.get("reply")
    return ai.ModelResponse(parts, provider_name=system, provider_details=details)


def _result(message: Message, link: Link) -> str | list[ai.UserContent]:
    content = _content(message, link)
    return content[0] if len(content) == 1 and isinstance(content[0], str) else content


def _content(message: Message, link: Link) -> list[ai.UserContent]:
    return [_part(part, link) for part in parts_of(message)] or [_NO_OUTPUT]


def _part(part: dict[str, Any], link: Link) -> ai.UserContent:
    kind = part.get("type")
    try:
        if kind == "text":
            return str(part["text"])
        if kind == "image_url":
            url = part[kind] if isinstance(part[kind], str) else part[kind]["url"]
            if url.startswith("data:"):
                return ai.BinaryContent.from_data_uri(url)
            media_type = mimetypes.guess_type(urlsplit(url).path)[0] or "image/jpeg"
            return link(url, media_type)
        if kind == "file":
            return ai.BinaryContent.from_data_uri(part[kind]["file_data"])
    except (ValueError, TypeError, AttributeError, LookupError):
        raise Unsendable(f"a message has a part of type '{kind}' with no valid data") from None
    raise Unsendable(f"a message has a part of type '{kind}', which this API does not take")
