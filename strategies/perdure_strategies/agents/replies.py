"""Asks a model from inside a node, and parses its reply into a field of the state."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import or_
from types import NoneType, UnionType
from typing import Annotated, Any, TypeAlias, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, Field, ValidationError, create_model
from pydantic_core import from_json

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, explain
from perdure_strategies.agents.decimals import Decimals
from perdure_strategies.agents.messages import Message
from perdure_strategies.agents.models import ModelReply, ModelRequest, Schema
from perdure_strategies.agents.parameters import schema_of
from perdure_strategies.agents.reply_text import json_in, prose_in
from perdure_strategies.context import Context, world_of
from perdure_strategies.state.model import StateModel
from perdure_strategies.state.values import objects, paired

S = TypeVar("S")

Text: TypeAlias = str | Callable[[S], str]
"""Fixed text, or a function that writes it from the state."""


def written(text: Text[S] | None, state: S) -> str:
    return text(state) if callable(text) else text or ""


def instructed(*instructions: str) -> list[Message]:
    """One system message, or none if there is nothing to say."""
    text = "\n\n".join(filter(None, instructions))
    return [Message.system(text)] if text else []


async def ask(ctx: Context[Any], request: ModelRequest, stream: bool = False) -> ModelReply:
    return await world_of(ctx).complete(request, ctx.emit if stream else None, ctx.spend)


class StateField:
    """A field of the state, given by name. A dotted name reaches into a nested model."""

    def __init__(self, state: type[BaseModel], name: str) -> None:
        *self._holders, self.name = name.split(".")
        self.path = name
        self.type: Any = state
        for part in name.split("."):
            field = getattr(self.type, "model_fields", {}).get(part)
            if field is None:
                raise InvalidValue(f"'{name}' is not a field of {state.__name__}")
            self.type, self.constraints = field.annotation, field.metadata

    def get(self, state: BaseModel) -> Any:
        return reduce(getattr, [*self._holders, self.name], state)

    def set(self, state: BaseModel, value: Any) -> None:
        setattr(reduce(getattr, self._holders, state), self.name, value)


INVALID = "The answer is not valid"


class BadAnswer(Exception):
    """A model's answer lacks the form that was asked for. The text is written for the model."""


class Form:
    """The type that an answer must have. Anything but `str` is asked for as a JSON object."""

    def __init__(self, name: str, kind: Any, constraints: Sequence[Any] = ()) -> None:
        # A field is optional because it is empty at first, not because None is an answer.
        if get_origin(kind) in (Union, UnionType):
            kind = reduce(or_, [option for option in get_args(kind) if option is not NoneType])
        self._name, self._is_text = name, kind is str
        self._is_object = isinstance(kind, type) and issubclass(kind, BaseModel)
        self._model: type[BaseModel] = (
            kind
            if self._is_object
            else create_model(name, value=(Annotated[kind, Field(alias=name), *constraints], ...))
        )
        self._plain: StateModel[Any] = StateModel(self._model)
        self._decimals = Decimals(self._model)
        self.schema = None if self._is_text else Schema(name, _rooted(schema_of(self._model)))

    @classmethod
    def of(cls, field: StateField) -> "Form":
        return cls(field.name, field.type, field.constraints)

    @property
    def instructions(self) -> str:
        """The schema as prompt text, since many servers ignore `response_format`."""
        if self.schema is None:
            return ""
        schema = json.dumps(self.schema.json)
        return f"Give your final answer as one JSON object, and nothing else. Its schema: {schema}"

    def read(self, reply: ModelReply) -> Any:
        text = (prose_in if self._is_text else json_in)(reply.message.text)
        # What is left of a typed answer may well be valid, with defaults for all that is missing.
        if reply.cut_off and not (self._is_text and text.strip()):
            raise BadAnswer(f"{INVALID}: it was cut off, so be briefer.")
        if not text.strip():
            raise BadAnswer(f"{INVALID}: it is empty.")
        text = json.dumps({self._name: text}) if self._is_text else self._decimals.quoted(text)
        try:
            answer: Any = self._model.model_validate_json(text)
        except ValidationError as error:
            raise BadAnswer(f"{INVALID}: {explain(error)}.") from None
        if (key := next(_misplaced(from_json(text), answer), None)) is not None:
            raise BadAnswer(
                f"{INVALID}: the schema has no field '{key[:100]}' there. Give values for the "
                "schema's own fields, with nothing around them."
            )
        if self._is_object or next(objects(answer.value), None) is not None:
            return answer if self._is_object else answer.value
        # A plain value is validated again where it is put, so it must arrive there as it came.
        return self._plain.load(from_json(text)).value


def _rooted(schema: dict[str, Any]) -> dict[str, Any]:
    """Spells out the root of a recursive type's schema, because providers refuse a bare `$ref`."""
    root = schema.get("$defs", {}).get(schema.get("$ref", "").removeprefix("#/$defs/"))
    return schema if root is None else {**root, "$defs": schema["$defs"]}


def _misplaced(given: Json, loaded: Any) -> Iterator[str]:
    """The unknown keys that were written in place of fields, which then took their defaults.

    An unknown key beside the real fields is harmless, unless it holds one that is missing.
    """
    pairs = list(paired(given, loaded))
    unknown = {str(key): item for key, item, kept in pairs if kept is ...}
    has_nothing, missing = len(unknown) == len(pairs), set()
    if isinstance(loaded, BaseModel):  # Its validators may have made fields of unknown keys.
        fields, filled = type(loaded).model_fields, loaded.model_fields_set
        missing = {field.alias or name for name, field in fields.items() if name not in filled}
        has_nothing = has_nothing and bool(missing) and not filled
        unknown |= loaded.model_extra or {}
    elif isinstance(loaded, dict):  # A validator may have dropped entries on purpose.
        has_nothing = has_nothing and any(isinstance(item, dict) for item in unknown.values())
    yield from (key for key, item in unknown.items() if has_nothing or _holds(item, missing))
    for _, item, kept in pairs:
        if kept is not ... and isinstance(item, dict | list):
            yield from _misplaced(item, kept)


def _holds(value: Json, names: set[str]) -> bool:
    inner = value.items() if isinstance(value, dict) else ()
    return any(key in names or _holds(item, names) for key, item in inner)


async def ask_once(
    ctx: Context[Any], request: ModelRequest, form: Form, stream: bool = False
) -> Any:
    """Makes one request. An invalid reply fails the attempt, and the retry is told why."""
    *earlier, question = request.messages
    if (error := ctx.last_error) and error.type == BadAnswer.__name__:
        question = Message.user(f"{question.text}\n\nYour last try failed. {error.message}")
    request = ModelRequest(request.model, [*earlier, question], output=form.schema)
    return form.read(await ask(ctx, request, stream))
