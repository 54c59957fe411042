import asyncio
import threading
from datetime import timedelta

import pytest
from pydantic import BaseModel

import perdure
from perdure import END, START, Concept, InvalidValue, RunNotFound, Strategy, Worker
from perdure_workflows.runs import garbage, sending
from perdure_workflows.temporal.embedded import EmbeddedServer
from perdure_workflows.temporal.visibility import executions
from tests.storage.dict_store import DictStore
from tests.storage.support import chain, expire, is_gone, noise, until
from tests.support.waiting import eventually

LIKES = Concept("likes", str)


class File(BaseModel):
    seed: int = 0
    park: bool = False
    pages: list[str] = []
    about: str | None = None


def archive(name):
    strategy = Strategy(name, File)

    @strategy.node
    def write(state, ctx):
        state.pages.append(noise(10_000, f"{state.seed} {len(state.pages)}"))
        ctx.emit("writing")

    @strategy.node
    def sign(state, ctx):
        state.about = ctx.subject
        if ctx.subject:
            ctx.memory.remember(LIKES, "tea")

    review = strategy.approval("review", question="Keep it?")
    strategy.chain(START, write, sign, END)
    strategy.edge(write, write, when=lambda state: len(state.pages) < 6)
    strategy.edge(write, review, when=lambda state: state.park)
    strategy.edge(review, sign)
    return strategy


@pytest.fixture
async def strategy(own, name):
    async with Worker(own, [made := archive(name)], segment_events=5):
        yield made


@pytest.fixture
def no_grace(monkeypatch):
    monkeypatch.setattr(garbage, "GRACE", timedelta(0))


async def finished(client, strategy, **options):
    run = await client.start(strategy, File(), **options)
    await run.result()
    return run


def traces(store):
    return [store.values, store.feeds, store.touched, [k for k in store.kept if "home" not in k]]


async def test_erase_takes_every_execution_and_leaves_a_fork_whole(own, store, strategy, name):
    run = await finished(own, strategy)
    before = await chain(own, run.id)
    assert (await run.rollback(2)).accepted
    final = await run.result()
    everything = {*before, *await chain(own, run.id)}
    fork = await run.fork("sign", id=f"{name}-fork")
    assert len(everything) >= 4

    assert (await own.erase(run.id)).runs == [run.id]
    assert all([await is_gone(own, run.id, execution) for execution in everything])
    await fork.resume()
    assert await fork.result() == final

    await own.erase(fork.id)
    assert not any(traces(store))
    with pytest.raises(RunNotFound):
        await own.erase(run.id)


@pytest.mark.slow
async def test_an_open_run_is_ended_only_if_asked_and_its_step_is_stopped(own, store, name):
    busy, began, stopped = Strategy(name, File), threading.Event(), threading.Event()

    @busy.node
    async def talk(state, ctx):
        began.set()
        try:
            while True:
                ctx.emit("more")
                await asyncio.sleep(0.05)
        finally:
            stopped.set()

    busy.chain(START, talk, END)
    async with Worker(own, [busy]):
        run = await own.start(busy, File(pages=[noise(10_000)]))
        await eventually(began.is_set)
        with pytest.raises(InvalidValue, match=r"still open.*--yes"):
            await own.erase(run.id)
        store.down = True
        with pytest.raises(perdure.Unavailable):
            await own.erase(run.id, end=True)
        store.down = False
        assert (await run.status()).status == "working"
        assert (await own.erase(run.id, end=True)).ended == [run.id]
        await eventually(stopped.is_set)
    assert await is_gone(own, run.id)
    assert not store.values


async def test_erasing_a_subject_takes_their_runs_forks_imports_and_facts_and_no_others(
    own, store, strategy, name
):
    ann, bob = f"ann-{name}", f"bob-{name}"
    hers, his, old = [await finished(own, strategy, subject=who) for who in (ann, bob, ann)]
    fork = await hers.fork("sign", id=f"{name}-fork")
    copy = await own.import_checkpoint(document := await fork.export(), id=f"{name}-copy")
    await copy.resume()
    assert (await copy.result())["about"] == ann
    with pytest.raises(InvalidValue, match="about someone else"):
        await own.start(strategy, File(), id=his.id, subject=ann)
    await expire(own, old.id, await chain(own, old.id))

    with pytest.raises(InvalidValue, match=f"{fork.id} is still open"):
        await own.erase_subject(ann)
    erased = await own.erase_subject(ann, end=True)
    assert set(erased.runs) == {hers.id, old.id, fork.id, copy.id}
    assert (erased.ended, erased.facts) == ([fork.id], 1)
    assert all([await is_gone(own, run_id) for run_id in erased.runs])
    assert set(await store.owners()) == {his.id}
    assert [fact.subject for fact in await own.facts()] == [bob]
    assert (await his.state()).about == bob
    await own.import_checkpoint(document, id=f"{name}-again")  # The claim went too.


async def test_finished_runs_expire_while_one_parked_past_retention_resumes(
    own, store, strategy, no_grace
):
    done = await finished(own, strategy)
    parked = await own.start(strategy, File(seed=1, park=True))
    await until(parked, "waiting")
    *early, _ = await chain(own, parked.id)
    assert early
    await asyncio.gather(
        expire(own, done.id, await chain(own, done.id)), expire(own, parked.id, early)
    )

    size = len(store.values)
    assert (await own.gc(dry_run=True)).released == [done.id]
    assert len(store.values) == size
    assert (await own.gc()).released == [done.id]
    assert set(store.values) == store.claims[parked.id]
    assert len(store.values) < size

    await parked.approve()
    assert (await parked.result()).pages == [noise(10_000, f"1 {n}") for n in range(6)]
    assert len((await parked.state(at=1)).pages) == 1


async def test_gc_spares_a_run_that_is_being_started(own, store, strategy, name, monkeypatch):
    start, large = sending.start, File(pages=[noise(10_000)])

    async def collected_first(*arguments, **options):
        assert name in await store.owners()
        assert (await own.gc(adopt=True)).released == []
        return await start(*arguments, **options)

    monkeypatch.setattr(sending, "start", collected_first)
    assert (await (await own.start(strategy, large, id=name)).result()).pages[0] == large.pages[0]


async def test_gc_spares_a_run_that_takes_an_old_id_while_it_looks(
    client, name, no_grace, monkeypatch
):
    store, large = client._connection.blobs.store, File(pages=[noise(10_000)])
    await client._connection.blobs.pack(name, large.model_dump())  # Left by a run of long ago.
    release = store.release

    async def started_first(owner, unless_after=None):
        await client.start(archive(name), large, id=name)
        return await release(owner, unless_after)

    monkeypatch.setattr(store, "release", started_first)
    assert (await client.gc(adopt=True)).released == []
    assert await client.run(name, state=File).state() == large


async def test_gc_erases_by_age_and_only_on_the_word_of_the_stores_own_temporal(
    own, store, strategy, tmp_path, no_grace
):
    elsewhere = await own.start(strategy, File(seed=1, park=True))
    await until(elsewhere, "waiting")
    try:
        other = await perdure.embedded(tmp_path / "other", store=store)
        for attempt in (other.gc(), other.erase(elsewhere.id)):
            with pytest.raises(InvalidValue, match="never served this Temporal"):
                await attempt
        assert elsewhere.id in await store.owners()

        other = await perdure.embedded(tmp_path / "other", store=DictStore())
        async with Worker(other, [strategy], segment_events=5):
            done = await finished(other, strategy, subject="ann")
            parked = await other.start(strategy, File(park=True))
            await until(parked, "waiting")
        assert (await other.gc(older_than=timedelta(days=1))).expired == []

        async def listed():
            return (await other.gc(older_than=0, dry_run=True)).expired == [done.id]

        await eventually(listed)
        collected = await other.gc(older_than=0)
        assert collected.expired == collected.released == [done.id]
        assert not await other._connection.blobs.store.records("subjects/")
        assert len((await parked.state()).pages) == 6

        async def unlisted():
            return not await executions(other.temporal, done.id)

        await eventually(unlisted)
    finally:
        EmbeddedServer(tmp_path / "other").stop()
