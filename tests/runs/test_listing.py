"""What a list says of a run holds for the run, whichever execution it is in."""

from perdure import END, START
from tests.runs.helpers import Order, named, note
from tests.support.waiting import eventually


async def listed(client, strategy, status, at=()):
    async def found():
        runs = [each async for each in client.runs(strategy=strategy.name)]
        return runs and (runs[0].status, runs[0].at) == (status, [*at]) and runs[0]

    return await eventually(found, timeout=60)


async def test_a_run_that_is_reopened_twice_is_listed_with_its_own_start(serve, client):
    strategy = named()
    strategy.chain(START, note(strategy, "a"), strategy.approval("ask", question="Go?"), END)
    await serve(strategy)
    run = await client.start(strategy, Order())
    first = await listed(client, strategy, "waiting", ["ask"])
    for _ in range(2):
        assert (await run.approve((await run.wait()).approvals[0].id)).accepted
        await listed(client, strategy, "completed")
        assert (await run.rollback("a")).accepted
        assert (await listed(client, strategy, "waiting", ["ask"])).started_at == first.started_at


async def test_a_run_that_went_on_in_new_histories_is_listed_with_its_own_start(serve, client):
    strategy = named()
    first, last = (strategy.approval(name, question="Go?") for name in ("first", "last"))
    strategy.chain(START, first, *(note(strategy, f"n{i}") for i in range(25)), last, END)
    await serve(strategy, segment_events=10)
    run = await client.start(strategy, Order())
    before = await listed(client, strategy, "waiting", ["first"])
    assert (await run.approve()).accepted
    assert (await listed(client, strategy, "waiting", ["last"])).started_at == before.started_at
    assert len([each async for each in (await run._reader().view()).timeline.segments()]) > 2
