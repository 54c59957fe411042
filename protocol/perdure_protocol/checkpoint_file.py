"""Reads and writes checkpoint files, which hold all that an empty server needs to resume a run."""

from collections.abc import Callable

from perdure_protocol import stored_names
from perdure_protocol.errors import InvalidValue
from perdure_protocol.file_envelope import Envelope
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import BLOCKS, END, parent
from perdure_protocol.position import all_visits
from perdure_protocol.records import Json, Record, digest
from perdure_protocol.run import Run
from perdure_protocol.values import refs_in

SCHEMA_VERSION = 1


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
    """The large values that `run` and `ledger` refer to, except `state` itself."""

    def all_values(self) -> dict[str, Json]:
        ref = self.run.root.state.ref if self.run.root and self.run.root.state else None
        return self.values | ({ref: self.state} if ref else {})


_FILE = Envelope(
    Checkpoint,
    SCHEMA_VERSION,
    made_by="perdure export",
    telltale="run",
    advice=" To change its state, import it as it is and use `perdure rollback --set`.",
)
write = _FILE.write


def read(document: Json, decrypt: Callable[[bytes], bytes]) -> Checkpoint:
    checkpoint = _FILE.read(document, decrypt)
    if checkpoint.run.format != checkpoint.format or checkpoint.format < 1:
        raise InvalidValue("The checkpoint is malformed: its run is of another format.")
    refs = set(refs_in([checkpoint.run, *checkpoint.ledger]))
    if not _holds_together(checkpoint.run) or not refs <= checkpoint.all_values().keys():
        raise InvalidValue("The checkpoint is malformed: it names a node or a value that it lacks.")
    return checkpoint


def claim_name(run: Run) -> str:
    """The id of the workflow that records which run imported this point of the source run."""
    return stored_names.IMPORT_CLAIM_PREFIX + digest(run.uid, run.epoch, run.step)


def _holds_together(run: Run) -> bool:
    """Whether every node and graph that an edge or the position names is in the manifest."""
    if not (run.manifest and run.root and run.root.state):
        return False
    nodes, graphs = run.graph.nodes, run.graph.graphs
    places = list(all_visits(run.root))
    blocks = {name for name, node in nodes.items() if node.kind in BLOCKS}
    named = {edge.to for node in nodes.values() for edge in node.edges}
    named |= {edge.to for graph in graphs.values() for edge in graph.entry}
    named |= {loc.visit.node for loc in places}
    named |= {first for loc in places if loc.visit.block for first in loc.visit.block.firsts}
    inside = {*map(parent, nodes), *(loc.frame.graph for loc in places)}
    each_block_has_its_graph = graphs.keys() == {"", *blocks}
    return each_block_has_its_graph and inside <= graphs.keys() and named - {END} <= nodes.keys()
