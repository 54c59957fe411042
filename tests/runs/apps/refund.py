"""A refund whose payment is of the kind that KIND names."""

import os

from pydantic import BaseModel

from perdure import END, START, Context, Strategy
from tests.support import bank

KIND = os.environ.get("KIND", "bare")


class Refund(BaseModel):
    amount: int = 100
    reviewed: bool = False
    receipt: str | None = None
    reason: int | None = None


refund = Strategy(os.environ["STRATEGY"], Refund)


@refund.node
def lookup(state: Refund) -> None:
    bank.call("lookup")


def recheck(state: Refund) -> bool:
    return bool(bank.call("recheck"))


review = refund.approval(
    "review",
    question="Refund?",
    show=["amount"],
    editable=["amount"],
    expires=float(os.environ.get("EXPIRES", "3600")),
    recheck=recheck,
    **({"answer": int, "into": "reason"} if os.environ.get("TYPED") else {}),
)


def find(state: Refund, ctx: Context) -> bool:
    bank.call("find")
    paid = [call for call in bank.calls("pay") if call["done"] and call["reference"] == ctx.key]
    state.receipt = paid[0]["receipt"] if paid else None
    return bool(paid)


def reverse(state: Refund, ctx: Context) -> None:
    bank.call("reverse", key=ctx.key, of=state.receipt)


OPTIONS = {
    "bare": {},
    "idempotent": {"idempotent": True},
    "reconciled": {"reconcile": find, "settle": 1},
}


@refund.effect(undo=reverse, **OPTIONS[KIND])
def pay(state: Refund, ctx: Context) -> None:
    bank.call("connect")
    key = ctx.key if KIND == "idempotent" else None  # With no key, the bank pays every time.
    state.receipt = bank.call(
        "pay", key=key, reference=ctx.key, amount=state.amount, run=ctx.run_id
    )


@refund.node
def finish(state: Refund) -> None:
    bank.call("finish")


refund.chain(START, lookup, pay, finish, END)
refund.edge(lookup, review, when=lambda state: state.reviewed)
refund.edge(review, pay)
