"""Strategies with the kinds of fields, requests and agents that the console draws."""

from datetime import date, timedelta
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field, field_validator

from perdure import END, START, Context, Message, Strategy, ask_user, tool
from tests.support import bank


class Line(BaseModel):
    sku: str
    price: Decimal = Field(gt=0)


class Address(BaseModel):
    street: str = "1 Elm St"
    city: str = "Leeds"


class Invoice(BaseModel):
    number: int
    currency: Literal["EUR", "GBP"] = "EUR"
    due: date | None = None
    lines: list[Line] = []
    address: Address = Address()
    staff: list[dict[str, str]] = []
    cents: int = 100
    receipt: str | None = None

    @field_validator("cents")
    @classmethod
    def within_limit(cls, cents):
        if cents > 5_000:
            raise ValueError("over the limit")
        return cents


def invoices(name, **rule):
    strategy = Strategy(name, Invoice, labels=lambda invoice: {"invoice": invoice.number})
    review = strategy.approval(
        "review",
        question=lambda invoice: f"Pay invoice {invoice.number}?",
        show=["cents", "lines"],
        editable=["cents", "lines", "due", "address.city"],
        **{"expires": timedelta(hours=37, minutes=30)} | rule,
    )

    @strategy.effect(undo=lambda invoice, ctx: bank.call("reverse", ctx.key) and None)
    def pay(invoice: Invoice) -> None:
        invoice.receipt = bank.call("pay", **invoice.model_dump(mode="json"))

    strategy.chain(START, review, pay, END)
    return strategy


def lookups(name):
    """It blocks while the bank fails `look`."""
    strategy = Strategy(name, Invoice)

    @strategy.node(retries=0)
    def look(invoice: Invoice) -> None:
        bank.call("look", number=invoice.number)

    strategy.chain(START, look, END)
    return strategy


class Chat(BaseModel):
    messages: list[Message] = []


class Turn(BaseModel):
    text: str


@tool.effect(approval=True)
def refund(order: str, amount: Decimal) -> str:
    """Refunds an order."""
    return bank.call("refund", amount=str(amount))


def desks(name):
    strategy = Strategy(name, Chat)

    @strategy.receive(Turn)
    def listen(chat: Chat, turn: Turn) -> None:
        chat.messages.append(Message.user(turn.text))

    agent = strategy.agent("agent", model="m", instructions="Be brief.", tools=[ask_user, refund])
    strategy.chain(START, listen, agent, listen)
    strategy.edge(listen, END, when=lambda chat: chat.messages[-1].text == "bye")
    return strategy


def stutters(name):
    """What it shows is not what it keeps, and each attempt fails if the bank does."""
    strategy = Strategy(name, Chat)

    @strategy.node(backoff=0.05)
    def write(chat: Chat, ctx: Context) -> None:
        ctx.emit(f"Turn {ctx.visit}, try {ctx.attempt}")
        bank.call(f"think {ctx.visit}.{ctx.attempt}")
        chat.messages.append(Message.assistant(f"Answer {ctx.visit}"))

    strategy.chain(START, write, END)
    strategy.edge(write, write, when=lambda chat: len(chat.messages) < 2)
    return strategy


def parents(name, child):
    strategy = Strategy(name, Invoice)
    strategy.chain(START, strategy.child("kid", child, input=lambda invoice: invoice), END)
    return strategy


def batches(name, body):
    strategy = Strategy(name, Invoice)
    invoices = strategy.map("all", body, over=lambda _: [Invoice(number=n) for n in range(3)])
    strategy.chain(START, invoices, END)
    return strategy
