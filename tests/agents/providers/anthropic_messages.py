"""Anthropic Messages. Doc pages named in comments are on platform.claude.com."""

import base64
import hashlib
import json
import math

from perdure.standin import Raw

from .anthropic_rules import (
    ADAPTIVE_THINKING_ONLY,
    BINDS_THINKING,
    INVALID,
    check_blocks,
    check_calls,
    check_settings,
    check_strict,
    check_tools,
    error_body,
    of_type,
    output_limit,
    refuse,
)
from .shared import Call, Image, StandIn, Turn
from .wire import (
    misfit,
    new_id,
    objects,
    parts_of,
    pieces,
    sign,
    signed,
    text_of,
    valid,
)

AFTER_THINKING = "toolu_01T"  # Marks a call that came with thinking, so no memory is needed.
STOP_REASONS = {
    "length": "max_tokens",
    "refusal": "refusal",
    "filtered": "refusal",
    "abnormal": "schema_enforcement_failed",
}


class AnthropicMessages(StandIn):
    api, model = "anthropic", "claude-sonnet-5-5"
    url_variable, key_variable = "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"

    def load_sdk(self):
        from anthropic import types

        self.sdk = types

    def route(self, method, request):
        # The page "Versions" requires the header and lists its values.
        if not (version := request.headers.get("anthropic-version")):
            refuse("anthropic-version: header is required")
        if version not in ("2023-01-01", "2023-06-01", "2026-10-21"):
            refuse(f'anthropic-version: "{version}" is not a valid version')
        if method == "GET":
            request.model = request.path.removeprefix("/v1/models/")
            return request.path.startswith("/v1/models/")
        request.model = request.body.get("model", "")
        request.stream = bool(request.body.get("stream"))
        return request.path == "/v1/messages"

    def credential(self, request):
        bearer = request.headers.get("authorization", "").partition("Bearer ")[2]
        return request.headers.get("x-api-key") or bearer

    def read(self, request):
        body = request.body
        self._check_shape(request)
        check_settings(request)
        check_tools(body)
        messages = _merged(body["messages"])
        check_blocks(request, messages)
        check_calls(messages)
        request.instructions = "\n\n".join(part["text"] for part in parts_of(body.get("system")))
        request.tools = [tool.get("name") for tool in body.get("tools", ())]
        if wanted := body.get("output_config", {}).get("format"):
            request.schema = check_strict(wanted["schema"], "output_config.format.schema")
        # The SDK's docstrings: nothing is cached without a `cache_control`. The limit is from
        # quoted 400s.
        marks = sum(_is_breakpoint(part.get("cache_control")) for part in objects(body))
        if marks > 4:
            refuse(f"A maximum of 4 blocks with cache_control may be provided. Found {marks}.")
        request.caching = marks > 0
        for index, message in enumerate(messages):
            thinking = list(self._read_thinking(request, messages, index))
            request.turns += _turns(message, thinking)

    def _check_shape(self, request):
        from anthropic.types import beta

        # The page "Versions": 2026-10-21 has no sampling parameters. Nor do the newer models.
        body = dict(request.body)
        if request.headers["anthropic-version"] < "2026-10-21":
            for name in {"temperature", "top_p", "top_k"} & {*body}:
                if body.pop(name) != 1 and ADAPTIVE_THINKING_ONLY.match(request.model):
                    refuse(f"`{name}` is deprecated for this model.")
        # The SDK's request types. Beta fields need a beta header, though any will do here.
        types = beta if request.headers.get("anthropic-beta") else self.sdk
        if found := misfit(types.MessageCreateParams, body, optional=("stream",)):
            words = {"unknown": "Extra inputs are not permitted", "missing": "Field required"}
            refuse(f"{'.'.join(map(str, found[1]))}: {words.get(found[0], 'Input is not valid')}")

    def _read_thinking(self, request, messages, index):
        # The pages "Thinking blocks", "Thinking with tool use" and "Preserved thinking".
        blocks, settings = messages[index]["content"], request.body.get("thinking", {})
        for number, block in enumerate(blocks):
            if block["type"] not in ("thinking", "redacted_thinking"):
                continue
            invalid = f"messages.{index}.content.{number}: Invalid `signature` in `thinking` block"
            content = signed(self.api, block.get("signature", ""))
            if not content:
                refuse(invalid)
            thinking, shown, model, prefix = content
            if block["thinking"] != shown or not blocks[0]["type"].endswith("thinking"):
                refuse(f"messages.{index}.content.{number}: `thinking` blocks cannot be modified.")
            if model != request.model:
                continue  # Another model's block is at worst dropped, with no error.
            if BINDS_THINKING.match(model) and prefix != _digest(request.body, messages[:index]):
                binding = settings.get("block_binding") or {}
                if binding.get("prefix_mismatch_behavior") == "drop_block":
                    continue
                refuse(f"{invalid}. The block is bound to a different conversation.")
            yield thinking
        # Only manual thinking is known to refuse a tool loop that has lost its blocks.
        thought = any(block.get("id", "").startswith(AFTER_THINKING) for block in blocks)
        in_loop = thought and index == len(messages) - 2
        if in_loop and settings.get("type") == "enabled" and blocks[0]["type"] != "thinking":
            refuse(
                f"messages.{index}.content.0.type: Expected `thinking` or `redacted_thinking`, "
                f"but found `{blocks[0]['type']}`."
            )

    def whole(self, request, reply):
        return Raw(valid(self.sdk.Message, self._message(request, reply)))

    def _message(self, request, reply):
        body, used, content = request.body, reply.usage, []
        settings, older = body.get("thinking", {}), request.model.split("-")[2:3] == ["4"]
        mode = settings.get("type", "disabled" if older else "adaptive")
        thinks = reply.thinking and mode != "disabled"
        if thinks:
            default = "omitted" if ADAPTIVE_THINKING_ONLY.match(request.model) else "summarized"
            shown = "" if (settings.get("display") or default) == "omitted" else reply.thinking
            prefix = _digest(body, _merged(body["messages"]))
            signature = sign(self.api, reply.thinking, shown, request.model, prefix)
            content.append({"type": "thinking", "thinking": shown, "signature": signature})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        for call in reply.calls:
            name = call.id or new_id(AFTER_THINKING if thinks else "toolu_01")
            arguments = call.arguments if isinstance(call.arguments, dict) else {}
            content.append({"type": "tool_use", "id": name, "name": call.name, "input": arguments})
        reason = STOP_REASONS.get(reply.ending, "tool_use" if reply.calls else "end_turn")
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": None,
            "stop_details": {"type": "refusal"} if reason == "refusal" else None,
            "usage": {
                "input_tokens": used.input - used.cached - used.cache_write,
                "cache_read_input_tokens": used.cached,
                "cache_creation_input_tokens": used.cache_write,
                "output_tokens": used.output,
                "output_tokens_details": {"thinking_tokens": used.reasoning},
            },
        }

    def events(self, request, reply):
        def event(name, **fields):
            return valid(self.sdk.RawMessageStreamEvent, {"type": name, **fields})

        message = self._message(request, reply)
        ending = {key: value for key, value in message.items() if key.startswith("stop_")}
        so_far = {**message["usage"], "output_tokens": 1, "output_tokens_details": None}
        begun = {**message, **dict.fromkeys(ending), "content": [], "usage": so_far}
        yield event("message_start", message=begun)
        yield {"type": "ping"}  # The SDK skips it and has no type for it.
        calls = iter(reply.calls)
        for index, block in enumerate(message["content"]):
            if (kind := block["type"]) == "tool_use":
                empty, texts = {"input": {}}, ["", *pieces(next(calls).json)]
                deltas = [{"type": "input_json_delta", "partial_json": text} for text in texts]
            else:
                empty = {kind: ""}
                deltas = [{"type": f"{kind}_delta", kind: text} for text in pieces(block[kind])]
            if kind == "thinking":
                empty["signature"] = ""
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
            yield event("content_block_start", index=index, content_block={**block, **empty})
            for delta in deltas:
                yield event("content_block_delta", index=index, delta=delta)
            yield event("content_block_stop", index=index)
        yield event("message_delta", delta=ending, usage=message["usage"])
        yield event("message_stop")

    def error_event(self, position):
        return error_body("overloaded_error", "Overloaded")

    def error(self, fault, request):
        # The page "Claude API errors". pydantic-ai notes that an empty balance is a plain 400.
        status, kind, message = {
            "bad_key": (401, "authentication_error", "invalid x-api-key"),
            "no_quota": (400, INVALID, "Your credit balance is too low to access the API."),
            "unknown_model": (404, "not_found_error", f"model: {request.model}"),
            "rate_limit": (429, "rate_limit_error", "This request would exceed your rate limit."),
            "overloaded": (529, "overloaded_error", "Overloaded"),
            "server_error": (500, "api_error", "Internal server error"),
            "too_long": (400, INVALID, "prompt is too long: 1000001 tokens > 1000000 maximum"),
        }[fault.kind]
        wait = {"retry-after": str(math.ceil(fault.retry_after_seconds))}
        return Raw(error_body(kind, message), status, wait if status == 429 else {})

    def describe(self, model):
        about = {
            "type": "model",
            "id": model,
            "display_name": model,
            "created_at": "2026-01-01T00:00:00Z",
            "lifecycle": "deprecated" if self.shutdown else "active",
            "deprecated_at": self.shutdown and "2026-06-01T00:00:00Z",
            "retires_at": self.shutdown and f"{self.shutdown}T00:00:00Z",
            "max_input_tokens": 1_000_000,
            "max_tokens": output_limit(model),
        }
        return valid(self.sdk.ModelInfo, about)


def _is_breakpoint(value):
    return isinstance(value, dict) and value.get("type") == "ephemeral"


def _merged(messages):
    """Joins neighbours of one role, as the SDK's docstring says that the API does."""
    merged = []
    for message in messages:
        if not merged or merged[-1]["role"] != message["role"]:
            merged.append({"role": message["role"], "content": []})
        merged[-1]["content"] += parts_of(message["content"])
    return merged


def _digest(body, messages):
    """Sums up what a thinking block is bound to. Cache marks and other thinking do not count."""
    said = [[b for b in message["content"] if b["type"] != "thinking"] for message in messages]
    tools = sorted(body.get("tools", ()), key=lambda tool: tool.get("name", ""))
    prefix = json.loads(json.dumps([parts_of(body.get("system")), tools, said]))
    for part in objects(prefix):
        part.pop("cache_control", None)
        if part.get("type") == "tool_result":
            part["content"] = parts_of(part.get("content"))
    return hashlib.sha256(json.dumps(prefix, sort_keys=True).encode()).hexdigest()[:16]


def _turns(message, thinking):
    blocks = message["content"]
    for block in filter(of_type("tool_result"), blocks):
        parts = parts_of(block.get("content"))
        about = {"call_id": block["tool_use_id"], "is_error": block.get("is_error", False)}
        yield Turn("tool", text_of(parts), images=list(_images(parts, "tool")), **about)
    if not all(map(of_type("tool_result"), blocks)):
        calls = [Call(b["name"], b["input"], b["id"]) for b in filter(of_type("tool_use"), blocks)]
        yield Turn(message["role"], text_of(blocks), calls, list(_images(blocks, "user")), thinking)


def _images(blocks, source):
    for image in (block["source"] for block in filter(of_type("image"), blocks)):
        data = base64.b64decode(image["data"]) if "data" in image else None
        yield Image(data, image.get("media_type"), source, image.get("url"))
