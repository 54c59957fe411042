"""When a state's validators and serializers run, and what counts of them."""

import dataclasses
import re
from collections import Counter, defaultdict, deque
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    Base64Str,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FutureDatetime,
    PlainSerializer,
    create_model,
    field_serializer,
    field_validator,
    model_validator,
)

from perdure_protocol.errors import InvalidValue
from perdure_strategies.state.model import StateModel
from tests.strategies.models import percent


def with_fee(cents):
    if cents < 0:
        raise ValueError("it is negative")
    return cents + 10


Fee = Annotated[int, AfterValidator(with_fee)]


class Line(BaseModel):
    cents: Fee
    label: Annotated[str, AfterValidator(str.lower)] = ""


class Bill(BaseModel):
    cents: Fee = 0
    lines: list[Line] = []
    tips: list[Fee] = []
    note: str = ""


def after(state, *nodes):
    """The state after these nodes, each on a worker of its own."""
    value, _ = StateModel(type(state)).save(state)
    for node in nodes:
        model = StateModel(type(state))
        state = model.load(value)
        origin = model.origin(value, state)
        node(state)
        value, _ = model.save(state, origin)
    return StateModel(type(state)).load(value)


def sets(name, value):
    return lambda state: setattr(state, name, value)


def holding(kind, value=..., default=...):
    cls = create_model("State", value=(kind, default), note=(str, ""))
    return cls() if value is ... else cls(value=value)


NOTE = sets("note", "seen")


@pytest.mark.parametrize(
    ("node", "cents", "lines", "tips"),
    [
        (NOTE, 110, [110], [110]),
        (sets("cents", 200), 210, [110], [110]),
        (lambda bill: setattr(bill.lines[0], "cents", 200), 110, [210], [110]),
        (lambda bill: bill.lines.insert(0, Line(cents=200)), 110, [210, 110], [110]),
        (lambda bill: bill.lines.append({"cents": 200}), 110, [110, 210], [110]),
        (lambda bill: bill.tips.insert(0, 200), 110, [110], [210, 110]),
        (
            lambda bill: (bill.lines.append(Line(cents=1)), setattr(bill.lines[0], "cents", 200)),
            110,
            [210, 11],
            [110],
        ),
    ],
    ids=[
        "idle",
        "set",
        "set inside",
        "built",
        "given as a dict",
        "one item of many",
        "set and built",
    ],
)
def test_a_validator_counts_once_for_each_value(node, cents, lines, tips, caplog):
    bill = after(Bill(cents=100, lines=[{"cents": 100}], tips=[100]), node, sets("note", "again"))
    assert (bill.cents, [line.cents for line in bill.lines], bill.tips) == (cents, lines, tips)
    assert not caplog.records


@pytest.mark.parametrize(
    "node",
    [
        sets("cents", -1),
        lambda bill: setattr(bill.lines[0], "cents", -1),
        lambda bill: bill.lines.append(bill.lines[0].model_copy(update={"cents": -1})),
        lambda bill: bill.tips.append(-1),
    ],
)
def test_a_validator_still_refuses_what_a_node_changes(node):
    with pytest.raises(InvalidValue, match="it is negative"):
        after(Bill(lines=[{"cents": 1}]), node)


def test_a_worker_does_not_call_a_validator_for_what_has_not_changed():
    calls = []
    state = holding(Annotated[int, AfterValidator(lambda n: calls.append(n) or n)], 1)
    model = StateModel(type(state))
    value, _ = model.save(state)
    calls.clear()
    for note in "abc":
        state = model.load(value)
        origin = model.origin(value, state)
        state.note = note
        value, _ = model.save(state, origin)
    assert (calls, value) == ([], {"value": 1, "note": "c"})


def test_an_edit_is_validated_and_the_rest_is_not():
    model = StateModel(Bill)
    before = model.accept({"cents": 100, "tips": [100]})
    edited = model.amend(before, before | {"tips": [110, 5]})
    assert (edited["cents"], edited["tips"]) == (110, [110, 15])


def test_a_model_that_validates_assignments_is_not_validated_twice():
    class Checked(Bill):
        model_config = ConfigDict(validate_assignment=True)

    assert after(Checked(), sets("cents", 100), NOTE).cents == 110


def test_a_deadline_that_has_passed_still_loads():
    state = holding(FutureDatetime, datetime.now(UTC) + timedelta(days=1))
    model, passed = StateModel(type(state)), {"value": "2020-01-01T00:00:00Z", "note": ""}
    assert model.amend(passed, passed | {"note": "late"})["note"] == "late"
    with pytest.raises(InvalidValue, match="in the future"):
        model.accept(passed)


class Cart(BaseModel):
    prices: list[int] = []
    total: int = 0
    cap: int = 1000
    note: str = ""


class ByValidator(Cart):
    @model_validator(mode="after")
    def add_up(self):
        self.total = sum(self.prices)
        return self


class ByPostInit(Cart):
    def model_post_init(self, context):
        self.total = sum(self.prices)


class BySibling(Cart):
    @field_validator("total")
    @classmethod
    def add_up(cls, total, info):
        return sum(info.data["prices"])


class ByInit(Cart):
    def __init__(self, **fields):
        super().__init__(**fields)
        self.total = sum(self.prices)


@pytest.mark.parametrize("cls", [ByValidator, ByPostInit, BySibling, ByInit])
def test_a_derived_field_follows_its_sources(cls, caplog):
    assert after(cls(prices=[1]), lambda cart: cart.prices.append(2), NOTE).total == 3
    assert not caplog.records


def test_a_model_validator_that_overrules_a_node_is_warned_of(caplog):
    class Capped(Cart):
        @model_validator(mode="after")
        def clamp(self):
            self.total = min(self.total, self.cap)
            return self

    assert after(Capped(), sets("total", 5000)).total == 1000
    assert "Capped changes field 'total' to something other" in caplog.text


def test_a_model_validator_adds_nothing_when_another_field_changes(caplog):
    class Charged(ByValidator):
        @model_validator(mode="after")
        def add_fee(self):
            self.cap += 10
            return self

    cart = after(Charged(), lambda cart: cart.prices.append(2), NOTE)
    assert (cart.cap, cart.total) == (1010, 2)
    assert "changes field 'cap' each time" in caplog.text


def test_a_post_init_method_does_not_start_a_field_over():
    class Job(Cart):
        def model_post_init(self, context):
            self.total = 7

    assert after(Job(), sets("total", 9), NOTE, sets("cap", 1)).total == 9


@dataclasses.dataclass
class Indexed:
    names: list[str]

    def __post_init__(self):
        self.index = {name: place for place, name in enumerate(self.names)}


OSLO, NOON = ZoneInfo("Europe/Oslo"), datetime(2026, 3, 28, 12, tzinfo=UTC)


def path_if_absolute(text):
    return Path(text) if text.startswith("/") else text


def in_oslo(time):
    return time.tzinfo == OSLO


def any_case(pattern):
    return re.compile(pattern, re.IGNORECASE)


class Named(BaseModel):
    name: str


class Charge(BaseModel):
    kind: str


class Refund(BaseModel):
    kind: str


class OnlyCharge(Charge):
    @field_validator("kind")
    @classmethod
    def is_charge(cls, kind):
        assert kind == "charge"
        return kind


@pytest.mark.parametrize(
    ("kind", "value", "look"),
    [
        (
            Annotated[str, AfterValidator(lambda text: Path(text))],
            "a/b",
            lambda path: path.name == "b",
        ),
        (Annotated[Any, AfterValidator(Named.model_validate)], {"name": "a"}, lambda v: v.name),
        (Annotated[dict, AfterValidator(lambda d: defaultdict(int, d))], {}, lambda d: not d["x"]),
        (Indexed, Indexed(["a"]), lambda value: value.index == {"a": 0}),
        (OnlyCharge | Refund, {"kind": "refund"}, lambda value: type(value) is Refund),
        (Base64Str, "YWI=", lambda text: text == "ab"),
        (Annotated[list[str], BeforeValidator(lambda text: text.split(","))], "a,b", len),
        (list[Annotated[str, AfterValidator(path_if_absolute)]], ["a", "/b"], lambda v: v[1].name),
        (Annotated[datetime, AfterValidator(lambda t: t.astimezone(OSLO))], NOON, in_oslo),
        (Annotated[re.Pattern, BeforeValidator(any_case)], "a", lambda rule: rule.match("A")),
        (Annotated[float, AfterValidator(lambda dollars: round(dollars * 100))], 1.5, lambda n: n),
    ],
    ids=[
        "path",
        "model under Any",
        "defaultdict",
        "attribute",
        "union",
        "base64",
        "parser",
        "sometimes",
        "zone",
        "flags",
        "cents",
    ],
)
def test_a_validator_that_gives_a_value_its_type_goes_on_doing_so(kind, value, look):
    state = holding(kind, value)
    last = after(state, NOTE)
    assert (last.value, type(last.value)) == (state.value, type(state.value))
    assert look(last.value)


class Dated(BaseModel):
    day: date
    cents: int
    fee: Fee = 0

    @field_validator("day", mode="before")
    @classmethod
    def read_day(cls, text):
        return datetime.strptime(text, "%d/%m/%Y").date()

    @model_validator(mode="before")
    @classmethod
    def read_dollars(cls, given):
        return given | {"cents": round(given["cents"] * 100)}

    @field_serializer("day", "cents")
    def write(self, value):
        return value / 100 if isinstance(value, int) else f"{value:%d/%m/%Y}"


def test_a_serializer_and_a_validator_that_undo_each_other_keep_their_json(caplog):
    state = after(Dated(day="02/01/2026", cents=1, fee=5), sets("cents", 300))
    assert StateModel(Dated).store(state) == {"day": "02/01/2026", "cents": 3.0, "fee": 15}
    assert not caplog.records


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Annotated[str, PlainSerializer(lambda card: "****")], "4242"),
        (Annotated[str, BeforeValidator(str.strip), PlainSerializer(lambda card: "****")], "4242"),
        (Annotated[float, PlainSerializer(lambda price: round(price, 2))], 1 / 3),
    ],
)
def test_a_serializer_that_loses_data_is_left_out_with_a_warning(kind, value, caplog):
    assert after(holding(kind, value), NOTE).value == value
    assert "field 'value' is saved without its serializer" in caplog.text


@pytest.mark.parametrize(
    ("kind", "default"),
    [
        (str, None),
        (Line, None),
        (int, "auto"),
        (Annotated[int, Field(gt=0)], 0),
        (Annotated[str, AfterValidator(lambda email: email[email.index("@") :])], ""),
    ],
)
def test_a_default_that_pydantic_does_not_validate_works_at_any_depth(kind, default):
    inner = holding(kind, default=default)
    outer = holding(list[type(inner)], [inner])
    last = after(outer, lambda state: state.value.append(type(inner)()), NOTE)
    assert [each.value for each in last.value] == [default, default]


def test_a_default_is_no_excuse_for_a_value_that_a_node_sets():
    assert after(holding(str, "a", default=None), sets("value", None)).value is None
    with pytest.raises(InvalidValue, match="greater than 0"):
        after(holding(Annotated[int, Field(gt=0)], 5, default=0), sets("value", 0))


@pytest.mark.parametrize(
    ("value", "warning"),
    [
        ({"by_year": {2026: 4}}, "field 'value.by_year' has int keys"),
        ([Decimal("1.10")], "field 'value.0' holds a Decimal"),
        ({"at": (1, 2)}, "field 'value.at' holds a tuple"),
        ({"seen": Counter("aab")}, "field 'value.seen' holds a Counter"),
        ([HTTPStatus.OK], "field 'value.0' holds a HTTPStatus"),
    ],
)
def test_what_json_changes_under_any_is_warned_of(value, warning, caplog):
    after(holding(Any, None), sets("value", value))
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("kind", "value", "warning"),
    [
        (dict[str, int], defaultdict(int, a=1), "holds a defaultdict"),
        (deque[int], deque([1], maxlen=3), "without its maxlen"),
        (datetime, datetime(2026, 3, 1, tzinfo=ZoneInfo("Europe/Rome")), "and no zone"),
    ],
)
def test_what_comes_back_equal_but_behaves_otherwise_is_warned_of(kind, value, warning, caplog):
    after(holding(kind | None, None), sets("value", value))
    assert "field 'value' " in caplog.text and warning in caplog.text


def test_keys_that_json_cannot_give_back_are_refused_by_name():
    with pytest.raises(InvalidValue, match="field 'value"):
        after(holding(dict[tuple[str, str], int], {}), sets("value", {("a", "b"): 1}))


T = TypeVar("T")


class Tree(BaseModel, Generic[T]):
    item: T
    below: list["Tree[T]"] = []


def test_a_generic_and_recursive_model_is_validated_once():
    tree = Tree[Fee](item=1, below=[{"item": 2}])
    tree = after(tree, lambda t: t.below.append(Tree[Fee](item=3)), sets("item", 4))
    assert (tree.item, [each.item for each in tree.below]) == (14, [12, 13])


def test_a_parser_gets_what_a_node_set_as_python_code_would_give_it():
    rate = holding(Annotated[Decimal, BeforeValidator(percent)], "5%")
    assert after(rate, sets("value", Decimal("0.07")), NOTE).value == Decimal("0.07")
    assert after(rate, sets("value", "7"), NOTE).value == Decimal("0.07")
    day = holding(Annotated[date, BeforeValidator(date.fromisoformat)], "2026-01-02")
    assert after(day, sets("value", date(2026, 3, 4))).value == date(2026, 3, 4)


def test_text_that_only_a_parser_can_read_adds_nothing_to_another_field():
    class Rated(Bill):
        rate: Annotated[Decimal, BeforeValidator(percent)] = Decimal(0)

    bill = after(Rated(cents=100), sets("rate", "5%"))
    assert (bill.cents, bill.rate) == (110, Decimal("0.05"))


def test_an_edit_that_a_validator_trips_over_is_refused():
    state = holding(Annotated[int, BeforeValidator(lambda text: text.replace(",", ""))], "1,000")
    model = StateModel(type(state))
    with pytest.raises(InvalidValue, match=r"field 'value'.*its validator raised AttributeError"):
        model.amend(before := model.store(state), before | {"value": 900_000})


class Payout(BaseModel):
    order: str
    cents: int


@pytest.mark.parametrize("count", [1, 400])
@pytest.mark.parametrize(
    "pick",
    [
        lambda rows: [rows[-1]],
        lambda rows: [max(rows, key=lambda row: row.cents)],
        lambda rows: [rows[0], rows[0]],
        lambda rows: sorted(rows, key=lambda row: -row.cents)[:1],
    ],
)
def test_a_validator_may_point_a_field_at_rows(pick, count):
    class Batch(BaseModel):
        rows: list[Payout]
        picked: list[Payout] = []

        @model_validator(mode="after")
        def derive(self):
            self.picked = pick(self.rows)
            return self

    rows, model = [Payout(order=f"A{n}", cents=100) for n in range(count)], StateModel(Batch)
    state, lent = model.lend(model.store(Batch(rows=rows)))
    state.rows.insert(0, first := Payout(order="B", cents=900))
    state.rows.append(last := Payout(order="C", cents=500))
    value = model.take_back(state, lent)[0]
    assert model.load(value) == Batch(rows=[first, *rows, last])


def test_a_subclass_that_comes_back_as_its_base_is_warned_of(caplog):
    class Urgent(Payout):
        pass

    cls = create_model("Queue", rows=(list[Payout | Urgent], ...))
    StateModel(cls).save(cls(rows=[Urgent(order="A", cents=1)]))
    assert "'rows.0' holds a Urgent, which would come back from JSON as Payout" in caplog.text
