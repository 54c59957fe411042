"""Turns a tool's result into text and images. It takes any JSON, since the tool has run."""

import base64
import json
from typing import Any

from perdure_strategies.agents.images import Image
from perdure_strategies.agents.remote_tools import FAILED

UNREADABLE_CHARS = 20_000

_SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}


def for_model(result: Any) -> str | list[str | Image]:
    if not isinstance(result, dict) or not result.keys() & {"content", "structuredContent"}:
        result = _without_content(result)
    content, structured = result.get("content"), result.get("structuredContent")
    blocks = content if isinstance(content, list) else [content]
    parts = [part for block in blocks if block is not None and (part := _part(block))]
    texts = [part for part in parts if isinstance(part, str)]
    if structured is not None and not _repeats(texts, structured):
        parts.append(_json(structured))
    if not parts:
        parts = ["[The tool returned nothing.]"]
    # Not a ToolError: the protocol does not say that a call which failed did nothing.
    if result.get("isError") is True:
        parts[:1] = [FAILED + parts[0]] if isinstance(parts[0], str) else [FAILED, parts[0]]
    # JSON can hold half of a surrogate pair, which a state cannot.
    parts = [p.encode(errors="replace").decode() if isinstance(p, str) else p for p in parts]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _without_content(result: Any) -> dict[str, Any]:
    if isinstance(result, dict) and result.keys() <= {"resultType", "isError", "_meta"}:
        return result
    failed = isinstance(result, dict) and result.get("isError")
    return {"content": [_unreadable(result)], "isError": failed}


def _part(block: Any) -> str | Image:
    match block:
        case str(text) | {"type": "text", "text": str(text)} | {"resource": {"text": str(text)}}:
            return text
        case {"type": "resource_link", "uri": str(uri)}:
            return f"[{block.get('name') or uri}]({uri})"
        case {"type": "image" | "audio" as kind, "data": str(data)}:
            return _binary(data, str(block.get("mimeType") or f"{kind}/unknown"))
        case {"resource": {"blob": str(data)} as resource}:
            return _binary(data, str(resource.get("mimeType") or "unknown"))
    return _unreadable(block)


def _binary(encoded: str, media_type: str) -> str | Image:
    media_type = media_type.partition(";")[0].strip().lower()[:100]
    try:
        # Some servers send a whole data URL, or leave out the padding.
        text = "".join(encoded.rpartition(",")[2].split()).rstrip("=")
        data = base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        return f"[Left out: data of type {media_type} that is not base64.]"
    if media_type.startswith("text/") or media_type.endswith(("json", "/xml")):
        return data.decode(errors="replace")
    # A provider refuses the whole prompt if an image is not of the type that it claims.
    if found := _image_type(data):
        return Image(data, found)
    if media_type.startswith("image/"):
        return Image(data, media_type)
    return f"[Left out: {len(data)} bytes of type {media_type}, which is not text or an image.]"


def _image_type(data: bytes) -> str | None:
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)


def _repeats(texts: list[str], structured: Any) -> bool:
    """Whether the texts already say all that the structured content does."""
    values = [_parsed(text) for text in texts]
    if structured in values:
        return True
    # Python servers wrap a value that is not an object, and give each item of a list its own text.
    is_wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    inner = structured["result"] if is_wrapped else structured
    return bool(texts) and (inner in texts or inner in values or inner in (texts, values))


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _unreadable(value: Any) -> str:
    return f"[The server sent this, which is not valid MCP:] {_json(value)[:UNREADABLE_CHARS]}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
