import math
from datetime import UTC, datetime
from typing import Any

import pytest
from pydantic import BaseModel, ConfigDict, Field, computed_field
from typing_extensions import TypedDict

from perdure_protocol.errors import InvalidValue
from perdure_strategies.state.model import StateModel


class Pet(BaseModel):
    name: str = "pet"


class Dog(Pet):
    tricks: int = 3


class Tags(TypedDict):
    colour: str


class State(BaseModel):
    count: int = 0
    best: float = math.inf
    pet: Pet = Pet()
    pets: list[Pet] = []
    by_number: dict[int, Pet] = {}
    tags: Tags | None = None
    seen: set[str] = set()
    anything: Any = None
    order_id: str = Field(default="", alias="orderId")

    @computed_field
    def double(self) -> int:
        return self.count * 2


MODEL = StateModel(State)


def saved(**fields):
    state = State()
    for name, value in fields.items():
        setattr(state, name, value)
    return MODEL.save(state)


def test_infinity_aliases_and_integer_keys_survive():
    value, again = saved(order_id="A1", by_number={2: Pet(), 1: Pet(name="b")})
    assert again == MODEL.load(value)
    assert (again.best, again.order_id, list(again.by_number)) == (math.inf, "A1", [2, 1])


def test_a_strict_model_survives():
    class Strict(BaseModel):
        model_config = ConfigDict(strict=True)
        when: datetime

    state = Strict(when=datetime(2030, 1, 1, tzinfo=UTC))
    assert StateModel(Strict).save(state)[1] == state


def test_a_set_is_saved_in_one_order():
    assert saved(seen=set("qwertyuiop"))[0]["seen"] == sorted("qwertyuiop")


def test_a_value_of_the_wrong_type_is_named():
    with pytest.raises(InvalidValue, match="field 'count'"):
        saved(count="many")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pet": Dog()}, r"'pet\.tricks' would be lost"),
        ({"anything": {"at": datetime.now(UTC)}}, r"'anything\.at' holds a datetime"),
        ({"anything": Pet()}, "'anything' holds a Pet"),
        ({"anything": (n for n in range(3))}, "'anything' holds a generator"),
        ({"anything": object()}, "'anything' holds something that is not JSON"),
    ],
)
def test_nothing_is_silently_changed_or_dropped(fields, message):
    with pytest.raises(InvalidValue, match=message):
        saved(**fields)


@pytest.mark.parametrize(
    ("given", "unknown"),
    [
        ({"cuont": 1}, "'cuont'"),
        ({"pets": [{"name": "a"}, {"nmae": "b"}]}, r"'pets\.1\.nmae'"),
        ({"by_number": {"1": {"age": 3}}}, r"'by_number\.1\.age'"),
        ({"tags": {"colour": "red", "size": 1}}, r"'tags\.size'"),
    ],
)
def test_an_unknown_field_in_outside_input_is_refused_at_any_depth(given, unknown):
    with pytest.raises(InvalidValue, match=f"no field {unknown}"):
        MODEL.accept(given)


def test_outside_input_may_use_an_alias_or_the_name():
    assert (
        MODEL.accept({"orderId": "A"})["order_id"]
        == MODEL.accept({"order_id": "A"})["order_id"]
        == "A"
    )


def test_a_mistyped_field_is_named_beside_the_one_that_is_missing():
    class Trip(BaseModel):
        city: str

    with pytest.raises(InvalidValue, match=r"'city': Field required; and Trip has no field 'town'"):
        StateModel(Trip).accept({"town": "Rome"})
