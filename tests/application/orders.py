"""Small strategies that several of these tests share."""

import runpy

from pydantic import BaseModel

from perdure import END, START, Strategy


class Paid(BaseModel):
    cents: int


class Shipped(BaseModel):
    carrier: str


class Order(BaseModel):
    order_id: str
    customer: str = "ada"
    seen: list[str] = []


def awaiting_payment(name="order", *, timeout=None, version=1, then=END):
    order = Strategy(name, Order, version=version)

    @order.receive(Paid, key=lambda state: state.order_id, timeout=timeout, retries=0)
    def paid(state, event):
        assert state.customer != "choking"  # Such a run blocks, and holds on to the event.
        state.seen.append(f"paid {event.cents}")

    order.chain(START, paid, then)
    return order


async def listed(events):
    return [each async for each in events]


def strategies_in(app):
    """Runs the file anew, since it takes its strategies' names from the test's environment."""
    return [each for each in runpy.run_path(app).values() if isinstance(each, Strategy)]


def two_events(**options):
    order = Strategy("order", Order)

    @order.receive(Paid, key=lambda state: state.order_id, **options)
    def paid(state, event):
        state.seen.append(f"paid {event.cents}")

    @order.receive(Shipped, key=lambda state: state.order_id)
    def shipped(state, event):
        state.seen.append(event.carrier)

    order.chain(START, paid, shipped, END)
    return order
