"""Generates pydantic models, values of them, and plans: what a person does to enter each value."""

import dataclasses
import enum
import itertools
import uuid
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from random import Random
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, create_model

TEXTS = ["", " ", "a", "two\nlines\n", " padded ", "<b>&amp;", "\u202eevil", "שלום", "😀", "null"]
TEXTS += ["1.10", "NaN", "__proto__", "constructor", '"\\n"', "x" * 90]
NAMES = ["amount", "note", "constructor", "toString", "lines", "type", "properties", "é", "length"]
ZONES = [None, UTC, timezone(timedelta(hours=5, minutes=30)), timezone(timedelta(hours=-8))]
NONE = {"kind": "none"}


@dataclasses.dataclass
class Type:
    annotation: Any
    draw: Callable[[], tuple[Any, dict]]
    """Gives a value and its plan. A plan's `kind` is what to pick if there is a chooser."""


class Tree(BaseModel):
    label: str
    children: list["Tree"] = []
    twin: "Tree | None" = None


def exactly(value):
    """Equal for two values only if they are of one type, with the same digits and time zone."""
    if isinstance(value, BaseModel):
        return type(value).__name__, exactly(dict(value))
    if isinstance(value, dict):
        return {exactly(key): exactly(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(exactly, value))
    if isinstance(value, set):
        return set(map(exactly, value))
    return type(value).__name__, str(value)


class Types:
    def __init__(self, seed):
        self.random = Random(seed)
        self.numbers = itertools.count()

    def pick(self, *options):
        return self.random.choice(options)

    def some(self, draw):
        return [draw() for _ in range(self.random.randrange(4))]

    def distinct(self, of):
        """Plans by value. Of two equal values, such as 0 and 0.000, one stays with its own plan."""
        return dict({value: (value, plan) for value, plan in self.some(of.draw)}.values())

    def typed(self, annotation, kind, make, write=str):
        def draw():
            value = make()
            return value, {"kind": kind, "text": write(value)}

        return Type(annotation, draw)

    def chosen(self, annotation, kind, options):
        def draw():
            value, text = self.pick(*options)
            return value, {"kind": kind, "option": text}

        return Type(annotation, draw)

    def whole(self):
        size = self.pick(10, 2**53 + 9, 10**30)
        return self.pick(self.random.randint(-size, size), size, 0)

    def text(self):
        return self.typed(str, "text", lambda: self.pick(*TEXTS))

    def code(self):
        limits = Field(min_length=2, max_length=3, pattern=r"^\w\-?.$")
        return self.typed(Annotated[str, limits], "text", lambda: self.pick("a-b", "é😀", "a-😀"))

    def integer(self):
        return self.typed(int, "integer", self.whole)

    def bounded(self):
        low = self.whole()
        limits = Field(ge=low, lt=low + 2)
        return self.typed(Annotated[int, limits], "integer", lambda: low + self.pick(0, 1))

    def real(self):
        def make():
            return self.pick(2.0, 0.1, -1e-7, 1e300, 2.0**60, self.random.uniform(-9, 9))

        return self.typed(float, "float", make)

    def decimal(self):
        def make():
            return Decimal(f"{self.whole()}{self.pick('', '.10', '.000', '.' + '123456789' * 3)}")

        return self.typed(Decimal, "decimal", make)

    def money(self):
        def make():
            return Decimal(self.pick("0.10", "999.99", "5", "1.500"))

        limits = Field(ge=Decimal("0.1"), max_digits=5, decimal_places=2)
        return self.typed(Annotated[Decimal, limits], "decimal", make)

    def boolean(self):
        return self.chosen(bool, "yes or no", [(True, "yes"), (False, "no")])

    def literal(self):
        return self.chosen(Literal["a", "<i>", 3], "choice", [("a", "a"), ("<i>", "<i>"), (3, "3")])

    def enumeration(self):
        made = enum.Enum(f"Colour{next(self.numbers)}", {"RED": "red", "BLUE": "deep blue"})
        return self.chosen(made, made.__name__, [(each, each.value) for each in made])

    def some_day(self):
        return date.fromordinal(self.random.randint(2, date.max.toordinal() - 1))

    def some_time(self):
        clock = [self.random.randrange(end) for end in (24, 60, 60)]
        return time(*clock, self.pick(0, 1, 120_000, 999_999), self.pick(*ZONES))

    def day(self):
        return self.typed(date, "date", self.some_day)

    def clock(self):
        return self.typed(time, "time", self.some_time)

    def moment(self):
        def make():
            return datetime.combine(self.some_day(), self.some_time())

        return self.typed(datetime, "date-time", make)

    def duration(self):
        def make():
            seconds, micros = self.random.randrange(86_400), self.pick(0, 1, 500_000)
            return timedelta(self.pick(0, 1, -3, 400), self.pick(0, seconds), micros)

        def in_words(span):
            size = abs(span)
            sign = "-" if span.days < 0 else ""
            return f"{sign}{size.days}d {size.seconds}.{size.microseconds:06}s"

        return self.typed(timedelta, "duration", make, self.pick(str, in_words))

    def identifier(self):
        return self.typed(uuid.UUID, "uuid", lambda: uuid.UUID(int=self.random.getrandbits(128)))

    def scalar(self):
        numbers = [self.integer, self.bounded, self.real, self.decimal, self.money]
        choices = [self.boolean, self.literal, self.enumeration]
        times = [self.day, self.clock, self.moment, self.duration]
        return self.pick(
            self.text, self.text, self.code, self.identifier, *numbers, *choices, *times
        )()

    def anything(self, depth):
        def draw():
            numbers = self.typed(Any, "number", lambda: self.pick(self.whole(), 1.0, 0.25))
            kinds = [self.text(), numbers, self.boolean(), Type(None, lambda: (None, NONE))]
            if depth > 0:
                inner = self.anything(depth - 1)
                kinds += [self.list_of(inner), self.dict_of(self.text(), inner)]
            return self.pick(*kinds).draw()

        return Type(Any, draw)

    def list_of(self, item):
        def draw():
            drawn = self.some(item.draw)
            return [value for value, _ in drawn], {"kind": "list", "items": [p for _, p in drawn]}

        return Type(list[item.annotation], draw)

    def set_of(self, item):
        def draw():
            drawn = self.distinct(item)
            return set(drawn), {"kind": "list", "items": list(drawn.values())}

        return Type(set[item.annotation], draw)

    def tuple_of(self, *items):
        def draw():
            values, plans = zip(*(item.draw() for item in items), strict=True)
            return values, {"kind": "tuple", "items": plans}

        return Type(tuple[tuple(item.annotation for item in items)], draw)

    def dict_of(self, keys, values):
        def draw():
            drawn = [(*key, *values.draw()) for key in self.distinct(keys).items()]
            entries = [(key_plan, plan) for _, key_plan, _, plan in drawn]
            return {k: v for k, _, v, _ in drawn}, {"kind": "object", "entries": entries}

        return Type(dict[keys.annotation, values.annotation], draw)

    def either(self, *members, marks=()):
        annotation = members[0].annotation
        for member in members[1:]:
            annotation |= member.annotation
        annotation = Annotated[annotation, *marks] if marks else annotation
        return Type(annotation, lambda: self.pick(*members).draw())

    def optional(self, inner):
        return self.either(inner, Type(None, lambda: (None, NONE)))

    def union(self, depth):
        """Its members differ in JSON, or pydantic itself could not tell which was meant."""
        text = self.pick(self.text, self.day, self.moment, self.identifier)()
        lists = self.list_of(self.any_type(depth))
        members = [self.integer(), self.boolean(), lists, self.model(depth), text]
        if text.annotation is not str:
            members.append(self.real())
        return self.either(*self.random.sample(members, self.pick(2, 3)))

    def tagged(self, depth):
        members = [self.model(depth, tag) for tag in ("card", "bank")]
        return self.either(*members, marks=self.pick([Field(discriminator="tag")], []))

    def tree(self, depth):
        def draw():
            label, label_plan = self.text().draw()
            fields = {"label": (label, label_plan), "twin": (None, NONE)}
            fields["children"] = ([], {"kind": "list", "items": []})
            if depth > 0:
                inner = self.tree(depth - 1)
                fields |= {
                    "children": self.list_of(inner).draw(),
                    "twin": self.optional(inner).draw(),
                }
            plans = [(name, plan) for name, (_, plan) in fields.items()]
            return Tree(**{k: v for k, (v, _) in fields.items()}), {"kind": "Tree", "fields": plans}

        return Type(Tree, draw)

    def model(self, depth, tag=None):
        names = self.random.sample(NAMES, self.random.randint(1, 4))
        types = {name: self.any_type(depth) for name in names}
        declared = {"tag": (Literal[tag], self.pick(tag, ...))} if tag else {}
        for name, each in types.items():
            default, _ = each.draw()
            made_later = Field(default_factory=lambda default=default: default)
            declared[name] = (each.annotation, self.pick(..., ..., default, made_later))
        made = create_model(f"Model{next(self.numbers)}", **declared)

        def draw():
            drawn = {name: each.draw() for name, each in types.items()}
            values = {name: value for name, (value, _) in drawn.items()}
            plans = [(name, plan) for name, (_, plan) in drawn.items()]
            value = made.model_construct(**({"tag": tag} if tag else {}), **values)
            return value, {"kind": made.__name__, "fields": plans}

        return Type(made, draw)

    def any_type(self, depth):
        if depth == 0 or self.random.random() < 0.3:
            return self.scalar()
        depth -= 1
        key = self.pick(self.text, self.integer, self.day, self.enumeration, self.decimal)
        return self.pick(
            lambda: self.list_of(self.any_type(depth)),
            lambda: self.set_of(key()),
            lambda: self.tuple_of(self.any_type(depth), self.any_type(depth)),
            lambda: self.dict_of(key(), self.any_type(depth)),
            lambda: self.optional(self.scalar()),
            lambda: self.optional(self.pick(self.model, self.union, self.tagged)(depth)),
            lambda: self.model(depth),
            lambda: self.union(depth),
            lambda: self.tagged(depth),
            lambda: self.anything(2),
            lambda: self.tree(self.pick(1, 2)),
        )()
