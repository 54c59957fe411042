"""The strategies of `faults`. Each node notes in a diary when it begins and when it finishes."""

import asyncio
import time
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from benchmarks import diary
from benchmarks.outages import hold_gil
from perdure import END, START, Strategy

GIL_SECONDS = 5
STATE_BYTES = 40_000_000
_LOOK_EVERY_SECONDS = 0.2


class Row(BaseModel):
    number: int
    name: str
    tags: list[str]


class Task(BaseModel):
    node: str
    """The node that the run goes to."""
    diary: Path
    until: Path | None = None
    """The node works until this file exists."""
    worked: bool = False
    rows: list[Row] = []


in_flight = Strategy("in-flight", Task)


@contextmanager
def noted(task, ctx, part=""):
    diary.note(task.diary, ctx.run_id + part, "begun")
    yield
    task.worked = True
    diary.note(task.diary, ctx.run_id + part, "finished")


def work(task, ctx):
    with noted(task, ctx):
        while not task.until.exists():
            time.sleep(_LOOK_EVERY_SECONDS)


async def async_work(task, ctx):
    with noted(task, ctx):
        while not task.until.exists():
            await asyncio.sleep(_LOOK_EVERY_SECONDS)


in_flight.effect(name="effect")(work)
in_flight.effect(name="async_effect")(async_work)
in_flight.node(name="node")(work)
in_flight.node(name="async_node")(async_work)


@in_flight.effect
async def ten_second_effect(task, ctx):
    with noted(task, ctx):
        await asyncio.sleep(10)


@in_flight.node
def gil(task, ctx):
    with noted(task, ctx):
        hold_gil(GIL_SECONDS)


def row(number):
    return Row(number=number, name=f"customer {number:020}", tags=["new", f"batch {number:09}"])


@in_flight.node
def fill(task, ctx):
    with noted(task, ctx):
        count = STATE_BYTES // len(row(100_000).model_dump_json() + ",")
        task.rows = [row(number) for number in range(count)]


@in_flight.node
def append(task, ctx):
    with noted(task, ctx, "/append"):
        task.rows.append(row(len(task.rows)))


in_flight.chain(START, fill, append, END)
for name in ("effect", "async_effect", "node", "async_node", "ten_second_effect", "gil"):
    in_flight.edge(START, name, when=lambda task, name=name: task.node == name)
    in_flight.edge(name, END)
