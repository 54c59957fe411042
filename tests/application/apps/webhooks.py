"""An order that waits for two events, and tells the bank of each."""

import os

from perdure import END, START, Strategy
from tests.application.orders import Order, Paid, Shipped
from tests.support import bank

order = Strategy(os.environ["STRATEGY"], Order)


@order.receive(Paid, key=lambda state: state.order_id)
def paid(state: Order, event: Paid) -> None:
    state.seen.append(f"paid {event.cents}")


@order.receive(Shipped, key=lambda state: state.order_id)
def shipped(state: Order, event: Shipped) -> None:
    state.seen.append(event.carrier)


@order.effect(idempotent=True)
def report(state: Order, ctx) -> None:
    bank.call("report", ctx.key, order=state.order_id, seen=state.seen)


order.chain(START, paid, shipped, report, END)
