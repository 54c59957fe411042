"""Exports a run as a checkpoint file."""

from perdure_protocol import format1_rules
from perdure_protocol.checkpoint_file import SCHEMA_VERSION, Checkpoint, write
from perdure_protocol.errors import InvalidValue
from perdure_protocol.jobs import ACTING
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.outbox import CancelChild
from perdure_protocol.position import Doubt, all_visits
from perdure_protocol.records import Json
from perdure_protocol.run import Outbox, Run
from perdure_protocol.values import Handle, StoredValue, refs_in
from perdure_store.blob_store import BlobStore
from perdure_store.keys import Keyring
from perdure_store.stored_values import unpack
from perdure_workflows.history.rollback_plan import without_decisions
from perdure_workflows.runs.reading import RunView


async def export(view: RunView, blobs: BlobStore | None, keys: Keyring | None) -> dict[str, Json]:
    view.require_whole()
    journal, history = view.journal, view.journal.history
    # Include results that no workflow task has seen yet, so that a finished step is not rerun.
    fold = history.fold.then(history.waiting(view.at_ms, results=True))
    source, timeline = fold.run, journal.timeline_of(fold)
    if source.root is None or source.root.state is None:
        raise InvalidValue(f"Run {journal.run_id} has no checkpoint: no worker has started it.")
    unknown = set()
    all_progress = [(loc.visit, loc.visit.node) for loc in all_visits(source.root)]
    for progress, node in [*all_progress, *((undo, undo.effect.node) for undo in source.undos)]:
        if progress.doing in ACTING and (progress.job or 0) <= history.fold.run.jobs:
            safe = source.graph.nodes[node].idempotent and (
                not progress.doubt or progress.doubt.idempotent
            )
            progress.doubt = Doubt(since_ms=view.at_ms, idempotent=safe)
            unknown.add(progress.key)
        progress.job = progress.doing = None
    run = source.copy_for("export", root=without_decisions(source.root, keep_progress=True))
    hold_raised_undo(run, view.at_ms)
    run.rekey = run.exclusive is not None  # On another server, its key has another waitlist.
    errands = source.outbox.errands if source.outbox else []
    if cancels := [each for each in errands if isinstance(each, CancelChild) and each.child]:
        run.outbox = Outbox(errands=[*cancels])
    for message in run.inbox:
        message.body = StoredValue(value=await unpack(message.body, journal.run_id, blobs))
    ledger = [
        _trimmed(effect.with_status("unknown") if effect.key in unknown else effect, run)
        for effect in await timeline.ledger(planning=True)
    ]
    refs = set(refs_in([run, *ledger])) - {source.root.state.ref}
    checkpoint = Checkpoint(
        schema_version=SCHEMA_VERSION,
        format=run.format,
        id=journal.run_id,
        strategy=run.graph.name,
        version=run.graph.version,
        step=run.step,
        state=await timeline.value(source.root.state),
        run=run,
        ledger=ledger,
        values={ref: await timeline.value(Handle(ref=ref)) for ref in sorted(refs)},
    )
    return write(checkpoint, keys.encrypt if keys else None)


def hold_raised_undo(run: Run, now_ms: int) -> None:
    """Makes an undo that raised wait for `resolve`, since every import needs a `resume`."""
    for undo in run.undos[:1]:
        spec = run.graph.nodes.get(undo.effect.node)
        unsafe = run.format == 1 and not (spec and spec.idempotent)
        if (undo.doubt and undo.doubt.raised) or (
            unsafe and format1_rules.undo_raised(undo.last_error, idempotent=False)
        ):
            undo.doubt = Doubt(since_ms=now_ms)
            undo.start_afresh()  # The import blocks anew, with advice that names its own id.


def _trimmed(effect: LedgerEntry, run: Run) -> LedgerEntry:
    """Keeps only the states that an undo or a reuse may still need."""
    if effect.status == "kept":
        return effect
    owed = (
        effect.status == "done"
        and effect.node in run.graph.nodes
        and run.graph.nodes[effect.node].undo
    )
    unneeded = ["before"] if owed else ["before", "after", "base"]
    return effect.model_copy(update=dict.fromkeys(unneeded))
