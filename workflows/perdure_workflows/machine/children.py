"""Waits for a child run, and passes a cancel on to it.

A child says when it ends. One that was terminated cannot, so its parent also looks at it, ever
more seldom. A look holds nothing open, so the parent can migrate or continue as new meanwhile.
"""

from typing import Literal

from perdure_protocol import jobs, limits
from perdure_protocol.ledger import LedgerEntry, Undoing
from perdure_protocol.outbox import CancelChild, ChildEnds, WakeParent
from perdure_protocol.position import Child, Location, Visit, active_visits, all_visits
from perdure_protocol.results import NotYet
from perdure_protocol.run import Run
from perdure_protocol.usage import Usage
from perdure_protocol.values import Handle
from perdure_workflows.machine.turn import Turn

HELD = "Its parent has stopped it, and is yet to undo its effects."
_ID_DIGITS = 16
_CLOSING_LOOK_MS = 1_000


def named(strategy: str, key: str, kept: LedgerEntry | None) -> Child:
    """The id owes nothing to the parent's, so that an imported parent finds the same child."""
    if kept is not None and kept.child is not None:
        return Child(id=kept.child, inherited=kept.inherited, counted=kept.counted)
    return Child(id=f"{strategy}-{key[:_ID_DIGITS]}")


def look(turn: Turn, visit: Visit, child: Child) -> jobs.LookAtChild | None:
    run = turn.run
    if child.id in run.ending_children:
        run.ending_children.remove(child.id)
        visit.wake_ms = None
    if (visit.wake_ms or 0) > turn.now_ms:
        return None
    return jobs.LookAtChild(child=child.model_copy(), outcome=run.outcomes.get(child.id))


def still_open(turn: Turn, visit: Visit, child: Child, result: NotYet) -> None:
    if not (result.closing or child.id in turn.run.ending_children):
        turn.run.outcomes.pop(child.id, None)  # It has been reopened since.
    visit.attempts -= 1
    visit.wake_ms = _next_look_ms(turn, child, result)


def ended(turn: Turn, loc: Location, child: Child, before: Handle, *, failed: bool) -> None:
    """A child that failed may be mended, so a rollback that keeps it waits for it again."""
    turn.run.outcomes.pop(child.id, None)
    summary = f"its child has {'ended' if failed else 'completed'}"
    _account(turn, loc, child, summary, before=before, awaiting=failed)


def count(turn: Turn, loc: Location, child: Child, usage: Usage) -> None:
    """The ledger has the sum, so that no later wait for this child counts any of it again."""
    if usage != Usage():
        child.counted += usage
        turn.run.others_usage += usage
        _account(turn, loc, child, "counted its child's usage", before=loc.state, awaiting=True)


def _account(turn: Turn, loc: Location, child: Child, summary: str, **more: Handle | bool) -> None:
    known = {"step": turn.run.step, "after": loc.state, "inherited": child.inherited}
    turn.account(loc, "done", summary, **known, **more)


def hand_over(run: Run) -> None:
    """Ends each wait for a child at a rollback, whose plan says whether it is undone or kept."""
    for loc in all_visits(run.root):
        if loc.visit.awaited:
            loc.visit.child = None


def on_ending(turn: Turn, news: ChildEnds) -> None:
    """The note is kept outside the position, which a migration in flight is about to replace."""
    run, child = turn.run, news.child
    known = {each.child.id for each in run.all_progress() if each.child}
    run.ending_children = [e for e in dict.fromkeys([*run.ending_children, child]) if e in known]
    outcomes = (run.outcomes | {child: news.outcome}).items()
    run.outcomes = {id: outcome for id, outcome in outcomes if outcome and id in known}
    if run.outbox and run.outbox.put_off:
        run.outbox.not_before_ms = None
    for undo in run.undos[:1]:
        if undo.child and undo.child.id == child:
            undo.not_before_ms = None


def awaited(run: Run) -> dict[str, str]:
    """The children for which the run now waits, to end or to undo, by the paths of their nodes."""
    for undo in run.undos[:1]:
        waits = undo.child and undo.not_before_ms and not undo.delays
        return {undo.effect.path: undo.child.id} if undo.child and waits else {}
    visits = active_visits(run.root) if run.has_children and not run.ending else ()
    return {loc.path: loc.visit.awaited.id for loc in visits if loc.visit.awaited}


def look_now(run: Run) -> bool:
    """Returns whether the run waits for any child."""
    children = (loc.visit.awaited for loc in all_visits(run.root))
    run.ending_children = [child.id for child in children if child]
    return bool(run.ending_children)


def let_go(turn: Turn) -> None:
    """Any end cancels the children that the run waits for, and those whose start is in doubt.

    A cancel or an undo reaches the others too. None waits for the run's own effects or undos.
    """
    run, ending = turn.run, turn.run.ending
    if ending is None or run.rollback or not run.has_children:
        run.told_children = None
        return
    hold = bool(ending.undo or ending.held_until_ms or run.undos)
    for loc in () if hold else all_visits(run.root):
        turn.cancel_child(loc)
    if run.told_children == (word := _word(hold)):
        return
    run.told_children = word
    doubted = (loc.visit.child for loc in all_visits(run.root) if loc.visit.doubt)
    errands = [CancelChild(child=child.id, hold=hold) for child in doubted if child]
    if ending.status == "canceled" or ending.undo:
        errands.append(CancelChild(hold=hold))
    unsent = run.outbox.errands[run.outbox.sending :] if run.outbox else []
    for errand in errands:
        if errand not in unsent:
            turn.send(errand)


def _word(hold: bool) -> Literal["hold", "cancel"]:
    return "hold" if hold else "cancel"


def hold_for_undos(turn: Turn) -> None:
    """Undos go one at a time, and a child must not go on while it waits for its own."""
    for effect in (undo.effect for undo in turn.run.undos):
        if effect.child and not effect.inherited:
            turn.send(CancelChild(child=effect.child, hold=True))


def heeds(run: Run, word: str) -> bool:
    """Whether its parent's word changes this run. One that is rolled back has its old ending."""
    if run.ending is None or (run.rollback and not run.rollback.canceled):
        return True
    return word == "cancel" and run.ending.held_until_ms is not None


def is_held(turn: Turn) -> bool:
    """Whether the run is ending, and stays open for its parent to undo it."""
    ending = turn.run.ending
    if ending and ending.held_until_ms and ending.held_until_ms <= turn.now_ms:
        ending.held_until_ms = None
    return bool(ending and ending.held_until_ms)


def wake_parent(turn: Turn) -> None:
    if (parent := turn.run.parent) is not None and not turn.run.told_others:
        turn.send(WakeParent(parent=parent.id, with_outcome=parent.waits))
        turn.run.told_outcome = parent.waits


def retract_outcome(turn: Turn) -> None:
    """The run goes on after all, so what it told its parent no longer holds."""
    if turn.run.told_outcome and turn.run.parent is not None:
        turn.run.told_outcome = False
        turn.send(WakeParent(parent=turn.run.parent.id))


# Undoing


def to_undo(turn: Turn, undo: Undoing) -> Child | None:
    if undo.effect.child is None:
        return None
    undo.child = undo.child or Child(id=undo.effect.child, since_ms=turn.now_ms)
    turn.run.ending_children = [e for e in turn.run.ending_children if e != undo.child.id]
    return undo.child.model_copy()


def undo_goes_on(turn: Turn, undo: Undoing, result: NotYet) -> None:
    assert undo.child is not None
    undo.start_afresh()
    undo.doubt, undo.attempts = None, undo.attempts - 1
    undo.trouble = f"It waits for its child, run {undo.child.id}, to undo its effects."
    if undo.child.id not in turn.run.ending_children:
        undo.not_before_ms = _next_look_ms(turn, undo.child, result)


def partly_undone(turn: Turn, reason: str) -> None:
    """A run that ends says so and goes on. One that was rolled back would do the rest again."""
    run, undo = turn.run, turn.run.undos[0]
    undo.doubt = None
    if run.ending is None:
        mend = f"Take that back by hand, and run `perdure resolve {turn.id} --done`."
        turn.block(undo, "undo_failed", f"{turn.name(undo, None)} is not complete. {reason} {mend}")
        return
    effect = run.undos.pop(0).effect.with_status("left")
    turn.log("undo", "not wholly undone", path=effect.path, detail=reason, effect=effect)
    turn.add_to_reason(f"Not wholly undone: {effect.node}. {reason}")


def _next_look_ms(turn: Turn, child: Child, result: NotYet) -> int:
    if result.closing:
        return turn.now_ms + _CLOSING_LOOK_MS
    waited_ms = turn.now_ms - (child.since_ms or turn.now_ms)
    return turn.now_ms + min(max(waited_ms // 4, limits.SHORTEST_LOOK_MS), limits.LONGEST_LOOK_MS)
