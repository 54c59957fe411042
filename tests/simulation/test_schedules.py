import logging

import pytest

from perdure.testing.worker import LocalAttempt
from perdure_protocol.jobs import Migrate
from perdure_protocol.records import digest
from perdure_protocol.results import BEGAN, Report
from perdure_workflows.machine import dispatch, walk
from tests.simulation.schedule import simulate


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, logger="perdure")


async def test_the_promises_hold_in_a_slice_of_schedules():
    schedules = [await simulate(seed) for seed in range(100)]
    rescued = sum(each.judge.rows.rescues > 0 for each in schedules)
    assert rescued >= 10, "too few lose a worker after a checkpoint among local nodes"
    assert sum(each.judge.upgraded for each in schedules) >= 10, "too few are upgraded midway"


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

    def rekeyed(turn, progress, task, place=None):
        if place is not None and place.attempt > 1 and getattr(task, "doubt", None):
            place.key = digest(place.key, place.attempt)
        schedule(turn, progress, task, place)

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


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (without_the_fence, "promise 4"),
        (without_the_mark, "promise 4"),
        (with_a_new_key_for_each_try, "promise 4"),
        (without_the_barrier, "promise [36]"),
        (without_the_fence_at_a_checkpoint, "stale job"),
        (with_checkpoints_that_hold_nothing, "promise 1: .* saved local nodes"),
        (with_checkpoints_that_forget_the_state, "promises 1 and 3"),
    ],
)
async def test_the_checks_fail_when_a_guard_is_broken(monkeypatch, sabotage, complaint):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=f"^{complaint}"):
        for seed in range(1000):
            await simulate(seed)
