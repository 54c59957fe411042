"""What `replay` can know, and what it says where it cannot. The model is a stand-in."""

import itertools
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from perdure import END, START, Concept, Fail, RunNotFound, Strategy, Usage
from perdure.testing import Harness, replay
from tests.on_call.support import Job, line, started


def note(name, text=None):
    def node(job):
        job.notes.append(text or name)

    node.__name__ = name
    return node


async def recorded(harness, strategy, number=1):
    [run] = await started(harness, strategy, [number])
    return await run.recording()


def where(found):
    return found.verdict, found.node


async def test_a_timestamp_is_unknown_and_hides_no_other_change(harness):
    ticks = itertools.count()

    def stamped(word="a"):
        def stamp(job):
            job.text, job.notes = f"at {next(ticks)}", [word]

        def copy(job):
            job.notes.append(job.text)

        return line(stamp, copy)

    recording = await recorded(harness, stamped())
    found = await replay(stamped(), recording)
    assert where(found) == ("unknown", "stamp") and "'text' is another each time" in found.reason
    assert (await replay(stamped(), recording, recorded_fields=["text"])).verdict == "same"
    assert [each.field for each in (await replay(stamped("b"), recording)).differences] == [
        "notes.0"
    ]


class Traced(Job):
    trace: UUID = Field(default_factory=uuid4)
    score: int = 0


async def test_a_default_that_is_drawn_by_chance_is_no_difference(harness):
    recording = await recorded(harness, line(note("a"), note("b")))
    assert (await replay(line(note("a"), note("b"), state=Traced), recording)).verdict == "same"
    harness.deploy(traced := line(note("a"), name="traced", state=Traced))
    await (run := await harness.start("traced", {})).wait()
    assert (await replay(traced, await run.recording())).verdict == "same"


async def test_an_added_node_is_a_difference_until_it_is_named(harness):
    def score(job):
        job.score = 7

    def b(job):
        job.notes.append("b" if job.score == 7 else "lost its score")

    recording = await recorded(harness, line(note("a"), note("x"), note("b")))
    scoring = line(note("a"), score, note("x"), b, state=Traced)
    assert where(await replay(scoring, recording)) == ("differs", "a")
    assert (await replay(scoring, recording, added_nodes=["score"])).verdict == "same"
    meddling = line(note("a"), note("new"), note("x"), note("b"))
    assert where(await replay(meddling, recording, added_nodes=["new"])) == ("differs", "new")


async def test_a_guard_that_a_migration_maps_to_its_successor_is_still_missed(harness):
    recording = await recorded(harness, line(note("a"), note("guard"), note("b")))
    (without := line(note("a"), note("b"), version=2)).migration(
        from_version=1, nodes={"guard": "b"}
    )
    found = await replay(without, recording)
    assert (found.step, found.reason) == (
        1,
        "The route differs: it went to 'guard', and now goes to 'b'.",
    )


async def test_nodes_that_were_gathered_into_a_subgraph_are_the_same(harness):
    recording = await recorded(harness, line(note("a"), note("b"), note("c")))
    grouped = Strategy("job", Job, version=2)
    inner = grouped.subgraph("inner", line(note("a"), note("b"), name="inner"))
    grouped.chain(START, inner, grouped.node(note("c")), END)
    grouped.migration(from_version=1, nodes={"a": "inner/a", "b": "inner/b"})
    assert (await replay(grouped, recording)).verdict == "same"


async def test_an_effect_that_has_become_a_plain_node_is_not_run(harness):
    paid = []

    def pay(job):
        paid.append(job.number)

    recording = await recorded(harness, line(pay, effects=["pay"]))
    for options in ({}, {"node": "pay"}):
        found = await replay(line(pay), recording, **options)
        assert (found.reason, paid) == ("'pay' was an effect, and is now a plain node.", [1])


async def test_a_node_that_calls_a_model_or_reads_memory_is_unknown(harness):
    called, diet = [], Concept("diet", str, scope="application")

    def ask(job, ctx):
        called.append(ctx.spend(Usage(requests=1)))

    async def recall(job, ctx):
        job.notes = await ctx.memory.recall(diet)

    def learn(job, ctx):
        ctx.memory.remember(diet, str(len(called)))

    recording = await recorded(harness, strategy := line(learn, ask, recall))
    assert where(await replay(strategy, recording)) == ("unknown", "ask")
    assert where(await replay(strategy, recording, recorded_nodes=["ask"])) == ("unknown", "recall")
    assert (len(called), len(await harness.facts())) == (1, 1)


@pytest.mark.parametrize(
    ("was", "now", "verdict"),
    [
        (KeyError, KeyError, "same"),
        (KeyError, None, "differs"),
        (None, KeyError, "differs"),
        (None, Fail, "differs"),
        (KeyError, ValueError, "differs"),
        (ConnectionError, None, "unknown"),
        (None, TimeoutError, "unknown"),
    ],
)
async def test_failures_are_compared(harness, was, now, verdict):
    def raising(error):
        def fetch(job):
            if error:
                raise error("no")

        return line(fetch)

    found = await replay(raising(now), await recorded(harness, raising(was)))
    assert found.verdict == verdict
    assert bool(found.traceback) == (verdict == "differs" and now is not None)


async def test_a_failure_that_a_retry_mended_is_not_replayed(harness):
    def flaky(job, ctx):
        assert ctx.attempt > 1

    (strategy := Strategy("job", Job)).chain(START, strategy.node(flaky), END)
    assert (await replay(strategy, await recorded(harness, strategy))).verdict == "same"


async def test_the_local_node_that_differs_is_named(harness):
    def row(change):
        def b(job):
            job.text = change

        local = {name: {"local": True} for name in "abc"}
        return line(note("a"), b, note("c"), node_options=local)

    found = await replay(row("new"), await recorded(harness, row("old")))
    assert (found.verdict, found.step, found.node) == ("differs", 1, "b")


class Note(BaseModel):
    text: str


def waits(expires=60, sleep=10, timeout=60):
    strategy = Strategy("job", Job)
    review = strategy.approval("review", question="?", expires=expires)
    strategy.receive(Note, name="hear", timeout=timeout)(lambda job, message: None)
    strategy.chain(START, review, strategy.sleep("nap", sleep), "hear", END)
    strategy.edge("hear", END, on="expired")
    return strategy


@pytest.mark.parametrize(
    ("change", "node", "said"),
    [
        ({"expires": 45, "timeout": 45}, None, ""),
        ({"expires": 20}, "review", "It waited 30 s, and now expires after 20."),
        ({"sleep": 15}, "nap", "The sleep differs"),
        ({"timeout": 20}, "hear", "It waited 30 s, and now expires after 20."),
    ],
)
async def test_the_recorded_times_count(harness, change, node, said):
    run = await harness.start(waits(), {})
    await harness.advance(30)
    await run.approve()
    await harness.advance(40)
    await run.send(Note(text="hi"))
    await run.result()
    found = await replay(waits(**change), await run.recording())
    assert found.node == node and said in (found.reason or "")


async def test_a_wait_that_expired_would_now_go_on(harness):
    run = await harness.start(waits(), {})
    await harness.advance(100)
    assert (await replay(waits(), recording := await run.recording())).verdict == "same"
    assert "would now go on waiting" in (await replay(waits(expires=None), recording)).reason


async def test_what_a_child_or_an_activity_is_given_and_gives_is_compared():
    def family(to_child=1, to_activity=1, from_child=1):
        def take(job, final):
            job.text = str(final.number * from_child)

        strategy = Strategy("job", Job)
        child = line(note("a"), name="child")
        strategy.child("go", child, input=lambda job: Job(number=to_child), output=take)
        strategy.activity(
            "bill", "Bill", task_queue="q", input=lambda job: to_activity, effect=True
        )
        strategy.chain(START, "go", "bill", END)
        return strategy

    billed = []
    async with Harness(activities={"Bill": billed.append}) as harness:
        await (run := await harness.start(family(), {})).result()
        recording = await run.recording()
        assert (await replay(family(), recording)).verdict == "same"
        for change, node, what in (
            ("to_child", "go", "input"),
            ("from_child", "go", "state"),
            ("to_activity", "bill", "input"),
        ):
            found = await replay(family(**{change: 2}), recording)
            assert (found.node, found.differences[0].what) == (node, what)
        await harness.erase((await run.status()).children[0])
        assert where(await replay(family(), await run.recording())) == ("unknown", "go")
    assert billed == [1]


async def test_a_long_run_with_a_large_state_and_a_rollback_replays_whole(harness):
    def growing(last="x"):
        def grow(job):
            job.notes.append((last if len(job.notes) == 11 else "x") * 9_000)

        strategy = line(grow)
        strategy.edge(grow, grow, when=lambda job: len(job.notes) < 12)
        return strategy

    harness._services.segment_events = 5
    [run] = await started(harness, growing(), [1])
    await run.rollback(4, set={"text": "again"})
    await run.result()
    assert (await harness.replay(growing())).runs[0].verdict == "same"
    [found] = (await harness.replay(growing("y"))).runs
    assert (found.step, found.differences[0].field) == (12, "notes.11")
    assert len(found.reason) < 400


async def test_a_state_that_does_not_fit_is_unknown_and_so_is_a_newer_run(harness):
    class Narrow(BaseModel):
        number: int = 0

    recording = await recorded(harness, line(note("a"), version=2))
    for strategy in (line(note("a"), state=Narrow, version=2), line(note("a"))):
        found = await replay(strategy, recording)
        assert found.verdict == "unknown" and "cannot be given to the new code" in found.reason


async def test_a_lifespan_is_opened_only_for_a_node_that_may_need_it(harness):
    def with_deps(opened):
        def read(job, ctx):
            job.text = ctx.deps

        strategy = line(note("a"), read, deps=str)

        @strategy.lifespan
        async def connect():
            opened.append("opened")
            yield "row"
            opened.append("closed")

        return strategy

    recording, opened = await recorded(harness, with_deps([])), []
    assert (await replay(with_deps(opened), recording, recorded_nodes=["read"])).verdict == "same"
    assert where(await replay(with_deps(opened), recording, deps="fake")) == ("differs", "read")
    assert opened == []
    assert (await replay(with_deps(opened), recording)).verdict == "same"
    assert opened == ["opened", "closed"]


async def test_the_latest_runs_are_taken_whether_open_or_closed(harness):
    strategy = Strategy("job", Job)
    strategy.chain(START, strategy.approval("review", question="?"), END)
    runs = await started(harness, strategy, range(5))
    for run in (runs[4], runs[0]):
        await run.approve()
        await run.wait()
    assert [run.id for run in (await harness.replay(strategy, last=2)).runs] == ["job-4", "job-3"]
    with pytest.raises(RunNotFound):
        await harness.replay(strategy, ids=["job-9"])
