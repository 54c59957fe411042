"""Whatever the state's class, a node sees what the last one left."""

import asyncio
import copy
import logging
from typing import Annotated

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, PlainSerializer

from perdure import END, START, Strategy
from perdure.testing import Harness
from perdure_strategies.state.model import StateModel
from tests.strategies.models import STATES

QUICK = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
SIZES = [100, pytest.param(5_000, marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, logger="perdure")


@st.composite
def states(draw):
    kind = draw(STATES)
    return kind.type.model_validate(draw(kind.inputs))


@pytest.mark.parametrize("examples", SIZES)
def test_saving_and_loading_change_nothing(examples):
    @settings(QUICK, max_examples=examples)
    @given(states(), st.lists(st.booleans(), min_size=1, max_size=3))
    def check(left, steps):
        value = StateModel(type(left)).store(left)
        for counts in steps:
            model = StateModel(type(left))  # As in another process.
            state = model.load(value)
            assert state == left
            origin = model.origin(value, state)
            state.steps += counts
            left.steps += counts
            value, again = model.save(state, origin)
            assert again == left

    check()


def test_a_serializer_inside_a_list_does_not_hide_what_a_validator_does_to_it():
    class Row(BaseModel):
        cents: Annotated[int, PlainSerializer(lambda cents: cents // 100 * 100)]

    class Table(BaseModel):
        rows: Annotated[list[Row], AfterValidator(lambda rows: rows[::-1])]

    table = Table(rows=[Row(cents=300), Row(cents=301)])
    assert StateModel(Table).load(StateModel(Table).store(table)) == table


@pytest.mark.parametrize("examples", [40, pytest.param(1_000, marks=pytest.mark.slow)])
def test_each_node_of_a_run_sees_what_the_last_one_left_through_crashes(examples):
    moments = st.lists(st.sampled_from([None, "before", "after"]), min_size=1, max_size=4)

    async def seen_by_nodes(first, crashes, local):
        strategy, seen = Strategy("any", type(first)), []

        async def look(state):
            seen.append(copy.deepcopy(state))

        names = [f"n{number}" for number in range(len(crashes))]
        for name in names:
            strategy.node(name=name, local=local and not any(crashes))(look)
        strategy.chain(START, *names, END)
        async with Harness() as harness:
            for name, moment in zip(names, crashes, strict=True):
                if moment:
                    harness.crash(name, moment)
            final = await (await harness.start(strategy, first)).result()
        return [*seen, final]

    @settings(QUICK, max_examples=examples)
    @given(states(), moments, st.booleans())
    def check(first, crashes, local):
        seen = asyncio.run(seen_by_nodes(first, crashes, local))
        assert seen == [first] * (len(crashes) + crashes.count("after") + 1)

    check()
