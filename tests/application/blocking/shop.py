"""A refund that waits for approval and is paid once, and what applications do with it."""

import os

from pydantic import BaseModel

from perdure import END, START, Context, Strategy
from tests.support import bank

# Too large for a history, so that it goes through the store.
LARGE = "".join(f"{n:x}" for n in range(100_000))


class Refund(BaseModel):
    cents: int
    note: str = ""
    receipt: str | None = None


def build(name, version=1):
    strategy = Strategy(name, Refund, version=version)
    review = strategy.approval("review", question="Refund?", show=["cents"])

    @strategy.effect
    def pay(state: Refund, ctx: Context) -> None:
        state.receipt = bank.call("pay", run=ctx.run_id)

    strategy.chain(START, review, pay, END)
    return strategy


refund = build(os.environ.get("STRATEGY", "refund"))


def approved(run):
    """Waits for the run's request, approves it, and returns the final state."""
    [request] = run.wait(60).approvals
    assert run.approve(request.id, by="finance-lead").accepted
    return run.result(60)


def paid(bank):
    return sorted(call["run"] for call in bank.calls("pay"))
