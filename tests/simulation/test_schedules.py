import logging
import warnings

import pytest

from perdure.testing.worker import LocalAttempt
from perdure_activities import approvals, effects, waits
from perdure_protocol.jobs import Migrate, Probe
from perdure_protocol.position import NodeError
from perdure_protocol.records import digest
from perdure_protocol.results import BEGAN, Report
from perdure_workflows.machine import dispatch, doubts, inbox, on_failure, stalls, walk
from perdure_workflows.machine.turn import Turn
from tests.simulation.schedule import simulate


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, logger="perdure")


async def test_the_promises_hold_in_a_slice_of_schedules():
    schedules = [await simulate(seed) for seed in range(60)]
    rescued = sum(each.judge.rows.rescues > 0 for each in schedules)
    assert rescued >= 6, "too few lose a worker after a checkpoint among local nodes"
    assert sum(each.judge.upgraded for each in schedules) >= 6, "too few are upgraded midway"
    assert sum(bool(each.world.tripwire.tripped) for each in schedules) >= 2, "too few own faults"
    assert sum(each.judge.messages.overtaken > 0 for each in schedules) >= 2, "too few overtake"
    for told in ("came late", "reset in Temporal"):
        logs = (each.judge.log for each in schedules)
        assert sum(any(told in entry.summary for entry in log) for log in logs) >= 2, told


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 10_000, 500))
async def test_the_promises_hold_in_ten_thousand_schedules(first):
    for seed in range(first, first + 500):
        await simulate(seed)


async def test_a_seed_tells_the_same_story_each_time():
    for seed in (0, 1, 2, 10, 11, 12):  # The second shape has rows of local nodes.
        assert (await simulate(seed)).story == (await simulate(seed)).story


def replace_the_fence(monkeypatch, broken, *, for_marks):
    sound = LocalAttempt.fence

    async def fence(self, mark):
        await (broken if isinstance(mark, for_marks) else sound)(self, mark)

    monkeypatch.setattr(LocalAttempt, "fence", fence)


async def only_mark(attempt, mark):
    attempt.activity.mark = mark  # It still leaves its mark, but lets a stale attempt through.


def without_the_fence(monkeypatch):
    replace_the_fence(monkeypatch, only_mark, for_marks=str)


def without_the_mark(monkeypatch):
    fence = LocalAttempt.fence
    replace_the_fence(monkeypatch, lambda self, mark: fence(self, None), for_marks=str)


def without_the_fence_at_a_checkpoint(monkeypatch):
    replace_the_fence(monkeypatch, only_mark, for_marks=Report)


def with_checkpoints_that_hold_nothing(monkeypatch):
    fence = LocalAttempt.fence
    replace_the_fence(monkeypatch, lambda self, mark: fence(self, BEGAN), for_marks=Report)


def with_checkpoints_that_forget_the_state(monkeypatch):
    fence = LocalAttempt.fence

    def forgetful(self, mark):
        result = mark.result.model_copy(update={"state": None})
        return fence(self, mark.model_copy(update={"result": result, "changes": None}))

    replace_the_fence(monkeypatch, forgetful, for_marks=Report)


def with_a_new_key_for_each_try(monkeypatch):
    schedule = walk.schedule

    def rekeyed(turn, progress, task, place, exits):
        if place is not None and place.attempt > 1 and getattr(task, "doubt", None):
            place.key = digest(place.key, place.attempt)
        schedule(turn, progress, task, place, exits)

    monkeypatch.setattr(walk, "schedule", rekeyed)


def without_the_barrier(monkeypatch):
    advance = dispatch.advance

    def hasty(turn):
        advance(turn)
        if turn.run.run_task.job is None and isinstance(
            task := dispatch._run_task(turn.run), Migrate
        ):
            dispatch.schedule(turn, turn.run.run_task, task)

    monkeypatch.setattr(dispatch, "advance", hasty)


def with_an_undo_that_raises_taken_as_not_done(monkeypatch):
    fault_of = effects.fault_of

    def hopeful(work, error):
        if isinstance(error, effects.UndoRaised):
            work.fate = "not_done"
        return fault_of(work, error)

    monkeypatch.setattr(effects, "fault_of", hopeful)


def with_own_faults_that_forget_the_fence(monkeypatch):
    monkeypatch.setattr(effects, "began", lambda job, attempt: False)


def with_undos_in_doubt_left_out_of_the_ledger(monkeypatch):
    monkeypatch.setattr(doubts, "_undo_unknown", lambda turn, undo: None)


def with_no_doubt_for_an_undo_that_raised_in_format_1(monkeypatch):
    monkeypatch.setattr(doubts, "_raised_in_format1", lambda turn, undo: False)


def with_messages_refused_by_the_first_node(monkeypatch):
    monkeypatch.setattr(waits, "_takers", lambda *_: ([], []))


def with_branches_that_overtake_each_other(monkeypatch):
    monkeypatch.setattr(inbox, "_undecided", lambda run, node: set())


def with_an_item_in_doubt_skipped(monkeypatch):
    def failed(turn, loc, reason):
        error = NodeError(node=loc.path, type="Fail", message=reason)
        if not on_failure.escalate(turn, loc, error, edges=False):
            turn.end("failed", reason)

    monkeypatch.setattr(on_failure, "failed", failed)


def with_a_stalled_undo_tried_again_at_once(monkeypatch):
    stalled = stalls.stalled

    def heedless(turn, progress, doing, result, loc):
        if doing == "Undo":
            turn.run.probe, turn.run.stall = Probe(), result.reason
        else:
            stalled(turn, progress, doing, result, loc)

    monkeypatch.setattr(stalls, "stalled", heedless)


def with_a_yes_checked_only_by_its_own_request(monkeypatch):
    monkeypatch.setattr(approvals, "objection_to", lambda terms, task: None)


def with_queued_decisions_refused_in_silence(monkeypatch):
    def settle(turn, loc, ballot, verdict):
        turn.settle(ballot.command, verdict)

    monkeypatch.setattr(Turn, "turn_down", settle)


@pytest.mark.parametrize(
    ("sabotage", "known", "complaint"),
    [
        (without_the_fence, 497, "promise 4"),
        (without_the_mark, 44, "promise 4"),
        (with_a_new_key_for_each_try, 29, "promise 4"),
        (without_the_barrier, 318, "promise [36]"),
        (without_the_fence_at_a_checkpoint, 117, "stale job"),
        (with_checkpoints_that_hold_nothing, 12, "promise 1: .* saved local nodes"),
        (with_checkpoints_that_forget_the_state, 12, "promises 1 and 3"),
        (with_an_undo_that_raises_taken_as_not_done, 2390, "promise 4"),
        (with_own_faults_that_forget_the_fence, 196, "promise 4"),
        (with_undos_in_doubt_left_out_of_the_ledger, 1913, "promise 4"),
        (with_no_doubt_for_an_undo_that_raised_in_format_1, 25608, "promise 4"),
        (with_messages_refused_by_the_first_node, 4, "a message is dropped"),
        (with_branches_that_overtake_each_other, 395, "a message is passed over"),
        (with_an_item_in_doubt_skipped, 145, "promise 6: it spins"),
        (with_a_stalled_undo_tried_again_at_once, 45, "promise 6: it spins"),
        (with_a_yes_checked_only_by_its_own_request, 305, "promise 5: no unused yes"),
        (with_queued_decisions_refused_in_silence, 50, "promise 5: the log lacks"),
    ],
)
async def test_the_checks_fail_when_a_guard_is_broken(monkeypatch, sabotage, known, complaint):
    """`known` is a seed that catches it. Seeds shift as the simulation grows, so others follow."""
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=f"^{complaint}"):
        for seed in range(known, known + 5000):
            await simulate(seed)
    if seed != known:
        warnings.warn(
            f"Seed {known} no longer catches this. Put {seed} in its place.", stacklevel=1
        )
