"""Defines `Program`, a compiled strategy: its manifest, and the code behind each name in it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic_core import to_json

from perdure_protocol import format1_manifests, limits, normal_form
from perdure_protocol.decisions import Terms, shown_values
from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import Manifest, On, parent
from perdure_protocol.normal_form import States
from perdure_protocol.records import Json
from perdure_strategies.graph import message_types, nodes
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.nodes import Function, Node
from perdure_strategies.state.model import StateModel


@dataclass(frozen=True)
class Route:
    to: str
    on: On | None = None
    when: Function | None = None


@dataclass(eq=False)
class Program:
    """A compiled strategy. Its dicts are keyed by the manifest's flat names."""

    graphs: dict[str, Graph[Any, Any]] = field(default_factory=dict)
    """A parallel block has no graph of its own, so its name maps to the enclosing graph."""
    models: dict[str, StateModel[Any]] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    routes: dict[str, list[Route]] = field(default_factory=dict)
    """By source. A graph's entry is under `join(graph, START)`."""
    guards: dict[str, list[str]] = field(default_factory=dict)
    manifest: Manifest = field(init=False)
    _outlines: dict[tuple[str, str], bool] = field(default_factory=dict)

    def manifest_in(self, format: int) -> Manifest:
        """The manifest that a run of that format is given."""
        return self._format1_manifest if format == 1 else self.manifest

    def is_named(self, fingerprint: str) -> bool:
        """Whether this release gives the graph that fingerprint, in any format."""
        return fingerprint in (self.manifest.fingerprint, self._format1_manifest.fingerprint)

    def matches(self, other: Manifest) -> bool:
        """Whether a manifest describes this graph, whichever release and pydantic wrote it."""
        return other.version == self.manifest.version and self.has_outline_of(other)

    def has_outline_of(self, other: Manifest) -> bool:
        """Whether `other` has the same nodes, edges and states, whatever its version number."""
        if other.fingerprint == self.manifest_in(other.format).fingerprint:
            return True
        if (key := (other.fingerprint, other.options)) not in self._outlines:
            theirs, mine = self.comparable_states(other)
            fingerprints = (normal_form.fingerprint(self.manifest, states) for states in mine)
            self._outlines[key] = normal_form.fingerprint(other, theirs) in fingerprints
        return self._outlines[key]

    def comparable_states(self, other: Manifest) -> tuple[States, list[States]]:
        """The state schemas of `other`, and this graph's in each form `other` might have used."""
        if other.format == 1:
            return normal_form.states_of(other, format1_manifests.read), self._format1_spellings
        return normal_form.states_of(other), [normal_form.states_of(self.manifest)]

    @cached_property
    def _format1_manifest(self) -> Manifest:
        return format1_manifests.written(self.manifest, self._classes)

    @cached_property
    def _format1_spellings(self) -> list[States]:
        return format1_manifests.spellings(self._classes)

    @property
    def _classes(self) -> format1_manifests.Classes:
        graphs = self.manifest.graphs.items()
        return {name: self.models[name].cls for name, spec in graphs if spec.state is not None}

    def model_at(self, node: str) -> StateModel[Any]:
        return self.models[parent(node)]

    def choose(self, source: str, state: Any, on: On | None = None) -> str | None:
        """Where the edges out of `source` lead. None if none takes that outcome."""
        routes = [route for route in self.routes[source] if route.on == on]
        for route in routes:
            if route.when is not None and route.when(state):
                return route.to
        return next((route.to for route in routes if route.when is None), None)

    def terms(self, approval: str, value: Json) -> Terms:
        """What that approval node asks about that state."""
        node = self.nodes[approval]
        assert isinstance(node, nodes.Approval)
        question = node.question
        if not isinstance(question, str):
            question = str(question(self.model_at(approval).load(value)))
        shown = shown_values(value, node.show, node.subject)
        if len(to_json([question, shown])) > limits.SHOWN_BYTES:
            raise InvalidValue(
                f"its question and shown values are over {limits.SHOWN_BYTES // limits.KB} KB. "
                "Show a summary or a link"
            )
        return Terms(
            question=question,
            shown=shown,
            editable=node.editable,
            answer_schema=self.manifest.nodes[approval].accepts,
            approvers=node.approvers,
            quorum=node.quorum,
            expires_seconds=node.expires,
            escalate_seconds=node.escalate_after,
            escalate_to=node.escalate_to,
            notify=node.notify is not None,
        )

    @cached_property
    def receivers(self) -> dict[str, Any]:
        """Each receive node's message type."""
        return {name: n.message for name, n in self.nodes.items() if isinstance(n, nodes.Receive)}

    def declares_message(self, name: str | None) -> bool:
        """Whether some receive node takes a class of that name."""
        classes = map(message_types.classes_of, self.receivers.values())
        return any(cls.__name__ == name for each in classes for cls in each)

    def provider(self, graph: str) -> Graph[Any, Any] | None:
        """The nearest graph, from this one outwards, that has a lifespan."""
        while self.graphs[graph]._lifespan is None and graph:
            graph = parent(graph)
        return self.graphs[graph] if self.graphs[graph]._lifespan else None
