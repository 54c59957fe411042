"""The difference between two JSON values, as a short list of operations.

    ["set", path, value]
    ["append", path, tail]                  to a list or a string
    ["remove", path]                        a key of a dict
    ["splice", path, start, count, items]   in a list, or in a string

A path is a list of keys and indexes. Values are never changed in place: `apply` copies the
containers along each path and shares the rest.
"""

from collections.abc import Iterator, Mapping
from itertools import compress, filterfalse, repeat
from operator import is_not
from typing import TypeAlias

from pydantic_core import to_json

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, Path, dotted
from perdure_protocol.text_edits import text_edits

Operation: TypeAlias = list[Json]
Patch: TypeAlias = list[Operation]

_APPEND_FROM_CHARS = 64  # A shorter string is set whole, which reads better in the log.
_SPLICE_FROM_CHARS = 256
_SPLICE_COST_CHARS = 40  # About what an operation takes besides its text.


def same(a: Json, b: Json) -> bool:
    """Equality as JSON has it: unlike `==`, 1 is not True and the order of keys counts."""
    # Strings make up most of a large state, and comparing them is far quicker than serializing.
    kind = type(a) if type(a) is type(b) else None
    if kind is str or kind is int:
        return bool(a == b)
    if kind is dict:
        return a is b or (list(a) == list(b) and all(map(same, a.values(), b.values())))
    if kind is list:
        return a is b or (len(a) == len(b) == _common_head(a, b))
    if isinstance(a, str) or isinstance(b, str):
        return bool(a == b)
    return a is b or to_json(a) == to_json(b)


def growth(old: Json, patch: Patch) -> int:
    """The bytes that a patch from `diff` adds to a value's JSON, within a few per operation."""
    total = 0
    for kind, path, *arguments in patch:
        was = old
        for key in path:
            was = was.get(key) if isinstance(was, dict) else was[key]
        if kind == "splice":
            was = was[arguments[0] : arguments[0] + arguments[1]]
        total += len(to_json(arguments[-1])) if arguments else 0
        total -= 1 if kind == "append" else len(to_json(was))
    return total


def diff(old: Json, new: Json, *, splice_text: bool = False) -> Patch:
    """With `splice_text`, an edit inside a long string is given by its offset. Such a patch is
    right only for `old` itself, so it must not be merged or applied to another value."""
    return list(_diff(old, new, [], splice_text))


def _diff(old: Json, new: Json, path: Path, splice_text: bool) -> Iterator[Operation]:
    if old is new:
        return
    if isinstance(old, dict) and isinstance(new, dict) and _keeps_order(old, new):
        yield from (["remove", [*path, key]] for key in filterfalse(new.__contains__, old))
        for key in compress(new, map(is_not, map(old.get, new, repeat(...)), new.values())):
            if key in old:
                yield from _diff(old[key], new[key], [*path, key], splice_text)
            else:
                yield ["set", [*path, key], new[key]]
    elif isinstance(old, list) and isinstance(new, list):
        yield from _diff_lists(old, new, path, splice_text)
    elif same(old, new):
        return
    elif _is_longer_text(old, new):
        yield ["append", path, new[len(old) :]]
    elif splice_text and (splices := _text_splices(old, new, path)):
        yield from splices
    else:
        yield ["set", path, new]


def _keeps_order(old: dict[str, Json], new: dict[str, Json]) -> bool:
    kept = [*filter(new.__contains__, old)]
    return kept == list(new)[: len(kept)]


def _is_longer_text(old: Json, new: Json) -> bool:
    both = isinstance(old, str) and isinstance(new, str)
    return both and len(old) >= _APPEND_FROM_CHARS and new.startswith(old)


def _text_splices(old: Json, new: Json, path: Path) -> Patch:
    """Empty unless both are long strings, and splices save enough to be worth applying."""
    both = isinstance(old, str) and isinstance(new, str)
    if not both or (shorter := min(len(old), len(new))) < _SPLICE_FROM_CHARS:
        return []
    edits = text_edits(old, new)
    saved = len(new) - sum(len(edit.text) + _SPLICE_COST_CHARS for edit in edits)
    return [["splice", path, *edit] for edit in edits] if saved > shorter // 8 else []


def _diff_lists(
    old: list[Json], new: list[Json], path: Path, splice_text: bool
) -> Iterator[Operation]:
    """Keeps the common head, and the old list's tail wherever it has moved to."""
    head = _common_head(old, new)
    old_end, new_end, appended = len(old), len(new), len(new)
    if head == len(old):
        new_end = appended = head
    else:
        places = range(len(new), head, -1)
        found = next((end for end in places if same(new[end - 1], old[-1])), None)
        if found is not None:
            new_end = appended = found
            tail = _common_head(old[head:][::-1], new[head:new_end][::-1])
            old_end, new_end = old_end - tail, new_end - tail
    paired = min(old_end, new_end)
    for index in range(head, paired):
        yield from _diff(old[index], new[index], [*path, index], splice_text)
    if old_end != new_end:
        yield ["splice", path, paired, old_end - paired, new[paired:new_end]]
    if appended < len(new):
        yield ["append", path, new[appended:]]


def _common_head(old: list[Json], new: list[Json]) -> int:
    """Successive states share most of their items, and those are passed over in C."""
    shorter = min(len(old), len(new))
    unshared = compress(range(shorter), map(is_not, old, new))
    return next((index for index in unshared if not same(old[index], new[index])), shorter)


def apply(value: Json, patch: Patch) -> Json:
    for kind, path, *arguments in patch:
        value = _apply(value, kind, path, arguments)
    return value


def _apply(value: Json, kind: str, path: Path, arguments: list[Json]) -> Json:
    if not path:
        if kind == "splice":
            start, count, items = arguments
            return value[:start] + items + value[start + count :]
        return value + arguments[0] if kind == "append" else arguments[0]
    key, *rest = path
    copy = value.copy()
    if kind == "remove" and not rest:
        del copy[key]
    elif kind == "set" and not rest:
        copy[key] = arguments[0]
    else:
        copy[key] = _apply(value[key], kind, rest, arguments)
    return copy


class Conflict(InvalidValue):
    """Two parallel branches made incompatible changes to one field."""

    def __init__(self, first: str, second: str, place: str) -> None:
        super().__init__(
            f"Branches '{first}' and '{second}' both changed '{place}', in different ways. Give "
            "each a field of its own, or append to a list."
        )
        self.first, self.second, self.place = first, second, place


def merge(base: Json, branches: Mapping[str, Json]) -> Json:
    """Merges the branches' changes to `base`. Appends go in order; clashes raise Conflict."""
    accepted: list[tuple[str, Operation]] = []
    for name, value in branches.items():
        others = list(accepted)
        for operation in diff(base, value):
            rivals = [(n, other) for n, other in others if _overlap(operation, other)]
            if operation[0] != "append" and any(same(operation, other) for _, other in rivals):
                continue
            for rival, other in rivals:
                if _conflict(operation, other):
                    raise Conflict(rival, name, dotted(min(operation[1], other[1], key=len)))
            accepted.append((name, operation))
    return apply(base, [operation for _, operation in accepted])


def _overlap(a: Operation, b: Operation) -> bool:
    return all(x == y for x, y in zip(a[1], b[1], strict=False))


def _conflict(a: Operation, b: Operation) -> bool:
    outer, inner = sorted((a, b), key=lambda operation: len(operation[1]))
    if outer[0] != "append" or not isinstance(outer[2], list):
        return True
    return bool(inner[1] == outer[1] and inner[0] != "append")


def overlay(value: Json, changes: Mapping[str, Json]) -> Json:
    """Sets fields by name, as `--set` and `--edit` do. A dotted name reaches into a field."""
    for name, new in changes.items():
        path = _locate(value, name)
        if path is None:
            raise InvalidValue(f"There is no field '{name}' to set.")
        value = apply(value, [["set", path, new]])
    return value


def pick(value: Json, name: str) -> Json:
    """The value under a dotted name, or None if there is none."""
    path = _locate(value, name)
    if path is None:
        return None
    for key in path:
        value = value.get(key) if isinstance(value, dict) else value[key]
    return value


def _locate(value: Json, name: str) -> Path | None:
    path: Path = []
    for part in name.split("."):
        if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            path.append(int(part))
            value = value[int(part)]
        elif isinstance(value, dict):
            path.append(part)
            value = value.get(part)
        else:
            return None
    return path
