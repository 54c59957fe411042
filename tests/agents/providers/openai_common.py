"""The rules, errors and model lookup that both of OpenAI's APIs have."""

import base64
import json
import math
import re

from perdure.standin import Raw

from .shared import Call, Image, Refused, StandIn
from .wire import has_type, misfit, objects, subschemas, valid

# Which models do what, from the notes on live checks in pydantic-ai's OpenAI profile and provider.
ALWAYS_REASONS = re.compile(r"gpt-6[.\d]*-astra|gpt-6\.[12]-sol|gpt-5(-mini|-nano|$)|o[134]")
REASONS_BY_DEFAULT = re.compile(r"gpt-6|gpt-5\.[56]|gpt-5(-mini|-nano|$)|o[134]")
INVALID = "invalid_request_error"


def error_body(message, kind=INVALID, code=None, param=None):
    from openai.types import ErrorObject

    error = {"message": message, "type": kind, "param": param, "code": code}
    return {"error": valid(ErrorObject, error)}


def refuse(message, param=None, code=None, status=400):
    raise Refused(Raw(error_body(message, INVALID, code, param), status))


def check_shape(kind, body, optional=()):
    # The SDK's request types are generated from OpenAI's OpenAPI description. They also keep
    # images out of Chat's tool messages, and each API's parameters out of the other.
    if found := misfit(kind, body, optional=("stream", *optional), nulls=True):
        param = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in found[1])[1:]
        words, code = {
            "unknown": ("Unknown parameter:", "unknown_parameter"),
            "missing": ("Missing required parameter:", "missing_required_parameter"),
            "invalid": ("Invalid value for", "invalid_value"),
        }[found[0]]
        refuse(f"{words} '{param}'.", param, code)


def check_id(value, param):
    # Errors quoted in 2026 give 64 as the limit on both APIs. Chat's used to be 40.
    if not value:
        refuse(f"Invalid '{param}': empty string.", param, "empty_string")
    if len(value) > 64:
        message = f"Invalid '{param}': string too long. Expected a string with maximum length 64."
        refuse(message, param, "string_above_max_length")


def check_name(name, param):
    # The SDK's docstrings for a function's name and a response format's name. Quoted 400s
    # show that the names of earlier calls are held to the pattern too.
    if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name):
        refuse(f"Invalid '{param}': string does not match pattern.", param, "invalid_value")


def check_function(function, param):
    check_name(function["name"], f"{param}.name")
    if schema := function.get("parameters"):
        for problem in schema_problems(schema, function.get("strict")):
            message = f"Invalid schema for function '{function['name']}': {problem}."
            refuse(message, f"{param}.parameters", "invalid_function_parameters")


def check_format(wanted, param):
    check_name(wanted["name"], f"{param}.name")
    if wanted.get("strict"):
        for problem in schema_problems(wanted.get("schema", {}), strict=True):
            message = f"Invalid schema for response_format '{wanted['name']}': {problem}."
            refuse(message, param, "invalid_json_schema")
    return wanted.get("schema")


def schema_problems(schema, strict):
    # From 400s quoted in public code, and from what pydantic-ai's OpenAI profile says that strict
    # mode cannot take. Recursion is allowed.
    if schema.get("type") != "object":
        yield "schema must be a JSON Schema of 'type: \"object\"'"
    if "properties" not in schema:
        yield "object schema missing properties"
    for part in subschemas(schema):
        if has_type(part, "array") and "items" not in part:
            yield "array schema missing items"
        if not strict:
            continue
        if not {"type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"} & {*part}:
            yield "schema must have a 'type' key"
        for key in {"oneOf", "uniqueItems", "propertyNames", "contains"} & {*part}:
            yield f"'{key}' is not permitted"
        if has_type(part, "object"):
            if part.get("additionalProperties") is not False:
                yield "'additionalProperties' is required to be supplied and to be false"
            if {*part.get("required", ())} != {*part.get("properties", ())}:
                yield "'required' is required to be supplied and to include every key in properties"


def check_effort(request, effort, param):
    """Returns whether the model reasons."""
    # pydantic-ai's OpenAI profile: some models cannot stop reasoning, and none samples meanwhile.
    if effort == "none" and ALWAYS_REASONS.match(request.model):
        message = f"Unsupported value: '{param}' does not support 'none' with this model."
        refuse(message, param, "unsupported_value")
    reasons = effort != "none" if effort else bool(REASONS_BY_DEFAULT.match(request.model))
    for name in ("temperature", "top_p"):
        if reasons and request.body.get(name) not in (None, 1):
            message = f"Unsupported parameter: '{name}' is not supported with this model."
            refuse(message, name, "unsupported_parameter")
    return reasons


def caches(body):
    # The SDK on `prompt_cache_options`: caching is automatic unless the mode is explicit.
    explicit = (body.get("prompt_cache_options") or {}).get("mode") == "explicit"
    return not explicit or any("prompt_cache_breakpoint" in part for part in objects(body))


def image_at(url, source):
    if found := re.fullmatch(r"data:([^;]+);base64,(.*)", url or "", re.DOTALL):
        return Image(base64.b64decode(found[2]), found[1], source)
    return Image(None, None, source, url)


def call_of(function, call_id):
    try:
        return Call(function["name"], json.loads(function["arguments"]), call_id)
    except ValueError:
        return Call(function["name"], function["arguments"], call_id)


class OpenAI(StandIn):
    model = "gpt-6-sol"
    prefix = "/v1"
    url_variable, key_variable = "OPENAI_BASE_URL", "OPENAI_API_KEY"

    def route(self, method, request):
        if method == "GET":
            request.model = request.path.removeprefix("/v1/models/")
            return request.path.startswith("/v1/models/")
        request.model = request.body.get("model", "")
        request.stream = bool(request.body.get("stream"))
        return request.path == self.path

    def credential(self, request):
        return request.headers.get("authorization", "").partition("Bearer ")[2]

    def describe(self, model):
        from openai.types import Model

        about = {"id": model, "object": "model", "created": 0, "owned_by": "system"}
        return valid(Model, {**about, "shutdown_date": self.shutdown and str(self.shutdown)})

    def error(self, fault, request):
        wait = fault.retry_after_seconds
        absent = f"The model `{request.model}` does not exist or you do not have access to it."
        limited = f"Rate limit reached for {request.model}. Please try again in {wait}s."
        no_quota = "You exceeded your current quota, please check your plan and billing details."
        too_long = "Your input exceeds the context window of this model."
        status, *error = {
            "bad_key": (401, "Incorrect API key provided.", INVALID, "invalid_api_key"),
            "no_quota": (429, no_quota, "insufficient_quota", "insufficient_quota"),
            "unknown_model": (404, absent, INVALID, "model_not_found"),
            "rate_limit": (429, limited, "requests", "rate_limit_exceeded"),
            "overloaded": (503, "The engine is currently overloaded.", "server_error"),
            "server_error": (500, "The server had an error.", "server_error"),
            "too_long": (400, too_long, INVALID, "context_length_exceeded", self.prompt_field),
        }[fault.kind]
        waits = {"retry-after": str(math.ceil(wait)), "retry-after-ms": str(round(wait * 1000))}
        return Raw(error_body(*error), status, waits if fault.kind == "rate_limit" else {})
