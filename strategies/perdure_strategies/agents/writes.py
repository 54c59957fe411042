"""Finds what a tool wrote to its copy of the state. `state.merging` joins the calls' writes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from perdure_protocol import patches
from perdure_strategies.context import Context


class Writes:
    """Watches `ctx.outer` from now on. Only changes to the `declared` fields are kept."""

    def __init__(self, tool: str, declared: Sequence[str], ctx: Context[Any]) -> None:
        assert ctx._outer_source is not None
        self._tool, self._declared, self._state = tool, declared, ctx.outer
        self._model, self._before = ctx._outer_source
        self._origin = self._model.origin(self._before, self._state) if declared else None
        self._others = self._undeclared(self._state)

    def patch(self) -> patches.Patch:
        """Validates the declared fields, and returns their changes. Warns of any other."""
        now = self._undeclared(self._state)
        strays = [name for name in self._others | now if now.get(name) != self._others.get(name)]
        for name in strays:
            self._model.warn(
                f"Tool '{self._tool}' changed '{name}' of its copy of the state, and that change "
                f"is dropped. To keep it, list the field in the tool's writes=."
            )
        if not self._declared:
            return []
        if strays:  # They must not sway the validators, or fail to be saved.
            untouched = vars(self._model.load(self._before))
            vars(self._state).update(
                {name: untouched[name] for name in strays if name in untouched}
            )
        after, _ = self._model.save(self._state, self._origin)
        return [
            operation
            for name in self._declared
            for operation in patches.diff(_only(self._before, name), _only(after, name))
        ]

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
