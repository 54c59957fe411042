"""Whether a step's cost follows its change or its state: `python -m benchmarks.growth`.

A cost is the CPU time of a worker process on a real Temporal server, as its nodes read it. So the
fixed cost of a step is in both terms of each ratio. The stand-in model runs in this process.
"""

import argparse
import asyncio
import statistics
import sys
import time
from itertools import pairwise

from pydantic import BaseModel, field_validator, model_validator

import perdure
from benchmarks.scratch import scratch_server, worker_process
from benchmarks.storage import MB, page, peak_bytes
from perdure import END, START, Message, Strategy, tool
from perdure.standin import StandIn, calls

FEW_ROWS, MANY_ROWS, ROWS_RATIO = 100, 3000, 3
EARLY_TURN, LATE_TURN, CHAT_RATIO = 10, 300, 2.5
LARGE_BYTES, PEAK_BYTES = 40 * MB, 800 * MB
STEPS, ROUNDS, TURNS_AROUND = 20, 2, 3
CHAT_TURNS = 2 * TURNS_AROUND + 3
QUESTION, FACTS, ANSWER = "Tell me more. " * 12, "A fact. " * 70, "So it is. " * 40


class Row(BaseModel):
    id: int
    name: str
    price: float
    note: str


class CheckedRow(Row):
    @field_validator("name")
    @classmethod
    def _has_a_name(cls, name: str) -> str:
        if not name.strip():
            raise ValueError("is empty")
        return name.strip()


def row(number, cls=Row):
    return cls(id=number, name=f"item {number}", price=number / 4, note=f"shelf {number:040}")


class Table(BaseModel):
    change: str
    clock: list[float] = []
    rows: list[Row] = []
    by_name: dict[str, Row] = {}


class CheckedTable(Table):
    rows: list[CheckedRow] = []


class TotalledTable(Table):
    total: float = 0.0

    @model_validator(mode="after")
    def _add_up(self):
        self.total = sum(each.price for each in self.rows)
        return self


def table_strategy(cls, row_cls=Row):
    strategy = Strategy(cls.__name__.lower(), cls)

    @strategy.node
    async def step(state) -> None:
        state.clock.append(time.process_time())
        if state.change == "append":
            state.rows.append(row(len(state.rows), row_cls))
        elif state.change == "edit":
            state.rows[len(state.rows) // 2].price += 1
        else:
            state.by_name[f"item {len(state.by_name)}"] = row(len(state.by_name))

    strategy.chain(START, step, END)
    strategy.edge(step, step, when=lambda state: len(state.clock) < STEPS)
    return strategy


plain, totalled = table_strategy(Table), table_strategy(TotalledTable)
checked = table_strategy(CheckedTable, CheckedRow)


def table(cls, change, count, row_cls=Row):
    rows = [row(number, row_cls) for number in range(count)]
    if change == "add":
        return cls(change=change, by_name={each.name: each for each in rows})
    return cls(change=change, rows=rows)


TABLES = {
    "append a row": (plain, lambda count: table(Table, "append", count)),
    "edit a row in the middle": (plain, lambda count: table(Table, "edit", count)),
    "add a row to a dict": (plain, lambda count: table(Table, "add", count)),
    "append, with a field validator": (
        checked,
        lambda count: table(CheckedTable, "append", count, CheckedRow),
    ),
    "append, with a model validator": (
        totalled,
        lambda count: table(TotalledTable, "append", count),
    ),
}


class Chat(BaseModel):
    messages: list[Message] = []
    clock: list[float] = []


class Turn(BaseModel):
    text: str


@tool
async def look_up(topic: str) -> str:
    """Finds what is known of a topic."""
    return FACTS


def script(request):
    return ANSWER if request.results else calls(("look_up", {"topic": "owls"}))


def a_turn():
    asking = Message(role="assistant", **calls(("look_up", {"topic": "owls"})))
    result = Message(role="tool", content=FACTS, tool_call_id=asking.tool_calls[0].id)
    return [Message.user(QUESTION), asking, result, Message.assistant(ANSWER)]


chat = Strategy("chat", Chat)


@chat.receive(Turn)
async def hear(state: Chat, turn: Turn) -> None:
    state.clock.append(time.process_time())
    state.messages.append(Message.user(turn.text))


answer = chat.agent("answer", model="stand-in", tools=[look_up])
chat.chain(START, hear, answer, hear)
chat.edge(hear, END, when=lambda state: len(state.clock) == CHAT_TURNS)


class Large(BaseModel):
    rows: list[Row] = []
    pages: list[str] = []
    make: str = ""
    steps: int = 0
    peak: int = 0


def bulk(field):
    if field == "rows":
        return [row(n) for n in range(LARGE_BYTES // len(row(200_000).model_dump_json()))]
    return [page(number) for number in range(LARGE_BYTES // len(page(0)))]


large = Strategy("large", Large)


@large.node
def grow(state: Large) -> None:
    if state.make:
        setattr(state, state.make, bulk(state.make))
    state.make, state.steps = "", state.steps + 1
    state.rows.append(row(0))
    state.peak = peak_bytes()


large.chain(START, grow, END)
large.edge(grow, grow, when=lambda state: state.steps < 4)


def verdict(met):
    return "met" if met else "MISSED"


def costs_ms(clock):
    return [1000 * (later - earlier) for earlier, later in pairwise(clock)]


async def tables(client, environment):
    print(f"A step, at {FEW_ROWS} rows and at {MANY_ROWS:,} (medians)")
    ratios = []
    async with worker_process(__file__, environment):
        for name, (strategy, make) in TABLES.items():
            costs = {FEW_ROWS: [], MANY_ROWS: []}
            for count in [*costs] * ROUNDS:
                run = await client.start(strategy, make(count))
                costs[count] += costs_ms((await run.result()).clock)
            few, many = map(statistics.median, costs.values())
            ratios.append(many / few)
            print(f"  {name}: {few:.1f} ms and {many:.1f} ms, {many / few:.2f}x", flush=True)
    print(f"  to append a row, at most {ROWS_RATIO}x: {verdict(ratios[0] <= ROWS_RATIO)}")
    return ratios[0] <= ROWS_RATIO


async def turns(client, environment):
    """Each chat begins with the messages that its earlier turns would leave."""
    costs = {EARLY_TURN: [], LATE_TURN: []}
    with StandIn(lambda request: standin.requests.clear() or script(request)) as standin:
        async with worker_process(__file__, environment | standin.env):
            for turn in [*costs] * 2:
                earlier = range(turn - TURNS_AROUND - 2)
                run = await client.start(
                    chat, Chat(messages=[m for _ in earlier for m in a_turn()])
                )
                for _ in range(CHAT_TURNS):
                    await run.send(Turn(text=QUESTION))
                    await run.wait()
                final = await run.result()
                costs[turn] += costs_ms(final.clock)[1:]  # The first warms the worker up.
    early, late = map(statistics.median, costs.values())
    size, met = len(final.model_dump_json()), late / early <= CHAT_RATIO
    print(f"A chat with one tool call a turn, which grows to {size // 1024} KB (medians)")
    print(f"  turn {EARLY_TURN}: {early:.0f} ms, turn {LATE_TURN}: {late:.0f} ms")
    print(f"  {late / early:.2f}x, and at most {CHAT_RATIO}x: {verdict(met)}")
    return met


async def memory(client, environment):
    print(f"A worker's peak memory, over four steps on a state of {LARGE_BYTES // MB} MB")
    peaks = []
    for field, what in (("rows", "small rows"), ("pages", "long strings")):
        for source in ("given as input", "made by a node"):
            first = Large(make=field) if "node" in source else Large(**{field: bulk(field)})
            async with worker_process(__file__, environment):
                run = await client.start(large, first)
                if (status := await run.wait()).status != "completed":
                    sys.exit(f"The run is {status.status}: {status.reason}")
                peaks.append((await run.result()).peak)
            print(f"  {what}, {source}: {peaks[-1] / MB:.0f} MB", flush=True)
    print(f"  under {PEAK_BYTES // MB} MB: {verdict(max(peaks) < PEAK_BYTES)}")
    return max(peaks) < PEAK_BYTES


async def main():
    trials = {"rows": tables, "chat": turns, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=trials, nargs="+", default=[*trials])
    chosen = parser.parse_args().only
    async with scratch_server() as server:
        client = await perdure.embedded(server.folder)
        environment = server.environment(PERDURE_STORE=server.store_url)
        met = [await trials[name](client, environment) for name in chosen]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
