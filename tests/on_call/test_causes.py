"""Blocked runs are grouped by cause, and their tracebacks are kept."""

import asyncio

import pytest

from perdure import END, START, Budget, Strategy, Usage
from perdure_protocol import format1_causes, limits
from perdure_protocol.events import Summary
from tests.on_call.support import Job, ids, line, started


def fetch(job, ctx):
    if job.number % 3 == 0:
        raise ConnectionError(f"order {job.number} of {ctx.run_id} found the bank down")
    if job.number % 3 == 1:
        job.text = {}["total"]


def pay(job):
    raise TimeoutError("no answer")


async def test_runs_are_grouped_by_strategy_node_and_kind_of_error(harness):
    await started(harness, line(fetch, pay, effects=["pay"]), range(7))
    await started(harness, line(fetch, name="other"), [0, 2])
    causes = await harness.causes()
    assert {(c.strategy, c.node, c.kind, c.summary, c.runs, c.example) for c in causes} == {
        (
            "job",
            "fetch",
            "failed",
            "ConnectionError: order ... of ... found the bank down",
            3,
            "job-0",
        ),
        ("job", "fetch", "failed", "KeyError: 'total'", 2, "job-1"),
        (
            "job",
            "pay",
            "in_doubt",
            "It may or may not have happened (TimeoutError: no answer)",
            2,
            "job-2",
        ),
        (
            "other",
            "fetch",
            "failed",
            "ConnectionError: order 0 of other-0 found the bank down",
            1,
            "other-0",
        ),
    }
    assert await ids(harness, cause=causes[0].id) == ["job-0", "job-3", "job-6"]
    assert [each.runs for each in await harness.causes(strategy="other")] == [1]


async def test_the_items_of_a_map_are_one_node(harness):
    outer = Strategy("outer", Job)
    over = lambda job: [Job(number=2)] * job.number + [Job(number=1)]  # noqa: E731
    outer.chain(START, outer.map("items", line(fetch), over=over), END)
    await started(harness, outer, range(3))
    assert [(each.node, each.runs) for each in await harness.causes()] == [("items/fetch", 3)]


async def test_a_run_that_no_exception_blocked_has_a_cause_too(harness):
    def spend(job, ctx):
        ctx.spend(Usage(cost=2))

    await started(harness, line(spend, fetch, name="dear", budget=Budget(cost=1)), [2, 5])
    looping = Strategy("looping", Job, max_steps=2)
    looping.chain(START, looping.node(spend), spend)
    looping.edge(spend, END, when=lambda job: False)
    await started(harness, looping, [1])
    await started(harness, line(fetch, name="moving"), [0, 3])
    harness.deploy(line(spend, name="moving", version=2))
    await harness.resume_all(strategy="moving", per_second=1_000)
    await harness.advance()
    causes = {each.strategy: each for each in await harness.causes()}
    assert {name: (each.kind, each.runs) for name, each in causes.items()} == {
        "dear": ("budget", 2),
        "looping": ("loop", 1),
        "moving": ("migration", 2),
    }
    assert causes["moving"].summary.startswith("Run ... cannot move from version 1 to 2")


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        (
            "Node 'a[3]/b' failed 4 times: KeyError: 'x'. Mend the cause, then run `perdure",
            ("failed", "a/b", "KeyError", "'x'"),
        ),
        (
            "Effect 'pay' failed: Busy. It may have happened all the same (key",
            ("failed", "pay", "Busy", None),
        ),
        ("Node 'a' failed: E: two\nlines, cut sho", ("failed", "a", "E", "two\nlines, cut sho")),
        (
            "The undo of 'pay' failed: E: m. It may have happened all",
            ("undo_failed", "pay", "E", "m"),
        ),
        (
            "Effect 'pay' may or may not have happened (key 0a; E: m (n)). Look it up, then run",
            ("in_doubt", "pay", "E", "m (n)"),
        ),
        ("Effect 'pay' was kept, but for another item", ("kept", "pay", None, None)),
        ("Node 'a' lost its worker 5 times in a row", ("lost_workers", "a", None, None)),
        (
            "Run r (1) took 9 steps with no message, so it may be in an endless loop at 'a'. Run",
            ("loop", "a", None, None),
        ),
        ("Run r (1) has used 3 of its budget of 2 cost.", ("budget", "at/here", None, None)),
        ("Run r (1) cannot move from version 1 to 2: field", ("migration", "at/here", None, None)),
        ("Run r (1) has large values, which needs a store.", ("stalled", "at/here", None, None)),
    ],
)
def test_the_cause_of_a_run_of_format_1_is_read_from_its_reason(reason, cause):
    summary = Summary(status="blocked", at=["at[0]/here"], reason=reason)
    found = format1_causes.cause_in(summary, "r (1)")
    assert (found.kind, found.node, found.error, found.message) == cause


def total_of(quote):
    secret = "hunter2"  # noqa: F841
    return quote["total"]


def price(job):
    try:
        total_of({})
    except KeyError as error:
        raise ValueError("no price") from error


async def test_the_users_frames_are_in_the_status_and_the_log(harness):
    [run] = await started(harness, line(price), [1])
    told = (await run.status()).traceback
    order = ["in price", "in total_of", 'return quote["total"]', "KeyError: 'total'", "That led to"]
    assert [told.index(part) for part in order] == sorted(told.index(part) for part in order)
    assert told.endswith('raise ValueError("no price") from error\nValueError: no price')
    assert told.count("File ") == told.count(__file__) == 3 and "hunter2" not in told
    [entry] = [entry for entry in await run.log() if entry.traceback]
    assert (entry.traceback, entry.redacted().traceback) == (told, None)
    await run.cancel()
    assert (await run.wait()).traceback is None


async def test_a_traceback_is_kept_of_a_doubt_a_timeout_and_an_error_edge(harness):
    async def hang(job):
        await asyncio.Event().wait()

    [doubted] = await started(harness, line(pay, name="pays", effects=["pay"]), [1])
    await doubted.resume()  # That finds the doubt again, and raises nothing.
    assert 'raise TimeoutError("no answer")' in (await doubted.wait()).traceback
    [slow] = await started(harness, line(hang, node_options={"hang": {"timeout": 0.01}}), [1])
    assert "await asyncio.Event().wait()" in (await slow.status()).traceback
    handled = line(price, name="handled")
    handled.edge(price, END, on="error")
    [run] = await started(harness, handled, [1])
    assert (await run.status()).traceback is None
    assert [e.kind for e in await run.log() if "in total_of" in (e.traceback or "")] == ["step"]


async def test_a_traceback_names_the_errors_of_a_group(harness):
    def gather(job):
        raise ExceptionGroup("many", [KeyError("total"), ValueError("no")])

    [run] = await started(harness, line(gather), [1])
    assert (await run.status()).traceback.endswith("  + KeyError: 'total'\n  + ValueError: no")


async def test_a_traceback_is_bounded(harness, caplog):
    caplog.set_level("ERROR", "perdure")  # xdist cannot pass on a log with a lone surrogate.

    def descend(job):
        descend(job)

    def chained(job):
        error = None
        for _ in range(50):
            try:
                raise ValueError("\ud800" + "x" * 10_000) from error
            except ValueError as raised:
                error = raised
        raise error

    for node in (descend, chained):
        [run] = await started(harness, line(node, name=node.__name__), [1])
        told = (await run.status()).traceback
        assert len(told) <= limits.TRACEBACK_CHARS and f"in {node.__name__}" in told
