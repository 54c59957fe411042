"""Records which values each validator has been through, so that a changed state can skip them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

from perdure_strategies.state.validators import Invocation, Restoring, Validator
from perdure_strategies.state.values import as_text, equal, parts


class Passed:
    """The values that reached one validator, indexed as far as they are asked for."""

    def __init__(self) -> None:
        self.values: list[tuple[Any, bytes]] = []
        """Each with a digest of the sibling fields that the validator could read."""
        self.holders = cache(self._holders)

    def has(self, value: Any, siblings: bytes) -> bool:
        twins = self._by_text[as_text(value), siblings]
        return any(equal(value, old) or repr(value) == repr(old) for old in twins)

    def has_part_of(self, name: str, value: Any) -> bool:
        return any(part in self._parts for part in _named_parts(name, value))

    def _holders(self, name: str) -> dict[bytes, Any]:
        """The old objects, by what they held in that field."""
        return {as_text((parts(old) or {}).get(name)): old for old, _ in self.values}

    @cached_property
    def _by_text(self) -> dict[tuple[bytes, bytes], list[Any]]:
        found = defaultdict(list)
        for old, siblings in self.values:
            found[as_text(old), siblings].append(old)
        return found

    @cached_property
    def _parts(self) -> set[tuple[str, bytes]]:
        return {part for old, _ in self.values for part in _named_parts("", old)}


def _named_parts(name: str, value: Any) -> Iterator[tuple[str, bytes]]:
    yield name, as_text(value)
    for key, part in (parts(value) or {}).items():
        yield from _named_parts(key if isinstance(key, str) else name, part)


class Past:
    """A pass over the state before a change. It loads that, and notes what each validator meets."""

    def __init__(self, restoring: Restoring) -> None:
        self._restoring = restoring
        self.passed: defaultdict[Validator, Passed] = defaultdict(Passed)
        self._digests: dict[int, tuple[Any, bytes]] = {}

    def apply(self, call: Invocation) -> Any:
        if call.validator not in self._restoring.decoders:
            self.passed[call.validator].values.append((call.value, self.siblings(call)))
        return self._restoring.apply(call)

    def siblings(self, call: Invocation) -> bytes:
        """Each sibling is written once, however many items of a list ask for it."""
        for field in (fields := (call.siblings or {}).values()):
            if id(field) not in self._digests:
                self._digests[id(field)] = field, hashlib.sha256(as_text(field)).digest()
        return b"".join(self._digests[id(field)][1] for field in fields)
