"""Writes the messages, answers and edits that a caller gives as JSON, models included."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json
from perdure_strategies.state.model import StateModel
from perdure_strategies.state.values import objects
from perdure_workflows.runs.inputs import as_json

_model_of = lru_cache(maxsize=256)(StateModel)


def outgoing(value: Any) -> Json:
    """A model is written without any serializer of its own that would lose data."""
    if isinstance(value, Mapping):
        return as_json({key: _written(item) for key, item in value.items()})
    return as_json(_written(value))


def _written(value: Any) -> Any:
    if isinstance(value, BaseModel):
        with suppress(InvalidValue, ValueError):  # `as_json` or a worker will say why.
            return _model_of(type(value)).outgoing(value)
    return value


def classes_in(given: Any) -> list[str]:
    """The names of the classes whose validators have run on some of a value."""
    return sorted({type(each).__name__ for each in objects(given)})
