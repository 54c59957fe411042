"""Runs that are forked, started, imported or reopened while an erasure is at work.

Each test holds one side at a chosen call, and lets the other side run there.
"""

import asyncio

import pytest
from pydantic import BaseModel

from perdure import END, START, Concept, InvalidValue, RunNotFound, Strategy, Unavailable, Worker
from perdure_workflows.runs import erasing, sending, subjects
from tests.storage.support import is_gone, noise, until
from tests.storage.test_retention import traces
from tests.support.waiting import eventually


class Case(BaseModel):
    text: str = ""


@pytest.fixture(params=["store", pytest.param("no store", marks=pytest.mark.slow)])
def client(request, own, bare):
    return own if request.param == "store" else bare


@pytest.fixture
async def source(client, name):
    """A closed run about the subject `name`. No worker is left, so a copy of it stays open."""
    strategy = Strategy(name, Case)
    strategy.chain(START, strategy.approval("review", question="Keep it?"), END)
    async with Worker(client, [strategy]):
        run = await client.start(strategy, Case(text=noise(10_000)), subject=name)
        await until(run, "waiting")
        await run.approve()
        await run.result()
    return run


@pytest.fixture
async def make(client, source, name, monkeypatch):
    """Makes a run about the subject in one of four ways, and returns its id."""
    document = await source.export()

    async def no_verdict(*_):
        return None

    async def make(how, run_id=f"{name}-new"):
        if how == "fork":
            await source.fork("review", id=run_id)
        elif how == "start":
            await client.start(name, {"text": noise(10_000, 1)}, id=run_id, subject=name)
        elif how == "import":
            await client.import_checkpoint(document, id=run_id)
        else:
            monkeypatch.setattr(sending, "verdict_of", no_verdict)  # It would wait for a worker.
            await source.rollback("review")
        return source.id if how == "reopen" else run_id

    return make


@pytest.fixture
def before(monkeypatch):
    """Runs an action just before the next call of a function. Returns a list for its result."""

    def before(module, function, action):
        real, results = getattr(module, function), []

        async def held(*arguments, **options):
            monkeypatch.setattr(module, function, real)
            results.append(await action())
            return await real(*arguments, **options)

        monkeypatch.setattr(module, function, held)
        return results

    return before


@pytest.mark.parametrize("how", ["fork", "start", "import", "reopen"])
async def test_a_run_made_after_the_first_look_is_erased_too(
    client, store, source, make, before, name, how
):
    made = before(erasing, "delete", lambda: make(how))
    erased = await client.erase_subject(name, end=True)
    assert await is_gone(client, made[0])
    assert (set(erased.runs), erased.ended) == ({source.id, *made}, made)
    assert not any(traces(store))


@pytest.mark.parametrize("how", ["fork", "reopen"])
@pytest.mark.slow
async def test_without_end_it_is_named_and_a_second_erasure_takes_it(
    client, store, make, before, name, how
):
    made = before(erasing, "delete", lambda: make(how))
    with pytest.raises(InvalidValue, match=r"not finished.*--yes") as refusal:
        await client.erase_subject(name)
    assert made[0] in str(refusal.value) and "Nothing" not in str(refusal.value)
    assert (await client.erase_subject(name, end=True)).ended == made
    assert await is_gone(client, made[0]) and not any(traces(store))


@pytest.mark.parametrize("how", ["fork", "reopen"])
@pytest.mark.slow
async def test_a_copy_that_starts_after_the_erasure_erases_itself(
    client, store, source, make, before, name, how
):
    before(sending, "start", lambda: client.erase_subject(name))
    with pytest.raises(RunNotFound, match=f"{source.id} was erased"):
        await make(how)
    assert await is_gone(client, source.id) and await is_gone(client, f"{name}-new")
    assert not any(traces(store))


@pytest.mark.parametrize("client", ["store"], indirect=True)
@pytest.mark.parametrize("how", ["start", "import"])
async def test_a_run_whose_stored_values_were_erased_as_it_started_erases_itself(
    client, store, make, before, name, how
):
    before(sending, "start", lambda: client.erase_subject(name))
    with pytest.raises(InvalidValue, match="erased as it started"):
        await make(how)
    assert await is_gone(client, f"{name}-new") and not any(traces(store))
    await make(how)


@pytest.mark.parametrize("client", ["store"], indirect=True)
async def test_a_run_that_starts_just_before_its_index_line_goes_is_erased(
    client, store, before, name, source
):
    await subjects.note(client._connection.blobs, name, late := f"{name}-late")
    before(erasing, "deleted", lambda: client.start(name, {}, id=late, subject=name))
    assert (await client.erase_subject(name, end=True)).ended == [late]
    assert await is_gone(client, late) and not any(traces(store))


@pytest.mark.parametrize("client", ["store", "no store"], indirect=True)
@pytest.mark.slow
async def test_a_fork_that_the_list_does_not_show_yet_is_erased(
    client, make, before, name, monkeypatch
):
    service = client.temporal.workflow_service
    real, listed, stale_answers = service.list_workflow_executions, set(), []

    async def lagging(request, **options):
        """Once the source is deleted, its next few answers still lack all that began since."""
        page = await real(request, **options)
        if not made:
            listed.update(each.execution.run_id for each in page.executions)
        elif len(stale_answers) < 4:
            stale_answers.append(request.query)
            old = [each for each in page.executions if each.execution.run_id in listed]
            return type(page)(executions=old, next_page_token=page.next_page_token)
        return page

    made = before(erasing, "delete", lambda: make("fork"))
    monkeypatch.setattr(service, "list_workflow_executions", lagging)
    assert (await client.erase_subject(name, end=True)).ended == made


@pytest.mark.parametrize("client", ["store"], indirect=True)
async def test_an_erasure_that_cannot_keep_up_says_what_is_left(client, make, name, monkeypatch):
    deleted, made = erasing.deleted, []

    async def one_more(*arguments):
        made.append(await make("start", f"{name}-{len(made)}"))
        await deleted(*arguments)

    monkeypatch.setattr(erasing, "deleted", one_more)
    monkeypatch.setattr(erasing, "ROUNDS", 2)
    with pytest.raises(Unavailable, match=f"not finished.*{name}-1 "):
        await client.erase_subject(name, end=True)
    assert [await is_gone(client, run_id) for run_id in made] == [True, False]


@pytest.mark.parametrize("client", ["store"], indirect=True)
@pytest.mark.slow
async def test_a_run_that_is_reopened_while_it_is_erased_by_id_is_erased(
    client, store, source, make, before
):
    before(erasing, "delete", lambda: make("reopen"))
    assert (await client.erase(source.id, end=True)).ended == [source.id]
    assert await is_gone(client, source.id) and not any(traces(store))


async def test_an_effect_that_outlives_the_erasure_of_its_run_leaves_nothing(own, name, caplog):
    began, go, strategy = asyncio.Event(), asyncio.Event(), Strategy(name, Case)

    @strategy.effect
    async def look_up(state, ctx):
        began.set()
        await go.wait()
        ctx.memory.remember(Concept("diet", str), "coeliac")
        state.text = noise(50_000)

    async def reported():
        return "is not on record as: done" in caplog.text

    strategy.chain(START, look_up, END)
    async with Worker(own, [strategy], heartbeat_timeout=1):
        run = await own.start(strategy, Case(), subject=name)
        await began.wait()
        await own.erase_subject(name, end=True)
        go.set()
        await eventually(reported)
    assert await own.facts(subject=name) == []
    assert run.id not in await own._connection.blobs.store.owners()
