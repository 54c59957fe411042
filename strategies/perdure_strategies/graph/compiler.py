"""Checks what the builder collected, and turns it into a program."""

from collections.abc import Sequence
from types import CodeType
from typing import Any, get_args

from pydantic import TypeAdapter

from perdure_protocol import limits, normal_form
from perdure_protocol.errors import DefinitionError, InvalidValue
from perdure_protocol.formats import FORMAT
from perdure_protocol.manifest import (
    END,
    START,
    ActivitySpec,
    EdgeSpec,
    GraphSpec,
    Manifest,
    NodeSpec,
    On,
    join,
    parent,
)
from perdure_protocol.records import Json, digest
from perdure_protocol.state_schema import NamingSchema
from perdure_strategies.graph import checks, nodes
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.nodes import Node, NodeRef
from perdure_strategies.graph.program import Program, Route
from perdure_strategies.graph.queues import Queue, queue_clashes
from perdure_strategies.state.checks import unfit_fields
from perdure_strategies.state.model import StateModel


def compile_strategy(strategy: Graph[Any, Any]) -> Program:
    """Compiles a strategy, or raises one DefinitionError that lists every problem."""
    compiler = _Compiler()
    compiler.add_graph(strategy, "", ())
    program, problems = compiler.program, compiler.problems
    if len(program.nodes) > limits.NODES:
        problems.append(f"it has {len(program.nodes)} nodes, and the limit is {limits.NODES}")
    for name, graph in program.graphs.items():
        if graph._deps is not None and program.provider(name) is None:
            problems.append(f"'{graph.name}' declares deps but has no @lifespan to make them")
        if not isinstance(program.nodes.get(name), nodes.Parallel):
            prefix = join(name, "")
            inside = {n.removeprefix(prefix) for n in program.nodes if n.startswith(prefix)}
            problems += checks.migration_problems(graph, inside)
    problems += checks.namesake_problems(program.graphs.values())
    problems += queue_clashes(program.queues)
    if problems:
        raise DefinitionError(strategy.name, list(dict.fromkeys(problems)))
    program.manifest = _manifest(program)
    return program


def programs_by_name(strategies: Sequence[Graph[Any, Any]]) -> dict[str, list[Program]]:
    """Each name's versions, oldest first."""
    programs: dict[str, list[Program]] = {}
    for strategy in dict.fromkeys(strategies):
        versions = programs.setdefault(strategy.name, [])
        if any(program.manifest.version == strategy.version for program in versions):
            raise InvalidValue(
                f"Two strategies are both version {strategy.version} of '{strategy.name}'. "
                "Give one another name or version."
            )
        versions.append(compile_strategy(strategy))
        versions.sort(key=lambda program: program.manifest.version)
    return programs


def newest_programs(strategies: Sequence[Graph[Any, Any]]) -> dict[str, Program]:
    return {name: versions[-1] for name, versions in programs_by_name(strategies).items()}


class _Compiler:
    def __init__(self) -> None:
        self.program = Program()
        self.problems: list[str] = []

    def add_graph(
        self, graph: Graph[Any, Any], block: str, around: tuple[Graph[Any, Any], ...]
    ) -> None:
        if graph in around or len(around) > limits.BLOCK_DEPTH:
            self.problems.append(
                f"block '{block}' contains itself, or nests deeper than {limits.BLOCK_DEPTH}"
            )
            return
        self.problems += checks.graph_problems(graph, nested=bool(block))
        if not checks.is_model(graph.state):
            self.problems.append(f"the state of '{graph.name}' must be a pydantic BaseModel class")
            return
        unfit = [] if graph._framework else unfit_fields(graph.state)
        self.problems += [f"in {graph.state.__name__}, {problem}" for problem in unfit]
        self.program.graphs[block] = graph
        self.program.models[block] = StateModel.of(graph.state)

        paths = self._place(graph, block)
        for node, path in paths.items():
            self.program.nodes[path] = node
            self.program.routes.setdefault(path, [])
            self.problems += checks.node_problems(node, path, graph)
            if isinstance(node, nodes.Subgraph | nodes.Map) and isinstance(node.body, Graph):
                self.add_graph(node.body, path, (*around, graph))
        self._connect(graph, block, paths)
        for node, path in paths.items():
            if isinstance(node, nodes.Approval) and node.guards is not None:
                self._guard(graph, block, paths, path, node.guards)

    def _place(self, graph: Graph[Any, Any], block: str) -> dict[Node, str]:
        """Gives each node its flat name. The branches of a parallel block move inside it."""
        named: dict[str, Node] = {}
        for node in graph._nodes:
            if named.setdefault(node.name, node) is not node:
                self.problems.append(
                    f"two nodes are named '{join(block, node.name)}'. Give one another name="
                )
        holders: dict[Node, Node] = {}
        branches: dict[Node, list[Node]] = {}
        for node in named.values():
            if isinstance(node, nodes.Parallel):
                found = (self._find(graph, reference) for reference in node.branches)
                branches[node] = [branch for branch in found if branch is not None]
                for branch in branches[node]:
                    if branch in holders or _holds(branch, node, holders):
                        self.problems.append(f"'{branch.name}' is a parallel branch twice over")
                    else:
                        holders[branch] = node

        def path(node: Node) -> str:
            return join(path(holders[node]) if node in holders else block, node.name)

        for node, members in branches.items():
            self.program.graphs[path(node)] = graph
            self.program.models[path(node)] = self.program.models[block]
            self.program.routes[join(path(node), START)] = [Route(path(n)) for n in members]
            self.program.routes |= {path(member): [Route(END)] for member in members}
        return {node: path(node) for node in named.values()}

    def _connect(self, graph: Graph[Any, Any], block: str, paths: dict[Node, str]) -> None:
        routes = self.program.routes
        routes[join(block, START)] = []

        def end(reference: NodeRef, terminal: str) -> str | None:
            if reference in (START, END):
                if reference != terminal:
                    self.problems.append("an edge leads into START or out of END")
                return join(block, terminal) if reference == terminal else None
            node = self._find(graph, reference)
            if node is not None and parent(paths[node]) != block:
                self.problems.append(f"'{paths[node]}' is a parallel branch, so it takes no edges")
                return None
            return paths[node] if node else None

        for edge in graph._edges:
            source, target = end(edge.source, START), end(edge.target, END)
            if source and target and edge.on in (None, *get_args(On)):
                sources = tuple(join(block, name) for name in edge.join)
                routes[source].append(Route(target, edge.on, edge.when, edge.handoff, sources))
        if graph._framework:  # It has checked its own edges, by rules of its own.
            return
        own = {path: node for node, path in paths.items() if parent(path) == block}
        edges = {name: _edges(routes[name]) for name in (join(block, START), *own)}
        self.problems += checks.edge_problems(join(block, START), own, edges)

    def _guard(
        self,
        graph: Graph[Any, Any],
        block: str,
        paths: dict[Node, str],
        approval: str,
        references: list[NodeRef],
    ) -> None:
        guarded = self.program.guards[approval] = []
        for reference in references:
            if isinstance(reference, str) and join(block, reference) in self.program.nodes:
                guarded.append(join(block, reference))
            elif node := self._find(graph, reference):
                guarded.append(paths[node])
        for name in guarded:
            inside = (n for p, n in self.program.nodes.items() if f"{p}/".startswith(f"{name}/"))
            if not any(isinstance(node, nodes.Effect) for node in inside):
                self.problems.append(f"'{approval}' guards '{name}', which is not an effect")

    def _find(self, graph: Graph[Any, Any], reference: NodeRef) -> Node | None:
        names = {
            node.name
            for node in graph._nodes
            if reference in (node, node.name, getattr(node, "function", node))
        }
        if len(names) == 1:
            return next(node for node in graph._nodes if node.name in names)
        name = getattr(reference, "name", None) or getattr(reference, "__name__", reference)
        if names:
            problem = f"is the function of several nodes of '{graph.name}'. Refer to one by name"
        else:
            mend = ". Decorate it with that strategy's .node" if callable(reference) else ""
            problem = f"is not a node of '{graph.name}'{mend}"
        self.problems.append(f"'{name}' {problem}")
        return None


def _holds(outer: Node, node: Node | None, holders: dict[Node, Node]) -> bool:
    while node is not None and node is not outer:
        node = holders.get(node)
    return node is outer


def _edges(routes: list[Route]) -> list[EdgeSpec]:
    return [
        EdgeSpec(
            to=r.to,
            on=r.on,
            conditional=r.when is not None,
            handoff=r.handoff,
            join=list(r.join) or None,
        )
        for r in routes
    ]


def _manifest(program: Program) -> Manifest:
    graphs = {}
    for name, graph in program.graphs.items():
        block = program.nodes.get(name)
        shared = isinstance(block, nodes.Subgraph) and block.input is None
        graphs[name] = GraphSpec(
            name=graph.name,
            version=graph.version,
            entry=_edges(program.routes[join(name, START)]),
            max_steps=graph._max_steps,
            state=None if shared else program.models[name].schema,
        )
    specs = {name: _spec(node, program.routes[name]) for name, node in program.nodes.items()}
    root = program.graphs[""]
    manifest = Manifest(
        graphs=graphs,
        nodes=specs,
        fingerprint="",
        options="",
        budget=root._budget,
        undo_on_failure=root._undo_on_failure,
        exclusive=root._exclusive is not None,
        key_code=_code_digest(root._exclusive),
        format=FORMAT,
    )
    return manifest.named(normal_form.fingerprint(manifest, normal_form.states_of(manifest)))


def _spec(node: Node, routes: list[Route]) -> NodeSpec:
    spec = NodeSpec(kind=node.kind, edges=_edges(routes), outer=node.outer, asks=node.asks)
    spec.subject = node.asks_about
    spec.deferred, spec.undeclared = node.deferred, node.undeclared
    spec.arguments = _schema(node.arguments.cls) if node.arguments else node.input_schema
    if queue := getattr(node, "queue", None):
        spec.queue = Queue.of(queue).name
    if isinstance(node, nodes.Activity):
        spec.activity = ActivitySpec(
            name=node.activity,
            task_queue=node.task_queue,
            timeout_seconds=node.timeout,
            heartbeat_seconds=node.heartbeat_timeout,
            encrypt=node.encrypt,
            undo=node.undo_activity if isinstance(node, nodes.EffectActivity) else None,
        )
    match node:
        case nodes.Child():
            spec.child, spec.idempotent, spec.undo = node.strategy_name, True, True
            spec.detached = not node.waits
        case nodes.Plain():
            spec.local, spec.metered = node.local, node.metered
        case nodes.Effect():
            spec.idempotent = node.idempotent
            spec.undo = node.undo is not None or bool(spec.activity and spec.activity.undo)
        case nodes.Approval():
            spec.show, spec.subject = node.show, node.subject
            spec.editable, spec.approvers, spec.quorum = node.editable, node.approvers, node.quorum
            spec.escalate_seconds, spec.escalate_to = node.escalate_after, node.escalate_to
            spec.accepts = None if node.answer is None else _schema(node.answer)
        case nodes.Receive():
            spec.wait_seconds, spec.accepts = node.wait, _schema(node.message)
            spec.keyed, spec.key_code = node.key is not None, _code_digest(node.key)
        case nodes.Map():
            spec.concurrency, spec.tolerant = node.concurrency, node.on_error != "block"
        case nodes.Parallel():
            spec.concurrency = len(node.branches)
        case nodes.FanOut():
            spec.concurrency = node.concurrency
    return spec


def _code_digest(function: nodes.Function | None) -> str | None:
    """Goes by the names and constants that it uses, which seldom differ between Pythons."""

    def parts(code: CodeType) -> list[Json]:
        inner = [parts(each) for each in code.co_consts if isinstance(each, CodeType)]
        constants = [each for each in code.co_consts if isinstance(each, str | int)]
        return [code.co_names, constants, inner]

    code = getattr(function, "__code__", None)
    return None if function is None else digest(code and parts(code))[:8]


def _schema(declared: Any) -> Json:
    return TypeAdapter(declared).json_schema(schema_generator=NamingSchema)
