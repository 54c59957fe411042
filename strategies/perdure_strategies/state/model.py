"""Loads and saves a state at a cost that follows its change, and not its size.

The long lists and dicts of a state are held as pages of rows. A page that is unchanged, and that no
other code refers to, goes on to the next step as it is. Only the other rows, and the rest of the
state, go through pydantic. The outcome is that of `WholeModel`, which takes over wherever the two
could differ. So every error, and every change that a validator makes to a row, comes from there.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from perdure_protocol.errors import Fail
from perdure_protocol.records import Json
from perdure_strategies.state import values
from perdure_strategies.state.codec import S
from perdure_strategies.state.pages import BATCH_ITEMS
from perdure_strategies.state.paging import Pager, Spare
from perdure_strategies.state.parts import NeedsWhole, Reading
from perdure_strategies.state.row_fields import row_fields
from perdure_strategies.state.whole import Origin, WholeModel

logger = logging.getLogger("perdure.state")

LONG_FROM_ROWS = 16
MANY_NEW_ROWS = 50_000


@contextmanager
def _or_whole() -> Iterator[None]:
    """Leaves any trouble to the code after it, which takes the state whole."""
    try:
        yield
    except (Exception, Fail, NeedsWhole):
        logger.debug("A state is taken whole", exc_info=True)


@dataclass(frozen=True)
class Lent:
    """A state as a node was given it."""

    origin: Origin
    """It may lack the state itself, and the objects that the marks of `spare` hold."""
    spare: Spare


class StateModel(WholeModel[S]):
    @staticmethod
    def of(cls: type[S]) -> "StateModel[S]":
        """A class that stands for another framework's state brings a model of its own."""
        return getattr(cls, "__perdure_model__", None) or StateModel(cls)

    def lend(self, value: Json, spare: Spare | None = None) -> tuple[S, Lent]:
        """Loads a state for a node, with whatever rows of `spare` are as good as new."""
        if names := self._long(value, LONG_FROM_ROWS):
            with _or_whole():
                state, spare = self._pager.lend(value, names, spare or Spare())
                origin = self.origin(value, state)
                del origin.objects[id(state)]  # It would keep the rows from the next step.
                unmarked = [p.loaded for held in spare.rows.values() for p in held if not p.marks]
                if self._checks_changes:
                    origin.objects.update((id(each), each) for each in values.objects(unmarked))
                self._pager.fill(state, spare)
                return state, Lent(origin, spare)
        state = super().load(value)
        return state, Lent(self.origin(value, state), Spare())

    def take_back(
        self, state: S, lent: Lent, *, thrifty: bool = False
    ) -> tuple[Json, S | None, Spare]:
        """Like `save`. It also returns the rows that the next `lend` can use.

        If `thrifty`, it returns no state where that would hold very many new rows a second time.
        """
        before, objects = lent.origin.value, lent.origin.objects | {id(state): state}
        names = [*dict.fromkeys([*lent.spare.rows, *self._long(vars(state), LONG_FROM_ROWS)])]
        if names and type(state) is self.cls:
            with _or_whole():
                grown = sum(len(vars(state)[name]) - len(before.get(name, ())) for name in names)
                load = not thrifty or grown < MANY_NEW_ROWS
                return self._pager.save(state, names, before, lent.spare, load=load)
        if self._checks_changes:
            marks = (page.marks for held in lent.spare.rows.values() for page in held if page.marks)
            objects = objects | {id(each): each for m in marks for each in m.containers}
        return *self.save(state, Origin(before, objects)), Spare()

    def load(self, value: Json) -> S:
        if names := self._long(value, BATCH_ITEMS):
            with _or_whole():
                return self._pager.load(value, names)
        return super().load(value)

    def accept(self, value: Json, *, validated: bool = False) -> Json:
        return self._accepted(value, lambda model, part: model.parse(part, validated=validated))

    def amend(self, before: Json, value: Json, built: Collection[str] = ()) -> Json:
        if before is not value:
            return super().amend(before, value, built)
        return self._accepted(value, lambda model, part: model.amended(part, part, built))

    def _accepted(self, value: Json, read: Reading) -> Json:
        if names := self._long(value, BATCH_ITEMS):
            with _or_whole():
                return self._pager.accept(value, names, read)
        return self.store(read(self, value))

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
