"""Stands between pydantic and each of the user's validators, so that a pass can hold it back.

A validator runs when a value comes in or changes. A stored value has been through it already, and a
second run could change it again, as one that adds a fee would.
"""

import copy
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from perdure_protocol.errors import Fail
from perdure_strategies.state.values import alike, as_text, is_object, parts, put

Mode = Literal["before", "after", "wrap", "plain", "init", "default"]
NOTHING: Any = object()


@dataclass(eq=False)
class Validator:
    """One use of a user's function in a class's schema. Pydantic calls this in its place."""

    function: Callable[..., Any]
    mode: Mode
    """`init` is a post-init method. `default` makes a default that its own field would refuse."""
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
        """By the type of a value: whether the function was seen to make another type of it."""

    def __call__(self, value: Any, *more: Any) -> Any:
        return CURRENT.get().apply(Invocation(self, value, more))

    def learn(self, value: Any, result: Any) -> None:
        """Notes whether the function changes types. An empty container cannot rule that out."""
        retypes = _outline(value) != _outline(result)
        if retypes or parts(value) != {}:
            self.retypes[type(value)] = retypes or self.retypes.get(type(value), False)


def _outline(value: Any) -> object:
    inner = {type(part) for part in (parts(value) or {}).values()}
    return type(value), inner, set(getattr(value, "__dict__", ()))


class Invocation:
    """One value that has reached a validator."""

    def __init__(self, validator: Validator, value: Any, more: tuple[Any, ...]) -> None:
        self.validator, self.value, self._more = validator, value, more
        self._wraps = validator.mode in ("wrap", "plain", "default")

    @property
    def parses(self) -> bool:
        """Whether the function is given the JSON, before the declared type has read it."""
        return self.validator.mode in ("before", "wrap", "plain")

    @property
    def siblings(self) -> Any:
        """The fields before this one, if the function can read them from its `info`."""
        return getattr(self._more[-1], "data", None) if len(self._more) > self._wraps else None

    @property
    def is_default(self) -> bool:
        default = self.validator.default
        return default is not NOTHING and as_text(self.value) == as_text(default)

    def skip(self) -> Any:
        """The value as it would be with no validator."""
        return self._more[0](self.value) if self._wraps else self.value

    def run(self, value: Any) -> Any:
        more = self._more[1:] if self.validator.mode == "plain" else self._more
        return self.validator.function(value, *more)

    def run_on_copy(self, value: Any) -> Any:
        if self._wraps and value is not self.value:
            return self.run(to_jsonable_python(value, by_alias=False, fallback=repr))
        return self.run(copy.deepcopy(value))

    def or_default(self, *, allowed: bool) -> Any:
        try:
            return self.skip()
        except ValidationError:
            if self.is_default and (allowed or self.value is None):
                return self.validator.function()
            raise


class Pass(Protocol):
    """One validation of a whole value."""

    def apply(self, call: Invocation) -> Any: ...


CURRENT: ContextVar[Pass] = ContextVar("perdure_validation")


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

    def apply(self, call: Invocation) -> Any:
        validator = call.validator
        if validator in self.decoders:
            return call.run(call.value)
        if validator.mode == "default":
            return call.or_default(allowed=True)
        value = call.skip()
        retypes = validator.mode != "before" and validator.retypes.get(type(value), True)
        if not (self.trials and (retypes or validator.builds or validator.selects)):
            return value
        try:
            result = call.run_on_copy(call.value)
        except (Exception, Fail):
            if validator.selects and not call.is_default:
                raise
            return value
        validator.learn(value, result)
        return undone(value, result, NOTHING, lambda name, part: True)


def undone(
    value: Any, result: Any, second: Any, validated: Callable[[str, Any], bool], name: str = ""
) -> Any:
    """A validator's `result`, less its changes to parts that were `validated` before.

    A change stays if `second`, the result of another run, shows that it would not be made twice.
    """
    if alike(value, result) or (second is not NOTHING and alike(result, second)):
        return result
    old, new, later = parts(value), parts(result), parts(second) or {}
    if old is None or new is None or old.keys() != new.keys() or not _lines_up(value, result):
        return value if validated(name, value) else result
    for key in new:
        inner = key if isinstance(key, str) else name
        put(result, key, undone(old[key], new[key], later.get(key, NOTHING), validated, inner))
    return result


def _lines_up(value: Any, result: Any) -> bool:
    """Whether each part of `result` was made from the same part of `value`, and can be replaced."""
    if isinstance(result, list):
        before, after = [*map(as_text, value)], [*map(as_text, result)]
        return {*before}.isdisjoint(
            new for old, new in zip(before, after, strict=True) if new != old
        )
    same_class = type(value) is type(result) or not is_object(value)
    return same_class and (is_object(result) or isinstance(result, dict))
