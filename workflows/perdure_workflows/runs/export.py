"""Exports a run as a checkpoint file."""

from perdure_protocol.checkpoint_file import (
    SCHEMA_VERSION,
    Checkpoint,
    write,
)
from perdure_protocol.errors import InvalidValue
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.position import Doubt, sites
from perdure_protocol.records import Json
from perdure_protocol.run import Run
from perdure_protocol.values import Handle, Parcel, refs_in
from perdure_store.blob_store import Vault
from perdure_store.keys import Keyring
from perdure_store.stored_values import unpack
from perdure_workflows.history.rollback_plan import without_decisions
from perdure_workflows.runs.reading import Look

_CARRIED = {"uid", "origin", "manifest", "left", "pinned", "step", "usage", "budget", "held"}
_CARRIED |= {"format", "subject"}
_CARRIED |= {"ending", "epoch", "intents", "owed", "kept", "undos", "inbox", "segment_events"}


async def export(look: Look, vault: Vault | None, keys: Keyring | None) -> dict[str, Json]:
    journal, history = look.journal, look.journal.history
    # A step that has finished counts, though no worker has been told yet: it must not run again.
    fold = history.fold.then(history.waiting(look.at_ms, answers=True))
    source, chronicle = fold.run, journal.chronicle_of(fold)
    if source.root is None or source.root.state is None:
        raise InvalidValue(f"Run {journal.run_id} has no checkpoint: no worker has started it.")
    unknown = set()
    efforts = [(site.visit, site.visit.node) for site in sites(source.root, held=True)]
    for effort, node in [*efforts, *((undo, undo.effect.node) for undo in source.undos)]:
        if effort.doing in ("Perform", "Undo") and (effort.job or 0) <= history.fold.run.jobs:
            safe = source.graph.nodes[node].idempotent and (
                not effort.doubt or effort.doubt.idempotent
            )
            effort.doubt = Doubt(since_ms=look.at_ms, idempotent=safe)
            unknown.add(effort.key)
        effort.job = effort.doing = None
    run = Run(
        root=without_decisions(source.root, efforts=True),
        **{n: getattr(source, n) for n in _CARRIED},
    )
    for message in run.inbox:
        message.body = Parcel(value=await unpack(message.body, journal.run_id, vault))
    ledger = [
        _trimmed(effect.with_status("unknown") if effect.key in unknown else effect, run)
        for effect in await chronicle.ledger()
    ]
    refs = set(refs_in([run, *ledger])) - {source.root.state.ref}
    checkpoint = Checkpoint(
        schema_version=SCHEMA_VERSION,
        format=run.format,
        id=journal.run_id,
        strategy=run.graph.name,
        version=run.graph.version,
        step=run.step,
        state=await chronicle.value(source.root.state),
        run=run,
        ledger=ledger,
        values={ref: await chronicle.value(Handle(ref=ref)) for ref in sorted(refs)},
    )
    return write(checkpoint, keys.seal if keys else None)


def _trimmed(effect: LedgerEntry, run: Run) -> LedgerEntry:
    """Keeps only the states that an undo or a reuse may yet call for."""
    if effect.status == "kept":
        return effect
    owed = (
        effect.status == "done"
        and effect.node in run.graph.nodes
        and run.graph.nodes[effect.node].undo
    )
    return effect.model_copy(update={"before": None, "after": effect.after if owed else None})
