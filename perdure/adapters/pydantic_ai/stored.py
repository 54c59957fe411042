"""Keeps the framework's messages and usage as plain JSON, which no manifest looks into."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, TypeAdapter, ValidationError
from pydantic_ai import __version__
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ToolReturn,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.usage import RunUsage
from pydantic_core import from_json, to_json

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, explain
from perdure_strategies.agents.results import Result

_USAGE = TypeAdapter(RunUsage)


def dump(messages: Sequence[ModelMessage]) -> list[dict[str, Any]]:
    # A model reads a tool's result by its aliases.
    written = ModelMessagesTypeAdapter.dump_json(list(messages), by_alias=True)
    stored: list[dict[str, Any]] = from_json(written)
    return stored


def load(stored: Sequence[Json]) -> list[ModelMessage]:
    try:
        return ModelMessagesTypeAdapter.validate_json(to_json(stored))
    except ValidationError as error:
        cause = explain(error)[:400]
        raise InvalidValue(f"Pydantic AI {__version__} cannot read a message: {cause}") from None


def dump_result(returned: object) -> Json:
    """It never fails, since the tool has run."""
    value = returned.return_value if isinstance(returned, ToolReturn) else returned
    try:
        return dump([ModelRequest([ToolReturnPart("", value)])])[0]["parts"][0]["content"]
    except Exception:
        return Result.of("", value).value


def dump_usage(usage: RunUsage) -> dict[str, Any]:
    stored: dict[str, Any] = _USAGE.dump_python(usage, mode="json", exclude_defaults=True)
    return stored


def load_usage(stored: Json) -> RunUsage:
    return _USAGE.validate_python(stored)


def load_prompt(stored: Json) -> Any:
    [request] = load(
        [{"kind": "request", "parts": [{"part_kind": "user-prompt", "content": stored}]}]
    )
    [part] = request.parts
    assert isinstance(part, UserPromptPart)
    return part.content


def _message(given: object) -> object:
    if isinstance(given, ModelRequest | ModelResponse):
        return dump([given])[0]
    try:
        load([given])
    except InvalidValue as error:
        raise ValueError(str(error)) from None
    return given


def _prompt(given: Any) -> object:
    if not isinstance(given, list):
        return given
    if not all(isinstance(item, str | dict) for item in given):
        return dump([ModelRequest([UserPromptPart(given)])])[0]["parts"][0]["content"]
    try:
        load_prompt(given)
    except InvalidValue as error:
        raise ValueError(str(error)) from None
    return given


def _usage(given: Json) -> Json:
    load_usage(given)
    return given


StoredMessage: TypeAlias = Annotated[dict[str, Any], BeforeValidator(_message)]
StoredPrompt: TypeAlias = Annotated[str | list[str | dict[str, Any]], BeforeValidator(_prompt)]
StoredUsage: TypeAlias = Annotated[dict[str, Any], BeforeValidator(_usage)]
