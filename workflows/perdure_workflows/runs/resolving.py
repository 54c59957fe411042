"""Sends `resolve` for one attempt, and `resume`, which may have to resolve an undo."""

import re

from perdure_protocol.errors import InvalidValue
from perdure_protocol.position import Progress
from perdure_protocol.records import Json, digest
from perdure_protocol.run import Verdict
from perdure_workflows.machine.turn import refused
from perdure_workflows.runs import sending
from perdure_workflows.runs.as_seen import against_resume
from perdure_workflows.runs.commanding import check_changes_at, first_verdict
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.inputs import Changes
from perdure_workflows.runs.outgoing import classes_in, outgoing
from perdure_workflows.runs.reading import RunView
from perdure_workflows.runs.unresolved import KEY_CHARS, unresolved

_ATTEMPT = re.compile(rf"(\w{{{KEY_CHARS}}})-\d+-\d+")
_FATES = {
    "done": "is recorded as done",
    "not_done": "is recorded as not done",
    "undone": "has been undone",
    "kept": "was kept by a rollback",
    "left": "was left as it is",
}


async def resolve(
    connection: Connection,
    run_id: str,
    *,
    done: bool,
    set: Changes | None,
    effect: str | None,
    attempt: str | None,
    by: str | None,
    id: str | None,
) -> Verdict:
    view = await (reader := connection.reader(run_id)).view()
    if verdict := await first_verdict(connection, reader, view, id):
        return verdict
    waiting = unresolved(view.run)
    if attempt is not None and all(each.shown.attempt != attempt for each in waiting):
        return refused(f"{await _what_changed(view, attempt)} See `perdure status {run_id}`.")
    found = [each for each in waiting if each.shown._is(effect, attempt)]
    if not found:
        return refused(f"Run {run_id} has no such effect to resolve.")
    if len(found) > 1:
        paths = ", ".join(each.shown.node for each in found[:10])
        return refused(f"Several effects are in doubt. Name one with --effect: {paths}.")
    [(_, progress, loc)] = found
    changes = outgoing(set) or {}
    try:
        if loc is not None:
            await check_changes_at(view, loc, changes, "--set")
    except InvalidValue as error:
        return refused(str(error))
    body = _ruling(id, by, progress, done=done) | {"set": changes, "built": classes_in(set)}
    return await sending.deliver(connection.temporal, reader, view, "resolve", body)


def _ruling(id: str | None, by: str | None, progress: Progress, *, done: bool) -> dict[str, Json]:
    outcome = "done" if done else "retry"
    return sending.body_of(id, by=by, outcome=outcome, key=progress.key, attempt=progress.attempts)


async def _what_changed(view: RunView, attempt: str) -> str:
    """Says what became of an attempt that does not wait to be resolved."""
    run, run_id = view.run, view.journal.run_id
    unknown = f"Run {run_id} has no such attempt to resolve."
    if not (parsed := _ATTEMPT.fullmatch(attempt)):
        return unknown
    prefix = parsed[1]
    for shown, _, _ in unresolved(run):
        if shown.key.startswith(prefix):
            what = "The undo of" if shown.kind == "undo" else "Effect"
            return (
                f"{what} '{shown.node}' has had another attempt since, which may have gone "
                f"through. Look up key {shown.key} again, and resolve that attempt."
            )
    for effect in await view.timeline.ledger():
        key = next((k for k in (effect.key, effect.undo_key) if k.startswith(prefix)), None)
        if key is None:
            continue
        if not run.closed and any(progress.key == key for progress in run.all_progress()):
            what = "effect" if key == effect.key else "the undo of"
            return f"Someone has resolved or resumed {what} '{effect.path}' since."
        if key != effect.key and effect.status == "done":
            return f"The undo of '{effect.path}' was given up by a cancel since."
        fate = _FATES.get(effect.status, "was left in doubt by a cancel or a change of route")
        return f"That attempt is over: effect '{effect.path}' {fate}."
    return unknown


def retry_ids(resume: str) -> tuple[str, str]:
    """The id of the `resolve` that a resume sends for an undo: alone, and if a `resume` follows.

    So a caller who repeats the command finishes what was cut short, and never lifts a later pause.
    """
    return digest(resume, "resolve", False), digest(resume, "resolve", True)


async def resume(
    connection: Connection, run_id: str, *, by: str | None, id: str | None, seen: str | None = None
) -> Verdict:
    """Resumes a run. An undo that raised is in doubt, so trying it again takes a `resolve`."""
    temporal, view = connection.temporal, await (reader := connection.reader(run_id)).view()
    run, body = view.run, sending.body_of(id, by=by)
    alone, followed = retry_ids(body["id"])
    retry = next((each for each in (alone, followed) if each in run.verdicts), None)
    undo = run.undos[0] if run.undos else None
    if retry is not None:
        verdict = await sending.verdict_of(temporal, reader, view, retry)
    elif id not in run.verdicts and (changed := against_resume(view, seen)):
        return changed
    elif undo and undo.blocked and undo.doubt and undo.doubt.raised and id not in run.verdicts:
        retry = followed if run.paused or run.stall else alone
        ruling = _ruling(retry, by, undo, done=False)
        verdict = await sending.deliver(temporal, reader, view, "resolve", ruling)
    else:
        first = await first_verdict(connection, reader, view, id)
        return first or await sending.deliver(temporal, reader, view, "resume", body)
    if verdict.outcome == "refused":
        return verdict
    if retry == followed:
        await sending.deliver(temporal, reader, await reader.view(), "resume", body)
    return verdict.model_copy(update={"reason": "The undo that failed is tried again."})
