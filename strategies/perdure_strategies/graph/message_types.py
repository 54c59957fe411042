"""Reads a receive node's message type, and decides which of its classes takes a message."""

from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_json

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, explain
from perdure_strategies.state.model import StateModel


def classes_of(declared: Any) -> list[Any]:
    """The members of a union, or the one class. The compiler checks that they are models."""
    if get_origin(declared) is Annotated:
        return classes_of(get_args(declared)[0])
    if get_origin(declared) in (Union, UnionType):
        return [cls for member in get_args(declared) for cls in classes_of(member)]
    return [declared]


def schema_of(declared: Any) -> Json:
    if isinstance(declared, type) and issubclass(declared, BaseModel):
        return declared.model_json_schema()
    return TypeAdapter(declared).json_schema()


def take(declared: Any, message: Json, only: str | None) -> BaseModel:
    """The message as the first of the declared classes that it fits. Raises InvalidValue.

    `only` is the name of the one class that may take it, if the sender chose one.
    """
    problems = []
    for cls in _candidates(declared, message, only):
        model: StateModel[BaseModel] = StateModel(cls)
        try:
            model.accept(message)
        except InvalidValue as error:
            problems.append(f"not a valid {cls.__name__}: {error}")
        else:
            return model.load(message)
    raise InvalidValue("; and ".join(problems) or f"not a valid {only}")


def _candidates(declared: Any, message: Json, only: str | None) -> list[type[BaseModel]]:
    classes = classes_of(declared)
    if only is not None:
        return [cls for cls in classes if cls.__name__ == only]
    if len(classes) == 1 or get_origin(declared) is not Annotated:
        return classes
    try:  # The annotation may hold a discriminator, which then chooses.
        return [type(TypeAdapter(declared).validate_json(to_json(message), by_name=True))]
    except ValidationError as error:
        names = " or ".join(cls.__name__ for cls in classes)
        raise InvalidValue(f"not a valid {names}: {explain(error)}") from None
