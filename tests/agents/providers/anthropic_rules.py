"""What Anthropic Messages refuses. Doc pages named in comments are on platform.claude.com."""

import re

from perdure.standin import Raw

from .shared import Refused
from .wire import (
    has_type,
    is_recursive,
    new_id,
    subschemas,
    text_of,
    valid,
)

# Which models do what, from pydantic-ai's Anthropic profile and the page "Claude API errors".
MANUAL_THINKING_ONLY = re.compile(r"claude-\w+-4-[015]")
ADAPTIVE_THINKING_ONLY = re.compile(r"claude-\w+-(4-[78]|5)")
CANNOT_DISABLE_THINKING = re.compile(r"claude-(fable|mythos|(opus|sonnet)-5-5)")
NO_FORCED_TOOL = re.compile(r"claude-((fable|mythos)-5-[12]|(opus|sonnet)-5-5)")
BINDS_THINKING = re.compile(r"claude-(fable-5-[12]|mythos-5-2|\w+-5-5)")
NO_PREFILL = re.compile(r"claude-\w+-(4-[678]|5)")

INVALID = "invalid_request_error"


def error_body(kind, message):
    from anthropic.types import ErrorResponse

    error = {"type": kind, "message": message}
    return valid(ErrorResponse, {"type": "error", "error": error, "request_id": new_id("req_")})


def refuse(message):
    raise Refused(Raw(error_body(INVALID, message), 400))


def output_limit(model):
    return 64_000 if MANUAL_THINKING_ONLY.match(model) else 128_000


def check_settings(request):
    # The page "Claude API errors", the SDK on `budget_tokens`, and pydantic-ai's profile.
    body, model = request.body, request.model
    mode = body.get("thinking", {}).get("type")
    refusing = {
        "enabled": ADAPTIVE_THINKING_ONLY,
        "adaptive": MANUAL_THINKING_ONLY,
        "disabled": CANNOT_DISABLE_THINKING,
    }
    if mode in refusing and refusing[mode].match(model):
        refuse(f'"thinking.type.{mode}" is not supported for this model.')
    if mode == "enabled" and not 1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"]:
        refuse("`thinking.budget_tokens` must be at least 1024 and less than `max_tokens`.")
    if body["max_tokens"] > output_limit(model):
        refuse(f"max_tokens: {body['max_tokens']} > {output_limit(model)}, the most for {model}")
    if body.get("tool_choice", {}).get("type") in ("any", "tool"):
        if mode == "enabled":
            refuse("Thinking may not be enabled when tool_choice forces tool use.")
        if NO_FORCED_TOOL.match(model):
            refuse('tool_choice: type "tool" and "any" are not supported for this model.')


def check_tools(body):
    # From 400s quoted in public code, and the SDK's type for `input_schema`.
    for index, tool in enumerate(body.get("tools", ())):
        if (schema := tool.get("input_schema")) is None:
            continue
        at = f"tools.{index}.custom"
        if not re.fullmatch(pattern := "^[a-zA-Z0-9_-]{1,128}$", tool["name"]):
            refuse(f"{at}.name: String should match pattern '{pattern}'")
        if schema.get("type") != "object":
            refuse(f"{at}.input_schema.type: Input should be 'object'")
        if {"oneOf", "allOf", "anyOf"} & {*schema}:
            refuse(f"{at}: input_schema does not support oneOf, allOf, or anyOf at the top level")
        if tool.get("strict"):
            check_strict(schema, at)


def check_strict(schema, at):
    # The limits on the page "Structured outputs", as pydantic-ai and bug reports quote them.
    # The SDK's `transform_schema` rewrites the same keywords.
    if is_recursive(schema):
        refuse(f"{at}: Recursive schemas are not supported")
    for part in subschemas(schema):
        if has_type(part, "object") and part.get("additionalProperties") is not False:
            refuse(f"{at}: For 'object' type, 'additionalProperties' must be set to false")
        for key in {"minimum", "maximum", "multipleOf", "maxItems", "oneOf"} & {*part}:
            refuse(f"{at}: property '{key}' is not supported")
        if part.get("minItems", 0) > 1:
            refuse(f"{at}: For 'array' type, 'minItems' values other than 0 or 1 are not supported")
    return schema


def check_blocks(request, messages):
    # From quoted 400s. The page "Claude API errors" says which models refuse a prefill.
    if not messages:
        refuse("messages: at least one message is required")
    if messages[-1]["role"] == "assistant" and NO_PREFILL.match(request.model):
        refuse("This model does not support assistant message prefill.")
    for index, message in enumerate(messages):
        if not message["content"] and (index < len(messages) - 1 or message["role"] == "user"):
            refuse(f"messages.{index}: all messages must have non-empty content")
        for block in message["content"]:
            inner = block["content"] if isinstance(block.get("content"), list) else []
            if any(one["type"] == "text" and not one["text"] for one in (block, *inner)):
                refuse("messages: text content blocks must be non-empty")
        if (
            any(map(of_type("text"), message["content"]))
            and not text_of(message["content"]).strip()
        ):
            refuse("messages: text content blocks must contain non-whitespace text")


def check_calls(messages):
    # From quoted 400s: the message after the calls opens with one result for each.
    waiting = []
    for index, message in enumerate([*messages, {"content": []}]):
        for number, block in enumerate(message["content"]):
            if block["type"] == "tool_result":
                if (name := block["tool_use_id"]) not in waiting:
                    at = f"messages.{index}.content.{number}"
                    refuse(f"{at}: unexpected `tool_use_id` found in `tool_result` blocks: {name}.")
                waiting.remove(name)
            elif waiting:
                break
        if waiting:
            refuse(
                f"messages.{index - 1}: `tool_use` ids were found without `tool_result` blocks "
                f"immediately after: {', '.join(waiting)}."
            )
        for block in filter(of_type("tool_use"), message["content"]):
            # Quoted 400s give a pattern, and later ones only a length. Both hold here.
            if not re.fullmatch(pattern := "^[a-zA-Z0-9_-]{1,200}$", block["name"]):
                refuse(f"messages.{index}: tool_use.name: String should match pattern '{pattern}'")
        waiting = [block["id"] for block in filter(of_type("tool_use"), message["content"])]
        if not all(re.fullmatch("[a-zA-Z0-9_-]+", name) for name in waiting):
            refuse(f"messages.{index}: tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'")


def of_type(kind):
    return lambda block: block["type"] == kind
