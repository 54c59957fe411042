"""An order with a child that ships it. VERSION is the order's, and SHIPPING the child's.

Its worker kills itself, once each, at the moments in KILL_AT, such as "after ship", or at "all".
"""

import os
import signal

from pydantic import BaseModel

from perdure import END, START, Strategy
from perdure_activities.executor import Executor
from perdure_worker.peers import TemporalPeers
from tests.application.orders import Order
from tests.support import bank

NAME = os.environ["STRATEGY"]
VERSION, SHIPPING = (int(os.environ.get(each, "1")) for each in ("VERSION", "SHIPPING"))


class Parcel(BaseModel):
    order_id: str
    asks: bool = False
    label: str = ""


shipping = Strategy(f"{NAME}-shipping", Parcel, version=SHIPPING)
OK = "ok" if SHIPPING == 1 else "confirm"


@shipping.effect(idempotent=True, undo=lambda parcel, ctx: bank.call("unbook", ctx.key) and None)
def book(parcel: Parcel, ctx) -> None:
    parcel.label = bank.call("book", ctx.key)


shipping.approval(OK, question="Hand it over?")
shipping.chain(START, book, END)
shipping.edge(book, OK, when=lambda parcel: parcel.asks)
shipping.edge(OK, END)

order = Strategy(NAME, Order, version=VERSION)
ship = order.child(
    "ship" if VERSION == 1 else "send",
    shipping,
    input=lambda state: Parcel(order_id=state.order_id, asks=state.customer == "careful"),
    output=lambda state, parcel: state.seen.append(parcel.label),
)
order.chain(START, ship, END)

if not os.environ.get("FORGETFUL"):
    if VERSION > 1:
        order.migration(from_version=1, nodes={"ship": "send"})
    if SHIPPING > 1:
        shipping.migration(from_version=1, nodes={"ok": "confirm"})


def _may_die(moment: str) -> None:
    if os.environ["KILL_AT"] in (moment, "all") and not bank.calls(moment):
        bank.call(moment)
        os.kill(os.getpid(), signal.SIGKILL)


def _mortal(function, name):
    async def call(self, *arguments):
        _may_die(f"before {name(*arguments)}")
        result = await function(self, *arguments)
        _may_die(f"after {name(*arguments)}")
        return result

    return call


if os.environ.get("KILL_AT"):
    Executor.run = _mortal(Executor.run, lambda job, _: job.name)
    TemporalPeers.start_child = _mortal(TemporalPeers.start_child, lambda *_: "the start")
