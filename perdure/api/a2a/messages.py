"""Reads an A2A message as a run's input, a decision, or a message for a receive node."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from a2a.types import Message
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from google.protobuf.json_format import MessageToDict
from pydantic import ValidationError

from perdure.api.commands import Body
from perdure_protocol.commands import Name, Text
from perdure_protocol.manifest import Manifest
from perdure_protocol.records import Json, explain
from perdure_protocol.schema_checks import kinds

# Whole words only. "yes, but halve it" must not count as a yes.
_WORDS = {"approve": "approve", "yes": "approve", "reject": "reject", "no": "reject"}
_EXACT_INTEGERS = 2**53


class Ruling(Body):
    decision: Literal["approve", "reject"]
    request: Name | None = None
    comment: Text | None = None
    edit: dict[str, Any] | None = None
    answer: Any = None


@dataclass(frozen=True)
class Content:
    text: str | None
    data: Json

    @classmethod
    def of(cls, message: Message) -> Self:
        if any(part.WhichOneof("content") not in ("text", "data") for part in message.parts):
            raise ContentTypeNotSupportedError("This agent takes text and data parts, not files.")
        texts = [part.text for part in message.parts if part.HasField("text")]
        data = [_whole(MessageToDict(part.data)) for part in message.parts if part.HasField("data")]
        if len(data) > 1:
            raise InvalidParamsError("A message holds at most one data part.")
        return cls("\n".join(texts) if texts else None, data[0] if data else None)

    def ruling(self, *, asked: bool) -> Ruling | None:
        """The decision in this message, if any. A bare "yes" or "no" counts only if `asked`."""
        word = _WORDS.get((self.text or "").strip().lower())
        given = {"decision": word} if word and asked and self.data is None else self.data
        if not (isinstance(given, dict) and "decision" in given and (asked or "request" in given)):
            return None
        try:
            return Ruling.model_validate(given)
        except ValidationError as error:
            raise InvalidParamsError(f"The decision is malformed: {explain(error)}.") from None

    def opening(self, manifest: Manifest) -> tuple[dict[str, Json], Self | None]:
        """A new run's input, and what is left over to be its first message."""
        if not isinstance(self.data, dict | None):
            raise InvalidParamsError("The data part must be a JSON object: the run's input.")
        if self.text is None:
            return self.data or {}, None
        graph, given = manifest.graphs[""], self.data or {}
        if self.data is None and isinstance(written := _parsed(self.text), dict):
            return written, None
        if all(
            e.to in manifest.nodes and manifest.nodes[e.to].kind == "receive" for e in graph.entry
        ):
            return given, type(self)(self.text, None)
        if (filled := _with_text(given, self.text, graph.state)) is None:
            fields = ", ".join(graph.state.get("properties", ()))
            raise InvalidParamsError(
                f"'{manifest.name}' has no one field for text. Send a data part with: {fields}."
            )
        return filled, None

    def message(self, schemas: list[Json]) -> Json:
        """The content as a message that fits one of `schemas`. The run validates it again."""
        if self.text is None:
            return self.data
        given = self.data if isinstance(self.data, dict) else {}
        models = (kind for schema in schemas if schema for kind in kinds(schema))
        filled = (_with_text(given, self.text, model) for model in models)
        return next((each for each in filled if each is not None), self.text)


def _with_text(given: dict[str, Json], text: str, schema: Json) -> dict[str, Json] | None:
    """Puts text in the only missing required field, if a string, or else in the conversation."""
    fields = schema.get("properties", {})
    missing = [name for name in schema.get("required", ()) if name not in given]
    if len(missing) == 1 and fields[missing[0]].get("type") == "string":
        return given | {missing[0]: text}
    for name, field in fields.items():
        if field.get("items", {}).get("$ref", "").endswith("Message") and missing in ([], [name]):
            earlier = given.get(name)
            turn = {"role": "user", "content": text}
            return given | {name: [*earlier, turn] if isinstance(earlier, list) else [turn]}
    return None


def _parsed(text: str) -> Json:
    with suppress(ValueError, RecursionError):
        return json.loads(text)


def _whole(value: Json) -> Json:
    """Turns whole floats into ints, since protobuf has only floats and sends 42 as 42.0."""
    if isinstance(value, dict):
        return {key: _whole(each) for key, each in sorted(value.items())}
    if isinstance(value, list):
        return [_whole(each) for each in value]
    exact = isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_INTEGERS
    return int(value) if exact else value
