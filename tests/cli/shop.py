"""A user's file: a refund with an approval, an effect that has an undo, and one that has none."""

import os

from pydantic import BaseModel

from perdure import END, START, Context, Strategy
from tests.support.bank import call


class Refund(BaseModel):
    order_id: str
    amount: int = 0
    receipt: str | None = None


refund = Strategy(os.environ["STRATEGY"], Refund)


@refund.node(retries=1, backoff=0)
def lookup(state: Refund, ctx: Context) -> None:
    print("looking it up")
    if state.order_id.startswith("flaky") and ctx.attempt == 1:
        raise LookupError(f"no order {state.order_id}")
    call("lookup")
    state.amount = 4200


review = refund.approval(
    "review",
    question=lambda state: f"Refund {state.order_id}?",
    show=["order_id", "amount"],
    editable=["amount"],
)


def reverse(state: Refund, ctx: Context) -> None:
    call("reverse", key=ctx.key)


@refund.effect(undo=reverse)
def pay(state: Refund, ctx: Context) -> None:
    state.receipt = call("pay", key=ctx.key, amount=state.amount)


@refund.effect(idempotent=True)
def email(state: Refund, ctx: Context) -> None:
    call("email", key=ctx.key)


refund.chain(START, lookup, review, pay, email, END)
