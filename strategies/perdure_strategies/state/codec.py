"""Writes a model as JSON, and reads it back as it was, whatever its validators do."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json, to_jsonable_python

from perdure_protocol import patches
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, explain
from perdure_protocol.state_schema import StateSchema
from perdure_strategies.state import values
from perdure_strategies.state.losses import Difference, differences
from perdure_strategies.state.rebuilt_schema import JsonForm, RebuiltSchema
from perdure_strategies.state.validators import Pass, Restoring, running

logger = logging.getLogger("perdure.state")

S = TypeVar("S", bound=BaseModel)

_MOST_WARNINGS = 100


class Written(NamedTuple):
    value: Json
    state: Any
    """What `value` loads as."""
    form: JsonForm
    differences: list[Difference]
    as_left: Json
    """The JSON before any value took its declared type."""


class Codec(Generic[S]):
    def __init__(self, cls: type[S]) -> None:
        self.cls = cls
        self._warned: set[str] = set()

    @cached_property
    def schema(self) -> Json:
        return self.cls.model_json_schema(by_alias=False, schema_generator=StateSchema)

    @cached_property
    def _core(self) -> RebuiltSchema:
        return RebuiltSchema(self.cls)

    def warn(self, message: str) -> None:
        """Logs a warning, once for this model."""
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            logger.warning("%s", message)

    # Reading

    def load(self, value: Json) -> S:
        """The state that was saved as `value`. Its validators do not change it again."""
        return self._load(value)[0]

    def reread(self, value: Json) -> tuple[S, Json, bool]:
        """Loads JSON that another class wrote. Also returns it as this class would write it, and
        whether it could be read only by validators that have no serializer to undo."""
        form = self._form_of(value)
        state = self._validate(value, restoring := Restoring(form.decoders))
        return state, self._dump(state, form), restoring.parsed or self._is_last_resort(form)

    def _is_last_resort(self, form: JsonForm) -> bool:
        return not form.decoders <= self._core.readers.keys()

    def _load(self, value: Json) -> tuple[S, JsonForm]:
        """Reads `value` in the first form that would write it, or else in the nearest."""
        found, errors = [], []
        for form in self._core.forms:
            try:
                state = self._validate(value, Restoring(form.decoders))
                misses = self._core.serializes and _misses(value, self._dump(state, form))
            except Exception as error:  # The user's functions may raise anything.
                errors.append(error)
                continue
            if not misses:
                return state, form
            found.append((misses, state, form))
        if not found:
            raise errors[0]
        return min(found, key=lambda each: each[0])[1:]

    def _form_of(self, value: Json) -> JsonForm:
        return self._load(value)[1] if len(self._core.forms) > 1 else self._core.forms[0]

    def _validate(self, value: Json, how: Pass) -> S:
        text, validator = to_json(value), self._core.validator
        state: S
        try:
            with running(how):
                if values.BINARY_IN_JSON in text:
                    state = self._validate_binary(value)
                else:
                    state = validator.validate_json(text, by_name=True)
        except ValidationError as error:
            raise InvalidValue(explain(error)) from None
        return state

    def _validate_binary(self, value: Json) -> Any:
        given = values.with_binary(value)
        return self._core.validator.validate_python(given, strict=False, by_name=True)

    # Writing

    def store(self, state: S, *, strict: bool = True) -> Json:
        """The JSON for a value that is known to be valid. Unless `strict`, any loss only warns."""
        return self._written(state, strict=strict).value

    def outgoing(self, instance: S) -> Json:
        """The JSON of a message or an answer, by alias, as any other sender would write it."""
        return self._serialize(instance, self._written(instance, strict=False).form, by_alias=True)

    def exactly(self, instance: S) -> Json:
        """Like `outgoing`, but None if any of it would not come back, as a secret would not."""
        with suppress(InvalidValue, ValueError):
            best = self._best(instance)
            for value in (self._serialize(instance, best.form, by_alias=True), best.value):
                with suppress(InvalidValue):
                    if not any(each.loss for each in differences(instance, self.load(value))):
                        return values.with_sets_sorted(value, instance)
        return None

    def _written(self, state: S, *, strict: bool = True) -> Written:
        """Writes a state in the form that keeps it best. Raises or warns of what that loses."""
        best = self._best(state)
        if strict and (fatal := next((each for each in best.differences if each.fatal), None)):
            raise InvalidValue(str(fatal))
        self._warn_of(best.differences)
        if best.form.serializers is not None:
            self._warn_of_serializers(state, best.value)
        return best._replace(value=self._dump(best.state, best.form)) if best.differences else best

    def _best(self, state: S) -> Written:
        return min(self._candidates(state), key=lambda each: len(each.differences))

    def _candidates(self, state: S) -> Iterator[Written]:
        errors, tried = [], []
        for form in {form.serializers: form for form in self._core.forms}.values():
            try:
                value = self._dump(state, form)
                back, read_as = self._load(value)
            except Exception as error:
                errors.append(error)
                continue
            tried.append(Written(value, back, read_as, list(differences(state, back)), value))
            yield tried[-1]
            if not tried[-1].differences:
                return
        if not tried:
            raise errors[-1]

    def _warn_of(self, found: Iterable[Difference]) -> None:
        for difference in (each for each in found if each.loss):
            self.warn(f"In {self.cls.__name__}, {difference}.")

    def _warn_of_serializers(self, state: S, value: Json) -> None:
        try:
            written = self._dump(state, self._core.forms[0])
        except InvalidValue:
            return
        for _, path, *_ in patches.diff(written, value)[:_MOST_WARNINGS]:
            field = ".".join(part for part in path if isinstance(part, str))
            self.warn(
                f"In {self.cls.__name__}, field '{field}' is saved without its serializer, since "
                "the next node could not get its value back from what that writes."
            )

    def _dump(self, state: S, form: JsonForm) -> Json:
        try:
            value = self._serialize(state, form)
        except Exception:  # The user's serializer may raise anything.
            raise InvalidValue(self._blame(state, form)) from None
        return values.with_sets_sorted(value, state) if self._has_sets else value

    def _serialize(self, state: S, form: JsonForm, **options: Any) -> Json:
        options = {"round_trip": True, "by_alias": False, "warnings": False} | options
        kept = form.serializers
        serializer = state.__pydantic_serializer__ if kept is None else self._core.serializer(kept)
        try:
            return serializer.to_python(state, mode="json", **options)
        except ValueError:
            return to_jsonable_python(values.without_binary(serializer.to_python(state, **options)))

    def _blame(self, state: S, form: JsonForm) -> str:
        for name, _ in state:
            try:
                self._serialize(state, form, include={name})
            except Exception as error:
                return (
                    f"field '{name}' holds something that is not JSON ({error}). "
                    "Keep live objects in ctx.deps, and only data in the state"
                )
        return f"{type(state).__name__} cannot be written as JSON"

    @cached_property
    def _has_sets(self) -> bool:
        return b'"uniqueItems"' in to_json(self.schema)


def _misses(stored: Json, written: Json) -> int:
    """How many of the values in `stored` are not in `written`, which may have more fields."""
    if stored == written:
        return 0
    if isinstance(stored, dict) and isinstance(written, dict):
        return sum(_misses(v, written[key]) if key in written else 1 for key, v in stored.items())
    if isinstance(stored, list) and isinstance(written, list) and len(stored) == len(written):
        return sum(map(_misses, stored, written))
    return int(not values.equal(stored, written))
