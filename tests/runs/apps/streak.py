"""Forty visits to one local node. Each tells the bank that it ran."""

import math
import os

from pydantic import BaseModel

from perdure import END, START, Context, Strategy
from perdure_protocol import limits
from tests.support import bank

limits.LOCAL_BATCH_SECONDS = math.inf  # However slow the machine, one activity takes them all.


class Ticks(BaseModel):
    ballast: str
    seen: dict[str, int] = {}


streak = Strategy(os.environ["STRATEGY"], Ticks, checkpoint_every=10)


@streak.node(local=True)
def tick(state: Ticks, ctx: Context) -> None:
    bank.call(f"tick {ctx.visit}", run=ctx.run_id)
    state.seen[str(ctx.visit)] = ctx.visit


streak.chain(START, tick, tick)
streak.edge(tick, END, when=lambda state: len(state.seen) == 40)
