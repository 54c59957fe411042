"""The adapter for the Responses API. The server stores nothing: each request carries it all."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from perdure_activities.models.adapter import (
    Completion,
    Ending,
    Progress,
    Prompt,
    ServerError,
    Unfinished,
)
from perdure_activities.models.openai_client import OpenAIAdapter, set_tool_choice
from perdure_activities.models.origins import Part, laid_out
from perdure_activities.models.responses_settings import translated
from perdure_activities.models.tokens import counted
from perdure_activities.models.turns import named_in_text
from perdure_protocol.records import Json
from perdure_strategies.agents.messages import Message, ToolCall

_ENCRYPTED = "reasoning.encrypted_content"
_ENDINGS: dict[str, Ending] = {
    "completed": "finished",
    "max_output_tokens": "cut off",
    "content_filter": "refused",
}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_IDLE_EVENTS = ("keepalive", "ping", "response.queued", "response.in_progress")


class ResponsesAdapter(OpenAIAdapter):
    path = "/responses"

    def body(self, prompt: Prompt) -> dict[str, Any]:
        fields = {"store": False, **translated(prompt.settings)}
        fields["input"] = [
            item for message in named_in_text(prompt.messages) for item in _items(message)
        ]
        if prompt.ask_for_reasoning:
            fields["include"] = sorted({*fields.get("include", ()), _ENCRYPTED})
        if prompt.tools:
            # Left to itself, this API makes a tool strict, and so its optional arguments required.
            common = {"type": "function", "strict": False}
            fields["tools"] = [
                {**common, "name": t.name, "description": t.description, "parameters": t.json}
                for t in prompt.tools
            ]
        set_tool_choice(fields, prompt)
        if schema := prompt.schema:
            format = {"name": schema.name, "schema": schema.json, "strict": prompt.strict}
            fields["text"] = {"format": {"type": "json_schema", **format}, **fields.get("text", {})}
        return fields

    async def join(self, events: AsyncIterator[Json], progress: Progress) -> Json:
        items: list[Json] = []
        response = None
        async for event in events:
            kind = event.get("type")
            if kind == "error":
                raise ServerError(200, event)
            if kind in _LAST_EVENTS and not (response and kind == "response.completed"):
                response = event["response"]
            elif kind == "response.output_item.done":
                items.append(event["item"])
            if kind not in _IDLE_EVENTS:
                progress.advance(event["delta"] if kind == "response.output_text.delta" else "")
        if response is None:
            raise Unfinished
        # Some servers leave the items out of the last event, having sent each already.
        return {**response, "output": max(response.get("output") or [], items, key=len)}

    def read(self, response: Json, progress: Progress) -> Completion:
        progress.usage = counted(response.get("usage"), "input_tokens", "output_tokens")
        if error := response.get("error"):
            raise ServerError(200, error)
        reason = (response.get("incomplete_details") or {}).get("reason")
        progress.finish_reason = reason or response.get("status") or "completed"
        return _completion(
            response["output"], _ENDINGS.get(progress.finish_reason or "", "abnormal")
        )


def _completion(items: list[Json], ending: Ending) -> Completion:
    whole = [item for item in items if not _is_only_an_id(item)]
    while whole and whole[-1]["type"] == "reasoning":
        whole.pop()  # The server refuses reasoning that leads to nothing.
    # An item's id ties it to the reasoning before it, and is refused without that.
    reasoned = len(whole) == len(items) and any(item["type"] == "reasoning" for item in whole)
    kept = ("id", "phase") if reasoned else ("phase",)
    phases = {item.get("phase") for item in whole if item["type"] == "message"}
    only_comments = phases == {"commentary"}
    # Commentary is never an answer. It is the reply's text only as the preamble to calls.
    is_preamble = only_comments and any(item["type"] == "function_call" for item in whole)

    text, refusal, calls = "", "", []
    parts: list[Part] = []
    for item in whole:
        own = {key: item[key] for key in kept if item.get(key)}
        if item["type"] == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            calls.append({"id": item.get("call_id"), "function": function})
            parts.append({"call": True, **own})
        elif item["type"] == "message":
            said = "".join(c["text"] for c in item["content"] if c["type"] == "output_text")
            refusal += "".join(c["refusal"] for c in item["content"] if c["type"] == "refusal")
            if item.get("phase") == "commentary" and not is_preamble:
                parts.append({"item": _said(said, own)})
            else:
                text += said
                parts.append({"text": len(said), **own})
        else:
            given = {key: value for key, value in item.items() if value is not None}
            parts.append({"item": {key: given[key] for key in given if key != "status"}})
    reason = None
    if refusal:
        ending, reason = "refused", refusal
    elif ending == "finished" and any(map(_is_unfinished, whole)):
        ending, reason = "abnormal", "an item of it is unfinished"
    elif ending == "finished" and only_comments and not calls:
        ending, reason = "abnormal", "it has commentary, but no answer and no call"
    needed = any(part.keys() - {"text", "call"} for part in parts)
    message = {"content": text or None, "tool_calls": calls}
    return Completion(message, ending, reason, parts if needed else [])


def _is_unfinished(item: Json) -> bool:
    is_used = item["type"] in ("function_call", "message")
    return is_used and item.get("status") in ("incomplete", "in_progress")


def _is_only_an_id(item: Json) -> bool:
    """Whether this is reasoning that the server would have to look up, though it has kept none."""
    return item["type"] == "reasoning" and not (
        item.get("encrypted_content") or item.get("content")
    )


def _items(message: Message) -> Iterator[dict[str, Any]]:
    if message.role == "tool":
        output = _content(message)
        yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": output}
    elif message.role != "assistant":
        yield {"role": message.role, "content": _content(message)}
    else:
        for part, piece in laid_out(message):
            own: Part = {key: part[key] for key in ("id", "phase") if key in part}
            if isinstance(piece, ToolCall):
                arguments = "{}" if piece.arguments is None else piece.function.arguments
                call = {"call_id": piece.id, "name": piece.name, "arguments": arguments}
                yield {"type": "function_call", **call, **own}
            else:
                yield part["item"] if piece is None else _said(piece, own)


def _said(text: str, own: dict[str, Any]) -> dict[str, Any]:
    item = {"type": "message", "role": "assistant", **own}
    if "id" not in own:
        return {**item, "content": text}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {**item, "status": "completed", "content": content}


def _content(message: Message) -> str | list[dict[str, Any]]:
    if not isinstance(message.content, list):
        return message.text
    return [_part(part) for part in message.content]


def _part(part: dict[str, Any]) -> dict[str, Any]:
    kind = part.get("type")
    more = {key: part[key] for key in part.keys() & {"prompt_cache_breakpoint"}}
    if kind == "text":
        return {"type": "input_text", "text": part.get("text", ""), **more}
    if kind == "image_url":
        image = part[kind] if isinstance(part.get(kind), dict) else {"url": part.get(kind)}
        detail = image.get("detail") or "auto"
        return {"type": "input_image", "image_url": image.get("url"), "detail": detail, **more}
    if kind == "file" and isinstance(part.get(kind), dict):
        return {"type": "input_file", **part[kind], **more}
    return part
