"""Runs that take turns by customer. Each tells the bank when it enters a step and leaves it."""

import os
import time

from pydantic import BaseModel

from perdure import END, START, Strategy
from tests.support import bank

VERSION = int(os.environ.get("VERSION", "1"))


class Job(BaseModel):
    customer: str
    asks: bool = False
    slow: str = ""
    """The step that goes on until the test lets it end."""


account = Strategy(os.environ["STRATEGY"], Job, version=VERSION, exclusive=lambda j: j.customer)


def work(job: Job, ctx) -> None:
    who = {"customer": job.customer, "run": ctx.run_id}
    bank.call("enter", **who)
    try:
        if job.slow == ctx.node:
            bank.call(f"slow {ctx.run_id}", **who)
        time.sleep(0.02)
    finally:
        bank.call("leave", **who)


account.node(name="read")(work)
account.effect(name="write", idempotent=True)(work)
account.approval("ok", question="Go on?")
account.chain(START, "read", "write", END)
account.edge("read", "ok", when=lambda job: job.asks)
account.edge("ok", "write")
