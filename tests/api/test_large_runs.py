"""The API reads only what is new, and says what a reader with no cache would say."""

import asyncio
import gc
import json
import threading
import weakref
from contextlib import aclosing

import pytest
from pydantic import BaseModel
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    PollWorkflowTaskQueueRequest,
    RespondWorkflowTaskFailedRequest,
)

import perdure
from perdure import END, START, InvalidValue, Strategy
from perdure.api import overview, pauses
from perdure.api.errors import Answer
from perdure_workflows.history.archives import fold_archive
from perdure_workflows.history.fold import Fold
from perdure_workflows.history.journal import Journal
from perdure_workflows.runs import erasing
from tests.runs.test_resets import reset, tasks_of
from tests.support.waiting import eventually
from tests.workflows.test_silent_fold import assert_same_if_silent

SEGMENT_EVENTS = 5


class Item(BaseModel):
    number: int
    done: bool = False


class Batch(BaseModel):
    count: int = 12
    done: int = 0


def batches(name):
    item, batch = Strategy(f"{name}-item", Item), Strategy(name, Batch)

    @item.effect(undo=lambda state: None)
    async def work(state):
        state.done = True

    def into(state, items):
        state.done = len(items)

    item.chain(START, work, END)
    each = batch.map(
        "each",
        item,
        over=lambda s: [Item(number=n) for n in range(s.count)],
        into=into,
        concurrency=2,
    )
    batch.chain(START, each, batch.approval("review", question="Good?"), END)
    return batch


@pytest.fixture
def strategy(name):
    return batches(name)


@pytest.fixture
def worker(client, strategy):
    options = {"segment_events": SEGMENT_EVENTS, "graceful_timeout": 0, "sticky_timeout": 1}
    return lambda: perdure.Worker(client, [strategy], **options)


@pytest.fixture
def work(monkeypatch):
    """What readers do: the thread of each event folded, and the execution of each request."""
    done, feed, read_page = {"folded": [], "pages": []}, Fold.feed, Journal.read_page

    def counted_feed(fold, event):
        done["folded"].append(threading.current_thread())
        return feed(fold, event)

    def counted_page(journal):
        done["pages"].append(journal.execution)
        return read_page(journal)

    monkeypatch.setattr(Fold, "feed", counted_feed)
    monkeypatch.setattr(Journal, "read_page", counted_page)

    def since_last_call():
        found = done["folded"], done["pages"]
        done.update(folded=[], pages=[])
        return found

    return since_last_call


def plain(record):
    return json.loads(Answer(record).body)


async def get(api, run, path, **parameters):
    response = await api.get(f"/api/runs/{run.id}/{path}".rstrip("/"), params=parameters)
    return response.raise_for_status().json()


async def is_still(run):
    """A run that is blocked may yet have a job, such as to archive its last segment."""
    view = await run._reader().view()
    return view.journal.history.settled and not any(each.job for each in view.run.all_progress())


async def agrees(api, run):
    """Compares the overview and every page of the log with what `run`, with no cache, reads."""
    log = [plain(entry) for entry in await run.log(changes=True)]
    assert await get(api, run, "overview") == plain(await overview.overview(run))
    for order, wanted in (("newest", log[::-1]), ("oldest", log)):
        found, query = [], {"order": order, "changes": True, "limit": 17}
        while query.get("cursor", 0) is not None:
            page = await get(api, run, "log", **query)
            found, query["cursor"] = found + page["items"], page["next"]
            assert page["total"] == len(log)
        assert found == wanted
    return log


async def test_a_long_run_is_folded_once_off_the_loop_and_its_end_by_itself(
    client, strategy, worker, serve, work
):
    async with worker():
        await (run := await client.start(strategy, {})).wait()
    folds = [fold async for fold in (await run._reader().view()).timeline.segments()]
    events, two_newest = (sum(len(f.events) for f in some) for some in (folds, folds[:2]))
    log, api = await run.log(), await serve()
    assert len(folds) >= 4
    for fold in folds:
        assert_same_if_silent(run.id, fold.events)

    work()
    assert await run.log(last=3) == log[-3:]
    assert len(work()[0]) <= two_newest
    assert (await run.log(last=0), await run.log(last=10**6)) == ([], log)
    with pytest.raises(InvalidValue, match="last="):
        await run.log(last=-1)

    work()
    async with aclosing(run.stream(after=log[-1].step - 1)) as stream:
        assert (await anext(stream)).entry == next(e for e in log if e.step == log[-1].step)
    assert len(work()[0]) <= two_newest

    page = await get(api, run, "log", order="newest", limit=3)
    folded, _ = work()
    assert page["total"] == len(log) and len(folded) <= two_newest
    looks = await asyncio.gather(*(get(api, run, "overview") for _ in range(5)))
    folded += work()[0]
    assert len(folded) == events and threading.current_thread() not in folded
    assert looks == looks[:1] * 5

    await agrees(api, run)
    work()
    for path in ("", "overview", "log", "effects", "state"):
        await get(api, run, path)
    assert work() == ([], [])

    kept = api.app.state.backend.client._connection.cache.kept
    view = await api.app.state.backend.client.run(run.id)._reader().view()
    held = [weakref.ref(fold) async for fold in view.timeline.segments()]
    del view
    gc.disable()  # A frozen object is freed only if it is in no cycle.
    try:
        kept.forget(run.id)
        assert [each() for each in held] == [None] * len(folds)
    finally:
        gc.enable()
    kept.most_bytes = 100_000
    assert await get(api, run, "overview") == looks[0]
    assert 0 < kept.size <= kept.most_bytes

    await run.pause(by="ana")  # No worker is up.
    assert (await get(api, run, "log", order="newest", limit=1))["items"][0]["by"] == "ana"


@pytest.mark.parametrize("kind", ["no store", pytest.param("format 1", marks=pytest.mark.slow)])
async def test_a_run_is_followed_through_continuing_and_reopening(
    temporal, store_url, strategy, serve, kind, monkeypatch
):
    if kind == "format 1":  # Its links have no counts.
        monkeypatch.setenv("PERDURE_FORMAT", "1")
    client = await perdure.connect(temporal.address, store=None if "no" in kind else store_url)
    api = await serve(client=client)
    async with perdure.Worker(client, [strategy], segment_events=5, graceful_timeout=0):
        run = await client.start(strategy, {"count": 4})
        cached = api.app.state.backend.client.run(run.id)
        early = await cached._reader().view()
        then = early.run.to_json(), await early.timeline.log()

        async def streamed():
            return [event.entry async for event in cached.stream() if event.type == "log"]

        streams = asyncio.gather(streamed(), streamed())
        await run.wait()
        await cached.approve()
        await run.result()
        assert await streams == [await run.log()] * 2
        assert (early.run.to_json(), await early.timeline.log()) == then
        await agrees(api, run)
        assert await get(api, run, "rollback", to=2) == plain(await run.preview_rollback(2))

        assert (await run.rollback(2)).accepted
        await run.wait()
        assert any(entry["abandoned"] for entry in await agrees(api, run))
        counted = (await run._reader().view()).run.previous.entries is not None
        assert counted == (kind != "format 1")


async def test_a_run_that_is_reset_erased_or_made_anew_is_never_served_from_before(
    client, strategy, worker, serve, name
):
    api = await serve()
    async with worker():
        await (run := await client.start(strategy, {"count": 1}, id=name)).wait()
        await agrees(api, run)
        execution, tasks = await tasks_of(client, run)
        await reset(client, run, execution, tasks[-1])
        assert (await run.wait()).status == "blocked"
        await eventually(lambda: is_still(run))
        await agrees(api, run)
        await client.temporal.get_workflow_handle(run.id).terminate()
        await agrees(api, run)

        await erasing.erase_run(client.temporal, client._connection.blobs, run.id, end=True)
        assert (await api.get(f"/api/runs/{run.id}/overview")).status_code == 404
        assert api.app.state.backend.client._connection.cache.kept.size == 0
        await (await client.start(strategy, {"count": 2}, id=name)).wait()
        await agrees(api, run)


async def test_a_command_shows_at_once_while_a_workflow_task_keeps_failing(client, strategy, serve):
    api, run = await serve(), await client.start(strategy, {})
    service, namespace = client.temporal.workflow_service, client.temporal.namespace
    queue = TaskQueue(name=strategy.name)
    task = await service.poll_workflow_task_queue(
        PollWorkflowTaskQueueRequest(namespace=namespace, task_queue=queue)
    )
    cause = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_WORKFLOW_WORKER_UNHANDLED_FAILURE
    await service.respond_workflow_task_failed(
        RespondWorkflowTaskFailedRequest(
            namespace=namespace, task_token=task.task_token, cause=cause
        )
    )
    reader = api.app.state.backend.client.run(run.id)._reader()
    for command in ("first", "second", "third"):
        await reader.view()
        await client.temporal.get_workflow_handle(run.id).signal("pause", {"id": command})
        assert command in (await run._reader().view()).run.verdicts
        assert command in (await reader.view()).run.verdicts


def test_what_survives_a_full_collection_is_passed_by_until_the_next_thaw(monkeypatch):
    with pauses.short_pauses():
        survivor = Item(number=1), []
        gc.collect()
        assert not any(each is survivor for each in gc.get_objects())
        monkeypatch.setattr(pauses, "THAW_SECONDS", 0)
        gc.collect()
        assert any(each is survivor for each in gc.get_objects())
    assert gc.get_freeze_count() == 0


def test_segments_share_the_results_of_a_map_and_a_clone_does_not_share_their_dict():
    block = {"kind": "map", "firsts": ["a"], "results": {"0": {"state": {"ref": "r"}}}}
    run = {"closed": True, "root": {"stack": [{"node": "each", "block": block}]}}
    started = {"is": "Started", "opening": {"format": 2, "run": run}}
    text = json.dumps({"format": 2, "events": [started]})
    one, other = (fold_archive("run", json.loads(text)).run for _ in range(2))
    first, second, clone = (r.root.stack[0].block.results for r in (one, other, one.clone()))
    assert first[0] is second[0] is clone[0] and first[0].state.ref == "r"
    assert clone is not first
