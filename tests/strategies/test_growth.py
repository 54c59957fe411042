"""In a run, a step's work follows its change, and rows that are passed on are never shared."""

import weakref
from collections import Counter
from unittest.mock import patch

import pytest
from pydantic import BaseModel, field_validator, model_validator

from perdure import END, START, Message, Strategy, tool
from perdure.standin import calls
from perdure.testing import Harness
from perdure_strategies.state import codec, model


class Row(BaseModel):
    n: int
    tags: list[str] = []

    @field_validator("n")
    @classmethod
    def _not_negative(cls, n):
        if n < 0:
            raise ValueError("is negative")
        return n


class Table(BaseModel):
    rows: list[Row] = []
    by_name: dict[str, Row] = {}
    steps: int = 0


class Totalled(Table):
    total: int = 0

    @model_validator(mode="after")
    def _add_up(self):
        self.total = sum(row.n for row in self.rows)
        return self


def table(count, cls=Table):
    rows = [Row(n=n) for n in range(count)]
    return cls(rows=rows, by_name={str(row.n): row for row in rows})


@pytest.fixture
def read():
    """Counts the bytes that pydantic is given to read. All that is written is also read back."""
    counts, to_json = Counter(), codec.to_json

    def counting(value):
        counts["bytes"] += len(text := to_json(value))
        return text

    with patch.object(codec, "to_json", counting):
        yield counts


CHANGES = {
    "append": lambda state: state.rows.append(Row(n=7)),
    "edit": lambda state: state.rows[70].tags.append("seen"),
    "drop the first": lambda state: state.rows.pop(0),
    "add to a dict": lambda state: state.by_name.update({f"new {state.steps}": Row(n=7)}),
}


@pytest.mark.parametrize(
    ("change", "cls", "local"),
    [
        *((name, Table, False) for name in CHANGES),
        ("append", Table, True),
        ("edit", Totalled, False),
    ],
)
async def test_a_step_reads_no_more_of_a_long_state_than_of_a_short_one(read, change, cls, local):
    async def bytes_a_step(count):
        strategy, seen = Strategy("table", cls), []

        @strategy.node(local=local)
        async def step(state):
            seen.append(read["bytes"])
            CHANGES[change](state)
            state.steps += 1

        strategy.chain(START, step, END)
        strategy.edge(step, step, when=lambda state: state.steps < 5)
        async with Harness() as harness:
            await (await harness.start(strategy, table(count, cls))).result()
        return seen[-1] - seen[1]

    assert 0 < await bytes_a_step(384) < 1.1 * await bytes_a_step(128)


async def test_a_turn_reads_no_more_of_a_long_chat_than_of_a_short_one(read):
    class Chat(BaseModel):
        messages: list[Message]

    @tool
    def look() -> str:
        """Looks."""
        return "Nothing."

    def script(request):
        return "No." if request.results else calls(("look", {}))

    async def bytes_a_turn(count):
        chat, seen = Strategy("chat", Chat), []

        @chat.node
        def ask(state):
            seen.append(read["bytes"])
            state.messages.append(Message.user("Well?"))

        chat.chain(START, ask, chat.agent("answer", model="m", tools=[look]), ask)
        chat.edge(ask, END, when=lambda state: len(seen) == 4)
        async with Harness(model=script) as harness:
            first = Chat(messages=[Message.user("Hello.")] * count)
            await (await harness.start(chat, first)).result()
        return seen[-1] - seen[1]

    assert 0 < await bytes_a_turn(640) < 1.1 * await bytes_a_turn(64)


async def test_an_edge_and_the_next_node_see_very_many_new_rows(monkeypatch):
    monkeypatch.setattr(model, "MANY_NEW_ROWS", 100)
    strategy, seen = Strategy("table", Table), []

    @strategy.node
    def fill(state):
        seen.append(len(state.rows))
        state.rows += table(128).rows

    strategy.chain(START, fill, END)
    strategy.edge(fill, fill, when=lambda state: state.rows == table(128).rows)
    async with Harness() as harness:
        final = await (await harness.start(strategy, Table())).result()
    assert (seen, final.rows) == ([0, 128], table(128).rows * 2)


HOLDS = {
    "the state": lambda state: lambda: state.rows[70].tags,
    "a row": lambda state: lambda row=state.rows[70]: row.tags,
    "a list in a row": lambda state: lambda tags=state.rows[70].tags: tags,
    "a weak reference": lambda state: (
        lambda row=weakref.ref(state.rows[70]): row().tags if row() else []  # noqa: B008
    ),
}


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("hold", HOLDS.values(), ids=HOLDS)
async def test_what_a_node_holds_on_to_is_no_part_of_a_later_state(hold, local):
    strategy, held = Strategy("table", Table), []

    @strategy.node(local=local)
    async def keep(state):
        held.append(hold(state))

    @strategy.node(local=local)
    async def meddle(state):
        held[0]().append("meddled")

    strategy.chain(START, keep, meddle, END)
    async with Harness() as harness:
        assert await (await harness.start(strategy, table(128))).result() == table(128)


@pytest.mark.parametrize("local", [False, True])
async def test_a_failed_attempt_and_an_edge_change_nothing(local):
    strategy, seen = Strategy("table", Table), []

    @strategy.node(local=local, backoff=0)
    async def look(state):
        seen.append(state == table(128))
        if len(seen) == 2:
            state.rows[70].tags.append("failed")
            raise OSError

    strategy.chain(START, look, END)
    strategy.edge(look, look, when=lambda s: s.rows[3].tags.append("edge") or len(seen) < 4)
    async with Harness() as harness:
        assert await (await harness.start(strategy, table(128))).result() == table(128)
    assert seen == [True] * 4
