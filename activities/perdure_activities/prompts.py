"""Takes a request to a model apart, and records a digest of each part."""

import asyncio

from pydantic_core import to_jsonable_python

from perdure_protocol.errors import Unavailable
from perdure_protocol.prompts import Parts, RecordedPrompt, digests_of
from perdure_protocol.records import Json
from perdure_store.blob_store import BlobStore
from perdure_store.stored_values import StoreTrouble
from perdure_strategies.agents.messages import Message
from perdure_strategies.agents.models import ModelRequest, Schema


def parts_of(request: ModelRequest) -> Parts:
    """It leaves out where the model is, and its headers, which may be secrets."""
    model, messages = request.model, request.messages
    instructed = bool(messages) and messages[0].role == "system"
    settings = to_jsonable_python(dict(model.settings), fallback=lambda each: type(each).__name__)
    parts: Parts = {
        "model": {"name": model.name} | ({"settings": settings} if settings else {}),
        "instructions": messages[0].text if instructed else None,
        "messages": [*map(_message, messages[instructed:])],
        "tools": [_schema(tool) for tool in request.tools if not tool.remote],
        "mcp_tools": [_schema(tool) for tool in request.tools if tool.remote],
        "output": request.output and request.output.json,
    }
    return {name: part for name, part in parts.items() if part}


async def record(request: ModelRequest, run_id: str, blobs: BlobStore | None) -> RecordedPrompt:
    """With `blobs`, it stores the parts too. The store keeps what they have in common once."""
    parts = parts_of(request)
    prompt = RecordedPrompt(digests=digests_of(parts))
    if blobs is not None:
        try:
            addresses = await asyncio.gather(*(blobs.pack(run_id, e) for e in parts.values()))
        except Unavailable as error:
            raise StoreTrouble(str(error)) from error
        prompt.addresses = dict(zip(parts, addresses, strict=True))
    return prompt


def _message(message: Message) -> Json:
    """Without a provider's own fields, such as the signature of a thought."""
    calls = [
        {"id": call.id, "name": call.name, "arguments": call.function.arguments}
        for call in message.tool_calls
    ]
    fields = {
        "content": to_jsonable_python(message.content),
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role} | {name: value for name, value in fields.items() if value}


def _schema(tool: Schema) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.json}
