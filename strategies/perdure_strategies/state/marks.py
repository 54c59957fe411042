"""Notes what some objects hold, to tell later whether any was changed, or is in other hands.

It compares by identity, so 1 is not True, and none of the user's code runs. Each check is a few
loops in C, which cost far less than writing the objects out would.
"""

import dataclasses
import sys
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from gc import get_referents
from itertools import chain, compress
from operator import add, is_
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID
from weakref import getweakrefcount

from pydantic import AnyUrl, BaseModel

_IMMUTABLE = (NoneType, str, bytes, int, float, Decimal, date, time, timedelta, UUID, Path, AnyUrl)
_SHARED = (Enum, type)  # Every load gives the same object.
_COLLECTIONS = {list, dict, set, frozenset, tuple}


class Marks(NamedTuple):
    containers: list[Any]
    """Each model, dataclass and collection at any depth, with a model's own dicts and set."""
    held: list[Any]
    """What those refer to, end to end."""
    collections: list[Any]
    lengths: list[int]
    dicts: list[dict[Any, Any]]
    keys: list[Any]
    """A dict does not count its keys among its referents if they are all strings."""
    references: int
    """How many references to the containers there are while nobody else has any."""

    def unchanged(self) -> bool:
        held = get_referents(*self.containers)
        return (
            len(held) == len(self.held)
            and all(map(is_, held, self.held))
            and [*map(len, self.collections)] == self.lengths
            and [*chain.from_iterable(self.dicts)] == self.keys
        )

    def unshared(self) -> bool:
        """Whether the containers can be reached only through the list that was marked."""
        weak = any(map(getweakrefcount, self.containers))
        return not weak and self.references_now() == self.references

    def references_now(self) -> int:
        return sum(map(sys.getrefcount, self.containers))

    def plus(self, other: "Marks") -> "Marks":
        return Marks(*map(add, self, other))


def marks_of(items: list[Any]) -> Marks | None:
    """None if the items hold an object twice, or one that could change unseen."""
    containers: list[Any] = []
    held: list[Any] = []
    seen: set[int] = set()
    level, outermost = items, None
    while level:
        kinds = {kind for kind in {*map(type, level)} if not _is_fixed(kind)}
        if not all(kind in _COLLECTIONS or _has_fields(kind) for kind in kinds):
            return None
        found = _of_kinds(level, kinds)
        if tuple in kinds:  # There is only one empty tuple.
            found = [each for each in found if type(each) is not tuple or each]
        containers += found
        seen.update(map(id, found))
        if len(seen) < len(containers):
            return None
        outermost = len(found) if outermost is None else outermost
        level = get_referents(*found)
        held += level
    return _marks(containers, held, outermost or 0)


def surface_marks(collections: list[Any]) -> Marks:
    """Marks some lists and dicts, but not their items."""
    return _marks(collections, get_referents(*collections), len(collections))


def _marks(containers: list[Any], held: list[Any], outermost: int) -> Marks:
    collections, dicts = _of_kinds(containers, _COLLECTIONS), _of_kinds(containers, {dict})
    # Each is in its parent, in `containers` and, unless it is outermost, in `held`.
    references = (_IN_ONE_LIST + 2) * len(containers) - outermost
    references += len(collections) + len(dicts)
    lengths, keys = [*map(len, collections)], [*chain.from_iterable(dicts)]
    return Marks(containers, held, collections, lengths, dicts, keys, references)


@lru_cache(maxsize=1024)
def _is_fixed(kind: type) -> bool:
    """A user's subclass of an immutable type is not, since it may have attributes."""
    package = kind.__module__.partition(".")[0]
    standard = package in sys.stdlib_module_names or package == "pydantic"
    return issubclass(kind, _SHARED) or (standard and issubclass(kind, _IMMUTABLE))


def _has_fields(kind: type) -> bool:
    return issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind)


def _of_kinds(items: list[Any], kinds: Any) -> list[Any]:
    return [*compress(items, map(kinds.__contains__, map(type, items)))]


_IN_ONE_LIST = sum(map(sys.getrefcount, [object()]))
