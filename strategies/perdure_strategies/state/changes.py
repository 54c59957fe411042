"""Validates a changed state, running each of the user's validators on what is new to it.

A value that holds both new and validated parts, such as a model with one changed field, is
validated as a whole. A change that the validator would make again and again, such as adding a fee,
is then kept only in the new parts. One that it makes once, such as working out a total, is kept.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from pydantic import BaseModel, ValidationError

from perdure_strategies.state.validators import NOTHING, Call, Restoring, Seen, Validator, undone
from perdure_strategies.state.values import alike, as_text, equal, parts, put


class _Past:
    """The values that one validator has been through, indexed as far as they are asked for."""

    def __init__(self, seen: list[tuple[Any, Any]]) -> None:
        self.seen = seen
        self.holders = cache(self._holders)

    def has(self, value: Any, siblings: Any) -> bool:
        new = value, siblings
        return any(equal(new, old) or repr(new) == repr(old) for old in self._all[as_text(new)])

    def has_part_of(self, name: str, value: Any) -> bool:
        return any(part in self._parts for part in _named_parts(name, value))

    def _holders(self, name: str) -> dict[bytes, Any]:
        """The old objects, by what they held in that field."""
        return {as_text((parts(old) or {}).get(name)): old for old, _ in self.seen}

    @cached_property
    def _all(self) -> dict[bytes, list[Any]]:
        found = defaultdict(list)
        for old in self.seen:
            found[as_text(old)].append(old)
        return found

    @cached_property
    def _parts(self) -> set[tuple[str, bytes]]:
        return {part for old, _ in self.seen for part in _named_parts("", old)}


def _named_parts(name: str, value: Any) -> Iterator[tuple[str, bytes]]:
    yield name, as_text(value)
    for key, part in (parts(value) or {}).items():
        yield from _named_parts(key if isinstance(key, str) else name, part)


@dataclass
class Changing:
    restoring: Restoring
    old: Seen
    ran: Callable[[Validator], bool]
    """Whether it may have run on the new values too, as it has in an object that a node built."""
    excused: Collection[Validator] = ()
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._past = cache(lambda validator: _Past(self.old[validator]))

    def apply(self, call: Call) -> Any:
        validator, value = call.validator, call.value
        past, ran = self._past(validator), self.ran(validator)
        settled = validator in self.restoring.decoders or validator in self.excused
        if settled or (ran and call.is_default) or past.has(value, call.siblings):
            return self.restoring.apply(call)
        if validator.mode == "default":
            return call.or_default(allowed=False)
        try:
            result = call.run_on_copy(value)
        except Exception as error:
            if _is_verdict(call, error):
                raise
            return call.skip()
        if not (ran or parts(value) is not None or past.has_part_of("", value)):
            return result
        try:
            value = call.skip()
        except ValidationError:  # Only the function can read it.
            return result
        validator.learn(value, result)
        return result if alike(value, result) else self._settle(call, value, result)

    def _settle(self, call: Call, value: Any, result: Any) -> Any:
        validator = call.validator
        past, ran = self._past(validator), self.ran(validator)
        try:
            second = call.run_on_copy(result)
        except Exception as error:
            second = NOTHING if _is_verdict(call, error) else result

        def validated(name: str, part: Any) -> bool:
            if not ran and (old := past.has_part_of(name, part)):
                self._warn(validator, name, "each time that it runs. Only the first time counts")
            return ran or old

        result = undone(value, result, second, validated)
        if validator.field is None:
            self._check_fields(call, parts(value) or {}, result)
        elif ran and not alike(value, result):
            self._warn(validator, "", "in an object that it may have validated already")
        return result

    def _check_fields(self, call: Call, left: dict[str, Any], result: Any) -> None:
        """Looks at what a function of a whole object did to the fields that a node set."""
        validator, now = call.validator, parts(result) or {}
        for name in (name for name in left if name in now and not alike(left[name], now[name])):
            holder = self._past(validator).holders(name).get(as_text(left[name]))
            if validator.mode == "init" and _initializes(call, name, holder):
                put(result, name, left[name])
                self._warn(validator, name, "each time that it runs. Only the first time counts")
            elif holder is None:
                self._warn(validator, name, "to something other than what was put there")

    def _warn(self, validator: Validator, name: str, how: str) -> None:
        who = "The post-init method" if validator.mode == "init" else "A validator"
        owner = f" of {validator.owner.__name__}" if validator.owner else ""
        path = ".".join(dict.fromkeys(filter(None, [validator.field, name])))
        self.warnings.append(f"{who}{owner} changes field '{path}' {how}.")


def _initializes(call: Call, name: str, holder: Any) -> bool:
    """Whether a post-init method gives a field its first value, rather than deriving it.

    `holder` is an old object with the same value in that field, if there is one.
    """
    if isinstance(call.value, BaseModel) and name not in call.value.model_fields_set:
        return False
    return holder is None or not equal(
        getattr(call.run_on_copy(holder), name), getattr(holder, name)
    )


def _is_verdict(call: Call, error: Exception) -> bool:
    """False if a function that parses raw input has merely tripped over a parsed value."""
    parses = call.validator.mode in ("before", "wrap", "plain")
    return not (parses and isinstance(error, TypeError | AttributeError))
