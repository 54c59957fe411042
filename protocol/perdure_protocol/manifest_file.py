"""Reads and writes manifest files, so CI can check a deploy against the last with no server."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from pydantic import ValidationError

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.formats import FORMAT
from perdure_protocol.json_layout import layout_of, restored
from perdure_protocol.manifest import BLOCKS, END, START, Manifest, leaf, parent
from perdure_protocol.records import Json, Record, deeper_than, explain

KIND = "perdure.manifest"
MOST_BYTES = 16 * limits.MB


class _Document(Record):
    strategies: list[Manifest]


def write(manifests: Iterable[Manifest], format: int) -> dict[str, Json]:
    """A file's `schema_version` is the format of its manifests."""
    strategies = [m.to_json() for m in sorted(manifests, key=lambda m: (m.name, m.version))]
    layouts = {each["options"]: layout_of(each) for each in strategies}
    return {"kind": KIND, "schema_version": format, "strategies": strategies, "layouts": layouts}


def read(document: Json, name: str) -> list[Manifest]:
    mend = "Make one with `perdure manifest TARGET`."
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise InvalidValue(f"{name} is not a manifest. {mend}")
    version = document.get("schema_version")
    if type(version) is not int or version < 1:
        raise InvalidValue(f"{name} has no valid schema_version. {mend}")
    if version > FORMAT:
        raise InvalidValue(
            f"{name} has schema_version {version}, and this Perdure reads up to "
            f"{FORMAT}. Upgrade Perdure."
        )
    if deeper_than(document, limits.JSON_DEPTH):
        raise InvalidValue(f"{name} may be nested at most {limits.JSON_DEPTH} deep.")
    try:
        manifests = _Document.model_validate(document).strategies
    except ValidationError as error:
        raise InvalidValue(f"{name} is damaged: {explain(error)}. {mend}") from None
    if isinstance(layouts := document.get("layouts"), dict):
        manifests = [_as_written(each, layouts.get(each.options)) for each in manifests]
    for manifest in manifests:
        if fault := next(_faults(manifest), None):
            raise InvalidValue(f"{name} is damaged: {fault}. {mend}")
    return manifests


def _as_written(manifest: Manifest, layout: Json) -> Manifest:
    """Undoes what another JSON writer did, or an enum's 1.0 would seem to have been 1."""
    with suppress(ValueError):  # The layout does not fit.
        if isinstance(layout, str):
            exact = Manifest.model_validate(restored(manifest.to_json(), layout))
            if exact.named(exact.fingerprint).options == exact.options:
                return exact
    return manifest


def _faults(manifest: Manifest) -> Iterator[str]:
    """Yields defects that the compiler never produces, and that later code does not expect."""
    nodes, graphs = manifest.nodes, manifest.graphs
    if "" not in graphs or graphs[""].state is None:
        yield "a strategy has no outermost graph with a state"
    if len(nodes) > limits.NODES:
        yield f"a strategy has over {limits.NODES} nodes"
    if {name for name, spec in nodes.items() if spec.kind in BLOCKS} != graphs.keys() - {""}:
        yield "its blocks and its graphs do not match"
    for name, spec in nodes.items():
        misnamed = leaf(name) in ("", START, END) or name.startswith("/")
        if misnamed or parent(name) not in graphs or name.count("/") > limits.JSON_DEPTH:
            yield f"node '{name[:100]}' lies in no graph"
        if (spec.child and spec.kind != "effect") or (spec.keyed and spec.kind != "receive"):
            yield f"node '{name[:100]}' has an option of another kind of node"
        if spec.kind in ("map", "parallel") and graphs[name].state is None:
            yield f"block '{name[:100]}' has no state"
        if parent(name) and nodes[parent(name)].kind == "parallel":
            branches = [edge.to for edge in graphs[parent(name)].entry]
            if name not in branches or END in branches:
                yield f"'{name[:100]}' is no branch of its block"
    exits = [(parent(name), spec.edges) for name, spec in nodes.items()]
    for graph, edges in [*exits, *((name, spec.entry) for name, spec in graphs.items())]:
        if all(edge.on for edge in edges):
            yield "a node has no edge out of it"
        for edge in edges:
            if not {*(edge.join or ())} <= nodes.keys():
                yield "an edge waits for a node that is not there"
            if edge.to != END and (edge.to not in nodes or parent(edge.to) != graph):
                yield f"an edge leads to '{edge.to[:100]}', which is not a node of its graph"
