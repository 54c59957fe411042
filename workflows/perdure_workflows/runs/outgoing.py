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
        with suppress(InvalidValue):  # Whoever validates it will say why.
            return _model_of(type(value)).outgoing(value)
    return value


def holds_models(*given: Any) -> bool:
    """Whether validators have run on some of it."""
    return any(True for _ in objects(given))
