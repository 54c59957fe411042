"""The strategy that chaos runs. VERSION picks a worker's version: each renames the approval."""

import asyncio
import os
import random
import signal
import time
import uuid
from contextlib import contextmanager

from pydantic import BaseModel

from benchmarks.outages import hold_gil
from perdure import END, START, Strategy
from perdure_protocol import limits
from tests.chaos.faults import GIL_SECONDS
from tests.support import bank

VERSION = int(os.environ.get("VERSION", "1"))
SETTLE_SECONDS = 40  # Well past the longest freeze.
TALLIES, CHECKPOINT_EVERY = 24, 2
limits.LOCAL_BATCH_SECONDS = (
    2  # So that, on a busy machine too, most of a job lies past a checkpoint.
)


class Order(BaseModel):
    prepaid: bool
    """The effects come first, so that some are in flight from the first faults on."""
    attempts: dict[str, int] = {}
    """For each plain step, the attempt whose result was recorded."""
    bulk: str = ""
    tallies: list[str] = []
    """For each visit to the local node, the bank's receipt for the call that was recorded."""


orders = Strategy("orders", Order, version=VERSION, checkpoint_every=CHECKPOINT_EVERY)


if "VERSION" in os.environ:  # In a worker. The handler runs on its event loop, as a node may.
    signal.signal(signal.SIGUSR1, lambda *_: hold_gil(GIL_SECONDS))


@contextmanager
def acting(ctx, name, key=None):
    """Tells the bank of an effect, and then how it ended. Yields the pauses that it is to make."""
    about = {"run": ctx.run_id, "effect": name, "act": uuid.uuid4().hex, "pid": os.getpid()}
    try:
        bank.call(name, key, intent=ctx.key, at=time.time(), **about)
        # A long one is many short pauses, so that it is still at work when a freeze ends.
        yield [0.3] * random.choice([1, 20])
        bank.call("finished", at=time.time(), **about)
    except BaseException as error:
        bank.call("cut", at=time.time(), by=type(error).__name__, **about)
        raise


def step(name):
    @orders.node(name=name)
    def plain(order, ctx):
        bank.call(name, run=ctx.run_id, attempt=ctx.attempt)
        time.sleep(0.3)  # So that faults often land between a call and its record.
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
    with acting(ctx, "pay", ctx.key) as pauses:
        for seconds in pauses:
            time.sleep(seconds)


def shipped(order, ctx):
    return any(call["intent"] == ctx.key for call in bank.calls("ship"))


@orders.effect(reconcile=shipped, settle=SETTLE_SECONDS)
async def ship(order, ctx):
    with acting(ctx, "ship") as pauses:
        for seconds in pauses:
            await asyncio.sleep(seconds)


@orders.effect
def mail(order, ctx):
    with acting(ctx, "mail") as pauses:
        for seconds in pauses:
            time.sleep(seconds)


review = orders.approval(f"review{VERSION}", question="Go ahead?")
checks = orders.parallel("checks", step("stock"), step("fraud"))
orders.chain(START, step("draft"), tally, checks, review, pay, ship, mail, step("file"), END)
orders.edge(tally, tally, when=lambda order: len(order.tallies) < TALLIES)
for source, target in [(START, review), (mail, "draft"), (checks, "file")]:
    orders.edge(source, target, when=lambda order: order.prepaid)
for old in range(1, VERSION):
    orders.migration(from_version=old, nodes={f"review{old}": f"review{old + 1}"})
