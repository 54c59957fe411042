"""Reads, writes and validates one part of a state: a batch of rows, or all but its long fields.

A part has less of a past than the whole. That makes no difference while the validators pass what
is new and leave it as it is. Whenever it could make one, a part raises `NeedsWhole`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel, create_model

from perdure_protocol import patches
from perdure_protocol.records import Json
from perdure_strategies.state import pages
from perdure_strategies.state.changes import Built, Changing
from perdure_strategies.state.codec import S, Written
from perdure_strategies.state.losses import retypings
from perdure_strategies.state.marks import surface_marks
from perdure_strategies.state.pages import LOADED, Page
from perdure_strategies.state.past import Past
from perdure_strategies.state.rebuilt_schema import JsonForm
from perdure_strategies.state.validators import Invocation, Restoring, Validator
from perdure_strategies.state.values import alike, equal
from perdure_strategies.state.whole import WholeModel

Reading = Callable[[WholeModel[Any], Json], Any]


class NeedsWhole(BaseException):
    """It is no `Exception`, so that neither pydantic nor a validator takes it for a verdict."""


class _Part(WholeModel[S]):
    hooks: tuple[Validator, ...] = ()
    """The state's own model validators, which alone may change something."""

    def written(self, part: S, before: Json = None) -> Written:
        written = self._written(part)
        if self.has_validators and any(each.given for each in written.differences):
            raise NeedsWhole  # A value that was left raw counts as raw in every part.
        self._warn_of(retypings(part, written.state, before, written.value, []))
        return written

    def validated(self, written: Written, before: Json, *, rows_differ: bool = False) -> S | None:
        """Runs the validators on what differs from `before`. None if they change nothing."""
        if not self._checks_changes or (not rows_differ and patches.same(before, written.as_left)):
            return None
        past = Past(Restoring(trials=not self.hooks))
        if before is not None:
            self._validate(before, past)
        how = _Confirming(
            Restoring(), past, Built(in_node=True), (), False, [], self.hooks, rows_differ
        )
        valid = self._validate(written.as_left, how)
        changed = not equal(valid, written.state)
        if how.warnings or (changed and not self.hooks):
            raise NeedsWhole
        return valid if changed else None

    def accepted(self, value: Json, read: Reading) -> Json:
        written = self._written(read(self, value))
        if written.differences:
            raise NeedsWhole  # Then every part is written again.
        return written.value

    def dump(self, part: S) -> Json:
        return self._dump(part, self._core.forms[0])

    def _load(self, value: Json) -> tuple[S, JsonForm]:
        return self._validate(value, Restoring()), self._core.forms[0]

    def _validate_binary(self, value: Json) -> Any:
        raise NeedsWhole  # It changes how every other value is read.


@dataclass
class _Confirming(Changing):
    hooks: tuple[Validator, ...] = ()
    rows_differ: bool = False

    def _has_passed(self, call: Invocation) -> bool:
        new = self.rows_differ and call.validator in self.hooks
        return not new and super()._has_passed(call)

    def _run(self, call: Invocation, *, ran: bool) -> Any:
        try:
            result = super()._run(call, ran=ran)
            if call.validator in self.hooks or alike(call.skip(), result):
                return result
        except Exception:
            raise NeedsWhole from None
        raise NeedsWhole

    def _was_validated(self, validator: Validator, name: str, part: Any, *, ran: bool) -> bool:
        raise NeedsWhole


class Rows(_Part[Any]):
    """A class that has only one of a state's long fields."""

    def __init__(self, state: type[BaseModel], name: str, kind: type) -> None:
        field: Any = {name: (state.model_fields[name].annotation, ...)}
        config = state.model_config | {"json_schema_extra": None}
        super().__init__(create_model(state.__name__, __config__=config, **field))
        self.name, self.kind = name, kind

    def holding(self, items: list[Any]) -> dict[str, Any]:
        return {self.name: pages.gathered(self.kind, [items])}

    def items(self, holder: Any) -> list[Any]:
        return pages.flat((holder if isinstance(holder, dict) else vars(holder))[self.name])

    def warn(self, message: str) -> None:
        raise NeedsWhole  # The message would name a row by its place in the batch.


Shown = dict[str, tuple[type, list[Page]]]
_SHOWN: ContextVar[Shown] = ContextVar("perdure_rows")


class Remainder(_Part[S]):
    """A state whose long fields are empty, except while its own model validators look at it."""

    def __init__(self, cls: type[S], warn: Callable[[str], None]) -> None:
        super().__init__(cls)
        self._warn = warn
        self.hooks = tuple(self._core.hooks)
        for hook in self.hooks:
            hook.function, hook.remembers = partial(_with_rows, hook.function), False

    def warn(self, message: str) -> None:
        self._warn(message)

    @contextmanager
    def showing(self, rows: Shown) -> Iterator[None]:
        token = _SHOWN.set(rows)
        try:
            yield
        finally:
            _SHOWN.reset(token)


def _with_rows(hook: Callable[..., Any], remainder: Any, *info: Any) -> Any:
    """Calls a model validator on the full state. It must neither change nor keep any row."""
    shown = _SHOWN.get()
    marks = [page.marks for _, held in shown.values() for page in held]
    empty = {name: vars(remainder)[name] for name in shown}
    full = {n: pages.gathered(kind, map(LOADED, held)) for n, (kind, held) in shown.items()}
    marks.append(surface_marks([*full.values()]))
    counts = [each and each.references_now() for each in marks]
    vars(remainder).update(full)
    try:
        intact = hook(remainder, *info) is remainder and all(
            vars(remainder)[n] is full[n] for n in full
        )
    except Exception:
        raise NeedsWhole from None
    vars(remainder).update(empty)
    for each, count in zip(marks, counts, strict=True):
        intact = intact and each is not None and each.references_now() == count and each.unchanged()
    if not intact:
        raise NeedsWhole
    return remainder
