"""A worker in this process, writing to the providers that its user has set."""

import asyncio
import io
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from pydantic import BaseModel

import perdure
from perdure import END, START, Context, Fail, PermanentError, Strategy
from perdure_worker.attempts import TemporalAttempt
from perdure_worker.telemetry import recorder, runs
from perdure_worker.telemetry.spans import CAPTURE
from perdure_workflows.workflow import RunWorkflow
from tests.support.waiting import eventually


class Order(BaseModel):
    cents: int = 0


def one_node(name, function=lambda state: None, **options):
    strategy = Strategy(name, Order)
    strategy.chain(START, strategy.node(name="work", **options)(function), END)
    return strategy


def roots(recorded):
    return [span for span in recorded.spans if span.parent is None]


async def test_a_signal_that_races_the_close_does_not_double_the_root(
    client, recorded, name, monkeypatch
):
    closes, result = [], RunWorkflow.result

    def close_after_a_signal(self, close):
        closes.append(close)
        if len(closes) == 1:  # Temporal will refuse this task, and have it done again.
            late = client.temporal.get_workflow_handle(name).signal("resume", {})
            with ThreadPoolExecutor() as aside:  # This very task holds up the event loop.
                aside.submit(asyncio.run, late).result()
        return result(self, close)

    monkeypatch.setattr(RunWorkflow, "result", close_after_a_signal)
    strategy = one_node(name)
    async with perdure.Worker(client, [strategy]):
        await client.start(strategy, Order(), id=name)
        await client.temporal.get_workflow_handle(name).result()
    assert len(closes) >= 2
    assert [span.name for span in roots(recorded)] == [f"run {name}"]
    assert (recorded.total("perdure.runs.closed"), recorded.total("perdure.steps")) == (1, 1)


async def test_a_reopened_run_keeps_its_one_root_and_a_fork_gets_its_own(client, recorded, name):
    strategy = one_node(name)
    async with perdure.Worker(client, [strategy]):
        run = await client.start(strategy, Order())
        await run.result()
        await run.rollback("work")
        await run.result()
        fork = await run.fork("work", id=f"{name}-fork")
        await fork.resume()
        await fork.result()
    first, forked = roots(recorded)
    assert [span.attributes["perdure.run.id"] for span in (first, forked)] == [run.id, fork.id]
    assert first.context.trace_id != forked.context.trace_id
    [reopened], [rolled_back] = recorded.named(f"reopen {name}"), recorded.named("rolled back")
    assert reopened.parent.span_id == rolled_back.parent.span_id == first.context.span_id
    assert reopened.start_time >= first.end_time
    assert recorded.total("perdure.runs.started") == 2


async def test_what_is_logged_during_a_seal_is_not_reported_again_by_the_next_history(
    client, recorded, name, monkeypatch
):
    encrypting, decided, archive = asyncio.Event(), asyncio.Event(), TemporalAttempt.archive

    async def slow_archive(self, *arguments):
        encrypting.set()
        await decided.wait()
        return await archive(self, *arguments)

    monkeypatch.setattr(TemporalAttempt, "archive", slow_archive)
    monkeypatch.setattr(runs.RunObserver, "_logged", lambda self, entry: seen.append(entry.summary))
    seen, strategy = [], Strategy(name, Order)
    for node in "abcdef":
        strategy.node(name=node)(lambda state: None)
    strategy.chain(START, *"abcdef", END)
    async with perdure.Worker(client, [strategy], segment_events=5):
        run = await client.start(strategy, Order())
        await encrypting.wait()
        await run.pause()
        await eventually(lambda: "pause" in seen)
        decided.set()
        assert (await run.wait()).status == "paused"
        await run.resume()
        await run.result()
    assert seen.count("pause") == 1


async def test_a_run_is_sampled_whole_or_not_at_all(client, recorded, name):
    recorded.tracers.sampler = ParentBasedTraceIdRatio(0.5)
    strategy = one_node(name)
    async with perdure.Worker(client, [strategy]):
        started = [await client.start(strategy, Order()) for _ in range(24)]
        await asyncio.gather(*(run.result() for run in started))
    kept = {span.context.trace_id for span in roots(recorded)}
    assert 0 < len(kept) < 24
    assert {span.context.trace_id for span in recorded.named("step work")} == kept
    assert recorded.total("perdure.steps") == 24


async def test_a_blocked_run_is_counted_once_and_shows_until_it_is_mended(
    client, recorded, name, monkeypatch
):
    monkeypatch.setattr(recorder, "COUNT_SECONDS", 0.1)
    broken = True

    def work(state):
        if broken:
            raise PermanentError("the ledger is closed")

    def blocked_now():
        labels = {"perdure.status": "blocked", "perdure.strategy": name}
        return [point.value for point in recorded.points("perdure.runs.open", labels)]

    strategy = one_node(name, work)
    async with perdure.Worker(client, [strategy]):
        run = await client.start(strategy, Order())
        assert (await run.wait()).status == "blocked"
    async with perdure.Worker(client, [strategy]):  # It never saw the run block.
        await eventually(lambda: blocked_now() == [1])
        broken = False
        await run.resume()
        await run.result()
        await eventually(lambda: blocked_now() == [0])
    assert recorded.total("perdure.runs.blocked") == len(recorded.named("blocked")) == 1


async def test_an_approvals_wait_ends_at_the_decision_not_when_a_worker_sees_it(
    client, recorded, name
):
    strategy = Strategy(name, Order)
    strategy.chain(START, strategy.approval("review", question="Pay?"), END)
    async with perdure.Worker(client, [strategy]):
        run = await client.start(strategy, Order())
        await run.wait()
    await run.reject(by="ada", comment="private")
    decided_by = time.time_ns()
    async with perdure.Worker(client, [strategy]):
        await client.temporal.get_workflow_handle(run.id).result()
    [span], [wait] = recorded.named("approval review"), recorded.points("perdure.approval.wait")
    assert span.start_time < span.end_time <= decided_by
    assert wait.sum == pytest.approx((span.end_time - span.start_time) / 1e9)
    assert wait.attributes["perdure.approval.outcome"] == "rejected"
    assert not any("private" in each.to_json() for each in recorded.spans)


@pytest.mark.parametrize("capture", [False, True])
async def test_error_texts_are_recorded_only_on_request(
    client, recorded, name, monkeypatch, capture
):
    monkeypatch.setenv(CAPTURE, str(capture))

    def work(state):
        raise Fail("card 4111 is stolen")

    strategy = one_node(name, work)
    async with perdure.Worker(client, [strategy]):
        await (await client.start(strategy, Order())).wait()
        await eventually(lambda: roots(recorded))
    assert [span.attributes["error.type"] for span in recorded.spans] == ["Fail", "RunFailed"]
    assert ["4111" in span.to_json() for span in recorded.spans] == [capture, capture]


async def test_a_run_with_invalid_input_still_has_a_root(client, recorded, name):
    async with perdure.Worker(client, [one_node(name)]):
        await client.temporal.start_workflow(name, {"cents": "many"}, id=name, task_queue=name)
        await eventually(lambda: roots(recorded))
    [root] = recorded.spans
    assert root.attributes["perdure.status"] == "failed"


async def test_a_fault_in_telemetry_does_not_hold_up_a_run(
    client, recorded, name, monkeypatch, caplog
):
    monkeypatch.setattr(runs, "open_requests", lambda run: 1 / 0)
    strategy = one_node(name)
    async with perdure.Worker(client, [strategy]):
        await (await client.start(strategy, Order())).result()
    assert "its telemetry is incomplete" in caplog.text


async def test_logs_name_the_run_and_each_local_node_with_no_telemetry_set_up(client, name):
    logger, handler = logging.getLogger(name), logging.StreamHandler(written := io.StringIO())
    handler.addFilter(perdure.LogFilter())
    handler.setFormatter(logging.Formatter("%(run_id)s|%(node)s|%(trace_id)s|%(message)s"))
    logger.addHandler(handler)

    def speak(state: Order, ctx: Context) -> None:
        logger.warning("hello")

    strategy = Strategy(name, Order)
    for node in "ab":
        strategy.node(name=node, local=True)(speak)
    strategy.chain(START, "a", "b", END)
    async with perdure.Worker(client, [strategy]):
        await (await client.start(strategy, Order(), id=name)).result()
    logger.warning("outside", extra={"node": "mine"})
    a, b, outside = (line.split("|") for line in written.getvalue().splitlines())
    assert (a[:2], b[:2], outside) == ([name, "a"], [name, "b"], ["", "mine", "", "outside"])
    assert a[2] == b[2] and len(a[2]) == 32
