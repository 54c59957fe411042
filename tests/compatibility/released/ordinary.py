"""Ordinary code that the release served wrongly. It and this code both run it."""

import os
from datetime import date, datetime
from typing import Annotated
from uuid import uuid4

from bank import call
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PlainSerializer

from perdure import END, START, Message, Strategy, tool

Day = Annotated[
    date,
    BeforeValidator(lambda text: datetime.strptime(text, "%d/%m/%Y").date()),
    PlainSerializer(lambda day: f"{day:%d/%m/%Y}"),
]


class Order(BaseModel):
    cents: Annotated[int, AfterValidator(lambda cents: cents + 10)]
    due: Day
    heard: list[str] = []
    messages: list[Message] = [Message.user("Buy it.")]


class Paid(BaseModel):
    payment: str


class Shipped(BaseModel):
    parcel: str


class Purchase(BaseModel):
    reference: str = Field(default_factory=lambda: uuid4().hex)


@tool.effect(approval=True)
def buy(purchase: Purchase) -> None:
    call("buy", reference=purchase.reference)


def release(order):
    call("release")
    raise TimeoutError("its reply was lost")


shop = Strategy(os.environ["STRATEGY"], Order)
shop.effect(name="hold", undo=release)(lambda order: None)
shop.approval("review", question="Pay?", approvers=os.environ["APPROVERS"].split())
shop.receive(Paid, name="paid")(lambda order, paid: order.heard.append(paid.payment))
shop.receive(Shipped, name="shipped")(lambda order, sent: order.heard.append(sent.parcel))
shop.agent("desk", model="m", tools=[buy])
shop.chain(START, "hold", "review", "paid", "shipped", "desk", END)
