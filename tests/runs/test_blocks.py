"""Subgraphs, maps, parallel blocks, and a budget that spans one."""

import pytest
from pydantic import BaseModel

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

    async def listed_as_closed():
        found = [each async for each in client.temporal.list_workflows(f"WorkflowId = '{run.id}'")]
        return {each.status.name for each in found} == {"CONTINUED_AS_NEW", "COMPLETED"} and found

    lengths = [execution.history_length for execution in await eventually(listed_as_closed)]
    assert max(lengths) < 10_000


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
    run = await client.start(strategy, Order())
    assert (await run.result()).notes == ["-4", "1", "4", "-9", "16"]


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
    run = await client.start(strategy, Order())
    assert (await run.result()).notes == ["before", "inside", "after"]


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
