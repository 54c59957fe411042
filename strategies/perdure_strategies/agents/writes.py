"""Finds what a tool wrote to its copy of the state, and makes that change again on another."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_json

from perdure_protocol import patches
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, Path, digest
from perdure_strategies.context import Context
from perdure_strategies.state.merging import joined
from perdure_strategies.state.model import StateModel


class Change(NamedTuple):
    """What a tool wrote. A rollback or a catch-up may change the state before it is merged."""

    patch: patches.Patch
    reverse: patches.Patch
    """Puts back the values that `patch` replaces."""
    rows: list[tuple[Path, str]]
    """Where `patch` goes by a position in a list: a digest of what was there."""

    @classmethod
    def between(cls, before: Json, after: Json, fields: Iterable[str]) -> "Change":
        pairs = [(_only(before, name), _only(after, name)) for name in fields]
        patch = [operation for old, new in pairs for operation in patches.diff(old, new)]
        replaced = {tuple(path) for kind, path, *_ in patch if kind == "set"}
        back = (operation for old, new in pairs for operation in patches.diff(new, old))
        places = dict.fromkeys(filter(None, map(_by_position, patch)))
        return cls(
            patch,
            [operation for operation in back if tuple(operation[1]) in replaced],
            [([*place], digest(reduce(getitem, place, before))) for place in places],
        )

    def seen_in(self, state: Json) -> Json:
        """`state`, with the values that the tool saw wherever it set one. Raises InvalidValue."""
        with suppress(LookupError, TypeError, AttributeError):
            if all(digest(reduce(getitem, place, state)) == was for place, was in self.rows):
                patches.apply(state, self.patch)
                sets = [operation for operation in self.patch if operation[0] == "set"]
                with suppress(LookupError, TypeError):
                    return patches.apply(state, [*sets, *self.reverse])
                return state
        raise InvalidValue("what a tool wrote no longer fits the state, which has changed since")

    def made_to(self, state: Json, model: StateModel[Any]) -> Json:
        """Where both have changed a value, its `Merge` decides. Raises Conflict if it has none."""
        if (seen := self.seen_in(state)) == state:
            return patches.apply(state, self.patch)
        return joined(model, seen, {"now": state, "call": patches.apply(seen, self.patch)})


def _by_position(operation: patches.Operation) -> tuple[str | int, ...]:
    """The path of the row that an operation finds by its number, or of the list that it splices."""
    kind, path, *_ = operation
    numbered = next((at for at, key in enumerate(path, 1) if isinstance(key, int)), None)
    return tuple(path[:numbered]) if numbered or kind == "splice" else ()


class Writes:
    """Watches `ctx.outer` from now on. Only changes to the `declared` fields are kept."""

    def __init__(self, tool: str, declared: Sequence[str], ctx: Context[Any]) -> None:
        assert ctx._outer_source is not None
        self._tool, self._declared, self._state = tool, declared, ctx.outer
        self._model, self._before = ctx._outer_source
        self._origin = self._model.origin(self._before, self._state) if declared else None
        self._others = self._undeclared(self._state)

    def change(self) -> Change:
        """Validates the declared fields, and returns their changes. Warns of any other."""
        now = self._undeclared(self._state)
        strays = [name for name in self._others | now if now.get(name) != self._others.get(name)]
        for name in strays:
            self._model.warn(
                f"Tool '{self._tool}' changed '{name}' of its copy of the state, and that change "
                f"is dropped. To keep it, list the field in the tool's writes=."
            )
        if not self._declared:
            return Change([], [], [])
        if strays:  # They must not sway the validators, or fail to be saved.
            untouched = vars(self._model.load(self._before))
            vars(self._state).update(
                {name: untouched[name] for name in strays if name in untouched}
            )
        after, _ = self._model.save(self._state, self._origin)
        return Change.between(self._before, after, self._declared)

    def _undeclared(self, state: BaseModel) -> dict[str, bytes]:
        """A quick likeness of each field. It only serves the warning, so it must not fail."""
        found = {}
        for name, value in state:
            if name not in self._declared:
                with suppress(Exception):
                    found[name] = to_json(value, bytes_mode="hex", fallback=repr)
        return found


def _only(state: dict[str, Any], name: str) -> dict[str, Any]:
    return {name: state[name]} if name in state else {}
