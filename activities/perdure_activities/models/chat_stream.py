"""Joins the chunks of a Chat Completions stream, allowing for servers' quirks."""

import json
from collections.abc import Mapping
from typing import Any

from perdure_protocol.records import Json, digest

# A stream sends these fields in pieces. Others, such as a signature, come whole and may repeat.
_PIECEWISE = {"content", "refusal", "arguments", "text", "summary", "thinking"}
_PIECEWISE |= {"reasoning", "reasoning_content", "reasoning_text"}
# A stream sends each item of these lists in pieces.
_LISTS_OF_PIECES = {"content", "thinking", "reasoning_details", "thinking_blocks"}


class StreamedCompletion:
    """Joins a stream's chunks into the completion that would have come in one piece."""

    def __init__(self) -> None:
        self._message: dict[str, Any] = {}
        self._calls: list[dict[str, Any]] = []
        self._call_at: dict[int, dict[str, Any]] = {}
        self._about: dict[str, Any] = {}
        self._error: Json = None
        self.finish_reasons: list[str] = []
        self.usage: Json = None

    def add(self, chunk: Mapping[str, Any]) -> str:
        """Takes a chunk, and returns the text that it adds to the reply."""
        self.usage = chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage") or self.usage
        self._about |= {name: chunk[name] for name in ("id", "model") if chunk.get(name)}
        if not chunk.get("choices"):
            return ""
        choice = chunk["choices"][0]
        if reason := choice.get("finish_reason"):
            self.finish_reasons.append(reason)
        self.usage = choice.get("usage") or self.usage
        self._error = choice.get("error") or self._error
        delta = dict(choice.get("delta") or {})
        for piece in delta.pop("tool_calls", None) or []:
            self._add_to_call(dict(piece))
        content, held = delta.get("content") or "", self._message.get("content") or ""
        if isinstance(content, list) or isinstance(held, list):
            self._message["content"], delta["content"] = _as_parts(held), _as_parts(content)
        text = "".join(part["text"] for part in _as_parts(content) if part.get("type") == "text")
        _merge(self._message, delta)
        return text

    def whole(self, finish_reason: str) -> dict[str, Any]:
        message = {**self._message, "tool_calls": self._calls}
        choice = {"message": message, "finish_reason": finish_reason, "error": self._error}
        return {**self._about, "choices": [choice], "usage": self.usage}

    def _add_to_call(self, piece: dict[str, Any]) -> None:
        index = piece.pop("index", None)
        if index is not None:
            call = self._call_at.get(index)
        else:
            same_id = [c for c in self._calls if piece.get("id") and c.get("id") == piece["id"]]
            call = next(reversed(same_id or self._calls), None)
        if call is None or _starts_another(piece, call):
            if call and index is not None and not piece.get("id"):
                # It may be that call over again, which a shared id lets the exchange see.
                piece["id"] = call["id"] = call.get("id") or digest(index)[:9]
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


def _as_parts(content: Json) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _add_piece(items: list[Json], piece: Json) -> None:
    """Adds a piece to the item that it continues, or else starts an item with it."""
    numbered = isinstance(piece, dict) and piece.get("index") is not None
    candidates = reversed(items) if numbered else items[-1:]
    if (item := next((each for each in candidates if _continues(piece, each)), None)) is None:
        items.append(piece)
    elif piece.get("signature") and any(
        item.get(k) and item[k] == piece.get(k) for k in _PIECEWISE
    ):
        item.update(piece)  # A gateway may send the whole text once more, with its signature.
    else:
        _merge(item, piece)


def _continues(piece: Json, item: Json) -> bool:
    if not (isinstance(piece, dict) and isinstance(item, dict)):
        return False
    for key in ("type", "index", "id"):
        if None not in (piece.get(key), item.get(key)) and piece[key] != item[key]:
            return False
    # A signature closes an item, and encrypted data comes whole.
    goes_on = any(piece.get(key) for key in _PIECEWISE)
    resigned = piece.get("signature") not in (None, "", item.get("signature"))
    closed = item.get("signature") and (resigned or (goes_on and piece.get("index") is None))
    return not (closed or (item.get("data") and piece.get("data")))


def _merge(whole: dict[str, Any], piece: Mapping[str, Any]) -> None:
    for key, value in piece.items():
        held = whole.get(key)
        if isinstance(held, dict) and isinstance(value, dict):
            _merge(held, value)
        elif key in _LISTS_OF_PIECES and isinstance(value, list) and not isinstance(held, str):
            whole[key] = items = held or []
            for each in value:
                _add_piece(items, each)
        elif isinstance(held, list) and isinstance(value, list):
            held.extend(value)
        elif key in _PIECEWISE and isinstance(held, str) and isinstance(value, str):
            whole[key] = held + value
        elif value is not None and (value != "" or held is None):
            whole[key] = value
