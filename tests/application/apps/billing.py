"""A strategy that calls existing activities. As a worker's target, it reads its options from the
environment."""

import os

from pydantic import BaseModel

from perdure import END, START, Strategy
from tests.support import bank


class Bill(BaseModel):
    cents: int = 100
    receipt: str | None = None
    error: str | None = None


def keep(state, result):
    state.receipt = result["receipt"]


def billing(name="bill", *, version=1, asks=(), on_error=False, activity="Charge", **options):
    """[before ->] charge [-> after], where `asks` names the approvals that it has."""
    strategy = Strategy(name, Bill, version=version)
    given = {"task_queue": f"billing-{name}", "input": lambda s: s.cents, "output": keep}
    charge = strategy.activity("charge", activity, **given | {"effect": True} | options)
    ask = lambda at: [strategy.approval(at, question="?", show=["cents"])] if at in asks else []  # noqa: E731
    strategy.chain(START, *ask("before"), charge, *ask("after"), END)
    if on_error:

        @strategy.node
        def apologize(state, ctx):
            state.error = str(ctx.error)

        strategy.edge(charge, apologize, on="error")
        strategy.edge(apologize, END)
    return strategy


REFUNDED = {"undo": "Refund", "undo_input": lambda state: state.receipt}


def _input(state):
    bank.call("input")
    return state.cents


def _output(state, result):
    bank.call("output")
    keep(state, result)


if NAME := os.environ.get("STRATEGY"):
    served = billing(NAME, input=_input, output=_output)
