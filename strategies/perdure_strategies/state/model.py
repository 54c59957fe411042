"""Loads and saves a state at a cost that follows its change, and not its size.

The long lists and dicts of a state are held as pages of rows. A page that is unchanged, and that no
other code refers to, goes on to the next step as it is. Only the other rows, and the rest of the
state, go through pydantic. The outcome is that of `WholeModel`, which takes over wherever the two
could differ. So every error, and every change that a validator makes to a row, comes from there.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from perdure_protocol.errors import Fail
from perdure_protocol.records import Json
from perdure_strategies.state import values
from perdure_strategies.state.codec import S
from perdure_strategies.state.pages import BATCH_ITEMS
from perdure_strategies.state.paging import Pager, Spare
from perdure_strategies.state.parts import NeedsWhole
from perdure_strategies.state.row_fields import row_fields
from perdure_strategies.state.whole import Origin, WholeModel

LONG_FROM_ROWS = 16
_ANY_TROUBLE = (Exception, Fail, NeedsWhole)


@dataclass(frozen=True)
class Lent:
    """A state as a node was given it."""

    origin: Origin
    """It lacks the objects that the marks of `spare` hold."""
    spare: Spare


class StateModel(WholeModel[S]):
    def lend(self, value: Json, spare: Spare | None = None) -> tuple[S, Lent]:
        """Loads a state for a node, with whatever rows of `spare` are as good as new."""
        if names := self._long(value, LONG_FROM_ROWS):
            with suppress(*_ANY_TROUBLE):
                state, spare = self._pager.lend(value, names, spare or Spare())
                origin = self.origin(value, state)
                unmarked = [p.loaded for held in spare.rows.values() for p in held if not p.marks]
                if self._checks_changes:
                    origin.objects.update((id(each), each) for each in values.objects(unmarked))
                self._pager.fill(state, spare)
                return state, Lent(origin, spare)
        state = super().load(value)
        return state, Lent(self.origin(value, state), Spare())

    def take_back(self, state: S, lent: Lent) -> tuple[Json, S, Spare]:
        """Like `save`. It also returns the rows that the next `lend` can use."""
        before, objects = lent.origin.value, lent.origin.objects
        names = [*dict.fromkeys([*lent.spare.rows, *self._long(vars(state), LONG_FROM_ROWS)])]
        if names and type(state) is self.cls:
            with suppress(*_ANY_TROUBLE):
                return self._pager.save(state, names, before, lent.spare)
        if self._checks_changes:
            marks = (page.marks for held in lent.spare.rows.values() for page in held if page.marks)
            objects = objects | {id(each): each for m in marks for each in m.containers}
        return *self.save(state, Origin(before, objects)), Spare()

    def load(self, value: Json) -> S:
        if names := self._long(value, BATCH_ITEMS):
            with suppress(*_ANY_TROUBLE):
                return self._pager.load(value, names)
        return super().load(value)

    def accept(self, value: Json) -> Json:
        if names := self._long(value, BATCH_ITEMS):
            with suppress(*_ANY_TROUBLE):
                return self._pager.accept(value, names)
        return super().accept(value)

    def _long(self, fields: Json, rows: int) -> list[str]:
        held = fields.items() if type(fields) is dict else ()
        long = [(name, type(v)) for name, v in held if type(v) in (list, dict) and len(v) >= rows]
        return [name for name, kind in long if self._kinds.get(name) is kind]

    @cached_property
    def _kinds(self) -> dict[str, type]:
        if self._core.serializes:  # The form of the JSON is then chosen for the whole state.
            return {}
        return row_fields(self.cls, [hook.function for hook in self._core.hooks])

    @cached_property
    def _pager(self) -> Pager[S]:
        return Pager(self.cls, self._kinds, self.warn)
