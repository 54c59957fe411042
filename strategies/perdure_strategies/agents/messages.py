"""Defines messages and tool calls, stored in the shape that Chat Completions servers use."""

import json
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, field_validator
from pydantic_core import from_json

from perdure_protocol.records import Json, digest

ORIGIN = "perdure"
"""The extra field in which a reply names its provider, if it holds anything of that provider's."""

_THOUGHTS = ("thinking", "reasoning")


class Function(BaseModel):
    """A tool's name, and its arguments as the JSON text that the model wrote."""

    __perdure__ = "Function"
    model_config = ConfigDict(extra="allow")

    name: str = ""
    arguments: str = "{}"

    @field_validator("name", mode="before")
    @classmethod
    def _never_null(cls, name: Json) -> Json:
        return name or ""

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_text(cls, arguments: Json) -> str:
        # Some servers send an object, and some send nothing for a tool with no parameters.
        if isinstance(arguments, str):
            return arguments if arguments.strip() else "{}"
        return json.dumps({} if arguments is None else arguments)


class ToolCall(BaseModel):
    """A model's request to run a tool.

    `id` only pairs the call with its result in a prompt. Approvals and effect keys go by the
    call's place in the run, so a provider that repeats or omits ids cannot confuse them.
    """

    __perdure__ = "ToolCall"
    model_config = ConfigDict(extra="allow")

    id: str = ""
    type: str = "function"
    function: Function

    @field_validator("id", mode="before")
    @classmethod
    def _as_text(cls, id: Json) -> str:
        return "" if id is None else str(id)

    @field_validator("type", mode="before")
    @classmethod
    def _never_null(cls, type: Json) -> Json:
        return type or "function"

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def arguments(self) -> dict[str, Any] | None:
        """The arguments, or None if the model did not write a JSON object."""
        try:
            arguments = from_json(self.function.arguments, allow_inf_nan=False)
        except ValueError:
            return None
        return arguments if isinstance(arguments, dict) else None


# Manifests of format 1 hold this docstring, and their digests depend on its wording.
class Message(BaseModel):
    """One message. Build it from an OpenAI-shaped dict, or with `Message.user("...")`.

    Fields that a provider adds, such as a thought signature, are kept and sent back unchanged.
    """

    __perdure__ = "Message"
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    @field_validator("tool_calls", mode="before")
    @classmethod
    def _never_null(cls, calls: Json) -> Json:
        return calls or []

    @classmethod
    def system(cls, text: str) -> Self:
        return cls(role="system", content=text)

    @classmethod
    def user(cls, text: str) -> Self:
        return cls(role="user", content=text)

    @classmethod
    def assistant(cls, text: str) -> Self:
        return cls(role="assistant", content=text)

    @property
    def text(self) -> str:
        """The content's text, without images or other parts."""
        if isinstance(self.content, list):
            said = (part.get("text") for part in self.content if part.get("type") not in _THOUGHTS)
            return "".join(text for text in said if isinstance(text, str))
        return self.content or ""

    def to_openai(self) -> dict[str, Any]:
        """The message as a Chat Completions server expects it."""
        # Each request sends every message, and most are plain text that needs no serializer.
        message = vars(self).copy()
        plain = type(self) is Message and type(self.content) is str and message.keys() == _FIELDS
        if not plain or self.tool_calls or self.__pydantic_extra__:
            message = self.model_dump(mode="json")
            message.pop(ORIGIN, None)
        if self.tool_call_id is None:
            del message["tool_call_id"]
        if not self.tool_calls:
            del message["tool_calls"]
            message["content"] = message["content"] or ""
        for index, call in enumerate(self.tool_calls):
            # Servers that parse earlier calls refuse a whole prompt over one broken call.
            if call.arguments is None:
                message["tool_calls"][index]["function"]["arguments"] = "{}"
        return message


_FIELDS = frozenset(Message.model_fields)


def result_of(call: ToolCall, text: str) -> Message:
    return Message(role="tool", content=text, tool_call_id=call.id)


def give_distinct_ids(reply: Message, earlier: Sequence[Message]) -> None:
    """Replaces each call id that is missing or already in use.

    A usable id is left alone, because some gateways keep a signature in it.
    """
    taken = {call.id for message in earlier for call in message.tool_calls} | {""}
    for call in reply.tool_calls:
        while call.id in taken:
            # Nine letters and digits is the one form that every known server accepts.
            call.id = digest(call.id, len(earlier), len(taken))[:9]
        taken.add(call.id)
