"""Validates each value of a state once: when it comes in, or when a node changes it."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from perdure_protocol import patches
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json
from perdure_strategies.state import values
from perdure_strategies.state.changes import Built, Changing
from perdure_strategies.state.codec import Codec, S, Written
from perdure_strategies.state.losses import retypings
from perdure_strategies.state.past import Past
from perdure_strategies.state.rebuilt_schema import JsonForm
from perdure_strategies.state.validators import Accepting, Restoring


@dataclass(frozen=True)
class Origin:
    """A state as a node was given it."""

    value: Json
    objects: dict[int, object]
    """The models and dataclasses in it, by id. Any other that is there later, the node built."""


class WholeModel(Codec[S]):
    """Goes through the whole of a state each time. This defines what a load and a save give."""

    takes_objects = False
    """Whether `enter` also takes a mapping, whose values would lose their classes as plain JSON."""

    @property
    def has_validators(self) -> bool:
        return any(each.mode != "default" for each in self._core.validators)

    @cached_property
    def _checks_changes(self) -> bool:
        """A default other than None is allowed only where no node has set it."""
        return any(
            each.mode != "default" or each.default is not None for each in self._core.validators
        )

    def show(self, value: Json) -> S:
        """Loads a state for a reader, whose class may lack fields or add some, but not both:
        a renamed field would then show its default as if that were the run's value."""
        state = self.load(value)
        if self.cls.model_fields.keys() - state.model_fields_set:
            self._refuse_strays(value, state)
        return state

    def verify(self, value: Json) -> None:
        """Loads a state, with what it keeps for another framework. Raises InvalidValue."""
        getattr(self.load(value), "_verify", lambda: None)()

    # From outside the run

    def validate(self, value: Json) -> S:
        """Validates new JSON, as pydantic would."""
        return self._validate(value, Accepting())

    def recheck(self, value: Json, before: Json = None) -> S:
        """Validates JSON that other code has validated, as far as it differs from `before`.

        The validators may refuse it, or work out a derived value, but add nothing a second time.
        """
        return self._changed(value, self._form_of(value), before, Built(everything=True))[0]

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

    def enter(self, input: Any) -> Json:
        """Stores a caller's input that is an instance of the class. See `takes_objects`."""
        return self.save(input)[0]

    def strays(self, value: Json, state: S) -> Iterator[tuple[str, Json]]:
        """The names and values that reading `value` as `state` has left out."""
        return values.strays(value, state)

    def accept(self, value: Json, *, validated: bool = False) -> Json:
        """Parses a whole state, and returns it as it is to be stored."""
        return self.store(self.parse(value, validated=validated))

    def amend(self, before: Json, value: Json, built: Collection[str] = ()) -> Json:
        """Accepts an edit of a stored state. `built` names the classes that it was given as."""
        return self.store(self.amended(before, value, built))

    def amended(self, before: Json, value: Json, built: Collection[str] = ()) -> S:
        state, _ = self._changed(value, self._form_of(before), before, Built.named(built))
        self._refuse_strays(value, state)
        return state

    def _refuse_strays(self, value: Json, state: S) -> None:
        if unknown := [name for name, _ in self.strays(value, state)]:
            raise InvalidValue(self._lacks(unknown))

    def _lacks(self, names: list[str]) -> str:
        listed = ", ".join(f"'{name[:100]}'" for name in names[:10])
        fields = ", ".join(self.cls.model_fields)
        return f"{self.cls.__name__} has no field {listed}. Its fields are: {fields}"

    # From a node

    def origin(self, value: Json, state: S) -> Origin:
        """Call it before a node gets `state`, which was loaded from `value`."""
        return Origin(value, {id(each): each for each in self._objects(state)})

    def save(self, state: S, origin: Origin | None = None) -> tuple[Json, S]:
        """Validates what has changed since `origin`. Returns the JSON, and what that loads as."""
        written, before = self._written(state), origin and origin.value
        self._warn_of(retypings(state, written.state, before, written.value, []))
        if self._checks_changes and not patches.same(before, written.as_left):
            valid = self._validated(state, written, origin)
            if not values.equal(valid, written.state):
                written = self._written(valid)
        return written.value, written.state

    def _objects(self, state: S) -> Iterable[object]:
        """The objects in a state that may have validators."""
        nested = any(each.owner is not self.cls for each in self._core.validators)
        deep = self._checks_changes and (nested or "$ref" in self.schema)
        return values.objects(state) if deep else [state]

    def _validated(self, state: S, written: Written, origin: Origin | None) -> S:
        built, before = Built(everything=True), None
        if origin is not None:
            raw = {each.given for each in written.differences}
            new = (each for each in self._objects(state) if id(each) not in origin.objects)
            built, before = Built.by_a_node(new, raw), origin.value
        form = self._core.forms[0] if self._is_last_resort(written.form) else written.form
        try:
            valid, warnings = self._changed(written.as_left, form, before, built)
        except InvalidValue:
            if written.form.serializers is None:
                raise
            # A validator that reads a serializer's output cannot judge the value without it.
            own = self._core.forms[0]
            self._validate(self._dump(state, own), Restoring(own.decoders))
            valid, warnings = self._changed(written.as_left, form, before, built, excuse=True)
        for warning in warnings:
            self.warn(warning)
        return valid

    def _changed(
        self, value: Json, form: JsonForm, before: Json, built: Built, *, excuse: bool = False
    ) -> tuple[S, list[str]]:
        """Validates `value`, running each validator on what differs from `before`."""
        past = Past(Restoring(form.decoders))
        if before is not None and self._core.validators:
            past = Past(Restoring(self._form_of(before).decoders if self._core.readers else ()))
            self._validate(before, past)
        unpaired = () if form.serializers is None else self._core.readers
        changing = Changing(Restoring(form.decoders), past, built, unpaired, excuse)
        return self._validate(value, changing), changing.warnings
