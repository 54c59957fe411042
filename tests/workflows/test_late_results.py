"""What a run does with the result of an effect or an undo whose worker was taken for dead."""

import pytest
from pydantic import BaseModel

from perdure import END, START, Fail, NotDone, RunFailed, Strategy, Unavailable
from perdure.testing import Harness
from perdure_protocol.results import BEGAN, Interrupted, LateResult, Report
from perdure_store.states import States
from perdure_workflows.runs import late_results
from tests.workflows.helpers import machine_run, statuses


class Order(BaseModel):
    receipts: list[int] = []
    bulk: str = ""


class Renamed(BaseModel):
    slips: list[int] = []
    bulk: str = ""


class Go(BaseModel):
    pass


class World:
    def __init__(self):
        self.calls, self.errors = [], []

    def do(self, what):
        if self.errors:
            raise self.errors.pop(0)
        self.calls.append(what)
        return len(self.calls)


def shop(world, *, version=1, **options):
    order = Strategy("shop", Order if version == 1 else Renamed, version=version)

    def pay(state):
        (state.receipts if version == 1 else state.slips).append(world.do("pay"))

    order.effect(undo=lambda state: world.do("refund") and None, **options)(pay)
    order.chain(START, "pay", order.receive(Go, name="go")(lambda state, go: None), END)
    if version == 2:
        order.migration(from_version=1)(lambda old: {"slips": old["receipts"], "bulk": old["bulk"]})
    return order


class CutOff:
    """The run's next effect or undo runs, and Temporal times it out before its report arrives."""

    @classmethod
    async def of(cls, harness, run):
        self = cls()
        self.harness, self.run_id = harness, run.id
        while not (acting := self._acting()):
            assert await harness._move()
        self.job, self.report = acting.job, await harness._workers["shop"].attempt(acting)
        acting.execution.time_out(acting)
        return self

    def _acting(self):
        activities = self.harness._server.latest[self.run_id].activities.values()
        return next((each for each in activities if each.acts), None)

    async def arrives(self, report=None, running_ms=None):
        place, harness = self.job.place, self.harness
        late = LateResult(
            job=self.job.number,
            key=place.key,
            before=place.state,
            report=report or self.report,
            running_ms=running_ms,
        )
        await late_results.send(harness.temporal, harness._connection.blobs, self.run_id, late)

    async def still_runs(self):
        cut = Report(format=2, result=Interrupted(reason="it lost touch", mark=BEGAN))
        await self.arrives(cut, running_ms=30_000)


@pytest.fixture
async def harness():
    async with Harness() as harness:
        yield harness


@pytest.fixture
def world():
    return World()


@pytest.fixture(params=["", "x" * 20_000], ids=["small", "large"])
def order(request):
    return Order(bulk=request.param)


@pytest.mark.parametrize("moves", [0, 1, 2, 9])
async def test_the_run_takes_it_and_goes_on_by_itself(harness, world, order, moves):
    """`moves` decides whether the timeout is unseen, a retry is in flight, or the run blocked."""
    run = await harness.start(shop(world), order)
    late = await CutOff.of(harness, run)
    for _ in range(moves):
        await harness._move()
    await late.arrives()
    await late.arrives()
    status = await run.wait()
    assert (status.status, status.at, status.warnings) == ("waiting", ["go"], [])
    assert (await run.state()).receipts == [1] and await statuses(run) == ["done"]
    assert any(entry.kind == "blocked" for entry in await run.log()) == (moves == 9)
    await run.rollback("pay")
    await run.wait()
    assert world.calls == ["pay", "refund", "pay"]


async def test_it_is_converted_if_the_run_has_migrated_meanwhile(harness, world, order):
    run = await harness.start(shop(world), order)
    late = await CutOff.of(harness, run)
    harness.deploy(shop(world, version=2))
    assert (await run.wait()).version == 2
    await late.arrives()
    assert (await run.wait()).at == ["go"]
    assert (await harness.run(run.id, state=Renamed).state()).slips == [1]
    assert world.calls == ["pay"] and await statuses(run) == ["done"]


async def test_it_is_taken_after_the_run_has_continued_as_new(harness, world, order):
    harness._services.segment_events = 5
    run = await harness.start(shop(world), order)
    late = await CutOff.of(harness, run)
    for _ in range(4):
        await run.wait()
        await run.resume()
    await run.wait()
    assert machine_run(harness, run).previous
    await late.arrives()
    assert (await run.wait()).at == ["go"] and (await run.state()).receipts == [1]


@pytest.mark.parametrize("error", [NotDone("refused"), Fail("no such card"), OSError("no answer")])
async def test_a_late_error_counts_as_it_would_have_in_time(harness, world, error):
    world.errors.append(error)
    run = await harness.start(shop(world), Order())
    late = await CutOff.of(harness, run)
    await run.wait()
    await late.arrives()
    status = await run.wait()
    assert (status.status, await statuses(run), world.calls) == {
        NotDone: ("waiting", ["done"], ["pay"]),
        Fail: ("failed", ["not_done"], []),
        OSError: ("blocked", ["unknown"], []),
    }[type(error)]
    if isinstance(error, Fail):
        with pytest.raises(RunFailed, match="no such card"):
            await run.result()


async def test_while_its_worker_is_heard_from_nobody_can_order_a_retry(harness, world):
    run = await harness.start(shop(world), Order())
    late = await CutOff.of(harness, run)
    [asked] = (await run.wait()).unresolved
    await late.still_runs()
    await harness.advance(29)
    status = await run.status()
    assert status.status == "working" and "still at work" in status.reason
    assert not (await run.resolve(done=False, attempt=asked.attempt)).accepted
    await harness.advance(2)
    assert (await run.status()).status == "blocked"
    assert world.calls == ["pay"]


@pytest.mark.parametrize("closed", [False, True])
async def test_an_effect_that_a_person_had_retried_is_on_record_twice(
    harness, world, order, closed
):
    run = await harness.start(shop(world), order)
    late = await CutOff.of(harness, run)
    await run.wait()
    await run.resolve(done=False)
    await run.wait()
    if closed:
        await run.send(Go())
        await run.result()
    await late.arrives()
    status = await run.wait()
    assert status.status == ("completed" if closed else "waiting")
    [warning] = status.warnings
    assert f"'pay' happened twice (key {late.job.place.key})" in warning
    assert await statuses(run) == ["done", "done"] and (await run.state()).receipts == [2]
    plan = await run.preview_rollback("pay")
    assert (len(plan.undo), len(plan.repeat)) == (1, 1)


@pytest.mark.parametrize("how", ["idempotent", "reconcile", "resolve"])
async def test_one_that_only_confirms_the_record_changes_nothing(harness, world, how):
    options = {"idempotent": {"idempotent": True}, "reconcile": {"reconcile": lambda state: True}}
    run = await harness.start(shop(world, **options.get(how, {})), Order())
    late = await CutOff.of(harness, run)
    if (await run.wait()).unresolved:
        await run.resolve(done=True)
    before = await run.wait()
    await late.arrives()
    after = await run.wait()
    assert (after.step, after.warnings, await statuses(run)) == (before.step, [], ["done"])
    assert (await run.log())[-1].summary == "its result came late: it happened"


async def test_a_persons_word_that_was_wrong_is_corrected_and_nothing_is_refunded(harness, world):
    world.errors.append(NotDone("refused"))
    run = await harness.start(shop(world), Order())
    late = await CutOff.of(harness, run)
    await run.wait()
    await run.resolve(done=True)
    await run.wait()
    await late.arrives()
    assert "did not happen, but the run had been told" in (await run.wait()).warnings[0]
    await run.cancel(undo=True)
    await run.wait()
    assert await statuses(run) == ["not_done"] and world.calls == []


@pytest.mark.parametrize("undo", [False, True])
async def test_a_canceled_run_learns_of_it_and_a_rollback_can_undo_it(harness, world, order, undo):
    run = await harness.start(shop(world), order)
    late = await CutOff.of(harness, run)
    await run.wait()
    await run.cancel(undo=undo)
    await run.wait()
    await late.arrives()
    status = await run.wait()
    assert status.status == "canceled" and "did happen" in status.warnings[0]
    assert await statuses(run) == ["done"]
    assert (await run.rollback(0)).accepted
    await run.wait()
    assert world.calls == ["pay", "refund", "pay"]


@pytest.mark.parametrize(
    ("meanwhile", "warning", "calls"),
    [(None, None, 1), ("retry", "happened twice", 2), ("cancel", "did happen", 1)],
)
async def test_an_undo_reports_late_too(harness, world, meanwhile, warning, calls):
    run = await harness.start(shop(world), Order())
    await run.wait()
    await run.cancel(undo=True)
    late = await CutOff.of(harness, run)
    assert (await run.wait()).unresolved
    if meanwhile:
        await (run.cancel() if meanwhile == "cancel" else run.resolve(done=False))
        await run.wait()
    await late.arrives()
    status = await run.wait()
    assert status.status == "canceled" and await statuses(run) == ["undone"]
    assert [warning in each for each in status.warnings] == [True] * bool(warning)
    assert world.calls.count("refund") == calls


async def test_each_loss_doubles_the_heartbeat_timeout_up_to_a_limit(harness, world):
    run, seen = await harness.start(shop(world), Order()), []
    execution = harness._server.latest[run.id]
    while len(seen) < 5:
        execution.work(2, lambda _, outputs, __: seen.extend(_patience(outputs)))
        for activity in list(execution.activities.values()):
            execution.time_out(activity)
        harness._server.pass_time(harness._server.now_ms + 60_000)
    assert seen == [1, 2, 4, 8, 8]


def _patience(outputs):
    return [output.patience for output in outputs if hasattr(output, "patience")]


@pytest.mark.parametrize("finder", ["person", "reconcile", "person, of an undo"])
async def test_a_lost_retry_that_was_found_done_may_be_a_second(harness, world, finder):
    looks = iter([False, True])
    options = {"reconcile": lambda state: next(looks), "settle": 0} if finder == "reconcile" else {}
    run = await harness.start(shop(world, **options), Order())
    if "undo" in finder:
        await run.wait()
        await run.cancel(undo=True)
    late = await CutOff.of(harness, run)
    if not options:
        await run.wait()
    harness.crash("pay", "after")
    for done in () if options else (False, True):
        await run.wait()
        await run.resolve(done=done)
    await run.wait()
    await late.arrives()
    [warning] = (await run.wait()).warnings
    assert world.calls[-2] == world.calls[-1] and "so may another attempt" in warning
    assert warning in [entry.detail for entry in await run.log()]


async def test_resume_starts_no_retry_beside_an_attempt_that_still_runs(harness, world):
    run = await harness.start(shop(world, reconcile=lambda state: False, settle=5), Order())
    await (await CutOff.of(harness, run)).still_runs()
    await harness.advance(10)
    await run.pause()
    await run.resume()
    await harness.advance(1)
    assert world.calls == ["pay"] and "still at work" in (await run.status()).reason


@pytest.mark.parametrize("word", ["running", "refused", "running, then unknown"])
async def test_it_does_not_hide_why_a_retry_cannot_start(harness, world, monkeypatch, word):
    run = await harness.start(shop(world, idempotent=True), Order(bulk="x" * 20_000))
    await run.wait()
    world.errors.append(NotDone("refused") if word == "refused" else OSError("no answer"))
    await run.cancel(undo=True)
    late = await CutOff.of(harness, run)

    async def missing(states, handle):
        raise Unavailable("The value is missing")

    monkeypatch.setattr(States, "load", missing)
    assert "is missing" in (await run.wait()).reason
    if word != "refused":
        await late.still_runs()
    if word != "running":
        await late.arrives()
    await harness.advance(0.1)
    status = await run.status()
    assert status.status == "blocked" and "is missing" in status.reason


async def test_word_that_it_still_runs_may_come_after_its_result(harness, world):
    run = await harness.start(shop(world), Order())
    late = await CutOff.of(harness, run)
    await harness._move()
    await late.arrives()
    await late.still_runs()
    assert (await run.wait()).at == ["go"]


async def test_it_does_not_overrule_a_word_that_is_yet_to_be_recorded(harness, world):
    world.errors.append(NotDone("refused"))
    run = await harness.start(shop(world), Order())
    late = await CutOff.of(harness, run)
    await run.wait()
    harness.deploy(shop(world, version=2))
    await run.resolve(done=True)  # They have paid by hand.
    await late.arrives()
    status = await run.wait()
    assert (status.at, world.calls) == (["go"], []) and "had been told" in status.warnings[0]


def with_a_catch_up(world, kind, *, last=False):
    order = Strategy("shop", Order, version=2)
    order.effect(name="pay", undo=print)(lambda state: state.receipts.append(world.do("pay")))
    if kind == "approval":
        order.approval("review", question="Pay?", show=["receipts"])
    else:
        order.node(name="review")(lambda state: setattr(state, "bulk", "reviewed"))
    after = [] if last else [order.receive(Go, name="go")(lambda state, go: None)]
    order.chain(START, "review", "pay", *after, END)
    order.migration(from_version=1, catch_up=["review"])
    return order


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("by", ["late result", "person"])
async def test_an_outcome_under_a_catch_up_leaves_its_request_open(harness, world, by, last):
    run = await harness.start(shop(world), Order())
    late = await CutOff.of(harness, run)
    await run.wait()
    harness.deploy(new := with_a_catch_up(world, "approval", last=last))
    await harness.migrate(new)
    await harness.advance(1)
    await (run.resolve(done=True, set={"receipts": [1]}) if by == "person" else late.arrives())
    status = await run.wait()
    assert status.at == ["review"] and await statuses(run) == ["done"]
    assert [request.shown for request in status.approvals] == [{"receipts": [1]}]
    assert (await run.approve(request=status.approvals[0].id)).accepted
    assert (await run.wait()).at == ([] if last else ["go"]) and world.calls == ["pay"]


@pytest.mark.parametrize("moves", range(10))
async def test_an_outcome_and_a_catch_up_both_reach_the_state(harness, world, moves):
    run = await harness.start(shop(world), Order())
    late = await CutOff.of(harness, run)
    harness.deploy(with_a_catch_up(world, "node"))
    for _ in range(moves):
        await harness._move()
    await late.arrives()
    await run.wait()
    await run.send(Go())
    assert await run.result() == Order(receipts=[1], bulk="reviewed")


@pytest.mark.parametrize("keep", [False, True])
async def test_what_it_left_is_converted_if_the_run_has_migrated_and_closed(harness, world, keep):
    run = await harness.start(shop(world), Order(receipts=[5]))
    late = await CutOff.of(harness, run)
    new, undone = Strategy("shop", Order, version=2), []
    new.effect(name="charge", undo=lambda state: undone.append(state.receipts))(print)
    new.chain(START, "charge", END)
    new.migration(from_version=1, nodes={"pay": "charge"})(
        lambda old: {"receipts": [100 * each for each in old["receipts"]]}
    )
    harness.deploy(new)
    await run.wait()
    await run.cancel()
    await run.wait()
    await late.arrives()
    await run.wait()
    await run.rollback(0, keep=["charge"] if keep else [])
    assert (await run.result()).receipts == ([500, 100] if keep else [500])
    assert undone == ([] if keep else [[500, 100]])


@pytest.mark.parametrize("retry_is_over", [False, True])
async def test_one_that_raised_may_have_happened_beside_the_retry(harness, world, retry_is_over):
    world.errors.append(OSError("no answer"))
    run = await harness.start(shop(world), Order())
    late = await CutOff.of(harness, run)
    await run.wait()
    await run.resolve(done=False)
    if retry_is_over:
        await run.wait()
    await late.arrives()
    [warning] = (await run.wait()).warnings
    assert "may have happened as well" in warning


async def test_an_undo_that_was_given_up_and_did_not_happen_can_be_done_later(harness, world):
    run = await harness.start(shop(world), Order())
    await run.wait()
    world.errors.append(NotDone("refused"))
    await run.rollback("pay")
    late = await CutOff.of(harness, run)
    await run.wait()
    await run.cancel()
    await run.wait()
    await late.arrives()
    assert "still stands" in (await run.wait()).warnings[0] and await statuses(run) == ["done"]
    await run.rollback(0)
    await run.wait()
    assert world.calls == ["pay", "refund", "pay"]


async def test_an_idempotent_call_that_lands_after_its_undo_is_named(harness, world):
    run = await harness.start(shop(world, idempotent=True), Order())
    late = await CutOff.of(harness, run)
    await run.wait()
    await run.cancel(undo=True)
    await run.wait()
    await late.arrives()
    assert "was undone before its own result came" in (await run.wait()).warnings[0]
