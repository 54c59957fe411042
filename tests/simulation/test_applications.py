"""The storms that draw events, turns and children, and the proof that their checks can fail."""

import logging
import re
import warnings

import pytest

from perdure.testing.waitlists import WaitlistWorkflow
from perdure_protocol.outbox import CancelChild
from perdure_protocol.position import Child
from perdure_protocol.records import digest
from perdure_workflows.machine import children, doubts, tickets, walk
from perdure_workflows.machine.turn import Turn
from perdure_workflows.runs import child_runs
from perdure_workflows.waitlists import rules
from tests.simulation.crowd import CROWD
from tests.simulation.schedule import APPLICATION, SCHEDULES_PER_SHAPE, Schedule
from tests.simulation.seeds import simulate


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, logger="perdure")


async def test_the_promises_hold_in_a_slice_of_applications():
    schedules = [await simulate(APPLICATION + seed) for seed in range(0, 80, 5)]
    assert sum(bool(each.events.taken) for each in schedules) >= 4, "too few take an event"
    assert sum(bool(each.children.born) for each in schedules) >= 4, "too few have a child"


async def test_the_promises_hold_in_a_slice_of_crowds():
    crowds = [await simulate(CROWD + seed) for seed in range(9, 15)]
    assert sum(each.turns.passed > 2 for each in crowds) >= 3, "too few pass a turn on"
    assert sum(each.children.undone > 0 for each in crowds) >= 1, "too few undo a child"


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 1_000, 250))
@pytest.mark.parametrize("kind", [APPLICATION, CROWD])
async def test_the_promises_hold_in_a_thousand_of_each(kind, first):
    for seed in range(kind + first, kind + first + 250):
        await simulate(seed)


@pytest.mark.parametrize("seed", [APPLICATION, CROWD])
async def test_a_seed_tells_the_same_story_each_time(seed):
    assert (await simulate(seed)).story == (await simulate(seed)).story


def test_a_schedule_in_format_1_draws_nothing_that_it_lacks():
    for seed in (*range(30), *range(APPLICATION, APPLICATION + 3 * SCHEDULES_PER_SHAPE)):
        schedule = Schedule(seed)
        assert schedule.server.writes > 1 or not schedule.shape.programs[1].manifest.routing


def with_a_taken_event_left_on_its_waitlist(monkeypatch):
    give_up = tickets.give_up
    monkeypatch.setattr(tickets, "give_up", lambda turn, ticket, took=None: give_up(turn, ticket))


def with_an_unread_event_given_up_as_taken(monkeypatch):
    give_up = tickets.give_up

    def careless(turn, ticket, took=None):
        give_up(turn, ticket, ticket.offered)

    monkeypatch.setattr(tickets, "give_up", careless)


def with_an_unwanted_event_kept_from_others(monkeypatch):
    enter = rules._enter

    def deaf(waitlist, signal, now_ms):
        if signal.passed is None:
            enter(waitlist, signal, now_ms)

    monkeypatch.setattr(rules, "_enter", deaf)


def with_a_turn_for_everyone(monkeypatch):
    monkeypatch.setattr(tickets, "has_turn", lambda run: True)


def with_the_last_served_first(monkeypatch):
    monkeypatch.setattr(rules, "next_in_line", lambda waitlist: [*waitlist.waiters.values()][-1])


def with_no_answer_for_a_terminated_holder(monkeypatch):
    def unwatched(self, *arguments):
        return (move for move in moves(self, *arguments) if getattr(move, "func", 0) != self._watch)

    moves = WaitlistWorkflow.moves
    monkeypatch.setattr(WaitlistWorkflow, "moves", unwatched)


def with_tickets_kept_at_the_close(monkeypatch):
    monkeypatch.setattr(tickets, "give_up_all", lambda turn: None)


def with_a_new_child_for_each_try(monkeypatch):
    schedule = walk.schedule

    def renamed(turn, visit, task, *more):
        if getattr(task, "doubt", None) and task.child:
            visit.child = Child(id=digest(task.child, visit.attempts))
            task.child = visit.child.id
        schedule(turn, visit, task, *more)

    monkeypatch.setattr(walk, "schedule", renamed)


def with_a_child_undone_on_paper(monkeypatch):
    async def undo(*_):
        return []

    monkeypatch.setattr(child_runs, "undo", undo)


def with_a_childs_unfinished_undo_forgotten(monkeypatch):
    monkeypatch.setattr(doubts, "_undo_unknown", lambda turn, undo: None)


def with_a_cancel_only_for_awaited_children(monkeypatch):
    send, to_all = Turn.send, (CancelChild(), CancelChild(hold=True))
    monkeypatch.setattr(Turn, "send", lambda turn, it: it in to_all or send(turn, it))


def with_a_childs_usage_counted_at_each_look(monkeypatch):
    monkeypatch.setattr(children, "count", lambda *_: None)


SABOTAGES = [
    (with_a_taken_event_left_on_its_waitlist, CROWD, "an event is taken twice"),
    (with_an_unread_event_given_up_as_taken, CROWD + 4, "an event is (gone|withheld)"),
    (with_an_unwanted_event_kept_from_others, CROWD + 1, "an event is withheld"),
    (with_a_turn_for_everyone, CROWD + 3, "two runs overlap"),
    (with_the_last_served_first, CROWD + 2, "a run goes out of turn"),
    (with_no_answer_for_a_terminated_holder, CROWD + 3, "a run waits for a turn that nobody has"),
    (with_tickets_kept_at_the_close, CROWD + 2, "left behind"),
    (with_a_new_child_for_each_try, APPLICATION + 12, "two children have the key"),
    (with_a_child_undone_on_paper, APPLICATION + 47, "the ledger says undone"),
    (with_a_childs_unfinished_undo_forgotten, CROWD + 113, "the ledger says done"),
    (with_a_cancel_only_for_awaited_children, CROWD + 16, "no cancel has reached"),
    (with_a_childs_usage_counted_at_each_look, APPLICATION + 10, "a parent counts"),
]


@pytest.mark.parametrize(("sabotage", "known", "complaint"), SABOTAGES)
async def test_the_checks_fail_when_a_guard_is_broken(monkeypatch, sabotage, known, complaint):
    """`known` is a seed that catches it. Seeds shift as the simulation grows, so others follow."""
    sabotage(monkeypatch)
    for seed in range(known, known + 1000):
        try:
            await simulate(seed)
        except AssertionError as error:
            if re.match(complaint, str(error)):  # Another check may come first.
                break
    else:
        pytest.fail(f"No schedule says: {complaint}")
    if seed != known:
        warnings.warn(
            f"Seed {known} no longer catches this. Put {seed} in its place.", stacklevel=1
        )
