"""Reads a receive node's message type, and decides which of its classes takes a message."""

from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, RootModel

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json
from perdure_strategies.state.model import StateModel
from perdure_strategies.state.values import strays


def classes_of(declared: Any) -> list[Any]:
    """The members of a union, or the one class. The compiler checks that they are models."""
    if get_origin(declared) is Annotated:
        return classes_of(get_args(declared)[0])
    if get_origin(declared) in (Union, UnionType):
        return [cls for member in get_args(declared) for cls in classes_of(member)]
    return [declared]


class MessageType:
    def __init__(self, declared: Any) -> None:
        self.models: list[StateModel[Any]] = [StateModel(cls) for cls in classes_of(declared)]
        # An annotated union may have a discriminator, which then chooses.
        chooses = len(self.models) > 1 and get_origin(declared) is Annotated
        self._chooser = StateModel(RootModel[declared]) if chooses else None

    def take(self, message: Json, sent_as: str | None) -> BaseModel:
        """The message as the first of the classes that it fits. Raises InvalidValue.

        `sent_as` names the one class that may take it, of which the sender gave an instance.
        """
        problems = []
        for model in self._candidates(message, sent_as):
            try:
                taken: BaseModel = model.parse(message, validated=sent_as is not None)
            except InvalidValue as error:
                problems.append(f"not a valid {model.cls.__name__}: {error}")
            else:
                return taken
        names = " or ".join(model.cls.__name__ for model in self.models)
        raise InvalidValue("; and ".join(problems) or f"of the class {sent_as}, not {names}")

    def has_fields_for(self, message: Json) -> bool:
        """Whether one of the classes would take a message, but for its validators."""
        for model in self.models:
            with suppress(InvalidValue):
                if not any(strays(message, model.load(message))):
                    return True
        return False

    def model_of(self, message: BaseModel) -> StateModel[Any]:
        return next(model for model in self.models if isinstance(message, model.cls))

    def _candidates(self, message: Json, sent_as: str | None) -> list[StateModel[Any]]:
        if sent_as is not None:
            return [model for model in self.models if model.cls.__name__ == sent_as]
        if self._chooser is None:
            return self.models
        try:
            return [self.model_of(self._chooser.load(message).root)]
        except InvalidValue as error:
            names = " or ".join(model.cls.__name__ for model in self.models)
            raise InvalidValue(f"not a valid {names}: {error}") from None
