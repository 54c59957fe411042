"""Works out what the converters of a state would do to values that they never see.

Those are the writes and the inputs in the plan of a graph that runs in supersteps.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from perdure_protocol.errors import PerdureError
from perdure_protocol.normal_form import entry
from perdure_protocol.patches import same
from perdure_protocol.records import Json
from perdure_strategies.graph.framework import Values


@dataclass
class Conversion:
    """The branches of a fan-out share one, so that none has to convert the whole state again."""

    before: Values
    after: Values
    schemas: tuple[Json, Json]
    run_converters: Callable[[Values], Values]
    convert: Callable[[Values], Values]
    """It runs the converters, and checks the result too."""
    _left_alone: dict[tuple[str, Json], bool] = field(default_factory=dict)

    def written(self, name: str, value: Json) -> list[tuple[str, Json]]:
        """What a write of that value would be to the converted state."""
        key = name, value if value is None or isinstance(value, bool) else ...
        if key not in self._left_alone:
            self._left_alone[key] = self._leaves_alone(*key)
        if self._left_alone[key]:
            return [(name, value)]
        return [
            (each, new)
            for each, new in self.convert({**self.before, name: value}).items()
            if each == name or not same(new, self.after.get(each))
        ]

    def replaced_in(self, given: Json) -> Iterator[Json]:
        """The numbers and texts in it that the state held, and that others have replaced."""
        return (each for each in _leaves(given) if each in self._replaced)

    @cached_property
    def _replaced(self) -> set[Json]:
        before, after = {*_leaves(self.before)}, {*_leaves(self.after)}
        return before - after if after - before else set()

    def _leaves_alone(self, name: str, value: Json) -> bool:
        """Whether the field keeps such a value, and nothing is made of it. `...` stands for any."""
        was, now = (
            [entry(each, "properties", dict).get(name), entry(each, "$defs", dict)]
            for each in self.schemas
        )
        looks: list[str] = []
        value = _Probe(looks) if value is ... else value
        try:
            usual, tried = map(self.run_converters, (self.before, self.before | {name: value}))
            untouched = tried.pop(name, ...) is value and not looks
            usual = {each: usual[each] for each in usual if each != name}
            return untouched and was[0] is not None and was == now and same(usual, tried)
        except (PerdureError, TypeError, ValueError):
            return False


def _leaves(value: Json) -> Iterator[Json]:
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif value and value is not True:
        yield value


class _Probe:
    """Stands for any value of a field, and notes whether a converter looks at it. It cannot notice
    `is`, and so does not stand for None, True or False."""

    def __init__(self, looks: list[str]) -> None:
        self._looks = looks

    def __deepcopy__(self, memo: object) -> "_Probe":
        return self

    def __getattribute__(self, name: str) -> Any:
        if name != "__deepcopy__":
            object.__getattribute__(self, "_looks").append(name)
        return object.__getattribute__(self, name)

    def _look(self, *_: object) -> Any:
        raise TypeError(self._looks)

    __bool__ = __eq__ = __format__ = __repr__ = __len__ = __iter__ = __int__ = __float__ = _look
