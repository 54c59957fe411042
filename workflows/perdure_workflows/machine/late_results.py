"""Takes the result of an effect or an undo whose worker was alive after all.

If the run still stands at it, the result counts as it would have in time. If a person or a retry
got there first, the ledger is put right, and the status warns of any difference.
"""

from perdure_protocol import results
from perdure_protocol.events import JobEnded
from perdure_protocol.jobs import RunEffect, Undo
from perdure_protocol.ledger import LedgerEntry, LostAttempt
from perdure_protocol.position import Location, Outcome, Progress, Resolution, all_visits
from perdure_protocol.results import Fate, LateResult
from perdure_protocol.run import EntryKind, Run
from perdure_workflows.machine import doubts, losses, on_result
from perdure_workflows.machine.turn import Turn, refused

_STILL_RUNNING = "Its worker lost touch with Temporal, but is still at work on it."
_BELIEVED = {
    "done": ", but the run had been told that it did, and went on",
    "kept": ", but the run had been told that it did, and went on",
    "undone": ", but the run had been told that it did, and has undone it. Put that right",
}


def receive(turn: Turn, late: LateResult) -> None:
    run = turn.run
    if any(each.job == late.job and each.key == late.key for each in run.all_progress()):
        # Signals come first in a workflow task, so the timeout has yet to be handled.
        lost = late.running_ms is not None
        on_result.handle(turn, JobEnded(job=late.job, report=late.report, lost=lost))
    has_ended = any(each.job == late.job and each.running_ms is None for each in run.late)
    if (run.takeover or _attempt(run, late)) and not has_ended:
        run.late = [*(each for each in run.late if each.job != late.job), late]
    if run.late and not (run.takeover or run.upgrade_due):
        turn.abandon(run.run_task)  # It works on a copy of the run from before this result.
        run.segment.late = []


def settle(turn: Turn) -> None:
    """Takes each late result for whose key no job is in flight."""
    run = turn.run
    for late in [] if run.takeover else list(run.late):
        progress, loc = _standing_at(run, late.key)
        if progress and (progress.job is not None or _contradicts_a_person(progress, late)):
            continue
        run.late = [each for each in run.late if each is not late]
        if (lost := _attempt(run, late)) is None:
            continue
        if late.running_ms is not None:
            _wait(turn, progress, loc, late.running_ms)
            continue
        run.lost.remove(lost)
        run.told_children = None  # It may have started a child since that was told to cancel.
        fate = _fate(late, lost)
        turn.log("try", f"{_its(lost)}result came late: {_said(fate)}", path=lost.effect.path)
        _warn_of_a_possible_second(turn, progress, lost, late)
        if progress is None:
            run.usage += late.report.usage
            (_correct_undo if lost.undo else _correct_effect)(turn, lost, late, fate)
        else:
            _take(turn, progress, loc, lost, late, fate)
        losses.note_other(run, late.key, "done" if fate == "done" else None)


def _contradicts_a_person(progress: Progress, late: LateResult) -> bool:
    """Their word is then recorded first: they may have done by hand what the attempt did not."""
    word, told = progress.resolution, losses.fate_of(late.report.result)
    return bool(word and not word.late) and late.running_ms is None and told != "done"


def _attempt(run: Run, late: LateResult) -> LostAttempt | None:
    return next((each for each in run.lost if (each.job, each.key) == (late.job, late.key)), None)


def _standing_at(run: Run, key: str) -> tuple[Progress | None, Location | None]:
    if run.undos and run.undos[0].key == key:
        return run.undos[0], None
    closed = run.ending is not None and run.ending.logged
    loc = next((each for each in all_visits(run.root) if each.visit.key == key), None)
    return (loc.visit, loc) if loc and loc.visit.intended and not closed else (None, None)


def _fate(late: LateResult, lost: LostAttempt) -> Fate:
    """`not_done` only if no attempt under this key can have done it."""
    told = losses.fate_of(late.report.result)
    if told == "done":
        return told
    cleared = told == "not_done" or (late.report.untried and lost.first)
    return "not_done" if cleared and lost.others is None else "unknown"


def _warn_of_a_possible_second(
    turn: Turn, progress: Progress | None, lost: LostAttempt, late: LateResult
) -> None:
    """One of two attempts did it, or is to do it, and nobody saw how the other ended."""
    told, name = losses.fate_of(late.report.result), f"{_name(lost)} (key {lost.key})"
    retried = lost.others == "done" or (progress is not None and progress.doubt is None)
    if lost.idempotent:
        return
    if told == "done" and lost.others == "unknown":
        turn.warn(f"{name} happened, and so may another attempt at it have. Look it up.")
    elif told == "unknown" and retried:
        turn.warn(
            f"{name} was still at work when another attempt was allowed, and cannot tell how it "
            "ended. It may have happened as well. Look it up."
        )


def _its(lost: LostAttempt) -> str:
    return "its undo's " if lost.undo else "its "


def _said(fate: Fate) -> str:
    return {"done": "it happened", "not_done": "it did not happen"}.get(fate, "it cannot tell")


# The run still stands there


def _wait(turn: Turn, progress: Progress | None, loc: Location | None, running_ms: int) -> None:
    """Holds back both a retry and a person's word, for as long as the attempt is heard from."""
    if progress is not None and progress.resolution is None:
        if progress.lease_ms is None:
            turn.log("try", "its worker is alive, and still at work", loc)
        progress.blocked, progress.stalled, progress.trouble = False, False, _STILL_RUNNING
        progress.not_before_ms, progress.lease_ms = None, turn.now_ms + running_ms


def _take(
    turn: Turn,
    progress: Progress,
    loc: Location | None,
    lost: LostAttempt,
    late: LateResult,
    fate: Fate,
) -> None:
    run, result = turn.run, late.report.result
    if progress.lease_ms is not None:
        progress.trouble = progress.lease_ms = None
    if fate == "unknown" or (fate == "not_done" and progress.doubt is None):
        run.usage += late.report.usage
        if progress.doubt and lost.others is None and isinstance(result, results.Faulted):
            progress.doubt.cause = result.error
        return
    if (word := progress.resolution) and word.late:  # An earlier attempt's result came first.
        _twice(turn, lost, late)
        return
    if word and word.set:
        turn.settle(word.command, refused("The effect's own result came first."))
    progress.blocked = progress.stalled = False
    progress.resolution = progress.not_before_ms = None
    unmoved = loc is None or (lost.graph == run.graph.identity and loc.state == late.before)
    if unmoved and not late.report.untried:
        on_result.apply(turn, progress, loc, Undo.tag if lost.undo else RunEffect.tag, late.report)
        return
    run.usage += late.report.usage
    progress.start_afresh()
    if fate == "not_done":
        doubts.clear(turn, progress)
    else:
        progress.resolution = Resolution(command="", late=_outcome(lost, late))


def _outcome(lost: LostAttempt, late: LateResult) -> Outcome:
    after = getattr(late.report.result, "state", None) or late.before
    path, versions = lost.effect.path, lost.effect.versions
    return Outcome(
        path=path,
        before=late.before,
        after=after,
        base=late.base,
        step=lost.step,
        versions=versions,
    )


# Someone got there first


def _correct_effect(turn: Turn, lost: LostAttempt, late: LateResult, fate: Fate) -> None:
    run, effect, name = turn.run, lost.effect, f"{_name(lost)} (key {lost.key})"
    match fate, effect.status:
        case "done", _ if lost.others == "done" and not lost.idempotent:
            _twice(turn, lost, late)
        case "done", "undone":
            turn.warn(
                f"{name} was undone before its own result came. Check that the undo took hold."
            )
        case "done", "intended" | "unknown" | "not_done" | "left" if lost.others != "done":
            if effect.status != "left":
                outcome = _outcome(lost, late)
                states = {
                    "before": outcome.before,
                    "after": outcome.after,
                    "base": outcome.base,
                    "began_after": lost.step,
                    "awaiting": isinstance(late.report.result, results.Spawned),
                }
                _stands(turn, "effect", "done", effect.model_copy(update=states))
            turn.warn(f"{name} did happen. The run had gone on without it, and has not undone it.")
        case "not_done", was if was != "not_done":
            _record(turn, "effect", "not done", effect.with_status("not_done"))
            run.kept = [each for each in run.kept if each.key != effect.key]
            run.undos = [e for e in run.undos if e.effect.key != effect.key or e.attempts]
            turn.warn(f"{name} did not happen{_BELIEVED.get(was, '')}.")


def _correct_undo(turn: Turn, lost: LostAttempt, late: LateResult, fate: Fate) -> None:
    effect, name = lost.effect, f"{_name(lost)} (key {lost.key})"
    match fate, effect.status:
        case "done", _ if lost.others == "done":
            _twice(turn, lost, late)
        case "done", was if was != "undone":
            _record(turn, "undo", "undone", effect.with_status("undone"))
            turn.run.kept = [each for each in turn.run.kept if each.key != effect.key]
            turn.warn(f"{name} did happen, after the run had given it up.")
        case "not_done", "undone":
            _record(turn, "undo", "not undone", effect.with_status("left"))
            turn.warn(
                f"{name} did not happen, but the run had been told that it did. Undo it by hand."
            )
        case "not_done", "unknown":
            _stands(turn, "undo", "not undone", effect)
            turn.warn(f"{name} did not happen, so the effect (key {effect.key}) still stands.")


def _stands(turn: Turn, kind: EntryKind, summary: str, effect: LedgerEntry) -> None:
    """Records an effect as done, for a later rollback to undo."""
    run, spec = turn.run, turn.run.graph.nodes.get(effect.node)
    _record(turn, kind, summary, effect.with_status("done"))
    run.intents += 1
    if spec and spec.undo and effect.node not in run.owed:
        run.owed.append(effect.node)


def _twice(turn: Turn, lost: LostAttempt, late: LateResult) -> None:
    """An idempotent call counts once however often it is made."""
    if lost.idempotent or losses.fate_of(late.report.result) != "done":
        return
    if not lost.undo:
        again = {"key": f"{lost.key}-{lost.job}", "status": "done", "repeat": True}
        _record(turn, "effect", "done a second time", lost.effect.model_copy(update=again))
    turn.warn(
        f"{_name(lost)} happened twice (key {lost.key}): it was tried again while its first worker "
        "was out of touch. Take one of the two back by hand."
    )


def _record(turn: Turn, kind: EntryKind, summary: str, effect: LedgerEntry) -> None:
    turn.log(kind, f"{summary}, as its late result says", path=effect.path, effect=effect)


def _name(lost: LostAttempt) -> str:
    return f"{'The undo of' if lost.undo else 'Effect'} '{lost.effect.path}'"
