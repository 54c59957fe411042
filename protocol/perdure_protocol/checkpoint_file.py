"""Reads and writes checkpoint files, which hold all that an empty server needs to resume a run."""

import base64
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from perdure_protocol import formats, stored_names
from perdure_protocol.errors import InvalidValue
from perdure_protocol.json_layout import layout_of, restored
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import BLOCKS, END, parent
from perdure_protocol.position import all_visits
from perdure_protocol.records import Json, Record, digest, explain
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


def write(checkpoint: Checkpoint, encrypt: Callable[[bytes], bytes] | None) -> dict[str, Json]:
    document: dict[str, Json] = from_json(to_json(checkpoint.to_json()))
    if encrypt is None:  # No other writer can touch what is encrypted.
        document["layout"] = layout_of(document)
    document["checksum"] = _checksum(document)
    if encrypt is None:
        return document
    encrypted = base64.b64encode(encrypt(to_json(document))).decode()
    return {"schema_version": SCHEMA_VERSION, "sealed": encrypted}


def read(document: Json, decrypt: Callable[[bytes], bytes]) -> Checkpoint:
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
        "The checkpoint does not match its checksum, so it was altered or damaged. A JSON writer "
        "may have rounded a large integer. Export it again. To change its state, import it as it "
        "is and use `perdure rollback --set`."
    )
    if "sealed" in document:
        try:
            encrypted = base64.b64decode(document["sealed"], validate=True)
        except (ValueError, TypeError):
            raise altered from None
        return read(from_json(decrypt(encrypted)), decrypt)
    if (document := _as_written(document)) is None:
        raise altered
    formats.check_format(document.get("format"), "The checkpoint")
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


def claim_name(run: Run) -> str:
    """The id of the workflow that records which run imported this point of the source run."""
    return stored_names.IMPORT_CLAIM_PREFIX + digest(run.uid, run.epoch, run.step)


def _as_written(document: dict[str, Json]) -> dict[str, Json] | None:
    """Undoes what another JSON writer did to numbers and keys. None if anything else changed."""
    added = {key: document[key] for key in ("layout", "checksum") if key in document}
    content = {key: value for key, value in document.items() if key not in added}
    candidates = [document]
    with suppress(RecursionError, TypeError, ValueError):  # It is too deep, or not JSON.
        layout = added.get("layout")
        if isinstance(layout, str) and (exact := restored(content, layout)):
            candidates.insert(0, exact | added)
        return next((each for each in candidates if _checksum(each) == added.get("checksum")), None)
    return None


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


def _checksum(document: dict[str, Json]) -> str:
    """Detects accidental damage, not forgery. The file's indentation does not affect it."""
    content = {key: value for key, value in document.items() if key != "checksum"}
    return "sha256:" + hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
