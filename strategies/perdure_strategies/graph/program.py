"""Defines `Program`, a compiled strategy: its manifest, and the code behind each name in it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import BaseModel, RootModel

from perdure_protocol import format1_manifests, normal_form
from perdure_protocol.decisions import Terms, shown_values
from perdure_protocol.manifest import Manifest, On, parent
from perdure_protocol.normal_form import States
from perdure_protocol.records import Json
from perdure_protocol.state_schema import without_names
from perdure_strategies.graph import nodes
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.message_types import MessageType
from perdure_strategies.graph.nodes import Function, Node
from perdure_strategies.graph.questions import check_size
from perdure_strategies.graph.queues import Queue
from perdure_strategies.graph.supersteps import Supersteps
from perdure_strategies.state.model import StateModel


@dataclass(frozen=True)
class Route:
    to: str
    on: On | None = None
    when: Function | None = None
    handoff: bool = False
    join: tuple[str, ...] = ()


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

    def retypes(self, other: Manifest) -> bool:
        """Whether a value that a run on `other` holds could be read otherwise, though that is the
        same graph: a message, an answer, a tool's arguments, or an enum or union in a state.
        Or whether its next step could go to the wrong queue, or be taken out of turn."""
        rerouted = other.routing != self.manifest.routing
        return rerouted or other.inputs != self.manifest_in(other.format).inputs

    @property
    def queues(self) -> list[Queue]:
        given = (getattr(node, "queue", None) for node in self.nodes.values())
        return [Queue.of(queue) for queue in given if queue]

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

    @cached_property
    def supersteps(self) -> dict[str, Supersteps]:
        """Of each graph that runs in them."""
        found = ((name, graph._framework) for name, graph in self.graphs.items())
        return {name: Supersteps(self.manifest, name, each) for name, each in found if each}

    def model_at(self, node: str) -> StateModel[Any]:
        return self.models[parent(node)]

    def choose(self, source: str, state: Any, on: On | None = None) -> str | None:
        """Where the edges out of `source` lead. None if none takes that outcome."""
        if supersteps := self.supersteps.get(parent(source)):
            return None if on else supersteps.following(source, state)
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
        shown = node.shows(value) if node.shows else shown_values(value, node.show, node.subject)
        check_size(question, shown)
        return self.rule(approval).model_copy(update={"question": question, "shown": shown})

    def rule(self, approval: str) -> Terms:
        """That approval's terms, without what it asks and shows."""
        node = self.nodes[approval]
        assert isinstance(node, nodes.Approval)
        return Terms(
            question="",
            editable=node.editable,
            answer_schema=without_names(self.manifest.nodes[approval].accepts),
            approvers=node.approvers,
            quorum=node.quorum,
            expires_seconds=node.expires,
            escalate_seconds=node.escalate_after,
            escalate_to=node.escalate_to,
            notify=node.notify is not None,
        )

    @cached_property
    def answers(self) -> dict[str, StateModel[Any]]:
        """The answer of each approval that takes one, as a root model."""
        approvals = ((name, n) for name, n in self.nodes.items() if isinstance(n, nodes.Approval))
        return {name: StateModel(RootModel[n.answer]) for name, n in approvals if n.answer}  # type: ignore[name-defined]

    @cached_property
    def receivers(self) -> dict[str, MessageType]:
        found = ((name, n) for name, n in self.nodes.items() if isinstance(n, nodes.Receive))
        return {name: MessageType(node.message) for name, node in found}

    @property
    def keyed(self) -> list[str]:
        """The receive nodes that take published events."""
        return [name for name, spec in self.manifest.nodes.items() if spec.keyed]

    def take(self, receiver: str, message: Json, sent_as: str | None) -> BaseModel:
        """The message as that node gets it. A class that no node declares does not count."""
        known = {model.cls.__name__ for each in self.receivers.values() for model in each.models}
        return self.receivers[receiver].take(message, sent_as if sent_as in known else None)

    def provider(self, graph: str) -> Graph[Any, Any] | None:
        """The nearest graph, from this one outwards, that has a lifespan."""
        while self.graphs[graph]._lifespan is None and graph:
            graph = parent(graph)
        return self.graphs[graph] if self.graphs[graph]._lifespan else None
