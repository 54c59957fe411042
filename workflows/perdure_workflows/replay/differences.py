"""Finds where two JSON values differ, and says so in words."""

from collections.abc import Collection, Iterator
from itertools import zip_longest
from typing import NamedTuple

from pydantic_core import to_json

from perdure_protocol.records import Json, dotted
from perdure_workflows.replay.views import Difference, What

_VALUE_CHARS = 120
_CONTEXT_CHARS = 30


class Mismatch(NamedTuple):
    """A value is `...` where it is missing."""

    path: tuple[str | int, ...]
    recorded: Json
    replayed: Json

    def is_in(self, fields: Collection[str]) -> bool:
        """A field's name matches at any depth, and passes over the indexes of lists."""
        keys = f".{dotted([key for key in self.path if isinstance(key, str)])}."
        return any(
            f".{name}." in keys or f".{name}." in f".{dotted(self.path)}." for name in fields
        )

    def public(self, what: What) -> Difference:
        recorded, replayed = (None if e is ... else e for e in (self.recorded, self.replayed))
        return Difference(what=what, field=dotted(self.path), recorded=recorded, replayed=replayed)

    def in_words(self, whole: str) -> str:
        """Of two long texts it shows the place where they part."""
        recorded, replayed = (
            "missing" if each is ... else to_json(each).decode()
            for each in (self.recorded, self.replayed)
        )
        pairs = enumerate(zip_longest(recorded, replayed))
        start = next((index for index, (a, b) in pairs if a != b), 0) - _CONTEXT_CHARS
        if max(len(recorded), len(replayed)) > _VALUE_CHARS and start > 0:
            recorded, replayed = f"...{recorded[start:]}", f"...{replayed[start:]}"
        item = "item " if self.path and isinstance(self.path[0], int) else ""
        return (
            f"{item}{dotted(self.path) or whole} was {_cut(recorded)}, and is now {_cut(replayed)}"
        )


def _cut(text: str) -> str:
    return text if len(text) <= _VALUE_CHARS else f"{text[:_VALUE_CHARS]}..."


def mismatches(
    recorded: Json, replayed: Json, path: tuple[str | int, ...] = ()
) -> Iterator[Mismatch]:
    """The order of keys does not count, and 1 is 1.0."""
    if recorded is replayed:
        return
    if isinstance(recorded, dict) and isinstance(replayed, dict):
        for key in recorded | replayed:
            yield from mismatches(recorded.get(key, ...), replayed.get(key, ...), (*path, key))
    elif isinstance(recorded, list) and isinstance(replayed, list):
        for index, pair in enumerate(zip_longest(recorded, replayed, fillvalue=...)):
            yield from mismatches(*pair, (*path, index))
    elif isinstance(recorded, bool) != isinstance(replayed, bool) or not (
        recorded == replayed or (recorded != recorded and replayed != replayed)  # Both are NaN.
    ):
        yield Mismatch(path, recorded, replayed)
