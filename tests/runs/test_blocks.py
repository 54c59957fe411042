"""Subgraphs, maps, parallel blocks, messages, sleeps and budgets."""

from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

import perdure
from perdure import END, START, Budget, Fail, Strategy, Usage
from tests.runs.helpers import Order, arrives, named, note
from tests.support.bank import call
from tests.support.waiting import eventually


class Item(BaseModel):
    n: int
    square: int | None = None


def squares(count, function, **options):
    body = Strategy("square", Item)
    body.node(name="work", retries=0)(function)
    body.chain(START, "work", END)
    strategy = named()

    def collect(state, items):
        state.notes = [str(item.square) for item in items]

    each = strategy.map(
        "each", body, over=lambda _: (Item(n=n) for n in range(count)), into=collect, **options
    )
    strategy.chain(START, each, END)
    return strategy


def square_all_but_three(item):
    if item.n == 3:
        raise ValueError("not three")
    item.square = item.n**2


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (60, {"segment_events": 25}),
        pytest.param(5_000, {}, marks=[pytest.mark.slow, pytest.mark.timeout(1200)]),
    ],
)
async def test_a_large_map_keeps_input_order_and_one_failing_item_does_not_stop_the_rest(
    serve, client, count, options
):
    await serve(
        strategy := squares(count, square_all_but_three, on_error="skip", concurrency=20), **options
    )
    run = await client.start(strategy, Order())
    assert (await run.result()).notes == [str(n**2) for n in range(count) if n != 3]
    executions = client.temporal.list_workflows(f"WorkflowId = '{run.id}'")
    lengths = [execution.history_length async for execution in executions]
    assert len(lengths) > 1 and max(lengths) < 10_000


async def test_a_failing_item_blocks_by_default_while_the_others_finish(serve, client, bank):
    def work(item):
        call(f"item {item.n}")
        item.square = item.n**2

    await serve(strategy := squares(5, work, concurrency=2))
    bank.fail("item 1", times=1)
    run = await client.start(strategy, Order())
    await arrives(bank, "item 4")
    assert "'each[1]/work' failed" in (await run.wait()).reason
    await run.resume()
    assert (await run.result()).notes == ["0", "1", "4", "9", "16"]
    assert len(bank.calls()) == 6


async def test_on_error_can_put_a_result_in_the_place_of_a_failed_item(serve, client):
    def work(item):
        if item.n == 0:
            raise Fail("zero")
        square_all_but_three(item)

    def substitute(item, error):
        return Item(n=item.n, square=-len(error.message))

    await serve(strategy := squares(5, work, on_error=substitute))
    assert (await (await client.start(strategy, Order())).result()).notes == [
        "-4",
        "1",
        "4",
        "-9",
        "16",
    ]


async def test_a_failure_inside_a_block_takes_the_blocks_error_edge(serve, client):
    strategy = squares(5, square_all_but_three)
    strategy.node(name="handle")(lambda state, ctx: state.notes.append(ctx.error.node))
    strategy.edge("each", "handle", on="error")
    strategy.edge("handle", END)
    await serve(strategy)
    assert (await (await client.start(strategy, Order())).result()).notes == ["each[3]/work"]


async def test_a_map_runs_no_more_items_at_once_than_its_concurrency(serve, client, bank):
    await serve(
        strategy := squares(
            7, lambda item: setattr(item, "square", len(call("item"))), concurrency=3
        )
    )
    bank.hold("item")
    run = await client.start(strategy, Order())
    await arrives(bank, "item", 3)
    assert (await run.status()).at == [f"each[{n}]/work" for n in range(3)]
    bank.release("item")
    assert len((await run.result()).notes) == 7


async def test_a_map_over_nothing_goes_on(serve, client):
    await serve(strategy := squares(0, square_all_but_three))
    assert (await (await client.start(strategy, Order(notes=["old"]))).result()).notes == []


async def test_end_leaves_only_its_own_block_and_a_plain_subgraph_shares_the_state(serve, client):
    body = Strategy("inner", Order)
    body.chain(START, note(body, "inside"), note(body, "unreached"), END)
    body.edge("inside", END, when=lambda state: state.notes)
    strategy = named()
    strategy.chain(
        START,
        note(strategy, "before"),
        strategy.subgraph("sub", body),
        note(strategy, "after"),
        END,
    )
    await serve(strategy)
    assert (await (await client.start(strategy, Order())).result()).notes == [
        "before",
        "inside",
        "after",
    ]


async def test_branches_that_set_one_field_differently_block_the_run(serve, client):
    strategy = named()
    for amount in (1, 2):
        strategy.node(name=f"set{amount}")(
            lambda state, amount=amount: setattr(state, "amount", amount)
        )
    strategy.chain(START, strategy.parallel("both", "set1", "set2"), END)
    await serve(strategy)
    run = await client.start(strategy, Order())
    assert "'set1' and 'set2' both changed 'amount'" in (await run.wait()).reason
    assert (await run.state()).amount == 0


class Turn(BaseModel):
    text: str


def chat(**options):
    strategy = named(max_steps=2)

    @strategy.receive(Turn, **options)
    def listen(state, turn):
        state.notes.append(turn.text)

    strategy.node(name="think")(lambda state: None)
    strategy.chain(START, listen, "think", listen)
    strategy.edge(listen, END, when=lambda state: state.notes[-1] == "bye")
    return strategy


async def test_messages_queue_in_order_with_no_worker_and_each_is_consumed_once(serve, client):
    strategy = chat()
    run = await client.start(strategy, Order())
    for text in ("one", "two", "three"):
        assert (await run.send(Turn(text=text), id=text)).accepted
        await run.send(Turn(text=text), id=text)
    await run.send({"words": "nobody could check this yet"})
    await serve(strategy)
    assert (await run.wait()).status == "waiting"
    assert "'text' is a required property" in (await run.send({"words": "wrong"})).reason
    await run.send({"text": "bye"})
    assert (await run.result()).notes == ["one", "two", "three", "bye"]
    assert (await run.send({"text": "late"})).outcome == "refused"


async def test_a_receive_that_times_out_takes_its_expired_edge(serve, client):
    strategy = chat(timeout=0.2)
    strategy.edge("listen", note(strategy, "silence"), on="expired")
    strategy.edge("silence", END)
    await serve(strategy)
    assert (await (await client.start(strategy, Order())).result()).notes == ["silence"]


async def test_a_sleep_outlasts_its_worker(client):
    strategy, until = named(), datetime.now(UTC) + timedelta(seconds=4)
    strategy.chain(
        START, strategy.sleep("nap", lambda state: until), strategy.sleep("long", 3600), END
    )

    async def sleeping(node):
        return f"'{node}' sleeps until" in ((await run.status()).reason or "") or (
            await run.status()
        ).at == ["long"]

    async with perdure.Worker(client, [strategy]):
        run = await client.start(strategy, Order())
        await eventually(lambda: sleeping("nap"))
    async with perdure.Worker(client, [strategy]):
        await eventually(lambda: sleeping("long"))
        [woke] = [entry.at for entry in await run.log() if entry.node == "nap"]
        assert woke >= until - timedelta(milliseconds=1)


async def test_a_spent_budget_blocks_even_concurrent_work_until_it_is_raised(serve, client, bank):
    body = Strategy("ask", Item)

    @body.node(metered=True)
    def ask(item, ctx):
        call("model")
        ctx.spend(Usage(requests=1, input_tokens=10))

    body.chain(START, ask, END)
    strategy = named(budget=Budget(requests=3))
    strategy.chain(
        START, strategy.map("each", body, over=lambda _: [Item(n=n) for n in range(6)]), END
    )
    await serve(strategy)
    run = await client.start(strategy, Order())
    status = await run.wait()
    assert (status.status, status.usage.tokens, len(bank.calls())) == ("blocked", 30, 3)
    assert f"perdure budget {run.id} --requests" in status.reason
    assert (await run.resume()).outcome == "refused"
    await run.set_budget(Budget(requests=6))
    await run.result()
    assert len(bank.calls()) == 6
