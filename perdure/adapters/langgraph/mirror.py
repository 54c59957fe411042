"""Builds a Perdure graph with the nodes and edges of a LangGraph graph."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from langchain_core.runnables.config import merge_configs
from langgraph import graph as langgraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import RetryPolicy

from perdure.adapters.langgraph import reading_code
from perdure.adapters.langgraph.node_functions import NodeFunctions
from perdure.adapters.langgraph.one_node import IDLE, Compiled
from perdure.adapters.langgraph.runner import DRAINS, Runner, Setting, node_name
from perdure.adapters.langgraph.state import GraphState, state_class
from perdure.adapters.langgraph.tool_nodes import ToolCalls
from perdure.adapters.langgraph.watcher import INTERRUPTS_ITS_EFFECT
from perdure.adapters.options import OF_A_NODE, EffectOptions
from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import END, FAN_OUT, START, join, leaf
from perdure_protocol.records import Json
from perdure_protocol.supersteps import APPROVAL, Writes
from perdure_strategies.graph import nodes
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.checks import accepts
from perdure_strategies.graph.nodes import Edge, Migration, Node
from perdure_strategies.strategy import Strategy

_START = node_name(langgraph.START)
_OF_THE_WHOLE = ("error_handler_node", "cache_policy", "timeout")


class GraphStrategy(Strategy[GraphState, Any]):
    """A strategy whose nodes and edges are those of a LangGraph graph."""

    _sealed = False

    def inside(self, subgraph: str) -> "GraphStrategy":
        """The part that a subgraph runs, for a migration that converts that subgraph's state."""
        name, _, rest = subgraph.partition("/")
        bodies = {n.name: n.body for n in self._nodes if isinstance(n, nodes.Subgraph)}
        if not isinstance(body := bodies.get(node_name(name)), GraphStrategy):
            raise InvalidValue(
                f"'{name}' is no subgraph. There are: {', '.join(bodies) or 'none'}."
            )
        return body.inside(rest) if rest else body

    def migration(self, *, nodes: Mapping[str, Any] | None = None, **options: Any) -> Migration:
        """As for any strategy. A node may also be mapped to LangGraph's own `END`."""
        mapped = {old: END if to == langgraph.END else to for old, to in (nodes or {}).items()}
        return super().migration(nodes=mapped, **options)

    def _add(self, kind: type[Node], **options: Any) -> Node:
        if self._sealed:
            self._problems.append(
                f"'{options['name']}' cannot be added to an adapted graph. Add it to the LangGraph "
                "graph, or run this strategy as a subgraph of another"
            )
        return super()._add(kind, **options)


class Mirror:
    def __init__(
        self,
        name: str,
        graph: Compiled,
        setting: Setting,
        options: dict[str, Any],
        path: str = "",
    ) -> None:
        self.runner, self._declared, self._path = Runner(graph, setting), setting.declared, path
        self._graph, self._builder, self._setting = graph, graph.builder, setting
        self._specs = {
            n: spec for n, spec in graph.builder.nodes.items() if not spec.is_error_handler
        }
        state, options["max_steps"] = state_class(self.runner.fields), setting.max_steps
        self.strategy = GraphStrategy(name, state, **options)
        self.strategy._framework = self.runner
        self.strategy._called = f'{name}.inside("{path}")' if path else name
        self.names: set[str] = set()
        """What `effects=` and `read_only=` may name, in this graph and those inside it."""
        self.leads_outward = False
        self._gated: set[str] = set()
        self._width = min(
            setting.config.get("max_concurrency") or limits.CONCURRENCY, limits.CONCURRENCY
        )

        setting.declared.problems += [self._about(problem) for problem in self._problems()]
        if len(path.split("/")) <= limits.BLOCK_DEPTH:
            added = {node: self._add_node(node) for node in self._specs}
            self._add_edges(added)
        self.strategy._sealed = True

    def _about(self, problem: str) -> str:
        return f"in '{self._path}', {problem}" if self._path else problem

    def _problems(self) -> Iterator[str]:
        graph, names = self._graph, dict[str, str]()
        yield from self.runner.fields.problems()
        if graph.interrupt_after_nodes:
            yield "interrupt_after is not supported. Use interrupt_before on the next node"
        if graph.step_timeout:
            yield "step_timeout is not supported. Give each node a timeout"
        if self._path and graph.checkpointer is True:
            yield (
                "checkpointer=True keeps a subgraph's state from one visit to the next, which is "
                "not supported. Keep that in the state around it"
            )
        for name in (langgraph.START, IDLE, *self._specs):
            if (other := names.setdefault(node_name(name), name)) != name:
                yield f"'{name}' and '{other}' would both be named '{node_name(name)}'. Rename one"

    # Nodes

    def _add_node(self, name: str) -> Node:
        spec, own, strategy = self._specs[name], node_name(name), self.strategy
        functions, known_as = NodeFunctions(self.runner, name), {join(self._path, own), name}
        self.names |= known_as
        listed = sorted(known_as & self._declared.effects.keys(), key=len)
        effect = self._declared.effects[listed[-1]] if listed else None
        trusted = not known_as.isdisjoint(self._declared.read_only)
        words = reading_code.words_in(spec.runnable)
        chooses = bool({"goto", "Send"} & words) and "PARENT" not in words
        self.leads_outward |= "PARENT" in words
        if {"control", "request_drain"} <= words:
            self._declared.problems.append(self._about(f"'{name}' {DRAINS}"))
        if type(spec.runnable) is ToolNode:
            node = self._add_tools(name, spec.runnable, effect, trusted=trusted)
        elif effect is None and self._is_mirrored(spec):
            inner = self._add_subgraph(name, functions)
            node, chooses = strategy._nodes[-1], inner.leads_outward
        else:
            node = self._add_function(name, functions, effect, trusted=trusted)
            chooses = bool({"goto", "Send"} & words)
        routers = self._builder.branches.get(name, {}).values()
        node.undeclared = (chooses and not spec.ends) or any(r.ends is None for r in routers)
        node.deferred, node.input_schema = spec.defer, self._input_schema(spec.input_schema)
        if chooses or spec.ends:
            self.runner.needs_goto.add(own)
        before = self._graph.interrupt_before_nodes
        if (wanted := (effect or {}).get("approval")) or before == "*" or name in before:
            self._add_approval(node, functions, wanted, effect or {})
        return node

    def _is_mirrored(self, spec: Any) -> bool:
        """LangGraph can only time, cache or handle the errors of a subgraph that it runs whole."""
        if not isinstance(spec.runnable, CompiledStateGraph):
            return False
        has_options = any(getattr(spec, option) is not None for option in _OF_THE_WHOLE)
        return not has_options or self._has_effects(spec.runnable)

    def _has_effects(self, graph: Compiled) -> bool:
        listed = {*map(leaf, self._declared.effects)}
        return any(
            not listed.isdisjoint((name, node_name(name)))
            or isinstance(spec.runnable, ToolNode)
            or (isinstance(spec.runnable, CompiledStateGraph) and self._has_effects(spec.runnable))
            for name, spec in graph.builder.nodes.items()
        )

    def _add_function(
        self, name: str, functions: NodeFunctions, effect: EffectOptions | None, *, trusted: bool
    ) -> Node:
        spec, body = self._specs[name], functions.body(effect, trusted=trusted)
        problems = self._declared.problems
        if any(
            getattr(each, "checkpointer", None) is True
            for each in self._graph.nodes[name].subgraphs
        ):
            problems.append(
                self._about(
                    f"'{name}' calls a graph with checkpointer=True, which is not supported"
                )
            )
        options: dict[str, Any] = {"name": node_name(name)}
        if spec.timeout is not None:  # LangGraph enforces it.
            options["timeout"] = max(nodes.DEFAULT_TIMEOUT, 10 * (spec.timeout.run_timeout or 0))
        if effect is None:
            options |= {"retries": 0} if spec.retry_policy else {}  # LangGraph does those.
            self.strategy.node(**options)(body)
        else:
            problems += (self._about(f"effect '{name}' {e}") for e in self._unsafe(spec, effect))
            options |= _retries_of(spec.retry_policy)
            options |= {key: value for key, value in effect.items() if key in OF_A_NODE}
            for hook in ("undo", "reconcile"):
                if (given := effect.get(hook)) is not None:
                    options[hook] = getattr(functions, hook)(given)
            self.strategy.effect(**options)(body)
        self.strategy._nodes[-1].asks = True
        return self.strategy._nodes[-1]

    def _unsafe(self, spec: Any, effect: EffectOptions) -> Iterator[str]:
        if reading_code.calls_interrupt(spec.runnable) and not effect.get("asks_first"):
            yield INTERRUPTS_ITS_EFFECT
        if spec.cache_policy is not None:
            yield "has a cache_policy, so it would be recorded as done without running. Remove that"
        if "editable" in effect:
            yield "cannot take editable, which is for a tool. Ask with interrupt()"
        if "expires" in effect and not effect.get("approval"):
            yield "has expires, which needs an approval"
        for hook in (hook for hook in ("undo", "reconcile") if hook in effect):
            if not any(accepts(effect.get(hook), count) for count in (1, 2)):  # type: ignore[arg-type]
                yield f"needs its {hook} to take (state) or (state, ctx)"

    def _add_tools(
        self, name: str, tools: ToolNode, effect: EffectOptions | None, *, trusted: bool
    ) -> Node:
        self.names |= tools.tools_by_name.keys()
        if effect or trusted:
            self._declared.problems.append(
                self._about(
                    f"'{name}' is a ToolNode, each of whose tools is an effect by itself. Name "
                    f"those instead: {', '.join(tools.tools_by_name)}"
                )
            )
        calls = ToolCalls(self.runner, name, tools, self._declared)
        return self.strategy.map(
            node_name(name),
            calls.graph(),
            over=calls.over,
            into=calls.into,
            concurrency=self._width,
        )

    def _add_subgraph(self, name: str, functions: NodeFunctions) -> "Mirror":
        spec, setting, strategy = self._specs[name], self._setting, self.strategy
        graph = spec.runnable
        assert isinstance(graph, CompiledStateGraph)
        for option in _OF_THE_WHOLE:
            if getattr(spec, option) is not None:
                self._declared.problems.append(
                    self._about(
                        f"subgraph '{name}' has a {option.removesuffix('_node')}, and effects or "
                        "tools inside. Give that to its nodes"
                    )
                )
        inside = replace(
            setting,
            config=merge_configs(graph.config, setting.config),
            store=setting.store or graph.store,
            is_nested=True,
        )
        path, options = join(self._path, node_name(name)), {"version": strategy.version}
        inner = Mirror(strategy.name, graph, inside, options, path)
        self.names |= inner.names
        strategy.subgraph(
            node_name(name),
            inner.strategy,
            input=functions.entering(inner.strategy.state.__perdure_model__),
            output=functions.leaving(inner.runner),
        )
        return inner

    def _add_approval(
        self, node: Node, functions: NodeFunctions, wanted: object, effect: EffectOptions
    ) -> None:
        approval = self.strategy.approval(
            node.name + APPROVAL,
            question=wanted if isinstance(wanted, str) else "May the run go on?",
            guards=[node.name] if _acts(node) else [],
            expires=effect.get("expires"),
        )
        assert isinstance(approval, nodes.Approval)
        approval.shows = functions.shown
        self.strategy.edge(approval.name, node.name)
        self._gated.add(node.name)

    def _input_schema(self, declared: Any) -> Json:
        """By which `check` judges what a task of the node was sent."""
        if declared is self._builder.state_schema:
            return None
        return self.runner.fields.schema_of(declared)

    # Edges

    def _add_edges(self, added: dict[str, Node]) -> None:
        builder, strategy = self._builder, self.strategy
        routers = builder.branches.get(langgraph.START, {})
        firsts = (to for source, to in builder.edges if source == langgraph.START and to in added)
        if routers or any(added[name].deferred for name in firsts):  # That takes a plan.
            strategy.node(name=_START)(_start)
            added[langgraph.START] = strategy._nodes[-1]
            added[langgraph.START].undeclared = any(r.ends is None for r in routers.values())
            strategy.edge(START, _START)
        else:
            strategy._edges += [replace(e, source=START) for e in self._edges(langgraph.START)]
        for name in added:
            strategy._edges += self._edges(name)
        strategy._add(nodes.FanOut, name=FAN_OUT, concurrency=self._width)
        strategy.edge(FAN_OUT, END)

        # Something leads to a node that no edge does, and the code may not show what.
        targets = {edge.target for edge in strategy._edges}
        if not any(node.undeclared for node in added.values()) and any(
            node.name not in targets for node in strategy._nodes if node.name != FAN_OUT
        ):
            for name in (name for name, spec in self._specs.items() if not spec.ends):
                added[name].undeclared = True
                self.runner.needs_goto.add(added[name].name)

    def _edges(self, name: str) -> list[Edge]:
        builder, source = self._builder, node_name(name)
        plain = [Edge(source, self._way_into(to)) for at, to in sorted(builder.edges) if at == name]
        for sources, to in sorted(builder.waiting_edges):
            if name in sources and to != langgraph.END:
                joined = tuple(sorted({*map(node_name, sources)}))
                plain.append(Edge(source, self._way_into(to), join=joined))
        chosen = {
            to for r in builder.branches.get(name, {}).values() for to in (r.ends or {}).values()
        }
        if (spec := self._specs.get(name)) is not None:
            handler = builder.nodes.get(spec.error_handler_node or "")
            chosen |= {*(spec.ends or ()), *(handler.ends or () if handler else ())}
        edges = [*plain, *(Edge(source, self._way_into(to), bool) for to in sorted(chosen))]
        return edges or [Edge(source, END)]

    def _way_into(self, name: str) -> str:
        if name == langgraph.END:
            return END
        return node_name(name) + APPROVAL * (node_name(name) in self._gated)


def _start(state: GraphState) -> None:
    state._task(_START).writes = Writes(starts=True)


def _acts(node: Node) -> bool:
    body = getattr(node, "body", None)
    return isinstance(node, nodes.Effect) or (
        isinstance(body, Graph) and any(map(_acts, body._nodes))
    )


def _retries_of(policy: RetryPolicy | Any) -> dict[str, Any]:
    """An effect is tried again only where that is safe, but as often as its policy says."""
    policies = [policy] if isinstance(policy, RetryPolicy) else policy or []
    return {"retries": max(each.max_attempts for each in policies) - 1} if policies else {}
