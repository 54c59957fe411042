"""The strategies that the API's tests run, in this process and in `perdure worker`."""

import os
from datetime import timedelta

from pydantic import BaseModel, Field

from perdure import END, START, Context, Message, PermanentError, Strategy
from tests.support import bank


class Refund(BaseModel):
    """Refunds an order."""

    order_id: str
    amount_cents: int = Field(4_200, gt=0)
    note: str = ""
    broken: bool = False
    score: float = 0.0
    messages: list[Message] = []
    receipt: str | None = None


def refunds(name):
    strategy = Strategy(name, Refund)

    @strategy.node
    def lookup(state: Refund) -> None:
        if state.broken:
            raise PermanentError(state.note)
        state.score = float("nan") if state.order_id == "unscored" else 0.25

    review = strategy.approval(
        "review",
        question=lambda state: f"Refund order {state.order_id}?",
        show=["amount_cents", "note"],
        editable=["amount_cents"],
        expires=timedelta(days=2),
    )

    def reverse(state: Refund, ctx: Context) -> None:
        bank.call("reverse", ctx.key)

    @strategy.effect(idempotent=True, undo=reverse)
    def pay(state: Refund, ctx: Context) -> None:
        state.receipt = bank.call("pay", ctx.key, cents=state.amount_cents)

    @strategy.effect
    def email(state: Refund) -> None:
        bank.call("email")

    strategy.chain(START, lookup, review, pay, email, END)
    strategy.edge(lookup, END, when=lambda state: state.score > 0.9)
    return strategy


class Chat(BaseModel):
    messages: list[Message] = []


class Turn(BaseModel):
    text: str


def chats(name):
    """It writes half of each answer, calls the bank, which a test may hold, and writes the rest."""
    strategy = Strategy(name, Chat)

    @strategy.receive(Turn)
    def listen(state: Chat, turn: Turn) -> None:
        state.messages.append(Message.user(turn.text))

    @strategy.node
    def answer(state: Chat, ctx: Context) -> None:
        ctx.emit("You said: ")
        bank.call("think")
        ctx.emit(state.messages[-1].text)
        state.messages.append(Message.assistant(f"You said: {state.messages[-1].text}"))

    strategy.chain(START, listen, answer, listen)
    strategy.edge(listen, END, when=lambda state: state.messages[-1].text == "bye")
    return strategy


refund = refunds(os.environ.get("STRATEGY", "refund"))
