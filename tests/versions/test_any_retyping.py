"""Whatever a field's old and new types, a run moves only if its value keeps its meaning."""

import asyncio
import enum
import logging
from datetime import date, datetime, timedelta
from decimal import Decimal
from numbers import Number
from typing import Any, Literal, NamedTuple
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, RootModel, create_model

from perdure import END, START, Strategy
from perdure.testing import Harness
from tests.strategies.models import TIMES, Action, Colour
from tests.strategies.test_any_state import QUICK


class Charge(BaseModel):
    cents: int


class Refund(BaseModel):
    cents: int


Renumbered = enum.IntEnum("Action", "REFUND CHARGE")
Extended = enum.IntEnum("Action", "CHARGE REFUND VOID")
Prefixed = enum.IntEnum("Action", "VOID CHARGE REFUND")
Swapped = enum.Enum("Colour", {"RED": "blue", "BLUE": "red"})
TEXTS = ["", "a", "420", "00420", "1.50", "yes", "red", "2026-01-02", "1700000000", "PT5S"]
VALUES = {
    int: st.sampled_from([0, 1, 2, 420, 2**60 + 1]),
    float: st.sampled_from([0.0, 1.0, 0.1, 2.5]),
    bool: st.booleans(),
    str: st.sampled_from(TEXTS),
    Decimal: st.sampled_from(["1", "1.50", "0.12345678901234567890123"]).map(Decimal),
    date: st.dates(),
    datetime: TIMES,
    timedelta: st.just(timedelta(seconds=5)),
    UUID: st.uuids(),
    Action: st.sampled_from(Action),
    Colour: st.sampled_from(Colour),
    Literal[1, 2]: st.sampled_from([1, 2]),
    Charge: st.just(Charge(cents=5)),
}
NEW = [*VALUES, Renumbered, Extended, Prefixed, Swapped, Any, Refund | Charge, Charge | Refund]
WIDER = {
    int: [float, Decimal, int | str, Any],
    str: [str | int, Any],
    Action: [Extended],
    Literal[1, 2]: [Literal[1, 2, 3], int],
    Charge: [Charge | Refund, create_model("Charge", cents=(float, ...), note=(str, ""))],
}


class Pair(NamedTuple):
    old: Any
    new: Any
    value: Any


@st.composite
def leaves(draw, widening):
    old = draw(st.sampled_from(list(VALUES)))
    value = draw(VALUES[old].filter(lambda value: not (widening and value == 2**60 + 1)))
    if widening:
        return Pair(old, draw(st.sampled_from([old, old | None, *WIDER.get(old, [])])), value)
    new = draw(st.sampled_from(NEW))
    return Pair(old, draw(st.sampled_from([new, new, old | new, new | old])), value)


def root_of(kind):
    """Not `RootModel[kind]`, whose cache takes `A | B` for whichever order it met first."""
    return create_model("Root", __base__=RootModel, root=(kind, ...))


@st.composite
def nested(draw, inner, widening):
    old, new, value = draw(inner)
    box = create_model("Box", held=(old, ...))
    pairs = [
        Pair(list[old], list[new], [value, value]),
        Pair(tuple[int, old], tuple[int, new], (7, value)),
        Pair(dict[str, old], dict[str, new], {"k": value}),
        Pair(old | None, new | None, value),
        Pair(box, create_model("Box", held=(new, ...), more=(int, 0)), box(held=value)),
        Pair(root := root_of(old), root_of(new), root(value)),
    ]
    if old in (int, str, Action, Colour) and new in (
        *VALUES.keys() - {Charge},
        Renumbered,
        Swapped,
    ):
        pairs += [
            Pair(set[old], set[new], {value}),
            Pair(dict[old, int], dict[new, int], {value: 1}),
        ]
        pairs += [] if widening else [Pair(list[old], set[new], [value, value])]
    return draw(st.sampled_from(pairs))


def pairs(*, widening):
    return st.recursive(leaves(widening), lambda inner: nested(inner, widening), max_leaves=3)


def means_the_same(old, new):
    """The judge. It compares the Python values that nodes were given, and never a schema."""
    if isinstance(old, RootModel) or isinstance(new, RootModel):
        return means_the_same(getattr(old, "root", old), getattr(new, "root", new))
    if isinstance(old, BaseModel):
        same_class = type(old).__name__ == type(new).__name__
        return same_class and all(means_the_same(v, getattr(new, name)) for name, v in old)
    if isinstance(old, list | tuple | set | dict):
        old, new = (list(each.items() if isinstance(each, dict) else each) for each in (old, new))
        return len(old) == len(new) and all(map(means_the_same, old, new))
    if isinstance(old, enum.Enum) and isinstance(new, enum.Enum):
        return old.name == new.name or old.name not in type(new).__members__
    old, new = (each.value if isinstance(each, enum.Enum) else each for each in (old, new))
    if isinstance(old, Number) and isinstance(new, Number):
        both_or_neither = isinstance(old, bool) == isinstance(new, bool)
        return both_or_neither and (old == new or Decimal(str(old)) == Decimal(str(new)))
    spelt = [RootModel(each).model_dump_json().strip('"') for each in (old, new)]
    return old == new or (str in (type(old), type(new)) and spelt[0] == spelt[1])


def graph(version, kind, seen):
    async def use(state):
        seen.append(state.value)

    strategy = Strategy("any", create_model("State", value=(kind, ...)), version=version)
    strategy.chain(START, strategy.approval("ok", question="Go on?"), strategy.node(use), END)
    return strategy


async def moves(pair):
    """Whether the run moves. Fails if `check` and a worker differ, or the meaning changes."""
    seen = []
    old, new = graph(1, pair.old, seen), graph(2, pair.new, seen)
    async with Harness() as harness:
        run = await harness.start(old, old.state(value=pair.value))
        await run.wait()
        [checked] = (await harness.check(new)).runs
        harness.deploy(new)
        await run.approve()
        status = await run.wait()
    if checked.verdict == "blocked":
        assert (status.status, status.reason, seen) == ("blocked", checked.reason, [])
        assert "field 'value" in checked.reason
        return False
    assert (checked.verdict, status.status) == ("migrates", "completed")
    assert means_the_same(pair.value, seen[0]), seen
    return True


@pytest.mark.parametrize("examples", [40, pytest.param(3_000, marks=pytest.mark.slow)])
def test_check_says_migrates_only_if_the_meaning_is_kept_and_a_worker_agrees(caplog, examples):
    caplog.set_level(logging.ERROR, logger="perdure")
    moved = []

    @settings(QUICK, max_examples=examples)
    @given(pairs(widening=False))
    def check(pair):
        moved.append(asyncio.run(moves(pair)))

    check()
    assert min(moved.count(True), moved.count(False)) > examples / 5


@pytest.mark.parametrize("examples", [20, pytest.param(1_000, marks=pytest.mark.slow)])
def test_a_harmless_widening_moves(examples):
    @settings(QUICK, max_examples=examples)
    @given(pairs(widening=True))
    def check(pair):
        assert asyncio.run(moves(pair))

    check()
