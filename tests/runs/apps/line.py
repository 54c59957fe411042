"""Five steps in a row over a state with many types. Each tells the bank that it ran."""

import asyncio
import enum
import os
import signal
import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from pydantic import BaseModel

from perdure import END, START, Context, Strategy
from tests.support import bank

REGION = os.environ["STRATEGY"]  # Nothing sandboxes a node's module.


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Part(BaseModel):
    price: Decimal
    due: date


class Rich(BaseModel):
    mode: str = ""
    count: int = 0
    when: datetime = datetime(2030, 1, 1, tzinfo=UTC)
    total: Decimal = Decimal("0.10")
    colour: Colour = Colour.RED
    tags: set[str] = set()
    blob: bytes = b""
    parts: dict[str, Part] = {}


line = Strategy(REGION, Rich)


async def step(state: Rich, ctx: Context) -> None:
    await asyncio.to_thread(bank.call, ctx.node, run=ctx.run_id)
    if ctx.node == "two":
        await misbehave(state.mode)
    state.count += 1
    state.when += timedelta(days=1, microseconds=7)
    state.total += Decimal("0.20")
    state.colour = Colour.BLUE if state.colour is Colour.RED else Colour.RED
    state.tags.add(ctx.node)
    state.blob += bytes([0, 255, state.count]) * 300
    state.parts[ctx.node] = Part(price=state.total, due=state.when.date())


async def misbehave(mode: str) -> None:
    if mode == "slow":
        await asyncio.sleep(float(os.environ["NAP"]))
    elif mode == "blocking":
        time.sleep(float(os.environ["NAP"]))
    elif mode == "lethal" and not bank.calls("mended"):
        os.kill(os.getpid(), signal.SIGKILL)


STEPS = ["one", "two", "three", "four", "five"]
for name in STEPS:
    line.node(name=name)(step)
line.chain(START, *STEPS, END)
