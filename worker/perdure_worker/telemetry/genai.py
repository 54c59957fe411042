"""Records model requests and tool calls, following OpenTelemetry's GenAI conventions 1.41."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.trace import Span, SpanKind

from perdure_activities.observer import ModelCall, RemoteCall, current_try
from perdure_protocol.records import Json
from perdure_strategies.agents.calls import Call
from perdure_strategies.agents.messages import Message
from perdure_worker.telemetry.instruments import Instruments
from perdure_worker.telemetry.spans import Spans, present

CONTENT_CHARS = 4000
CONTENT_MESSAGES = 50
_NAME_CHARS = 200
# These name the protocol. `server.address` tells whose server it is.
_PROVIDERS = {
    "chat": "openai",
    "responses": "openai",
    "anthropic": "anthropic",
    "google": "gcp.gemini",
}
_TOKEN_DETAILS = {
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}
_SETTINGS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "seed": "seed",
    "max_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
}


@contextmanager
def chat(spans: Spans, instruments: Instruments, call: ModelCall) -> Iterator[None]:
    labels = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS[call.api],
        "gen_ai.request.model": call.model.name,
        **_server(call.url),
    }
    span = spans.tracer.start_span(
        f"chat {call.model.name}", kind=SpanKind.CLIENT, attributes=labels | _request(call)
    )
    began, failure = time.monotonic(), {}
    with spans.inside(span):
        try:
            yield
        except BaseException as error:
            failure = {"error.type": type(error).__name__}
            raise
        finally:
            response = _response(call)
            span.set_attributes(response)
            labels |= present({"gen_ai.response.model": response.get("gen_ai.response.model")})
            instruments.model_duration.record(time.monotonic() - began, labels | failure)
            if call.usage and call.usage.tokens:  # Zero means that the server sent no count.
                counts = {"input": call.usage.input_tokens, "output": call.usage.output_tokens}
                for kind, count in counts.items():
                    span.set_attribute(f"gen_ai.usage.{kind}_tokens", count)
                    instruments.model_tokens.record(count, labels | {"gen_ai.token.type": kind})
                for field, attribute in _TOKEN_DETAILS.items():
                    if count := getattr(call.usage, field):
                        span.set_attribute(attribute, count)
            if spans.content and span.is_recording():
                _add_messages(span, call)


def _server(url: str) -> dict[str, Any]:
    with suppress(ValueError):  # The request itself will say what is wrong with the URL.
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        return present({"server.address": parts.hostname, "server.port": port})
    return {}


def _request(call: ModelCall) -> dict[str, Any]:
    settings, current = call.model.settings, current_try.get()
    attributes = {
        "gen_ai.conversation.id": current and current.run_id,
        "gen_ai.output.type": "json" if call.request.output else None,
        "gen_ai.request.stream": call.stream or None,
    }
    return present(attributes) | {
        f"gen_ai.request.{name}": settings[setting]
        for setting, name in _SETTINGS.items()
        if isinstance(settings.get(setting), int | float)
    }


def _response(call: ModelCall) -> dict[str, Any]:
    """Reads a response's attributes defensively, since a server may send anything."""
    given = {"id": call.response_id, "model": call.response_model}
    found: dict[str, Any] = {
        f"gen_ai.response.{name}": value[:_NAME_CHARS]
        for name, value in given.items()
        if isinstance(value, str)
    }
    if isinstance(call.finish_reason, str):
        found["gen_ai.response.finish_reasons"] = [call.finish_reason[:_NAME_CHARS]]
    return found


def _add_messages(span: Span, call: ModelCall) -> None:
    sent = [_message(message) for message in call.request.messages[-CONTENT_MESSAGES:]]
    span.set_attribute("gen_ai.input.messages", json.dumps(sent))
    if call.reply:
        called = call.reply.message.tool_calls
        reason = "length" if call.reply.cut_off else "tool_call" if called else "stop"
        answer = _message(call.reply.message) | {"finish_reason": reason}
        span.set_attribute("gen_ai.output.messages", json.dumps([answer]))


def _message(message: Message) -> dict[str, Any]:
    text = message.text[:CONTENT_CHARS]
    parts: list[dict[str, Any]] = []
    if message.role == "tool":
        parts.append({"type": "tool_call_response", "id": message.tool_call_id, "response": text})
    elif text:
        parts.append({"type": "text", "content": text})
    for call in message.tool_calls:
        arguments = _bounded(call.arguments)
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}
        )
    return {"role": message.role, "parts": parts}


def _bounded(value: Json) -> Json:
    """The value, or the beginning of its text if it is long. Either way it is still JSON."""
    text = value if isinstance(value, str) else json.dumps(value)
    return value if len(text) <= CONTENT_CHARS else text[:CONTENT_CHARS]


@contextmanager
def local_tool(spans: Spans, call: Call) -> Iterator[None]:
    with _tool(spans, call.tool, "function", call.arguments) as span:
        yield
        if call.error is not None:
            spans.fail(span, "ToolError", call.error)
        else:
            _add_content(spans, span, "gen_ai.tool.call.result", call.result)


@contextmanager
def remote_tool(spans: Spans, call: RemoteCall) -> Iterator[None]:
    with _tool(spans, call.tool, "extension", call.arguments) as span:
        yield
        parts = call.result if isinstance(call.result, list) else None
        shown = call.result if parts is None else [str(part) for part in parts]  # Names an image.
        _add_content(spans, span, "gen_ai.tool.call.result", shown)


@contextmanager
def _tool(spans: Spans, name: str, kind: str, arguments: Json) -> Iterator[Span]:
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": kind,
    }
    span = spans.tracer.start_span(f"execute_tool {name}", attributes=attributes)
    _add_content(spans, span, "gen_ai.tool.call.arguments", arguments)
    with spans.inside(span):
        yield span


def _add_content(spans: Spans, span: Span, name: str, value: Json) -> None:
    if spans.content and span.is_recording():
        span.set_attribute(name, json.dumps(_bounded(value)))
