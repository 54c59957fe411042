"""Each run here would be wedged or terminated by Temporal, were it written to history as it is."""

import asyncio

import pytest
from pydantic import BaseModel

from perdure import END, START, Strategy, Worker
from tests.storage.support import chain, noise, until
from tests.support.waiting import eventually


class Item(BaseModel):
    index: int = 0
    text: str = ""


class Batch(BaseModel):
    done: int = 0


def mapped(name, body, count):
    strategy = Strategy(name, Batch)
    each = strategy.map(
        "each",
        body,
        over=lambda state: [Item(index=index) for index in range(count)],
        into=lambda state, items: setattr(state, "done", len(items)),
        concurrency=count,
    )
    strategy.chain(START, each, END)
    return strategy


async def continued(client, run):
    async def again():
        return len(await chain(client, run.id)) > 1

    await eventually(again, timeout=120)


@pytest.mark.slow
async def test_a_position_of_megabytes_waits_for_a_store_and_then_crosses_histories(
    bare, client, name
):
    body = Strategy("item", Item)
    review = body.approval("review", question=lambda item: noise(60_000, item.index), show=[])
    body.chain(START, review, END)
    async with Worker(bare, [strategy := mapped(name, body, 36)], segment_events=38):
        run = await bare.start(strategy, Batch())
        await until(run, "blocked", "needs a store. Set PERDURE_STORE")
    async with Worker(client, [strategy]):
        await continued(client, run)
        status = await until(client.run(run.id), "waiting")
    assert [each.question for each in status.approvals] == [noise(60_000, n) for n in range(36)]


async def test_jobs_of_over_4_mb_together_are_not_scheduled_at_once(client, name):
    body, count = Strategy("item", Item), 20

    @body.node
    def use(state, ctx):
        assert len(ctx.decision.answer) == 230_000

    body.chain(START, body.approval("ask", question="Say what?", answer=str), use, END)
    async with Worker(client, [strategy := mapped(name, body, count)]):
        run = await client.start(strategy, Batch())
        requests = (await until(run, "waiting")).approvals
    handle = client.temporal.get_workflow_handle(run.id)
    await handle.signal("pause")
    for request in requests:
        await handle.signal("approve", {"request": request.id, "answer": noise(230_000)})
    await handle.signal("resume")
    async with Worker(client, [strategy]):
        assert (await run.result()).done == count


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_wide_steps_with_no_store_block_before_they_overfill_a_history(bare, client, name):
    body = Strategy("item", Item)

    @body.node
    def fill(state):
        state.text = noise(900_000, state.index)

    body.chain(START, fill, END)
    async with Worker(bare, [strategy := mapped(name, body, 64)]):
        run = await bare.start(strategy, Batch())
        await until(run, "blocked", "needs a store")
    async with Worker(client, [strategy]):
        assert (await until(client.run(run.id), "completed")).step > 64


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("count", [60, pytest.param(10_500, marks=pytest.mark.slow)])
async def test_a_run_takes_any_number_of_signals(client, name, count):
    """Temporal allows one history 10,000."""
    strategy = Strategy(name, Item)
    strategy.chain(START, strategy.approval("review", question="?"), END)
    async with Worker(client, [strategy], segment_events=min(500, count // 4)):
        run = await client.start(strategy, Item())
        await run.wait()
        handle = client.temporal.get_workflow_handle(run.id)
        for _ in range(count // 10):
            await asyncio.gather(*(handle.signal("resume") for _ in range(10)))
        await continued(client, run)
        await run.approve()
        await run.result()
    assert sum(entry.summary == "resume refused" for entry in await run.log()) == count
