"""A support desk: triage hands off to billing, which asks what it must, and refunds once approved.

perdure run examples/desk.py --input '{"customer": "ada"}'

Then type "One of my orders arrived broken." You play both the customer and the approver.
"""

import os
from datetime import timedelta

from pydantic import BaseModel

from perdure import END, START, Message, Strategy, ToolError, ask_user, tool
from perdure.demo import CURRENT_MODEL

MODEL = os.environ.get("MODEL", CURRENT_MODEL)
# These stand in for an order database and a payment provider.
ORDERS = {"ada": {"A1": 4_200, "A2": 990}}
PAYMENTS: dict[str, int] = {}


class Ticket(BaseModel):
    customer: str
    messages: list[Message] = []
    refunded: list[str] = []


class Turn(BaseModel):
    text: str


@tool
def orders(ticket: Ticket) -> dict[str, int]:
    """Lists the customer's orders that can be refunded, with what each cost in cents."""
    bought = ORDERS.get(ticket.customer, {})
    return {order: cents for order, cents in bought.items() if order not in ticket.refunded}


@tool.effect(approval="Refund this order?", idempotent=True, writes=["refunded"])
def refund(order_id: str, ticket: Ticket) -> str:
    """Refunds an order in full."""
    if (cents := orders(ticket).get(order_id)) is None:
        raise ToolError(f"This customer has no order {order_id} to refund.")
    PAYMENTS[f"{ticket.customer}/{order_id}"] = cents  # One key for each order, so it pays once.
    ticket.refunded.append(order_id)
    return f"Refunded {cents} cents."


desk = Strategy("desk", Ticket)


@desk.receive(Turn, timeout=timedelta(days=7))
def listen(ticket: Ticket, turn: Turn) -> None:
    ticket.messages.append(Message.user(turn.text))


triage = desk.agent(
    "triage",
    model=MODEL,
    instructions="You greet the customers of our shop. Be brief.",
    handoffs={"billing": "Refunds, invoices and charges."},
)
billing = desk.agent(
    "billing",
    model=MODEL,
    instructions="You handle refunds. If it is not clear which order is meant, ask.",
    tools=[orders, ask_user, refund],
    concurrency=1,  # Each refund sees those before it.
)
desk.chain(START, listen, triage, listen)
desk.edge(billing, listen)
desk.edge(listen, END, on="expired")
