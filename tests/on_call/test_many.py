"""`resume`, `pause` and `cancel` on many runs."""

import asyncio
import time
from collections import Counter

import pytest

from perdure import END, START, InvalidValue, NotDone, Strategy, Unavailable
from perdure_workflows.runs import sending
from perdure_workflows.runs.reading import Reader
from tests.on_call.support import Job, line, outcomes, started

QUICKLY = {"per_second": 10_000}


class Provider:
    def __init__(self):
        self.down, self.calls = True, Counter()

    def call(self, name, job, error=NotDone):
        self.calls[name, job.number] += 1
        if self.down:
            raise error("down")

    def strategy(self, **options):
        def pay(job):
            self.call("pay", job, self.error)

        self.error = options.pop("error", NotDone)
        return line(pay, effects=["pay"], node_options={"pay": options})


async def test_a_group_is_resumed_and_a_second_time_changes_nothing(harness):
    runs = await started(harness, (bank := Provider()).strategy(), range(3))
    [cause], bank.down = await harness.causes(), False
    preview = await harness.resume_all(cause=cause.id, dry_run=True)
    await harness.advance()
    assert (set(outcomes(preview).values()), sum(bank.calls.values())) == ({"accepted"}, 3)
    told = []
    first = await harness.resume_all(
        cause=cause.id, by="ada", progress=lambda *n: told.append(n), **QUICKLY
    )
    second = await harness.resume_all(cause=cause.id, **QUICKLY)  # No worker has seen the first.
    assert outcomes(first) == {run.id: "accepted" for run in runs} and first.ok
    assert outcomes(second) == {run.id: "skipped" for run in runs}
    assert told == [(1, 3), (2, 3), (3, 3)]
    await harness.advance()
    assert set(bank.calls.values()) == {2} and await harness.causes() == []
    assert [e.by for e in await runs[0].log() if e.summary == "resume"] == ["ada"]


async def test_it_can_be_interrupted_and_keeps_its_pace(harness, monkeypatch):
    await started(harness, (bank := Provider()).strategy(), range(6))
    bank.down, times, signal = False, [], sending.signal

    async def noted(*arguments):
        times.append(time.monotonic())
        if len(times) == 3:
            task.cancel()
        return await signal(*arguments)

    monkeypatch.setattr(sending, "signal", noted)
    task = asyncio.ensure_future(harness.resume_all(per_second=20))
    await asyncio.wait([task])
    assert len(times) == 3 and times[2] - times[0] >= 0.05
    report = await harness.resume_all(**QUICKLY)
    assert Counter(outcomes(report).values()) == {"accepted": 3, "skipped": 3}
    await harness.advance()
    assert set(bank.calls.values()) == {2}


async def test_a_limit_counts_only_the_runs_that_get_the_command(harness):
    await started(harness, strategy := (bank := Provider()).strategy(error=TimeoutError), [0])
    bank.error = NotDone
    await started(harness, strategy, range(1, 5))
    report = await harness.resume_all(limit=2, **QUICKLY)
    assert outcomes(report) == {"job-0": "needs_person", "job-1": "accepted", "job-2": "accepted"}
    assert (report.remaining, report.ok) == (["job-3", "job-4"], False)
    await harness.advance()  # The first two are blocked again, and would take the room again.
    report = await harness.resume_all(limit=2, ids=report.remaining, **QUICKLY)
    assert (outcomes(report), report.remaining) == ({"job-3": "accepted", "job-4": "accepted"}, [])


async def test_a_limit_takes_the_oldest_even_if_that_is_the_last_to_be_read(harness, monkeypatch):
    await started(harness, Provider().strategy(), range(4))
    view = Reader.view

    async def slowly(reader):
        found = await view(reader)
        for _ in range(50 * (found.journal.run_id == "job-0")):
            await asyncio.sleep(0)
        return found

    monkeypatch.setattr(Reader, "view", slowly)
    assert outcomes(await harness.cancel_all(limit=1, dry_run=True)) == {"job-0": "accepted"}


async def test_a_run_that_cannot_be_read_holds_up_no_other(harness, monkeypatch):
    await started(harness, Provider().strategy(), range(2))
    view = Reader.view

    async def locked(reader):
        if (found := await view(reader)).journal.run_id == "job-0":
            raise Unavailable("Its key is missing.")
        return found

    monkeypatch.setattr(Reader, "view", locked)
    assert outcomes(await harness.pause_all()) == {"job-0": "needs_person", "job-1": "accepted"}


@pytest.mark.parametrize("command", ["resume_all", "cancel_all"])
async def test_an_effect_in_doubt_is_left_for_a_person(harness, command):
    [run] = await started(harness, (bank := Provider()).strategy(error=TimeoutError), [1])
    bank.down = False
    [verdict] = (await getattr(harness, command)()).runs
    await harness.advance()
    assert verdict.outcome == "needs_person" and "perdure status job-1" in verdict.reason
    assert len((await run.status()).unresolved) == 1 and bank.calls["pay", 1] == 1


@pytest.mark.parametrize("options", [{}, {"undo": True}])
async def test_an_undo_that_raised_is_not_tried_again_or_given_up(harness, options):
    bank, strategy = Provider(), Strategy("job", Job)
    strategy.effect(name="pay", undo=lambda job: bank.call("undo", job, OSError))(lambda job: None)
    strategy.chain(START, "pay", strategy.approval("review", question="?"), END)
    [run] = await started(harness, strategy, [1])
    await harness.cancel_all(undo=True)
    assert (await run.wait()).status == "blocked"
    assert outcomes(await harness.resume_all()) == {run.id: "needs_person"}
    assert outcomes(await harness.cancel_all(**options)) == {run.id: "needs_person"}
    await harness.advance()
    assert ((await run.status()).status, bank.calls["undo", 1]) == ("blocked", 1)


async def test_a_repeated_cancel_keeps_the_undos_of_the_first(harness):
    undone, strategy = [], Strategy("job", Job)
    strategy.effect(name="pay", undo=lambda job: undone.append(job.number))(lambda job: None)
    strategy.chain(START, "pay", strategy.approval("review", question="?"), END)
    [run] = await started(harness, strategy, [1])
    assert outcomes(await harness.cancel_all(undo=True, reason="Recall.")) == {run.id: "accepted"}
    assert outcomes(await harness.cancel_all()) == {run.id: "skipped"}
    assert ((await run.wait()).reason, undone) == ("Recall.", [1])


async def test_an_idempotent_effect_and_a_lookup_that_failed_are_tried_again(harness):
    bank = Provider()
    [safe] = await started(harness, bank.strategy(error=TimeoutError, idempotent=True), [1])

    def book(job):
        raise TimeoutError

    def find(job):
        bank.call("find", job, ConnectionError)
        return True

    booking = line(book, name="book", effects=["book"], node_options={"book": {"reconcile": find}})
    [looked_up] = await started(harness, booking, [2])
    assert {each.kind for each in await harness.causes()} == {"failed", "lookup_failed"}
    bank.down = False
    assert (await harness.resume_all(**QUICKLY)).ok
    assert [(await run.wait()).status for run in (safe, looked_up)] == ["completed"] * 2


async def test_what_a_person_has_held_is_not_set_going(harness):
    held, other = await started(harness, Provider().strategy(), [1, 2])
    [cause] = await harness.causes()
    await held.pause()
    await (await other.fork(0, id="fork")).wait()
    report = await harness.resume_all(cause=cause.id, dry_run=True)
    assert outcomes(report) == {"job-1": "needs_person", "job-2": "accepted"}
    report = await harness.resume_all(dry_run=True)
    assert outcomes(report) == {"job-1": "accepted", "job-2": "accepted", "fork": "needs_person"}


async def test_runs_are_paused_by_label_and_a_child_is_canceled_by_its_parent(harness):
    child, parent, handled = Strategy("child", Job), Strategy("parent", Job), []
    child.chain(START, child.approval("review", question="?"), END)
    parent.node(name="apologize")(handled.append)
    parent.chain(START, parent.child("go", child, input=lambda job: job), END)
    parent.edge("go", "apologize", on="error")
    parent.edge("apologize", END)
    [run] = await started(harness, parent, [1], labels={"tenant": "acme"})
    [other] = await started(harness, parent, [2])
    [id], acme = (await run.status()).children, {"labels": {"tenant": "acme"}}
    assert outcomes(await harness.pause_all(**acme)) == {run.id: "accepted", id: "accepted"}
    assert set(outcomes(await harness.pause_all(**acme)).values()) == {"skipped"}
    assert outcomes(await harness.cancel_all(**acme)) == {run.id: "accepted", id: "skipped"}
    await harness.advance()
    statuses = [(await each.status()).status for each in (run, harness.run(id), other)]
    assert (statuses, handled) == (["canceled", "canceled", "waiting"], [])


@pytest.mark.parametrize("waits", [True, False])
async def test_a_cancel_does_not_reach_a_grandchild_that_is_in_doubt(harness, waits):
    below = Provider().strategy(error=TimeoutError)
    for name in ("middle", "top"):
        above = Strategy(name, Job)
        go = above.child("go", below, input=lambda job: job, wait=waits)
        above.chain(START, go, above.approval("review", question="?"), END)
        below = above
    await started(harness, below, [1])
    [verdict] = (await harness.cancel_all(strategy="top")).runs
    await harness.advance(60)
    assert verdict.outcome == "needs_person" and "in doubt" in verdict.reason
    assert [each.kind for each in await harness.causes()] == ["in_doubt"]


async def test_a_child_is_not_said_to_go_with_a_parent_that_stays(harness):
    def pay(job):
        raise TimeoutError

    child, parent = Strategy("child", Job), Strategy("parent", Job)
    child.chain(START, child.approval("review", question="?"), END)
    go = parent.child("go", child, input=lambda job: job)
    parent.chain(START, parent.parallel("both", go, parent.effect(pay)), END)
    await started(harness, parent, [1])
    assert [*outcomes(await harness.cancel_all()).values()] == ["needs_person"] * 2


async def test_a_group_does_not_lift_a_hold_that_has_another_cause(harness):
    def refunds(version):
        strategy = Strategy("job", Job, version=version)
        strategy.effect(name="pay")(lambda job: None)
        strategy.effect(name="refund")(refunded.append)
        steps = "pay", strategy.approval("review", question="?"), "refund", END
        if version == 1:
            strategy.chain(START, *steps)
            return strategy
        strategy.node(name="check")(lambda job: None)
        strategy.chain(START, "check", *steps)
        strategy.edge("check", "refund", when=lambda job: True)
        strategy.migration(from_version=1, catch_up=["check"])
        return strategy

    refunded = []
    await started(harness, refunds(1), [1])
    harness.deploy(second := refunds(2))
    await harness.migrate(second)
    await harness.advance(1)
    [held] = await harness.causes()
    assert (await harness.resume_all(cause=held.id, dry_run=True)).ok
    await harness.migrate(refunds(3), wait=1)  # No worker has that version.
    await harness.advance(600)
    [stalled] = await harness.causes()
    assert (held.kind, stalled.kind) == ("held", "migration")
    assert outcomes(await harness.resume_all(cause=stalled.id)) == {"job-1": "needs_person"}
    await harness.advance(5)
    assert refunded == []


async def test_named_runs_must_still_fit(harness):
    await started(harness, Provider().strategy(), [1])
    report = await harness.cancel_all(ids=["job-1", "gone"], strategy="other")
    assert outcomes(report) == {"job-1": "skipped", "gone": "skipped"}
    assert (await harness.cancel_all(ids=[])).runs == []
    for wrong in ({"per_second": 0}, {"per_second": float("nan")}, {"limit": 0}, {"by": "x" * 300}):
        with pytest.raises(InvalidValue):
            await harness.resume_all(**wrong)
