"""Turns a user's state into JSON and back, so that the next node sees what the last one left."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json, to_jsonable_python

from perdure_protocol import patches
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, explain
from perdure_protocol.state_schema import StateSchema
from perdure_strategies.state import values
from perdure_strategies.state.changes import Changing
from perdure_strategies.state.losses import Difference, differences, retypings
from perdure_strategies.state.schema import Form, Schema
from perdure_strategies.state.validators import CURRENT, Accepting, Pass, Restoring, Seen, Validator

logger = logging.getLogger("perdure.state")

S = TypeVar("S", bound=BaseModel)

_MOST_WARNINGS = 100


@dataclass(frozen=True)
class Origin:
    """A state as a node was given it."""

    value: Json
    objects: dict[int, object]
    """The models and dataclasses in it, by id. Any other that is there later, the node built."""


class _Stored(NamedTuple):
    value: Json
    state: Any
    """What `value` loads as."""
    form: Form
    differences: list[Difference]


class StateModel(Generic[S]):
    """`load` reads JSON that this class wrote, and `accept` reads JSON from anywhere else."""

    def __init__(self, cls: type[S]) -> None:
        self.cls = cls
        self._warned: set[str] = set()

    @cached_property
    def schema(self) -> Json:
        return self.cls.model_json_schema(by_alias=False, schema_generator=StateSchema)

    @cached_property
    def _core(self) -> Schema:
        return Schema(self.cls)

    # Reading

    def load(self, value: Json) -> S:
        """The state that was saved as `value`. Its validators do not change it again."""
        return self._load(value)[0]

    def _load(self, value: Json) -> tuple[S, Form]:
        """Reads `value` in the first form that would write it, or else in the nearest."""
        forms, found, errors = self._core.forms, [], []
        for form in forms:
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

    def _form_of(self, value: Json) -> Form:
        return self._load(value)[1] if len(self._core.forms) > 1 else self._core.forms[0]

    def reread(self, value: Json) -> tuple[S, Json, bool]:
        """Loads JSON that another class wrote. Also returns it as this class would write it, and
        whether it could be read only by validators that have no serializer to undo."""
        state, form = self._load(value)
        return state, self._dump(state, form), not form.decoders <= self._core.paired.keys()

    def show(self, value: Json) -> S:
        """Loads a state for a reader, whose class may lack fields or add some, but not both:
        a renamed field would then show its default as if that were the run's value."""
        state = self.load(value)
        if self.cls.model_fields.keys() - state.model_fields_set:
            self._refuse_strays(value, state)
        return state

    def origin(self, value: Json, state: S) -> Origin:
        """Call it before a node gets `state`, which was loaded from `value`."""
        return Origin(value, {id(each): each for each in self._objects(state)})

    def _objects(self, state: S) -> Iterable[object]:
        """The objects in a state that may have validators."""
        nested = any(each.owner is not self.cls for each in self._core.validators)
        recursive = self._core.validators and "$ref" in self.schema
        return values.objects(state) if nested or recursive else [state]

    # Taking values from outside

    @property
    def has_validators(self) -> bool:
        return any(each.mode != "default" for each in self._core.validators)

    def validate(self, value: Json) -> S:
        """Validates JSON from outside the run, as pydantic would."""
        return self._validate(value, Accepting())

    def parse(self, value: Json, *, validated: bool = False) -> S:
        """Like `validate` or `recheck`, but a field that the model lacks is an error."""
        try:
            state = self.recheck(value) if validated else self.validate(value)
        except InvalidValue as error:  # A missing field may be a misspelt one.
            known = {*self.cls.model_fields, *self.cls.model_json_schema().get("properties", ())}
            closed = isinstance(value, dict) and self.cls.model_config.get("extra") is None
            if closed and (unknown := [name for name in value if name not in known]):
                raise InvalidValue(f"{error}; and {self._lacks(unknown)}") from None
            raise
        self._refuse_strays(value, state)
        return state

    def accept(self, value: Json) -> Json:
        """Parses a whole state, and returns it as it is to be stored."""
        return self.store(self.parse(value))

    def amend(self, before: Json, value: Json, *, validated: bool = False) -> Json:
        """Accepts a change to a stored state. With `validated`, the new values may have been."""
        state, _ = self._changed(value, self._form_of(before), before, lambda _: validated)
        self._refuse_strays(value, state)
        return self.store(state)

    def recheck(self, value: Json) -> S:
        """Loads a state that other code has validated. Our validators may refuse or tidy it."""
        return self._changed(value, self._form_of(value), None, lambda _: True)[0]

    # Writing

    def store(self, state: S, *, strict: bool = True) -> Json:
        """The JSON for a value that is known to be valid. Unless `strict`, any loss only warns."""
        return self._checked(state, strict=strict).value

    def outgoing(self, instance: S) -> Json:
        """The JSON of a message or an answer, by alias, as any other sender would write it."""
        return self._write(instance, self._checked(instance, strict=False).form, by_alias=True)

    def save(self, state: S, origin: Origin | None = None) -> tuple[Json, S]:
        """Validates what has changed since `origin`. Returns the JSON, and what that loads as."""
        stored = self._checked(state)
        self._warn_of(retypings(state, stored.state, origin and origin.value, stored.value, []))
        if self._core.validators and not (origin and patches.same(origin.value, stored.value)):
            valid = self._validated(state, stored, origin)
            if not values.equal(valid, stored.state):
                stored = self._checked(valid)
        return stored.value, stored.state

    def _validated(self, state: S, stored: _Stored, origin: Origin | None) -> S:
        given = origin.objects if origin else {}
        built = {type(each) for each in self._objects(state) if id(each) not in given}

        def ran(validator: Validator) -> bool:
            if (owner := validator.owner) is None:
                return bool(built)
            on_assignment = getattr(owner, "model_config", {}).get("validate_assignment")
            return bool(on_assignment) or any(issubclass(cls, owner) for cls in built)

        before = origin and origin.value
        try:
            valid, warnings = self._changed(stored.value, stored.form, before, ran)
        except Exception:
            if stored.form.serializers is None:
                raise
            # A validator that reads a serializer's output cannot judge the value without it.
            own = self._core.forms[0]
            self._validate(self._dump(state, own), Restoring(own.decoders))
            valid, warnings = self._changed(stored.value, stored.form, before, ran, excuse=True)
        for warning in warnings:
            self.warn(warning)
        return valid

    def _changed(
        self,
        value: Json,
        form: Form,
        before: Json,
        ran: Callable[[Validator], bool],
        *,
        excuse: bool = False,
    ) -> tuple[S, list[str]]:
        """Validates `value`, running each validator on what differs from `before`."""
        old: Seen = defaultdict(list)
        if before is not None and self._core.validators:
            decoders = self._load(before)[1].decoders if self._core.paired else form.decoders
            self._validate(before, Restoring(decoders, seen=old))
        unpaired = {} if form.serializers is None else self._core.paired
        changing = Changing(
            Restoring(form.decoders),
            old,
            lambda each: ran(each) or each in unpaired,
            excused=unpaired if excuse else (),
        )
        return self._validate(value, changing), changing.warnings

    def _checked(self, state: S, *, strict: bool = True) -> _Stored:
        """Writes a state in the form that keeps it best. Raises or warns of what that loses."""
        stored = min(self._candidates(state), key=lambda each: len(each.differences))
        if strict and (fatal := next((d for d in stored.differences if d.fatal), None)):
            raise InvalidValue(str(fatal))
        self._warn_of(stored.differences)
        if stored.form.serializers is not None:
            self._warn_of_serializers(state, stored.value)
        if stored.differences:
            return stored._replace(value=self._dump(stored.state, stored.form))
        return stored

    def _candidates(self, state: S) -> Iterator[_Stored]:
        errors, tried = [], []
        for form in {form.serializers: form for form in self._core.forms}.values():
            try:
                value = self._dump(state, form)
                back, read_as = self._load(value)
            except Exception as error:
                errors.append(error)
                continue
            tried.append(_Stored(value, back, read_as, list(differences(state, back))))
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

    def warn(self, message: str) -> None:
        """Logs a warning, once for this model."""
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            logger.warning("%s", message)

    # Pydantic

    def _validate(self, value: Json, how: Pass) -> S:
        text, validator, token = to_json(value), self._core.validator, CURRENT.set(how)
        state: S
        try:
            if values.BINARY_IN_JSON in text:
                given = values.with_binary(value)
                state = validator.validate_python(given, strict=False, by_name=True)
            else:
                state = validator.validate_json(text, by_name=True)
        except ValidationError as error:
            raise InvalidValue(explain(error)) from None
        finally:
            CURRENT.reset(token)
        return state

    def _dump(self, state: S, form: Form) -> Json:
        try:
            value = self._write(state, form)
        except Exception:  # The user's serializer may raise anything.
            raise InvalidValue(self._blame(state, form)) from None
        return values.with_sets_sorted(value, state) if self._has_sets else value

    def _write(self, state: S, form: Form, **options: Any) -> Json:
        options = {"round_trip": True, "by_alias": False, "warnings": False} | options
        kept = form.serializers
        serializer = state.__pydantic_serializer__ if kept is None else self._core.serializer(kept)
        try:
            return serializer.to_python(state, mode="json", **options)
        except ValueError:
            written = serializer.to_python(state, **options)
            return to_jsonable_python(values.without_binary(written))

    def _blame(self, state: S, form: Form) -> str:
        for name, _ in state:
            try:
                self._write(state, form, include={name})
            except Exception as error:
                return (
                    f"field '{name}' holds something that is not JSON ({error}). "
                    "Keep live objects in ctx.deps, and only data in the state"
                )
        return f"{type(state).__name__} cannot be written as JSON"

    @cached_property
    def _has_sets(self) -> bool:
        return b'"uniqueItems"' in to_json(self.schema)

    def _refuse_strays(self, value: Json, state: S) -> None:
        if unknown := [name for name, _ in values.strays(value, state)]:
            raise InvalidValue(self._lacks(unknown))

    def _lacks(self, names: list[str]) -> str:
        listed = ", ".join(f"'{name[:100]}'" for name in names[:10])
        fields = ", ".join(self.cls.model_fields)
        return f"{self.cls.__name__} has no field {listed}. Its fields are: {fields}"


def _misses(stored: Json, written: Json) -> int:
    """How many of the values in `stored` are not in `written`, which may have more fields."""
    if stored == written:
        return 0
    if isinstance(stored, dict) and isinstance(written, dict):
        return sum(
            _misses(item, written[key]) if key in written else 1 for key, item in stored.items()
        )
    if isinstance(stored, list) and isinstance(written, list) and len(stored) == len(written):
        return sum(map(_misses, stored, written))
    return int(not values.equal(stored, written))
