"""Stands between pydantic and each of the user's validators, so that a pass can hold it back.

A validator runs when a value comes in or changes. A stored value has been through it already, and a
second run could change it again, as one that adds a fee would.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from perdure_protocol.errors import Fail
from perdure_strategies.state.repeats import NOTHING, without_repeats
from perdure_strategies.state.values import alike, as_text, equal, objects, parts

Mode = Literal["prepare", "before", "wrap", "plain", "after", "init", "default"]
"""`prepare` is a model validator of mode "before", and `init` a post-init method. `default` makes a
default that its own field would refuse."""

_EMPTY: tuple[object, ...] = (None, 0, "", [], {}, (), set())
TRIPS = (TypeError, AttributeError)
"""What a function raises if it is given another type than it expects. That is no verdict."""


@dataclass(eq=False)
class Validator:
    """One use of a user's function in a class's schema. Pydantic calls this in its place."""

    function: Callable[..., Any]
    mode: Mode
    owner: type | None
    field: str | None
    """None if it takes the whole of its owner."""
    default: Any = NOTHING
    """The field's default, if pydantic leaves that unvalidated."""
    builds: bool = False
    """The declared type is too loose to say what the function makes of the JSON."""
    selects: bool = False
    """It is in a member of a union, so its verdict helps to pick the member."""

    def __post_init__(self) -> None:
        self.retypes: dict[type, bool] = {}
        """By the type of a value: whether the function was seen to give it more than JSON holds."""

    def __call__(self, value: Any, *more: Any) -> Any:
        return CURRENT.get().apply(Invocation(self, value, more))

    def learn(self, value: Any, result: Any) -> None:
        """Notes whether the function retypes a value. An empty one cannot rule that out."""
        kind = type(value)
        if self.retypes.get(kind) or (kind in self.retypes and parts(value) is not None):
            return
        dressed = alike(value, result) and repr(value) != repr(result)  # As with a time zone.
        retypes = dressed or _outline(value) != _outline(result)
        if retypes or not any(equal(value, empty) for empty in _EMPTY):
            self.retypes[kind] = retypes


def _outline(value: Any) -> object:
    inner = {type(part) for part in (parts(value) or {}).values()}
    return type(value), inner, set(getattr(value, "__dict__", ()))


class Invocation:
    """One value that has reached a validator."""

    def __init__(self, validator: Validator, value: Any, more: tuple[Any, ...]) -> None:
        self.validator, self.value = validator, value
        self._inner: Callable[[Any], Any] | None = None
        if validator.mode in ("before", "wrap", "plain", "default"):
            self._inner, more = more[0], more[1:]
        self._info = more
        self._skipped = NOTHING

    @property
    def parses(self) -> bool:
        """Whether the function is given the JSON, before the declared type has read it."""
        return self.validator.mode in ("prepare", "before", "wrap", "plain")

    @property
    def siblings(self) -> Any:
        """The fields before this one, if the function can read them from its `info`."""
        return getattr(self._info[0], "data", None) if self._info else None

    @property
    def is_default(self) -> bool:
        default = self.validator.default
        return default is not NOTHING and as_text(self.value) == as_text(default)

    def skip(self) -> Any:
        """The value as it would be with no validator. It is worked out once, since in a recursive
        model the cost would double at each level."""
        if self._inner is None:
            return self.value
        if self._skipped is NOTHING:
            try:
                self._skipped = self._inner(self.value)
            except ValidationError as error:
                self._skipped = error
        if isinstance(self._skipped, ValidationError):
            raise self._skipped
        return self._skipped

    def run(self, value: Any, inner: Callable[..., Any] | None = None) -> Any:
        function, inner = self.validator.function, inner or self._inner
        if self.validator.mode == "wrap":
            return function(value, inner, *self._info)
        result = function(value, *self._info)
        return inner(result) if inner and self.validator.mode == "before" else result

    def run_on_copy(self, *, typed: bool = False) -> Any:
        """With `typed`, a parser gets a date as a date, as it does from Python code."""
        if typed and self._inner and self.validator.field:
            with suppress(*TRIPS):
                if (declared := self._declared()) is not NOTHING:
                    return self.run(declared, self._read)
        return self.run(copy.deepcopy(self.value), self._inner and self._read)

    def run_again(self, result: Any) -> Any:
        """Runs only this function, on what it has made."""
        with running(Restoring(trials=False)):
            if self._inner is None:
                return self.run(result)
            if next(objects(result), None) is None:
                with suppress(*TRIPS):
                    return self.run(result)
            return self.run(to_jsonable_python(result, by_alias=False, fallback=repr))

    def _read(self, value: Any, *more: Any) -> Any:
        assert self._inner is not None
        unchanged = type(value) is type(self.value) and equal(value, self.value)
        return copy.deepcopy(self.skip()) if unchanged else self._inner(value, *more)

    def _declared(self) -> Any:
        """The value as its declared type, unless that is the JSON itself, or holds models."""
        assert self._inner is not None
        if not any(isinstance(part, dict) for part in _nested(self.value)):
            with suppress(ValidationError), running(Restoring(trials=False)):
                declared = self._inner(self.value)
                return NOTHING if repr(declared) == repr(self.value) else declared
        return NOTHING

    def or_default(self, *, allowed: bool) -> Any:
        try:
            return self.skip()
        except ValidationError:
            if self.is_default and (allowed or self.value is None):
                return self.validator.function()
            raise


def _nested(value: Any) -> list[Any]:
    found = [value]
    for each in found:
        found += each if isinstance(each, list) else []
    return found


class Pass(Protocol):
    """One validation of a whole value."""

    def apply(self, call: Invocation) -> Any: ...


CURRENT: ContextVar[Pass] = ContextVar("perdure_validation")


@contextmanager
def running(how: Pass) -> Iterator[None]:
    token = CURRENT.set(how)
    try:
        yield
    finally:
        CURRENT.reset(token)


class Accepting:
    """A pass over a value from outside, in which every validator runs."""

    def apply(self, call: Invocation) -> Any:
        if call.validator.mode == "default":
            return call.or_default(allowed=False)
        return call.run(call.value)


@dataclass
class Restoring:
    """A pass over a stored value, which must come back as it was.

    Some validators give a value its type, as `Path(text)` does. These run on a copy, and whatever
    they do to its data is undone. Only a trial tells them from the rest, so each gets one.
    """

    decoders: Collection[Validator] = ()
    """These run, to read what the user's serializers wrote."""
    trials: bool = True
    parsed: bool = False
    """Set if some value could be read only by its validator."""

    def apply(self, call: Invocation) -> Any:
        validator = call.validator
        if validator in self.decoders:
            return call.run(call.value)
        if validator.mode == "default":
            return call.or_default(allowed=True)
        try:
            value = call.skip()
        except ValidationError:
            with suppress(*TRIPS, LookupError):
                self.parsed = True
                return call.run_on_copy()
            raise
        retypes = validator.mode != "prepare" and validator.retypes.get(type(value), True)
        if not (self.trials and (retypes or validator.builds or validator.selects)):
            return value
        try:
            result = call.run_on_copy(typed=True)
        except (Exception, Fail):
            if validator.selects and not call.is_default:
                raise
            validator.retypes.setdefault(type(value), call.is_default or not call.parses)
            return value
        validator.learn(value, result)
        return without_repeats(value, result, NOTHING, lambda name, part: True)
