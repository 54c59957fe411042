"""Draws pydantic models and values for Hypothesis, with unkind validators and serializers."""

import dataclasses
import enum
import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    PlainSerializer,
    PlainValidator,
    RootModel,
    WrapValidator,
    create_model,
    field_serializer,
    field_validator,
    model_validator,
)
from typing_extensions import TypedDict

NAMES = count()
TEXT = st.text("ab 0é", max_size=4)
INTS = st.integers(-50, 5000)
FLOATS = st.floats(-1e6, 1e6)
Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
Action = enum.IntEnum("Action", "CHARGE REFUND")
TIMES = st.datetimes(datetime(2000, 1, 1), datetime(2100, 1, 1), timezones=st.just(UTC))


class Kind(NamedTuple):
    """A type, and a strategy for input that it accepts."""

    type: Any
    inputs: st.SearchStrategy


def fee(cents):
    return cents + 10 if isinstance(cents, int | float) else cents


def fee_if_small(cents):
    """A union tries each member, and pydantic lets another member's enum through as an `int`."""
    return cents + 10 if isinstance(cents, int) and cents < 50 else cents


def percent(given):
    written = isinstance(given, str) and re.fullmatch(r"\d+(\.\d+)?%?", given)
    return Decimal(given.rstrip("%")) / 100 if written else given


SCALARS = [
    Kind(int, INTS),
    Kind(str, TEXT),
    Kind(bool, st.booleans()),
    Kind(Decimal, st.decimals(-100, 100, places=2)),
    Kind(date, st.dates()),
    Kind(datetime, TIMES),
    Kind(timedelta, INTS.map(lambda seconds: timedelta(seconds=seconds))),
    Kind(UUID, st.uuids()),
    Kind(Colour, st.sampled_from(Colour)),
    Kind(Action, st.sampled_from(Action)),
    Kind(Literal["a", "b"], st.sampled_from("ab")),
]
HOOKED = [
    Kind(Annotated[int, AfterValidator(fee)], INTS),
    Kind(Annotated[int, BeforeValidator(fee)], INTS),
    Kind(Annotated[int, AfterValidator(fee_if_small)], st.integers(20, 60)),
    Kind(Annotated[Decimal, BeforeValidator(percent)], st.sampled_from(["7", "5%", "0.5"])),
    Kind(Annotated[int, PlainValidator(fee)], INTS),
    Kind(Annotated[int, WrapValidator(lambda value, handler: handler(value) * 2)], INTS),
    Kind(Annotated[str, AfterValidator(lambda text: f"Re: {text}")], TEXT),
    Kind(Annotated[str, AfterValidator(str.upper)], TEXT),
    Kind(Annotated[str, PlainSerializer(lambda text: "****")], TEXT),
    Kind(Annotated[float, PlainSerializer(round)], FLOATS),
    Kind(Annotated[float, AfterValidator(fee), PlainSerializer(lambda x: round(x, 1))], FLOATS),
    Kind(Annotated[datetime, PlainSerializer(lambda at: int(at.timestamp()))], TIMES),
    Kind(  # A pair that undo each other.
        Annotated[
            int,
            BeforeValidator(lambda dollars: round(float(str(dollars)) * 100)),
            PlainSerializer(lambda cents: f"{cents / 100:.2f}"),
        ],
        INTS.map(lambda cents: str(cents / 100)),
    ),
]


def _pair_of(a, b):
    return Kind(tuple[a.type, b.type], st.tuples(a.inputs, b.inputs))


def _holders(kind):
    many = st.lists(kind.inputs, max_size=3)
    return st.sampled_from(
        [
            Kind(list[kind.type], many),
            Kind(tuple[kind.type, ...], many),
            Kind(Annotated[list[kind.type], AfterValidator(lambda items: items[::-1])], many),
            Kind(dict[str, kind.type], st.dictionaries(TEXT, kind.inputs, max_size=2)),
            Kind(dict[int, kind.type], st.dictionaries(INTS, kind.inputs, max_size=2)),
            Kind(kind.type | None, st.none() | kind.inputs),
            Kind(RootModel[kind.type], kind.inputs),
        ]
    )


def _add_fee(self, context=None):
    self.cents += 10
    return self


def _add_fee_if_small(self):
    self.cents += 1000 if self.cents < 3000 else 0
    return self


def _add_fee_before(cls, given):
    return given | {"cents": given["cents"] + 10} if isinstance(given, dict) else given


def _add_fee_around(cls, given, handler):
    return _add_fee(handler(given))


MODEL_HOOKS = [
    {},
    {"hook": field_validator("cents")(lambda cls, cents: cents + 10)},
    {"hook": field_validator("cents")(lambda cls, cents, info: cents + len(info.data) + 1)},
    {"hook": field_serializer("cents")(lambda self, cents: cents // 100 * 100)},
    {"hook": model_validator(mode="after")(lambda self: _add_fee(self))},
    {"hook": model_validator(mode="before")(classmethod(_add_fee_before))},
    {"hook": model_validator(mode="wrap")(classmethod(_add_fee_around))},
    {"hook": model_validator(mode="after")(lambda self: _add_fee_if_small(self))},
    {"model_post_init": _add_fee},
]


def _fields(kinds):
    fields = {f"f{number}": kind for number, kind in enumerate(kinds)} | {"cents": SCALARS[0]}
    inputs = st.fixed_dictionaries({name: kind.inputs for name, kind in fields.items()})
    return {name: kind.type for name, kind in fields.items()}, inputs


def model(kinds, hooks, **more):
    types, inputs = _fields(kinds)
    namespace = {"__annotations__": types, "__module__": __name__, **hooks}
    cls = type(f"Model{next(NAMES)}", (BaseModel,), namespace)
    return Kind(create_model(cls.__name__, __base__=cls, **more) if more else cls, inputs)


def _dataclass(kinds, hooked):
    types, inputs = _fields(kinds)
    hooks = {"__post_init__": _add_fee} if hooked else {}
    cls = dataclasses.make_dataclass(f"Data{next(NAMES)}", types.items(), namespace=hooks)
    return Kind(cls, inputs)


def _typed_dict(kinds):
    types, inputs = _fields(kinds)
    return Kind(TypedDict(f"Typed{next(NAMES)}", types), inputs)


def _union(a, b, hooks):
    members = [model([kind], hooks, tag=(Literal[tag], ...)) for kind, tag in ((a, "a"), (b, "b"))]
    tagged = (
        m.inputs.map(lambda v, t=t: v | {"tag": t}) for m, t in zip(members, "ab", strict=True)
    )
    return Kind(members[0].type | members[1].type, st.one_of(*tagged))


def _around(kinds):
    few, hooks = st.lists(kinds, max_size=2), st.sampled_from(MODEL_HOOKS)
    return st.one_of(
        kinds.flatmap(_holders),
        st.builds(_pair_of, kinds, kinds),
        st.builds(model, few, hooks),
        st.builds(_dataclass, few, st.booleans()),
        st.builds(_typed_dict, few),
        st.builds(_union, kinds, kinds, hooks),
    )


SETS = [Kind(set[kind.type], st.lists(kind.inputs, max_size=4)) for kind in SCALARS + HOOKED[:1]]
LEAVES = st.sampled_from(SCALARS) | st.sampled_from(HOOKED) | st.sampled_from(SETS)
KINDS = st.recursive(LEAVES, _around, max_leaves=5)
STATES = st.builds(
    lambda kinds, hooks: model(kinds, hooks, note=(str, None), steps=(int, 0)),
    st.lists(KINDS, min_size=1, max_size=3),
    st.sampled_from(MODEL_HOOKS),
)
