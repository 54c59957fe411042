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
from perdure_strategies.state.values import as_text, equal, objects

Mode = Literal["prepare", "before", "wrap", "plain", "after", "init", "default"]
"""`prepare` is a model validator of mode "before", and `init` a post-init method. `default` makes a
default that its own field would refuse."""

_MOST_TRIED = 100_000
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
    selects: bool = False
    """It is in a member of a union, so its verdict helps to pick the member."""

    retypes: bool = False
    """It was seen to give a value more than JSON holds, such as another type or a time zone."""
    remembers: bool = True
    """False if it sees more than the value that it is given, so that no trial holds for another."""

    def __post_init__(self) -> None:
        self.tried: set[int] = set()
        """Hashes of the values to which it gave nothing of the kind."""

    def __call__(self, value: Any, *more: Any) -> Any:
        return CURRENT.get().apply(Invocation(self, value, more))

    def learn(self, key: int, value: Any, result: Any) -> None:
        """`result` holds the same data as `value`, and may hold it in another way."""
        self.retypes = self.retypes or (result is not value and _looks(value) != _looks(result))
        if len(self.tried) >= _MOST_TRIED:
            self.tried.clear()
        if self.remembers:
            self.tried.add(key)


def _looks(value: Any) -> object:
    held = [value, *objects(value)]
    private = repr([getattr(each, "__pydantic_private__", None) for each in held])
    attributes = [{*getattr(each, "__dict__", ())} for each in held]
    return type(value), repr(value), attributes, private, len({*map(id, held)})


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
    def key(self) -> int:
        return hash(self.value if type(self.value) is str else as_text(self.value))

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

    def run_on_copy(self) -> Any:
        return self.run(copy.deepcopy(self.value), self._inner and self._read)

    def run_typed(self, *, trips: tuple[type[Exception], ...] = TRIPS) -> Any:
        """Gives a parser a date as a date, as Python code would, or the JSON if it `trips`."""
        with suppress(*trips):
            if (declared := self.declared(self.value)) is not NOTHING:
                return self.run(declared, self._read)
        return self.run_on_copy()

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

    def declared(self, value: Any) -> Any:
        """Some JSON as a parser's declared type. NOTHING if that is the same, or holds objects."""
        flat = not any(isinstance(part, dict) for part in _nested(value))
        if self._inner and self.validator.field and flat:
            with suppress(ValidationError), running(Restoring(trials=False)):
                declared = self._inner(value)
                return NOTHING if repr(declared) == repr(value) else declared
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
    they do to its data is undone. Only a trial tells them from the rest, so each value gets one.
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
        if not self.trials or ((key := call.key) in validator.tried and not validator.retypes):
            return value
        try:
            result = call.run_typed(trips=(Exception,))
        except (Exception, Fail):
            if validator.selects and not call.is_default:
                raise
            result = value
        result = without_repeats(value, result, NOTHING, lambda name, part: True)
        validator.learn(key, value, result)
        return result if validator.retypes else value  # As the next load will, with no trial.
