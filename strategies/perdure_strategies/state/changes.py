"""Validates a changed state, running each of the user's validators on what is new to it.

Some values hold parts that have been validated: a model with one changed field, or one that a node
built. A validator of such a value runs, and may refuse it. A change that it would make again and
again, such as adding a fee, is kept only in the new parts. One that settles, such as working out a
total, is kept anywhere.
"""

import copy
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from perdure_strategies.state.past import Past
from perdure_strategies.state.repeats import NOTHING, nudged, without_repeats
from perdure_strategies.state.validators import TRIPS, Invocation, Restoring, Validator
from perdure_strategies.state.values import alike, as_text, equal, is_object, parts, put


@dataclass
class Built:
    """The new values that have been through their validators already, as a model's were."""

    classes: dict[str, set[object] | None] = field(default_factory=dict)
    """By name, each with the scalars that its new objects hold, if those are known."""
    everything: bool = False
    in_node: bool = False
    raw: Collection[bytes] = ()
    """What a node left as plain JSON for its field to read, such as a date as text."""

    @classmethod
    def named(cls, classes: Collection[str]) -> Self:
        return cls(dict.fromkeys(classes))

    @classmethod
    def by_a_node(cls, objects: Iterable[Any], raw: Collection[bytes]) -> Self:
        held: dict[str, set[object]] = {}
        for each in objects:
            scalars = {form for value in _scalars(parts(each)) for form in _forms(value)}
            for base in type(each).__mro__:
                held.setdefault(base.__name__, set()).update(scalars)
        return cls({**held}, in_node=True, raw=raw)

    def covers(self, call: Invocation) -> bool:
        if self.everything or (owner := call.validator.owner) is None:
            return self.everything or bool(self.classes)
        if self.in_node and getattr(owner, "model_config", {}).get("validate_assignment"):
            return True
        if (held := self.classes.get(owner.__name__, set())) is None:
            return True
        scalar = call.validator.mode == "after" and isinstance(
            call.value, str | int | float | Decimal
        )
        return not held.isdisjoint(_forms(call.value)) if scalar else owner.__name__ in self.classes


def _scalars(value: Any) -> Iterator[Any]:
    """The scalars and keys in a value, outside the objects that it holds."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, str | bytes) or not isinstance(value, Collection):
        yield from () if is_object(value) else [value]
    else:
        yield from (scalar for item in value for scalar in _scalars(item))


def _forms(scalar: Any) -> list[object]:
    """A validator may have given it another type than the one that it is loaded as."""
    return [as_text(scalar), *([scalar] if isinstance(scalar, int | float | Decimal) else [])]


@dataclass
class Changing:
    restoring: Restoring
    past: Past
    built: Built
    unpaired: Collection[Validator]
    """These may be there to read a serializer's output, and that serializer was left out."""
    excuse_unpaired: bool
    warnings: list[str] = field(default_factory=list)

    def apply(self, call: Invocation) -> Any:
        validator, value = call.validator, call.value
        passed, unpaired = self.past.passed[validator], validator in self.unpaired
        ran = unpaired or self.built.covers(call)
        settled = validator in self.restoring.decoders or (unpaired and self.excuse_unpaired)
        if settled or (ran and call.is_default) or self._has_passed(call):
            return self.restoring.apply(call)
        if validator.mode == "default":
            return call.or_default(allowed=False)
        try:
            result = self._run(call, ran=ran)
        except (*TRIPS, LookupError) as error:
            return self._after_tripping(call, error, ran=ran)
        if not (ran or parts(value) is not None or passed.has_part_of("", value)):
            return result
        try:
            value = call.skip()
        except ValidationError:  # Only the function can read it.
            return result
        if not alike(value, result):
            return self._settle(call, value, result, ran=ran)
        validator.learn(call.key, value, result)
        return result

    def _has_passed(self, call: Invocation) -> bool:
        return self.past.passed[call.validator].has(call.value, self.past.siblings(call))

    def _run(self, call: Invocation, *, ran: bool) -> Any:
        """What a person wrote is JSON. What Python code left is typed, unless it is raw."""
        if (
            not (call.parses and (ran or self.built.in_node))
            or as_text(call.value) in self.built.raw
        ):
            return call.run_on_copy()
        only_reads_json = ran
        for old, _ in self.past.passed[call.validator].values[:1]:
            try:
                if (declared := call.declared(old)) is not NOTHING:
                    call.run_again(declared)
            except Exception:
                only_reads_json = True
        return call.run_typed(trips=(Exception,) if only_reads_json else TRIPS)

    def _after_tripping(self, call: Invocation, error: Exception, *, ran: bool) -> Any:
        """A function that parses raw input may fail on a parsed value, and so give no verdict."""
        if not (call.parses and isinstance(error, TRIPS) and (ran or self.built.in_node)):
            raise ValueError(f"its validator raised {type(error).__name__}: {error}") from error
        if not ran:
            self._warn(call.validator, "", "cannot take what a node put in", ", so it is unchecked")
        return call.skip()

    def _settle(self, call: Invocation, value: Any, result: Any, *, ran: bool) -> Any:
        validator, second = call.validator, NOTHING
        try:
            second = call.run_again(nudged(value, copy.deepcopy(result)))
        except Exception as error:
            if call.parses and isinstance(error, TRIPS):
                second = result
        validated = partial(self._was_validated, validator, ran=ran)
        result = without_repeats(value, result, second, validated)
        if validator.field is None:
            self._check_fields(call, parts(value) or {}, result)
        elif ran and not alike(value, result):
            self._warn(validator, "", "changes", " in an object that it may have validated already")
        return result

    def _was_validated(self, validator: Validator, name: str, part: Any, *, ran: bool) -> bool:
        if not ran and (old := self.past.passed[validator].has_part_of(name, part)):
            self._warn(validator, name, "changes", _EACH_TIME)
        return ran or old

    def _check_fields(self, call: Invocation, left: dict[str, Any], result: Any) -> None:
        """Looks at what a function of a whole object did to the fields that a node set."""
        validator, now = call.validator, parts(result) or {}
        for name in (name for name in left if name in now and not alike(left[name], now[name])):
            holder = self.past.passed[validator].holders(name).get(as_text(left[name]))
            if validator.mode == "init" and _initializes(call, name, holder):
                put(result, name, left[name])
                self._warn(validator, name, "changes", _EACH_TIME)
            elif holder is None and isinstance(name, str):
                self._warn(
                    validator, name, "changes", " to something other than what was put there"
                )

    def _warn(self, validator: Validator, name: str, does: str, how: str) -> None:
        who = "The post-init method" if validator.mode == "init" else "A validator"
        owner = f" of {validator.owner.__name__}" if validator.owner else ""
        path = ".".join(dict.fromkeys(filter(None, [validator.field, name])))
        what = f"field '{path}'" if path else "its fields"
        self.warnings.append(f"{who}{owner} {does} {what}{how}.")


_EACH_TIME = " each time that it runs. Only the first time counts"


def _initializes(call: Invocation, name: str, holder: Any) -> bool:
    """Whether a post-init method gives a field its first value, rather than deriving it.

    `holder` is an old object with the same value in that field, if there is one.
    """
    if isinstance(call.value, BaseModel) and name not in call.value.model_fields_set:
        return False
    if holder is None:
        return True
    return not equal(getattr(call.run(copy.deepcopy(holder)), name), getattr(holder, name))
