"""Joins the copies of a state that parallel branches worked on."""

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any, ClassVar, get_args, get_origin

from pydantic import RootModel

from perdure_protocol import patches
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, Path, dotted
from perdure_strategies.state import annotations
from perdure_strategies.state.model import StateModel
from perdure_strategies.state.values import as_text, equal, is_object, parts, put


class Merge:
    """Says how to join a field that parallel branches change, as in `Annotated[int, Merge.sum]`.

    `function` joins two branches' values. It takes `(a, b)`, or `(before, a, b)` to be given the
    value that both began with. A branch that left the field alone takes no part.
    """

    sum: ClassVar["Merge"]
    """Keeps what each branch added to a number, or to the numbers in a dict."""
    union: ClassVar["Merge"]
    """Keeps what any branch added to a set, list or dict, once, and drops what any removed."""

    def __init__(
        self, function: Callable[[Any, Any], Any] | Callable[[Any, Any, Any], Any]
    ) -> None:
        self._function: Callable[..., Any] = function

    def _join(self, before: Any, values: list[Any]) -> Any:
        first = (before,) if _required(self._function) == 3 else ()
        return reduce(lambda a, b: self._function(*first, a, b), values)


def _required(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A builtin, such as `max`.
        return 2
    return sum(each.default is each.empty for each in parameters)


def _sum(before: Any, a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, Mapping):
        keys = _union(list(before or ()), list(a), list(b))
        return {key: _sum((before or {}).get(key), a.get(key), b.get(key)) for key in keys}
    return operator.add(a, b if before is None else b - before)


def _union(before: Any, a: Any, b: Any) -> Any:
    before, a, b = before or (), a or (), b or ()
    old, ours, theirs = ({as_text(item): item for item in each} for each in (before, a, b))
    both = ours.keys() & theirs.keys()
    kept = [item for text, item in (ours | theirs).items() if text in both or text not in old]
    if isinstance(a or b, Mapping):
        before, a, b = dict(before), dict(a), dict(b)
        changed = {k: v for k, v in b.items() if k not in before or not equal(v, before[k])}
        return {key: (a | changed)[key] if key in a else b[key] for key in kept}
    if isinstance(a or b, list):  # What was there twice stays there twice.
        kept = [i for i in before if as_text(i) in both] + [
            i for i in kept if as_text(i) not in old
        ]
    return type(a or b or before)(kept)


Merge.sum, Merge.union = Merge(_sum), Merge(_union)


def joined(model: StateModel[Any], base: Json, branches: Mapping[str, Json]) -> Json:
    """Merges the branches' changes to `base`. Raises Conflict, or InvalidValue for a `Merge`."""
    base, branches = after_rules(model, base, branches)
    for field in changed_alike(base, branches):
        model.warn(
            f"Two parallel branches made the same change to the number '{field}' of "
            f"{model.cls.__name__}, and it counts once. If each added to it, declare it as "
            "Annotated[..., Merge.sum]."
        )
    return patches.merge(base, branches)


def after_rules(
    model: StateModel[Any], base: Json, branches: Mapping[str, Json]
) -> tuple[Json, Mapping[str, Json]]:
    """The same states, each with the joined value of every field that has a `Merge`."""
    if not any(isinstance(part, Merge) for _, part in annotations.walk(model.cls)):
        return base, branches
    states = [model.load(value) for value in (base, *branches.values())]
    _join_fields([model.cls], states, [])
    base, *values = map(model.store, states)
    return base, dict(zip(branches, values, strict=True))


def changed_alike(base: Json, branches: Mapping[str, Json]) -> Iterator[str]:
    """The numbers that several branches set to one value, which a merge counts once."""
    seen = set()
    for value in branches.values():
        for kind, path, *arguments in patches.diff(base, value):
            if kind == "set" and _is_number(arguments[0]):
                if (change := (*path, arguments[0])) in seen:
                    yield dotted(path)
                seen.add(change)


def _is_number(value: Json) -> bool:
    if isinstance(value, str):  # A Decimal is written as text.
        return value.lstrip("-").replace(".", "", 1).isdecimal()
    return type(value) in (int, float)


def _join_fields(declared: list[Any], holders: list[Any], path: Path) -> None:
    """Gives all holders the joined value wherever a `Merge` is declared. The first is the base."""
    held = [parts(holder) or {} for holder in holders]
    fields = annotations.field_types(type(holders[0]))
    for key in dict.fromkeys(key for each in held for key in each):
        before, *after = (each.get(key) for each in held)
        changed = [value for value in after if not equal(value, before)]
        if len(changed) < 2:
            continue
        types = _flattened(fields.get(key) or _part_types(declared, key))
        here = path if isinstance(holders[0], RootModel) else [*path, key]
        if rule := next((each for each in types if isinstance(each, Merge)), None):
            try:
                value = rule._join(before, changed)
            except Exception as error:
                raise InvalidValue(
                    f"The Merge of '{dotted(here)}' raised {type(error).__name__}: {error}."
                ) from error
            for holder in holders:
                put(holder, key, value)
        elif all(type(each) is type(before) for each in after) and (
            is_object(before) or isinstance(before, dict)
        ):
            _join_fields(types, [before, *after], here)


def _part_types(declared: list[Any], key: Any) -> list[Any]:
    """What a dict's types declare of the value under a key."""
    typed = (annotations.field_types(each).get(key, []) for each in declared)
    mappings = (each for each in declared if _is_mapping(get_origin(each)))
    return [t for each in typed for t in each] + [
        t for each in mappings for t in get_args(each)[1:]
    ]


def _is_mapping(origin: Any) -> bool:
    return isinstance(origin, type) and issubclass(origin, Mapping)


def _flattened(types: list[Any]) -> list[Any]:
    """The types with what their unions, aliases and `Annotated` stand for, but not their items."""
    found = list(types)
    for each in found:
        origin = get_origin(each)
        if not (isinstance(origin, type) and hasattr(origin, "__len__")):
            found += (
                inner for inner in annotations.inside(each) if not any(inner is f for f in found)
            )
    return found
