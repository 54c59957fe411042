"""Reads `model=`, which is a model, its name, or a function of the state that gives either."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from perdure_protocol.errors import InvalidValue
from perdure_strategies.agents.models import Model
from perdure_strategies.graph.checks import accepts

S = TypeVar("S")

ModelChoice: TypeAlias = Model | str | Callable[[S], Model | str]
Chooser: TypeAlias = Callable[[Any], Model]


def chooser(choice: ModelChoice[Any]) -> Chooser:
    """A function from the state to the model that is to be asked. Raises InvalidValue."""
    if not callable(choice):
        model = Model.of(choice)
        return lambda state: model
    check_plain(choice, "model")
    return lambda state: Model.of(choice(state))


def check_plain(function: object, option: str) -> None:
    if not callable(function) or inspect.iscoroutinefunction(function) or not accepts(function, 1):
        raise InvalidValue(f"a function given as {option}= must be a plain `def` of the state")
