"""The checkpoint document: all that a fresh process on an empty server needs of a run."""

import base64
import hashlib
import json

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from perdure.client.reading import Look
from perdure_activities.parcels import unpack
from perdure_activities.store.keys import Keyring, require_keys
from perdure_activities.store.vault import Vault
from perdure_strategies.errors import InvalidValue
from perdure_strategies.ledger import LedgerEntry
from perdure_strategies.manifest import BLOCKS, END, parent
from perdure_strategies.position import Doubt, sites
from perdure_strategies.records import Json, Record
from perdure_strategies.state import explain
from perdure_strategies.values import Handle, Parcel, refs_in
from perdure_workflows import wire
from perdure_workflows.machine.run import Run
from perdure_workflows.rewind import without_decisions

SCHEMA_VERSION = 1

_CARRIED = {"uid", "origin", "manifest", "left", "pinned", "step", "usage", "budget", "held"}
_CARRIED |= {"format", "subject"}
_CARRIED |= {"ending", "epoch", "intents", "owed", "kept", "undos", "inbox", "segment_events"}


class Checkpoint(Record):
    schema_version: int
    format: int
    id: str
    strategy: str
    version: int
    step: int
    state: Json
    run: Run
    """The manifest, the position, and the input of each active step."""
    ledger: list[LedgerEntry]
    values: dict[str, Json]
    """The large values that `run` and `ledger` name, but for `state` itself."""

    def all_values(self) -> dict[str, Json]:
        ref = self.run.root.state.ref if self.run.root and self.run.root.state else None
        return self.values | ({ref: self.state} if ref else {})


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
    document: dict[str, Json] = from_json(to_json(checkpoint.to_json()))
    document["checksum"] = _checksum(document)
    if keys is None:
        return document
    sealed = base64.b64encode(keys.seal(to_json(document))).decode()
    return {"schema_version": SCHEMA_VERSION, "sealed": sealed}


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


def read(document: Json, keys: Keyring | None) -> Checkpoint:
    version = document.get("schema_version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InvalidValue(
            "That is not a checkpoint: it has no schema_version. Make one with `perdure export`."
        )
    if version > SCHEMA_VERSION:
        raise InvalidValue(
            f"The checkpoint has schema_version {version}, and this Perdure reads up to "
            f"{SCHEMA_VERSION}. Upgrade Perdure."
        )
    altered = InvalidValue(
        "The checkpoint does not match its checksum, so it was altered or damaged. Export it "
        "again. To change its state, import it as it is and use `perdure rollback --set`."
    )
    if "sealed" in document:
        try:
            sealed = base64.b64decode(document["sealed"], validate=True)
        except (ValueError, TypeError):
            raise altered from None
        return read(from_json(require_keys(keys).open(sealed)), keys)
    if document.get("checksum") != _checksum(document):
        raise altered
    wire.check_format(document.get("format"), "The checkpoint")
    try:
        checkpoint = Checkpoint.model_validate(from_json(to_json(document)))
    except ValidationError as error:
        raise InvalidValue(f"The checkpoint is malformed: {explain(error)}.") from None
    except ValueError as error:  # Nested too deep, or text that is not Unicode.
        raise InvalidValue(f"The checkpoint is malformed: {error}.") from None
    if checkpoint.run.format != checkpoint.format or checkpoint.format < 1:
        raise InvalidValue("The checkpoint is malformed: its run is of another format.")
    refs = set(refs_in([checkpoint.run, *checkpoint.ledger]))
    if not _holds_together(checkpoint.run) or not refs <= checkpoint.all_values().keys():
        raise InvalidValue("The checkpoint is malformed: it names a node or a value that it lacks.")
    return checkpoint


def _holds_together(run: Run) -> bool:
    """Whether the manifest has each node and graph that its nodes or the position name."""
    if not (run.manifest and run.root and run.root.state):
        return False
    nodes, graphs = run.graph.nodes, run.graph.graphs
    places = list(sites(run.root, held=True))
    blocks = {name for name, node in nodes.items() if node.kind in BLOCKS}
    named = {edge.to for node in nodes.values() for edge in node.edges}
    named |= {edge.to for graph in graphs.values() for edge in graph.entry}
    named |= {site.visit.node for site in places}
    named |= {first for site in places if site.visit.block for first in site.visit.block.firsts}
    inside = {*map(parent, nodes), *(site.frame.graph for site in places)}
    each_block_has_its_graph = graphs.keys() == {"", *blocks}
    return each_block_has_its_graph and inside <= graphs.keys() and named - {END} <= nodes.keys()


def _checksum(document: dict[str, Json]) -> str:
    """It catches accidents, not forgery. How the file is indented does not matter to it."""
    content = {key: value for key, value in document.items() if key != "checksum"}
    return "sha256:" + hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
