"""A program reads a run through a state class of another version."""

import pytest
from pydantic import BaseModel

from perdure import END, START, InvalidValue, Strategy


class Cents(BaseModel):
    city: str
    cents: int = 0


class Dollars(BaseModel):
    city: str
    price: float = 0


class Fewer(BaseModel):
    cents: int = 0


class More(Cents):
    note: str = ""


@pytest.fixture
async def run_id(harness):
    trip = Strategy("trip", Cents)
    trip.chain(START, trip.node(name="go")(lambda state: None), END)
    return (await harness.start(trip, Cents(city="Oslo", cents=9_950))).id


async def test_a_renamed_field_is_not_shown_as_its_default(harness, run_id):
    with pytest.raises(InvalidValue, match=r"has no field 'cents'.*leave out state="):
        await harness.run(run_id, state=Dollars).result()


@pytest.mark.parametrize("state", [Fewer, More])
async def test_a_class_that_only_lacks_or_only_adds_fields_reads_the_run(harness, run_id, state):
    assert (await harness.run(run_id, state=state).result()).cents == 9_950
