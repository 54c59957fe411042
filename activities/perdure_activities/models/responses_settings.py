"""Translates Chat Completions settings for the Responses API, so that either kind may be given."""

from collections.abc import Mapping
from typing import Any

from perdure_protocol.records import Json
from perdure_strategies.agents.models import Model

# Responses has no such setting. Each is listed with the value at which it does nothing.
_CHAT_ONLY: dict[str, Json] = {
    "audio": None,
    "frequency_penalty": 0,
    "function_call": None,
    "functions": [],
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "prediction": None,
    "presence_penalty": 0,
    "seed": None,
    "stop": [],
    "web_search_options": None,
}
_CHAT_ONLY_MODELS = ("-audio", "-search-")
_LIMITS = ("max_tokens", "max_completion_tokens")
_LOWEST_LIMIT = 16
_NESTED = {
    "reasoning_effort": ("reasoning", "effort"),
    "verbosity": ("text", "verbosity"),
    "response_format": ("text", "format"),
}


def needs_chat(model: Model) -> bool:
    """Whether the model, or one of its settings, has no equivalent in the Responses API."""
    return any(word in model.name for word in _CHAT_ONLY_MODELS) or any(
        (name in _CHAT_ONLY and not does_nothing(name, value))
        or (name in _LIMITS and isinstance(value, int) and value < _LOWEST_LIMIT)
        for name, value in model.settings.items()
    )


def translated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that are not Chat Completions' own pass unchanged, for the server to judge."""
    fields = {name: value for name, value in settings.items() if not does_nothing(name, value)}
    for name in _LIMITS:
        if name in fields:
            fields["max_output_tokens"] = fields.pop(name)
    for name, (outer, inner) in _NESTED.items():
        if name in fields:
            fields[outer] = {**fields.get(outer, {}), inner: _flat(fields.pop(name))}
    if "tool_choice" in fields:
        fields["tool_choice"] = _flat(fields["tool_choice"])
    fields.pop("stream_options", None)  # A stream of this API always ends with its usage.
    return fields


def does_nothing(name: str, value: Json) -> bool:
    return value is None or value == _CHAT_ONLY.get(name)


def _flat(value: Json) -> Json:
    """Chat Completions nests an object's fields under its type's name, and Responses does not."""
    if isinstance(value, list):
        return [_flat(item) for item in value]
    if not (isinstance(value, dict) and isinstance(inner := value.get(value.get("type")), dict)):
        return value
    tools = {"tools": _flat(inner["tools"])} if "tools" in inner else {}
    return {"type": value["type"], **inner, **tools}
