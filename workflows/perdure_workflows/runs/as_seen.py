"""Binds a resume or a cancel to the run as its sender saw it."""

from perdure_protocol.records import View, digest
from perdure_protocol.run import Run, Verdict
from perdure_workflows.machine.turn import refused
from perdure_workflows.runs.descendants import effects_in
from perdure_workflows.runs.reading import RunView
from perdure_workflows.runs.unresolved import unresolved
from perdure_workflows.runs.views import StandingEffect

_EFFECTS_NAMED = 100


class CancelPreview(View):
    undoing: bool
    """The run is undoing effects, which a cancel with no undo would cut short."""
    effects: list[StandingEffect]
    """What stands in it and its descendants. Those in doubt come first, then those with no undo."""
    effects_left_out: int
    token: str
    """Binds a cancel to the doubts and the undoing. Ordinary steps do not change it."""
    undo_token: str
    """Binds a cancel with `undo` to every effect as well."""


async def cancel_preview(view: RunView) -> CancelPreview:
    run, effects = view.run, await effects_in(view.timeline)
    effects.sort(key=lambda effect: (effect.status != "unknown", effect.has_undo))
    doubts = [effect.key for effect in effects if effect.status == "unknown"]
    token = digest(doubts, _attempts(run), _is_undoing(run), run.epoch)[:12]
    return CancelPreview(
        undoing=_is_undoing(run),
        effects=effects[:_EFFECTS_NAMED],
        effects_left_out=max(0, len(effects) - _EFFECTS_NAMED),
        token=token,
        undo_token=digest(token, sorted(effect.key for effect in effects))[:12],
    )


async def against_cancel(view: RunView, preview: str | None, *, undo: bool) -> Verdict | None:
    if preview is None:
        return None
    now = await cancel_preview(view)
    if preview == (now.undo_token if undo else now.token):
        return None
    if undo:
        return _changed(view, "an effect, a doubt or an undo. If it keeps working, pause it first")
    return _changed(view, "a doubt or an undo")


def resume_token(view: RunView) -> str:
    """Covers all that a resume would lift or try again, but for a node that has plainly failed."""
    run, log = view.run, reversed(view.fold.log)
    pauses = (each.at_ms for each in log if (each.kind, each.summary) == ("command", "pause"))
    pause = next(pauses, 0) if run.paused else None
    return digest(_attempts(run), run.reroute_warning, pause, run.epoch)[:12]


def against_resume(view: RunView, seen: str | None) -> Verdict | None:
    if seen in (None, resume_token(view)):
        return None
    return _changed(view, "a doubt, a pause or a new route")


def _attempts(run: Run) -> list[str]:
    return [each.shown.attempt for each in unresolved(run)]


def _is_undoing(run: Run) -> bool:
    return not run.closed and bool(run.rollback or run.undos or (run.ending and run.ending.undo))


def _changed(view: RunView, what: str) -> Verdict:
    return refused(
        f"Run {view.journal.run_id} has changed since you looked, in {what}. Nothing was done."
    )
