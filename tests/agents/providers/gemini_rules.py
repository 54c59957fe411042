"""What Gemini refuses."""

import re

from perdure.standin import Raw

from .shared import Refused
from .wire import objects, subschemas

NO_PREFILL = re.compile(r"gemini-(3\.[6-9]|[4-9])")


def error_of(code, status, message, *details):
    error = {"code": code, "message": message, "status": status}
    return Raw({"error": {**error, "details": list(details)} if details else error}, code)


def refuse(message):
    raise Refused(error_of(400, "INVALID_ARGUMENT", message))


def check_function(function):
    # The SDK's docstrings on FunctionDeclaration, and a much-quoted 400 about empty objects.
    at = "* GenerateContentRequest.tools.function_declarations"
    if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}", function.name or ""):
        refuse(f"{at}.name: Invalid function name.")
    schema = function.parameters_json_schema
    if function.parameters and schema is not None:
        refuse(f"{at}: parameters and parameters_json_schema are mutually exclusive.")
    if schema is not None and schema.get("type", "object") != "object":
        refuse(f"{at}.parameters_json_schema: must describe an object.")
    if function.parameters:
        _check_openapi(function.parameters, f"{at}.parameters")
    return function.name


def _check_openapi(schema, at):
    schema = schema.model_dump(mode="json", by_alias=True, exclude_none=True)
    if any(one.get("type") == "OBJECT" and not one.get("properties") for one in subschemas(schema)):
        refuse(f"{at}.properties: should be non-empty for OBJECT type")
    return schema


def output_schema(config):
    # The SDK's docstring on `response_json_schema`.
    schema, at = config.response_json_schema, "* GenerateContentRequest.generation_config"
    if config.response_schema:
        if schema is not None:
            refuse(f"{at}: response_schema must be omitted when response_json_schema is set.")
        schema = _check_openapi(config.response_schema, f"{at}.response_schema")
    if schema is not None and config.response_mime_type in (None, "text/plain"):
        refuse(f"{at}: a response schema needs a response_mime_type.")
    if schema and _requires_itself(schema, schema):
        refuse(f"{at}: a cyclic reference may only be used in a property that is not required.")
    return schema


def _requires_itself(root, schema, seen=("#",)):
    if ref := schema.get("$ref"):
        target = root.get("$defs", {}).get(ref.rpartition("/")[2], {})
        return ref in seen or _requires_itself(root, target, (*seen, ref))
    required = [schema.get("properties", {}).get(name) for name in schema.get("required", ())]
    return any(_requires_itself(root, one, seen) for one in required if isinstance(one, dict))


def merged(contents):
    """Joins the model's neighbouring contents. The SDK's chats send back one for each chunk."""
    joined = []
    for content in contents:
        if joined and joined[-1].role == content.role == "model" and content.parts:
            joined[-1].parts = [*(joined[-1].parts or ()), *content.parts]
        else:
            joined.append(content)
    return joined


def check_order(model, contents):
    # The SDK's docstrings on Content, and 400s that users of Gemini CLI and others have quoted.
    waiting, previous = 0, "model"
    for content in contents:
        if content.role not in (None, "user", "model"):
            refuse("Please use a valid role: user, model.")
        if not content.parts:
            refuse("* GenerateContentRequest.contents.parts: contents.parts must not be empty.")
        responses = responses_in(content)
        if responses and not waiting:
            refuse(
                "Please ensure that function response turn comes immediately after a function "
                "call turn."
            )
        if len(responses) != waiting:
            refuse(
                "Please ensure that the number of function response parts is equal to the number "
                "of function call parts of the function call turn."
            )
        if (waiting := len(calls_in(content))) and previous == "model":
            refuse(
                "Please ensure that function call turn comes immediately after a user turn or "
                "after a function response turn."
            )
        previous = content.role
        for response in responses:
            _check_response(response)
    if previous == "model" and (waiting or NO_PREFILL.match(model)):
        refuse("Requests ending with a model turn are not supported.")


def _check_response(response):
    # The SDK requires the name. pydantic-ai notes that any `$ref` must name one of the parts.
    if not response.name:
        refuse("* GenerateContentRequest.contents.parts.function_response.name: cannot be empty.")
    names = [(part.inline_data or part.file_data).display_name for part in response.parts or ()]
    for part in objects(response.response):
        if "$ref" in part and part["$ref"] not in names:
            refuse(f"The referenced name `{part['$ref']}` does not match a display_name.")


def calls_in(content):
    return [part.function_call for part in content.parts if part.function_call]


def responses_in(content):
    return [part.function_response for part in content.parts if part.function_response]
