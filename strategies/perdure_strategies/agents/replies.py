"""Asks a model from inside a node, and parses its reply into a field of the state."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from types import NoneType, UnionType
from typing import Annotated, Any, TypeAlias, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, Field, ValidationError, create_model
from pydantic_core import from_json

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import explain
from perdure_strategies.agents.messages import Message
from perdure_strategies.agents.models import ModelReply, ModelRequest, Schema
from perdure_strategies.agents.parameters import schema_of
from perdure_strategies.context import Context, world_of
from perdure_strategies.state.model import StateModel
from perdure_strategies.state.values import objects

S = TypeVar("S")

# Some servers leave a model's reasoning in its text. If a limit cut that off, it has no end tag.
_THINKING = re.compile(r"\s*<think>.*?(?:</think>\s*|\Z)", re.DOTALL)
_THINKING_ENDS = re.compile(r"</(?:think|thinking|thought|reasoning)>|\[/THINK]")
_FENCED = re.compile(r"[^{]*```(?:json)?(.*)```[^}]*", re.DOTALL)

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
        text = reply.message.text
        if thinking := _THINKING.match(text):
            text = text[thinking.end() :]
        if not text.strip():
            problem = "it was cut off, so be briefer" if reply.cut_off else "it is empty"
            raise BadAnswer(f"The answer is not valid: {problem}.")
        text = json.dumps({self._name: text}) if self._is_text else _json_in(text)
        try:
            answer: Any = self._model.model_validate_json(text)
        except ValidationError as error:
            problem = "it was cut off, so be briefer" if reply.cut_off else explain(error)
            raise BadAnswer(f"The answer is not valid: {problem}.") from None
        if self._is_object or next(objects(answer.value), None) is not None:
            return answer if self._is_object else answer.value
        # A plain value is validated again where it is put, so it must arrive there as it came.
        return self._plain.load(from_json(text)).value


def _rooted(schema: dict[str, Any]) -> dict[str, Any]:
    """Spells out the root of a recursive type's schema, because providers refuse a bare `$ref`."""
    root = schema.get("$defs", {}).get(schema.get("$ref", "").removeprefix("#/$defs/"))
    return schema if root is None else {**root, "$defs": schema["$defs"]}


def _json_in(text: str) -> str:
    """The JSON in a reply, without reasoning before it or a code fence around it."""
    # A chat template may have opened the reasoning itself, so only an end tag is looked for.
    for start in (0, *(tag.end() for tag in _THINKING_ENDS.finditer(text))):
        fenced = _FENCED.fullmatch(text, start)
        found = fenced[1] if fenced else text[start:]
        with suppress(ValueError):
            from_json(found)
            break
    return found


async def ask_once(
    ctx: Context[Any], request: ModelRequest, form: Form, stream: bool = False
) -> Any:
    """Makes one request. An invalid reply fails the attempt, and the retry is told why."""
    *earlier, question = request.messages
    if (error := ctx.last_error) and error.type == BadAnswer.__name__:
        question = Message.user(f"{question.text}\n\nYour last try failed. {error.message}")
    request = ModelRequest(request.model, [*earlier, question], output=form.schema)
    return form.read(await ask(ctx, request, stream))
