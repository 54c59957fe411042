"""The strategy that chaos runs. VERSION picks a worker's version: each renames the approval."""

import os
import time

from pydantic import BaseModel

from perdure import END, START, Strategy
from perdure_protocol import limits
from tests.support import bank

VERSION = int(os.environ.get("VERSION", "1"))
SETTLE_SECONDS = 40  # Well past the longest freeze.
TALLIES, CHECKPOINT_EVERY = 24, 2
limits.LOCAL_BATCH_SECONDS = (
    2  # So that, on a busy machine too, most of a job lies past a checkpoint.
)


class Order(BaseModel):
    attempts: dict[str, int] = {}
    """For each plain step, the attempt whose result was recorded."""
    bulk: str = ""
    tallies: list[str] = []
    """For each visit to the local node, the bank's receipt for the call that was recorded."""


orders = Strategy("orders", Order, version=VERSION, checkpoint_every=CHECKPOINT_EVERY)


def tell(ctx, name, key=None):
    bank.call(name, key, run=ctx.run_id, attempt=ctx.attempt, intent=ctx.key)
    time.sleep(0.3)  # So that faults often land between a call and its record.


def step(name):
    @orders.node(name=name)
    def plain(order, ctx):
        tell(ctx, name)
        order.attempts[name] = ctx.attempt
        if name == "draft":
            order.bulk = ctx.run_id * 3_000  # Large enough to go to the store.

    return name


@orders.node(local=True)
def tally(order, ctx):
    after = order.tallies[-1] if order.tallies else None
    order.tallies.append(bank.call("tally", run=ctx.run_id, visit=ctx.visit, after=after))
    time.sleep(0.1)


@orders.effect(idempotent=True)
def pay(order, ctx):
    tell(ctx, "pay", ctx.key)


def shipped(order, ctx):
    return any(call["intent"] == ctx.key for call in bank.calls("ship"))


@orders.effect(reconcile=shipped, settle=SETTLE_SECONDS)
def ship(order, ctx):
    tell(ctx, "ship")


@orders.effect
def mail(order, ctx):
    tell(ctx, "mail")


review = orders.approval(f"review{VERSION}", question="Go ahead?")
checks = orders.parallel("checks", step("stock"), step("fraud"))
orders.chain(START, step("draft"), tally, checks, review, pay, ship, mail, step("file"), END)
orders.edge(tally, tally, when=lambda order: len(order.tallies) < TALLIES)
for old in range(1, VERSION):
    orders.migration(from_version=old, nodes={f"review{old}": f"review{old + 1}"})
