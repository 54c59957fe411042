"""One strategy with every common type of field, and a real change to each.

Its released manifests are on record, so the first type of each field must stay as it is. As a
program, it prints its manifest.
"""

import dataclasses
import enum
import json
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypeVar
from uuid import UUID

from pydantic import (
    AfterValidator,
    AnyUrl,
    AwareDatetime,
    BaseModel,
    Field,
    HttpUrl,
    JsonValue,
    RootModel,
    create_model,
)
from typing_extensions import TypedDict

from perdure import END, START, Message, Plan, Strategy, tool

T = TypeVar("T")


def model(config=None, **fields):
    return create_model("Part", __config__=config, **{n: (t, ...) for n, t in fields.items()})


def money(**limits):
    return Annotated[Decimal, Field(**limits)]


def data(**fields):
    return dataclasses.make_dataclass("Data", fields.items())


def tree(leaf):
    class Tree(BaseModel):
        value: leaf
        children: list["Tree"] = []

    return Tree


def expression(leaf):
    class Both(BaseModel):
        of: list["Both | Either | leaf"]

    class Either(BaseModel):
        among: list["Both | Either | leaf"]

    Both.model_rebuild()
    return Both


def scored(score):
    return create_model("Scored", __base__=Message, score=(score, ...))


class Box(BaseModel, Generic[T]):
    content: T


def pets(bark):
    cat, dog = model(kind=Literal["cat"]), model(kind=Literal["dog"], bark=bark)
    return Annotated[cat | dog, Field(discriminator="kind")]


Kind = enum.IntEnum("Kind", {"CHARGE": 1, "REFUND": 2})
Colour = enum.StrEnum("Colour", ["red", "green"])

FIELDS = {
    "text": (str, int),
    "short_text": (Annotated[str, Field(max_length=3)], Annotated[str, Field(max_length=5)]),
    "code": (Annotated[str, Field(pattern="^A")], Annotated[str, Field(pattern="^B")]),
    "count": (int, float),
    "positive": (Annotated[int, Field(gt=0)], Annotated[int, Field(ge=0)]),
    "checked": (
        Annotated[int, AfterValidator(abs), Field(le=5)],
        Annotated[int, AfterValidator(abs), Field(le=9)],
    ),
    "ratio": (float, Decimal),
    "flag": (bool, int),
    "blob": (bytes, str),
    "anything": (Any, str),
    "json_value": (JsonValue, dict[str, int]),
    "amount": (Decimal, float),
    "amount_as_text": (Decimal, str),
    "amount_or_none": (Decimal | None, Decimal),
    "amount_or_text": (Decimal | str, str),
    "positive_amount": (money(gt=0), money(gt=1)),
    "price": (money(max_digits=8, decimal_places=2), money(max_digits=8, decimal_places=4)),
    "rate": (money(decimal_places=4), money(decimal_places=2)),
    "total": (money(max_digits=12), money(max_digits=10)),
    "amounts": (list[Decimal], list[float]),
    "share": (Fraction, float),
    "day": (date, datetime),
    "moment": (datetime, str),
    "aware": (AwareDatetime, date),
    "clock": (time, timedelta),
    "span": (timedelta, float),
    "span_in_seconds": (
        model({"ser_json_timedelta": "float"}, span=timedelta),
        model({"ser_json_timedelta": "float"}, span=int),
    ),
    "uuid": (UUID, str),
    "path": (Path, str),
    "url": (HttpUrl, AnyUrl),
    "address": (IPv4Address, IPv6Address),
    "regex": (re.Pattern, str),
    "items": (list[int], set[int]),
    "few": (Annotated[list[int], Field(max_length=2)], list[int]),
    "tags": (frozenset[str], frozenset[int]),
    "pair": (tuple[int, str], tuple[str, int]),
    "row": (tuple[int, ...], tuple[int, int]),
    "sequence": (Sequence[str], Sequence[int]),
    "queue": (
        Annotated[deque[int], Field(max_length=2)],
        Annotated[deque[int], Field(max_length=3)],
    ),
    "table": (dict[str, int], dict[str, str]),
    "by_number": (dict[int, str], dict[date, str]),
    "by_colour": (dict[Colour, int], dict[str, int]),
    "mapping": (Mapping[str, Any], list[Any]),
    "ordered": (Annotated[OrderedDict[int, int], Field(max_length=2)], OrderedDict[int, int]),
    "grouped": (defaultdict[str, list[int]], defaultdict[str, list[str]]),
    "tally": (Counter[str], dict[str, float]),
    "kind": (Kind, enum.IntEnum("Kind", {"CHARGE": 2, "REFUND": 1})),
    "colour": (Colour, enum.StrEnum("Colour", ["red", "blue"])),
    "choice": (Literal["a", "b"], Literal["a", "c"]),
    "only": (Literal["a"], Literal["b"]),
    "optional": (int | None, int),
    "either": (int | str, int | bool),
    "pet": (pets(int), pets(str)),
    "nested": (model(inner=model(cents=int)), model(inner=model(dollars=int))),
    "open": (model({"extra": "allow"}, inner=data(x=int)), model(inner=data(x=int))),
    "closed": (
        model({"extra": "forbid"}, inner=data(x=int)),
        model({"extra": "forbid"}, inner=data(y=int)),
    ),
    "trimmed": (
        model({"str_max_length": 9}, name=str, table=dict[str, int]),
        model({"str_max_length": 9}, name=int, table=dict[str, int]),
    ),
    "named_like_keywords": (model(title=str, type=int), model(title=int, type=int)),
    "dataclass": (data(x=int), data(x=str)),
    "typed_dict": (
        TypedDict("Row", {"x": int, "y": NotRequired[str]}),
        TypedDict("Row", {"x": int, "y": str}),
    ),
    "named_tuple": (NamedTuple("Point", [("x", int)]), NamedTuple("Point", [("x", str)])),
    "root": (RootModel[list[int]], RootModel[list[str]]),
    "generic": (Box[int], Box[str]),
    "tree": (tree(int), tree(str)),
    "expression": (expression(int), expression(str)),
    "conversation": (list[Message], list[dict[str, Any]]),
    "scored": (list[scored(int)], list[scored(str)]),
}


@tool.effect(approval=True)
def refund(amount: Decimal) -> str:
    """Refunds an amount."""
    return "Refunded."


def strategy(changed=None, version=1):
    """With `changed`, that one field has its other type."""
    types = {name: (pair[name == changed], None) for name, pair in FIELDS.items()}
    state = create_model("Every", messages=(list[Message], []), plan=(Plan, Plan()), **types)
    every = Strategy("every", state, version=version)
    agent = every.agent("agent", model="stand-in", tools=[refund])
    planner = every.planner("planner", model="stand-in", goal="Refund it.")
    every.chain(START, every.approval("ask", question="Go on?"), agent, planner, END)
    return every


if __name__ == "__main__":
    from perdure_strategies.graph.compiler import compile_strategy

    print(json.dumps(compile_strategy(strategy()).manifest.to_json()))
