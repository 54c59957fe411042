"""Guards the state of an adapted agent against changes that would have no effect."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

from pydantic import BaseModel, create_model

from perdure_protocol.errors import InvalidValue, PermanentError
from perdure_protocol.records import Json
from perdure_strategies.state.losses import differences
from perdure_strategies.state.model import StateModel
from perdure_strategies.state.values import equal, objects, parts


class AgentModel(StateModel[Any]):
    """The first step copies the input into the conversation, and no later one reads it."""

    def __init__(self, cls: type[BaseModel], conversation: str) -> None:
        super().__init__(cls)
        self._conversation = conversation

    def amended(self, before: Json, value: Json, built: Collection[str] = ()) -> Any:
        for name in ("prompt", "history") if before.get(self._conversation) else ():
            if value.get(name) != before.get(name):
                raise InvalidValue(
                    f"by that step, '{name}' has gone into '{self._conversation}'. To change it, "
                    "go back to step 0"
                )
        return super().amended(before, value, built)


@contextmanager
def refusing_losses(state: BaseModel, field: str) -> Iterator[None]:
    """Blocks the run if code leaves something in that field that the next step would not get.

    For a state of the user's own, some of that is only a warning. But an agent's code was written
    for an object that stays in memory, and may keep a guard against a second payment there.
    """
    held = [(each, _unstored(each)) for each in objects(getattr(state, field))]
    yield
    before = {id(each): attributes for each, attributes in held}
    model, left = _model_of(type(state), field), getattr(state, field)
    alone = model.cls.model_construct(**{field: left})
    try:
        back = model.load(model.store(alone))
    except InvalidValue as error:
        raise PermanentError(f"its change to the {field} cannot be kept: {error}") from None
    for difference in (each for each in differences(alone, back) if each.loss):
        raise PermanentError(f"its change to the {field} cannot be kept: {difference}")
    for each, again in zip(objects(left), objects(getattr(back, field)), strict=False):
        was, returns = before.get(id(each), {}), _unstored(again)
        for name, value in _unstored(each).items():
            if not any(name in side and equal(value, side[name]) for side in (was, returns)):
                raise PermanentError(
                    f"it set '{name}' on the {field}, and {type(each).__name__} does not store "
                    "that. Make it an ordinary field"
                )


@cache
def _model_of(state: type[BaseModel], field: str) -> StateModel[Any]:
    fields: dict[str, Any] = {field: (state.model_fields[field].rebuild_annotation(), ...)}
    return StateModel(create_model(state.__name__, **fields))


def _unstored(record: Any) -> dict[str, Any]:
    """The attributes that are undeclared, private or excluded."""
    cls = type(record)
    excluded = {name for name, f in getattr(cls, "__pydantic_fields__", {}).items() if f.exclude}
    stored = (parts(record) or {}).keys() - excluded
    found = getattr(record, "__dict__", {}) | (getattr(record, "__pydantic_private__", None) or {})
    return {
        name: _snapshot(value)
        for name, value in found.items()
        if name not in stored and not isinstance(getattr(cls, name, None), cached_property)
    }


def _snapshot(value: Any) -> Any:
    """What a value holds now. Any other object than a container stands for itself."""
    if isinstance(value, dict):
        return {key: _snapshot(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_snapshot(each) for each in value]
    return {*value} if isinstance(value, set) else value
