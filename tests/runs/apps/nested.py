"""An effect, then an approval inside a subgraph; and branches that meet at a join."""

import os

from pydantic import BaseModel

from perdure import END, START, Context, Strategy
from tests.support import bank


class Trip(BaseModel):
    branches: bool = False
    found: list[str] = []


class Booking(BaseModel):
    receipt: str | None = None


booking = Strategy("booking", Booking)


@booking.effect
def reserve(state: Booking) -> None:
    state.receipt = bank.call("reserve")


booking.chain(START, reserve, booking.approval("confirm", question="Keep it?"), END)

trip = Strategy(os.environ["STRATEGY"], Trip)


def search(state: Trip, ctx: Context) -> None:
    bank.call(ctx.node)
    state.found.append(ctx.node)


for name in "abc":
    trip.node(name=name)(search)
gather = trip.parallel("gather", *"abc")
book = trip.subgraph(
    "book", booking, input=lambda _: Booking(), output=lambda s, b: s.found.append(b.receipt)
)
trip.chain(START, book, END)
trip.edge(START, gather, when=lambda state: state.branches)
trip.edge(gather, END)
