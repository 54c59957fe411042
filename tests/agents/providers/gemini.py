"""Gemini's generateContent and streamGenerateContent, on the Developer API."""

import base64
import json
import re
from dataclasses import replace

from pydantic import ValidationError
from pydantic.alias_generators import to_snake

from perdure.standin import Raw

from .gemini_rules import (
    calls_in,
    check_function,
    check_order,
    error_of,
    merged,
    output_schema,
    refuse,
    responses_in,
)
from .shared import Call, Image, StandIn, Turn
from .wire import new_id, parse, pieces, sign, signed, valid

NEEDS_SIGNATURES = re.compile(r"gemini-[3-9]")
# The documented dummy signature. Clients send it both as it is and encoded in base64.
DUMMY = b"skip_thought_signature_validator"
DUMMIES = (DUMMY, base64.urlsafe_b64decode(DUMMY))
RPC = "type.googleapis.com/google.rpc."
FINISH_REASONS = {
    "normal": "STOP",
    "length": "MAX_TOKENS",
    "refusal": "SAFETY",
    "filtered": "PROHIBITED_CONTENT",
    "abnormal": "MALFORMED_FUNCTION_CALL",
}


class Gemini(StandIn):
    api, model = "gemini", "gemini-3.8-flash"
    url_variable, key_variable = "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"

    def load_sdk(self):
        from google.genai import types

        self.sdk = types
        # The fields that the SDK's converter for the Developer API writes, each with its type.
        self._fields = {
            "contents": list[types.Content],
            "system_instruction": types.Content,
            "tools": list[types.Tool],
            "tool_config": types.ToolConfig,
            "generation_config": types.GenerationConfig,
            "safety_settings": list[types.SafetySetting],
            "cache_control": types.RequestCacheControl,
            "labels": dict,
            "store": bool,
            **dict.fromkeys(("model", "cached_content", "service_tier", "continuation_token"), str),
        }

    def route(self, method, request):
        found = re.fullmatch(r"/v1(?:beta|alpha)?/models/([^:/]+)(?::(\w+))?", request.path)
        if not found:
            return False
        request.model, action = found.groups()
        request.stream = action == "streamGenerateContent" and request.query.get("alt") == "sse"
        if method == "GET":
            return action is None
        return action in ("generateContent", "streamGenerateContent")

    def credential(self, request):
        return request.headers.get("x-goog-api-key") or request.query.get("key")

    def _parse(self, body):
        """The body as the SDK's models. Like the API, they take camelCase and snake_case."""
        parsed = {}
        for name, value in body.items():
            if (kind := self._fields.get(to_snake(name))) is None:
                refuse(f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
            try:
                parsed[to_snake(name)] = parse(kind, value)
            except ValidationError as error:
                first = error.errors()[0]
                at = ".".join(map(str, (name, *first["loc"])))
                words = "Unknown name" if first["type"] == "extra_forbidden" else "Invalid value"
                refuse(f"Invalid JSON payload received. {words} at '{at}'.")
        return parsed

    def read(self, request):
        body = self._parse(request.body)
        if not (contents := body.get("contents")):
            refuse("* GenerateContentRequest.contents: contents is not specified")
        if system := body.get("system_instruction"):
            request.instructions = "\n\n".join(part.text or "" for part in system.parts or ())
        for tool in body.get("tools", ()):
            request.tools += map(check_function, tool.function_declarations or ())
        if config := body.get("generation_config"):
            request.schema = output_schema(config)
        contents = merged(contents)
        check_order(request.model, contents)
        self._check_signatures(request.model, contents)
        for content in contents:
            request.turns += self._turns(content)

    def _check_signatures(self, model, contents):
        # ai.google.dev's page "Thought Signatures": in the current turn, the first call of each
        # step needs one. pydantic-ai saw live that a foreign one is refused and the dummy taken.
        for part in (part for content in contents for part in content.parts):
            token = part.thought_signature
            if token and token not in DUMMIES and not signed(self.api, token):
                refuse("Corrupted thought signature.")
        for content in reversed(contents if NEEDS_SIGNATURES.match(model) else ()):
            if content.role != "model" and not responses_in(content):
                break
            first = next((part for part in content.parts if part.function_call), None)
            if first and not first.thought_signature:
                refuse(
                    "Function call is missing a thought_signature in functionCall parts. "
                    f"Function call `default_api:{first.function_call.name}`."
                )

    def _turns(self, content):
        for response in responses_in(content):
            value = response.response or {}
            about = {"call_id": response.id, "is_error": "error" in value}
            if len(value) == 1 and {*value} <= {"output", "result", "error", "return_value"}:
                [value] = value.values()
            text = value if isinstance(value, str) else json.dumps(value)
            yield Turn("tool", text, images=_images(response.parts or (), "tool"), **about)
        if parts := [part for part in content.parts if not part.function_response]:
            tokens = [signed(self.api, part.thought_signature or b"") for part in parts]
            yield Turn(
                "assistant" if content.role == "model" else "user",
                "".join(part.text or "" for part in parts if not part.thought),
                [Call(call.name, call.args or {}, call.id) for call in calls_in(content)],
                _images(parts, "user"),
                [token[0] for token in tokens if token],
            )

    def whole(self, request, reply):
        if request.path.endswith("streamGenerateContent"):  # Without alt=sse, it is a JSON array.
            return Raw(json.dumps(list(self.events(request, reply))))
        parts = self._parts(request, reply, lambda text: [text] if text else [])
        return Raw(self._response(request, reply, parts, last=True))

    def events(self, request, reply):
        parts = self._parts(request, reply, pieces)
        for part in parts[:-1]:
            yield self._response(request, reply, [part], last=False)
        yield self._response(request, reply, parts[-1:], last=True)

    def _parts(self, request, reply, cut):
        config = self._parse(request.body).get("generation_config")
        shown = config and config.thinking_config and config.thinking_config.include_thoughts
        thoughts = [{"text": text, "thought": True} for text in cut(reply.thinking) if shown]
        texts = [{"text": text} for text in cut(reply.text)]
        calls = [
            {"functionCall": {"id": call.id or new_id(""), "name": call.name, "args": arguments}}
            for call in reply.calls
            for arguments in [call.arguments if isinstance(call.arguments, dict) else {}]
        ]
        # The signature is on the first call, or else on the last part, which a stream leaves empty.
        if texts and not calls and request.stream:
            texts.append({"text": ""})
        for part in calls[:1] or texts[-1:]:
            part["thoughtSignature"] = sign(self.api, reply.thinking)
        return thoughts + texts + calls

    def _response(self, request, reply, parts, last):
        used = reply.usage if last else replace(reply.usage, output=0, reasoning=0)
        counts = {
            "promptTokenCount": used.input,
            "cachedContentTokenCount": used.cached,
            "candidatesTokenCount": used.output - used.reasoning,
            "thoughtsTokenCount": used.reasoning,
            "totalTokenCount": used.input + used.output,
        }
        candidate = {
            "index": 0,
            "content": {"role": "model", **({"parts": parts} if parts else {})},
        }
        if last:
            candidate["finishReason"] = self.sdk.FinishReason[FINISH_REASONS[reply.ending]].value
        body = {
            "candidates": [candidate],
            "usageMetadata": {name: count for name, count in counts.items() if count},
            "modelVersion": request.model,
            "responseId": "stand-in",
        }
        if reply.ending == "filtered" and not parts:  # The prompt itself was blocked.
            del body["candidates"]
            body["promptFeedback"] = {"blockReason": "PROHIBITED_CONTENT"}
        if self.shutdown:
            retires = f"{self.shutdown}T00:00:00Z"
            body["modelStatus"] = {"modelStage": "LEGACY", "retirementTime": retires}
        return valid(self.sdk.GenerateContentResponse, body)

    def error_event(self, position):
        return error_of(503, "UNAVAILABLE", "The model is overloaded.").body

    def error(self, fault, request):
        # As pydantic-ai's error mapping describes them. The SDK has no type for an error's body.
        # Only the quota's id tells a spent day from a busy minute.
        if fault.kind in ("no_quota", "rate_limit"):
            period = "Day" if fault.kind == "no_quota" else "Minute"
            quota = {"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel-FreeTier"}
            return error_of(
                429,
                "RESOURCE_EXHAUSTED",
                "You exceeded your current quota, please check your plan and billing details.",
                {"@type": f"{RPC}QuotaFailure", "violations": [quota]},
                {"@type": f"{RPC}RetryInfo", "retryDelay": f"{fault.retry_after_seconds:g}s"},
            )
        bad_key = {"@type": f"{RPC}ErrorInfo", "reason": "API_KEY_INVALID"}
        absent = f"models/{request.model} is not found for API version v1beta."
        too_long = "The input token count (1048577) exceeds the maximum number of tokens allowed."
        error = {
            "bad_key": (400, "INVALID_ARGUMENT", "API key not valid.", bad_key),
            "unknown_model": (404, "NOT_FOUND", absent),
            "overloaded": (503, "UNAVAILABLE", "The model is overloaded. Please try again later."),
            "server_error": (500, "INTERNAL", "An internal error has occurred."),
            "too_long": (400, "INVALID_ARGUMENT", too_long),
        }[fault.kind]
        return error_of(*error)

    def describe(self, model):
        limits = {"inputTokenLimit": 1_048_576, "outputTokenLimit": 65_536}
        about = valid(self.sdk.Model, {"name": f"models/{model}", "thinking": True, **limits})
        return {**about, "supportedGenerationMethods": ["generateContent"]}  # The SDK renames it.


def _images(parts, source):
    blobs = [part.inline_data for part in parts if part.inline_data]
    files = [part.file_data for part in parts if part.file_data]
    inline = [Image(blob.data, blob.mime_type, source) for blob in blobs]
    return inline + [Image(None, file.mime_type, source, file.file_uri) for file in files]
