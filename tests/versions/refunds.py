"""Versions of one refund, for workers in other processes. Its nodes call the bank."""

import os

from pydantic import BaseModel

from perdure import END, START, Strategy
from tests.support import bank

APPROVALS = ("approve", "review")
EFFECTS = ("pay", "send_money", "email")


class Dollars(BaseModel):
    order: str = "A1"
    amount: float = 12.5
    risky: bool = False


class Cents(BaseModel):
    order: str = "A1"
    amount_cents: int = 0
    risky: bool = False


class WithCurrency(Dollars):
    currency: str


def to_cents(old):
    old["amount_cents"] = round(old.pop("amount") * 100)
    return old


def refund(version, steps, state=Dollars, *, question="Refund?", name=None, idempotent=False):
    """A chain of nodes, each of the kind that its name suggests. `fraud` ends a risky refund."""
    strategy = Strategy(name or os.environ["STRATEGY"], state, version=version)
    shown = [field for field in state.model_fields if field.startswith("amount")]

    def work(step):
        def node(state, ctx):
            key = ctx.key if idempotent and step in EFFECTS else None
            name = "pay" if step == "send_money" else step  # The bank knows nothing of the rename.
            bank.call(name, key, run=ctx.run_id, version=version, state=state.model_dump())

        return node

    for step in steps.split():
        if step in APPROVALS:
            strategy.approval(step, question=question, show=shown)
        elif step in EFFECTS:
            strategy.effect(name=step, idempotent=idempotent)(work(step))
        else:
            strategy.node(name=step)(work(step))
        if step == "fraud":
            strategy.edge(step, END, when=lambda state: state.risky)
    strategy.chain(START, *steps.split(), END)
    return strategy
