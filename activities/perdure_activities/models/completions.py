"""Builds Chat Completions requests and joins streamed replies, allowing for servers' quirks."""

import json
from collections.abc import Mapping
from typing import Any

from perdure_protocol.records import Json
from perdure_strategies.agents.models import Model, ModelRequest

# A stream sends these fields in pieces. Others, such as a signature, come whole and may repeat.
_PIECEWISE = {"content", "refusal", "reasoning", "reasoning_content", "arguments"}


def request_fields(request: ModelRequest, model: Model) -> dict[str, Any]:
    """The request's body, apart from the model's name and the messages."""
    fields = dict(model.settings)
    if request.tools:
        fields["tools"] = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.json},
            }
            for t in request.tools
        ]
    else:
        # The same Model also serves requests with no tools, where OpenAI refuses these settings.
        fields.pop("tool_choice", None)
        fields.pop("parallel_tool_calls", None)
    # Many servers stop calling tools once they are given a response_format.
    if request.output and not request.tools:
        schema = {"name": request.output.name, "schema": request.output.json}
        fields.setdefault("response_format", {"type": "json_schema", "json_schema": schema})
    return fields


class StreamedCompletion:
    """Joins a stream's chunks into the completion that would have come in one piece."""

    def __init__(self) -> None:
        self._message: dict[str, Any] = {}
        self._calls: list[dict[str, Any]] = []
        self._call_at: dict[int, dict[str, Any]] = {}
        self._about: dict[str, Any] = {}
        self.finish_reason: str | None = None
        self.usage: Json = None

    def add(self, chunk: Mapping[str, Any]) -> str:
        """Takes a chunk, and returns the text that it adds to the reply."""
        self.usage = chunk.get("usage") or self.usage
        self._about |= {name: chunk[name] for name in ("id", "model") if chunk.get(name)}
        if not chunk.get("choices"):
            return ""
        choice = chunk["choices"][0]
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        delta = dict(choice.get("delta") or {})
        for piece in delta.pop("tool_calls", None) or []:
            self._add_to_call(dict(piece))
        _merge(self._message, delta)
        text = delta.get("content")
        return text if isinstance(text, str) else ""

    def whole(self) -> dict[str, Any]:
        message = {**self._message, "tool_calls": self._calls}
        choice = {"message": message, "finish_reason": self.finish_reason}
        return {**self._about, "choices": [choice], "usage": self.usage}

    def _add_to_call(self, piece: dict[str, Any]) -> None:
        index = piece.pop("index", None)
        if index is not None:
            call = self._call_at.get(index)
        else:
            same_id = [c for c in self._calls if piece.get("id") and c.get("id") == piece["id"]]
            call = next(reversed(same_id or self._calls), None)
        if call is None or _starts_another(piece, call):
            call = {}
            self._calls.append(call)
        if index is not None:
            self._call_at[index] = call
        _merge(call, piece)


def _starts_another(piece: Mapping[str, Any], call: Mapping[str, Any]) -> bool:
    """Whether a piece starts a new tool call. A server may reuse or omit indexes and ids."""
    new, old = piece.get("function") or {}, call.get("function") or {}
    if not (new.get("name") and old.get("name")):
        return False
    if new["name"] != old["name"]:
        return True
    # Some servers repeat the name, or make up an id, in every piece of one call.
    so_far = old.get("arguments")
    if not so_far and not isinstance(so_far, dict):
        return bool(piece.get("id")) and piece["id"] != call.get("id")
    is_an_echo = not new.get("arguments") and piece.get("id") and piece["id"] == call.get("id")
    return _is_whole(so_far) and not is_an_echo


def _is_whole(arguments: Json) -> bool:
    try:
        return not isinstance(arguments, str) or json.loads(arguments) is not None
    except ValueError:
        return False


def _merge(whole: dict[str, Any], piece: Mapping[str, Any]) -> None:
    for key, value in piece.items():
        held = whole.get(key)
        if isinstance(held, dict) and isinstance(value, dict):
            _merge(held, value)
        elif isinstance(held, list) and isinstance(value, list):
            held.extend(value)
        elif key in _PIECEWISE and isinstance(held, str) and isinstance(value, str):
            whole[key] = held + value
        elif value is not None and (value != "" or held is None):
            whole[key] = value
