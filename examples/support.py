"""A support agent that looks orders up freely, and refunds only once a person agrees.

perdure run examples/support.py --input '{"customer": "ada",
  "messages": [{"role": "user", "content": "Order A1 arrived broken. Please refund it."}]}'
"""

import os
from collections.abc import AsyncIterator

from pydantic import BaseModel

from perdure import END, START, Context, Message, Strategy, ToolError, tool
from perdure.demo import CURRENT_MODEL


class Shop:
    """Stands in for an order database and a payment provider."""

    def __init__(self) -> None:
        self.totals = {("ada", "A1"): 4_200, ("bob", "B7"): 990}
        self.refunds: dict[str, int] = {}


class Ticket(BaseModel):
    customer: str
    messages: list[Message]
    reply: str = ""


@tool
def order_total(order_id: str, ticket: Ticket, ctx: Context[Shop]) -> int:
    """Looks up what the customer paid for an order, in cents."""
    # The customer comes from the state, so the model cannot ask about someone else's order.
    total = ctx.deps.totals.get((ticket.customer, order_id))
    if total is None:
        raise ToolError(f"This customer has no order {order_id}.")
    return total


def take_back(result: str, ctx: Context[Shop]) -> None:
    ctx.deps.refunds.pop(result, None)


@tool.effect(approval="Refund this order?", idempotent=True, undo=take_back)
def refund(order_id: str, amount_cents: int, ticket: Ticket, ctx: Context[Shop]) -> str:
    """Refunds an order, and returns the receipt's number.

    Args:
        amount_cents: At most what the customer paid.
    """
    if not 0 < amount_cents <= order_total(order_id, ticket, ctx):
        raise ToolError("The amount must be above zero, and at most the order's total.")
    ctx.deps.refunds[ctx.key] = amount_cents  # A retry has the same key, so it pays once.
    return ctx.key


support = Strategy("support", Ticket, deps=Shop)


@support.lifespan
async def open_shop() -> AsyncIterator[Shop]:
    yield Shop()


assistant = support.agent(
    "assistant",
    model=os.environ.get("MODEL", CURRENT_MODEL),
    instructions=lambda ticket: f"You help {ticket.customer}, a customer of our shop. Be brief.",
    tools=[order_total, refund],
    output="reply",
)
support.chain(START, assistant, END)
