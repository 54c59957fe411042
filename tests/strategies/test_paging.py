"""A state with long lists is taken in parts, and gives just what it gives when taken whole."""

import copy
import dataclasses
import logging
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, field_validator, model_validator
from pydantic_core import to_json

from perdure_protocol.errors import InvalidValue
from perdure_strategies.state import model as state_model
from perdure_strategies.state import pages, values
from perdure_strategies.state.model import StateModel
from perdure_strategies.state.whole import WholeModel
from tests.strategies import models
from tests.strategies.models import Kind
from tests.strategies.test_any_state import QUICK


@pytest.fixture(autouse=True)
def small_pages(monkeypatch, caplog):
    caplog.set_level(logging.ERROR, logger="perdure")
    monkeypatch.setattr(state_model, "LONG_FROM_ROWS", 2)
    monkeypatch.setattr(state_model, "BATCH_ITEMS", 4)
    monkeypatch.setattr(pages, "PAGE_ITEMS", 2)
    monkeypatch.setattr(pages, "BATCH_ITEMS", 4)


def picture(value, seen=None):
    """All that a node could tell of a value: types, order, attributes, and what is held twice."""
    seen = {} if seen is None else seen
    if values.is_object(value):
        given = sorted(getattr(value, "model_fields_set", ()))
        inside = [*vars(value).items(), given, getattr(value, "__pydantic_extra__", None) or 0]
    elif isinstance(value, dict | list | tuple):
        inside = [*value.items()] if isinstance(value, dict) else value
    else:
        return type(value), sorted(map(repr, value)) if isinstance(value, set) else repr(value)
    number = None if isinstance(value, tuple) else seen.setdefault(id(value), (len(seen), value))[0]
    return type(value), number, [picture(each, seen) for each in inside]


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except InvalidValue as error:
        return str(error)


def as_input(model, value):
    ways = model.accept, partial(model.accept, validated=True), partial(model.amend, value)
    return to_json([outcome(way, value) for way in ways]), model._warned


@contextmanager
def whole_saves():
    with patch.object(WholeModel, "save", autospec=True, side_effect=WholeModel.save) as save:
        yield save


def compare(cls, value, steps):
    """Takes the steps both ways. Returns how many of them needed only the parts."""
    quick, whole, spare, in_parts = StateModel(cls), WholeModel(cls), None, 0
    for step in steps:
        state, lent = quick.lend(value, spare)
        twin = whole.load(value)
        assert picture(state) == picture(twin) == picture(quick.load(value))
        origin = whole.origin(value, twin)
        step(state)
        step(twin)
        expected = outcome(whole.save, twin, origin)
        with whole_saves() as save:
            got = outcome(quick.take_back, state, lent)
        in_parts += not save.called
        assert quick._warned == whole._warned
        if isinstance(expected, str):
            assert got == expected
            spare = lent.spare
        else:
            assert to_json(got[0]) == to_json(expected[0])
            assert picture(got[1]) == picture(expected[1])
            value, spare = got[0], got[2]
        del state, lent, got, save
    return in_parts


# Any class


def _count(self):
    self.cents = len(self.f0)
    return self


def _at_most_seven(self):
    if len(self.f0) > 7:
        raise ValueError("too many")
    return self


def _drop_last(self):
    self.f0 = self.f0[:5] if isinstance(self.f0, list) else self.f0
    return self


AFTER = [{"hook": model_validator(mode="after")(f)} for f in (_count, _at_most_seven, _drop_last)]
GENTLE = [
    Kind(Any, st.sampled_from([1, "a", None, [1, [2]], {"a": {"b": 1.5}}])),
    Kind(float, models.FLOATS),
    Kind(bytes, st.sampled_from([b"a", b"b", b"c", b"\xff"])),
    Kind(Annotated[int, AfterValidator(abs)], models.INTS),
    Kind(Annotated[str, AfterValidator(str.strip)], models.TEXT),
]
LEAVES = st.sampled_from(GENTLE) | st.sampled_from(models.SCALARS)
ROWS = models.KINDS | LEAVES | st.builds(models.model, st.lists(LEAVES, max_size=2), st.just({}))
ODD = [True, 1, 1.0, "1", None, (1,), [1], {"cents": 1}, float("nan")]


def places(state):
    """Each holder and key in a state that can be set, at any depth."""
    found, holders = [], [state]
    for holder in holders:
        for key, part in (values.parts(holder) or {}).items():
            found += [] if isinstance(holder, tuple) else [(holder, key, part)]
            holders.append(part)
    return found


def change(how, a, b, donor):
    def step(state):
        holder, key, part = (found := places(state))[a % len(found)]
        rows, more = state.f0, copy.deepcopy(donor)
        if how == "add" and type(rows) is type(more):
            rows.update(more) if isinstance(rows, dict) else rows.insert(a % 9, more[b % len(more)])
        elif how == "remove" and isinstance(rows, list | dict) and rows:
            del rows[[*values.parts(rows)][a % len(rows)]]
        elif how == "reverse" and isinstance(part, list):
            part.reverse()
        elif how == "retype":
            retype = {int: float, bool: int, list: tuple, float: str}.get(type(part), copy.copy)
            values.put(holder, key, retype(part))
        elif how == "count" and type(part) in (int, float, str):
            values.put(holder, key, part + type(part)(1))
        elif how == "share":
            twins = [other for _, _, other in found if type(other) is type(part)]
            if not any(holder is each for each, _, _ in places([twins[b % len(twins)]])):
                values.put(holder, key, twins[b % len(twins)])
        elif how == "spoil":
            values.put(holder, key, copy.deepcopy(ODD[b % len(ODD)]))

    return step


@st.composite
def cases(draw):
    row, keys = draw(ROWS), draw(st.sampled_from([None, None, str, int]))
    many = st.lists(row.inputs, min_size=2, max_size=7)
    if keys:
        many = many.map(lambda rows: {keys(7 * n % len(rows)): r for n, r in enumerate(rows)})
    rows = Kind(dict[keys, row.type] if keys else list[row.type], many)
    hooks = st.just({}) | st.sampled_from(AFTER) | st.sampled_from(models.MODEL_HOOKS[:5])
    kind = models.model([rows, draw(st.just(row) | LEAVES)], draw(hooks), note=(str, None))
    first, other = (kind.type.model_validate(draw(kind.inputs)) for _ in range(2))
    hows = st.sampled_from(["add", "remove", "reverse", "retype", "count", "share", "spoil", ""])
    numbers = st.integers(0, 200)
    steps = st.builds(change, hows, numbers, numbers, st.just(other.f0))
    return first, draw(st.lists(steps, min_size=2, max_size=5))


@pytest.mark.parametrize("examples", [60, pytest.param(1_000, marks=pytest.mark.slow)])
def test_parts_and_whole_give_the_same_values_json_errors_and_warnings(examples):
    counts = Counter()

    @settings(QUICK, max_examples=examples)
    @given(cases())
    def check(case):
        first, steps = case
        cls, value = type(first), WholeModel(type(first)).store(first)
        assert as_input(StateModel(cls), value) == as_input(WholeModel(cls), value)
        counts.update(steps=len(steps), in_parts=compare(cls, value, steps))

    check()
    assert counts["steps"] / 4 < counts["in_parts"] < counts["steps"]


# One class, and changes that are easy to miss


@dataclasses.dataclass
class Size:
    width: int = 1


class Row(BaseModel, extra="allow"):
    n: int = 1
    price: float = 0
    free: Any = {"a": [1, 2], "b": [3], "c": 1}
    tags: set[str] = {"x"}
    size: Size = Size()


class Wider(Row):
    more: int = 0


class Table(BaseModel):
    rows: list[Row] = []
    best: Row | None = None


def table(cls=Table):
    return WholeModel(cls).store(cls(rows=[Row(n=n, price=1.0) for n in range(6)]))


SLY = {
    "1 to True": lambda row: row.free.update(c=True),
    "1 to 1.0": lambda row: row.free.update(c=1.0),
    "a list to a tuple": lambda row: row.free.update(b=(3,)),
    "a dict to a defaultdict": lambda row: setattr(row, "free", defaultdict(list, row.free)),
    "a key renamed": lambda row: row.free.update(d=row.free.pop("c")),
    "an item moved to the next list": lambda row: row.free["b"].append(row.free["a"].pop(0)),
    "a set": lambda row: row.tags.add("y"),
    "a dataclass": lambda row: setattr(row.size, "width", 2),
    "an extra field": lambda row: setattr(row, "colour", "red"),
    "the fields that are set": lambda row: row.model_fields_set.clear(),
    "a cached attribute": lambda row: vars(row).update(cached=1),
    "the class": lambda row: object.__setattr__(row, "__class__", Wider),
    "an int in a float": lambda row: setattr(row, "price", 2),
}


@pytest.mark.parametrize("sly", SLY.values(), ids=SLY)
def test_a_change_in_place_is_noticed(sly):
    compare(Table, table(), [lambda state: sly(state.rows[3]), id, id])


@pytest.mark.parametrize("sly", SLY.values(), ids=SLY)
def test_a_change_after_the_save_reaches_no_later_step(sly):
    model, value = StateModel(Table), table()
    value, state, spare = model.take_back(*model.lend(value))
    sly(state.rows[3])
    del state
    assert picture(model.lend(value, spare)[0]) == picture(WholeModel(Table).load(value))


def test_rows_that_are_shared_come_apart():
    def share(state):
        state.best = state.rows[0]
        state.rows += [state.rows[1], Row(free=state.rows[2].free)]

    assert compare(Table, table(), [share, id, id]) == 3


class Capped(Table):
    rows: list[Row] = Field([], max_length=6)


class Distinct(Table):
    @field_validator("rows")
    @classmethod
    def _distinct(cls, rows):
        return [*{row.n: row for row in rows}.values()]


class Counted(Table):
    count: int = 0

    @field_validator("count")
    @classmethod
    def _count(cls, count, info):
        return len(info.data["rows"])


class Numbered(Table):
    @model_validator(mode="after")
    def _number(self):
        for row in self.rows if len(self.rows) > 6 else ():
            row.n += 1
        return self


class Pointed(Table):
    @model_validator(mode="after")
    def _point(self):
        self.best = self.rows[0]
        return self


@pytest.mark.parametrize("cls", [Capped, Distinct, Counted, Numbered, Pointed])
def test_a_rule_over_all_the_rows_still_sees_them_all(cls):
    compare(cls, table(cls), [lambda state: state.rows.append(Row(n=1, price=2.0))] * 2 + [id])
