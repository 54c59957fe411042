"""A user's file: an order that waits for its payment and its shipment."""

import os

from pydantic import BaseModel

from perdure import END, START, Strategy
from tests.support.bank import call


class Paid(BaseModel):
    cents: int


class Order(BaseModel):
    order_id: str
    cents: int = 0
    label: str = ""


class Parcel(BaseModel):
    label: str = ""


order = Strategy(os.environ["STRATEGY"], Order)
shipping = Strategy(f"{order.name}-shipping", Parcel)


@shipping.node
def pack(state: Parcel) -> None:
    call("pack")
    state.label = "packed"


shipping.chain(START, pack, shipping.approval("weigh", question="Ship it?", show=["label"]), END)


@order.receive(Paid, key=lambda state: state.order_id)
def paid(state: Order, event: Paid) -> None:
    state.cents = event.cents


def shipped(state: Order, final: Parcel) -> None:
    state.label = final.label


ship = order.child("ship", shipping, input=lambda state: Parcel(), output=shipped)
order.chain(START, paid, ship, END)
