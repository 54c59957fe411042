"""Collects an agent's tools, and builds the graph that each tool call runs through."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pydantic import BaseModel

from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import END, START
from perdure_protocol.records import digest
from perdure_strategies.agents.calls import DECLINED, UNKNOWN, Call
from perdure_strategies.agents.local_tools import LocalTool
from perdure_strategies.agents.messages import Message, ToolCall, result_of
from perdure_strategies.agents.models import Schema
from perdure_strategies.agents.remote_tools import RemoteTools
from perdure_strategies.agents.tools import MCPTools, Tool, ToolError
from perdure_strategies.context import Context
from perdure_strategies.graph.builder import Graph, S

Tools: TypeAlias = Sequence[Tool[..., Any] | MCPTools]


class Toolbox:
    def __init__(self, tools: Tools, state: type[BaseModel], deps: type | None) -> None:
        self.problems: list[str] = []
        self._local: dict[str, LocalTool] = {}
        self._remote: dict[str, RemoteTools] = {}
        for tool in tools:
            name = getattr(tool, "name", None) or getattr(tool, "__name__", repr(tool))
            try:
                if name in (*self._local, *self._remote, UNKNOWN, DECLINED):
                    raise InvalidValue("that name is taken. Give it another name=")
                if isinstance(tool, MCPTools):
                    self._remote[name] = RemoteTools(tool)
                elif isinstance(tool, Tool):
                    self._local[name] = LocalTool(tool, state, deps)
                else:
                    raise InvalidValue("mark it @tool if it is safe to repeat, or @tool.effect")
            except InvalidValue as problem:
                self.problems.append(f"tool '{name}': {problem}")

    def __bool__(self) -> bool:
        return bool(self._local or self._remote)

    async def schemas(self, ctx: Context[Any]) -> list[Schema]:
        schemas = [tool.schema for tool in self._local.values()]
        for server in self._remote.values():
            schemas += await server.schemas(ctx)
        return schemas

    def open(self, wanted: ToolCall, state: BaseModel) -> Call:
        """Builds a call's first state. If the call cannot run, that state holds the error."""
        arguments = wanted.arguments
        call = Call(tool=wanted.name, arguments=arguments or {}, asked=digest(arguments or {}))
        with call.keeping_errors():
            if arguments is None:
                raise ToolError("The arguments are not a JSON object.")
            if tool := self._local.get(call.tool):
                tool.prepare(call, state)
        return call

    def report(self, wanted: ToolCall, call: Call) -> Message:
        message = result_of(wanted, call.report(tool_exists=self._owner(call) is not None))
        if call.images:
            message.content = [{"type": "text", "text": message.text}, *call.images]
        return message

    def graph(self) -> Graph[Call, Any]:
        graph: Graph[Call, Any] = generated_graph("call", Call)
        graph.edge(START, END, when=lambda call: call.is_over)
        owners: dict[str, LocalTool | RemoteTools] = {**self._local, **self._remote}
        for name in sorted(owners):  # Sorted, so that tool order does not affect the fingerprint.
            for node, condition in owners[name].add_to(graph):
                graph.edge(START, node, when=self._if_owned(name, condition))
        graph.node(name=UNKNOWN)(_no_such_tool)
        graph.chain(START, UNKNOWN, END)
        if any(edge.target == DECLINED for edge in graph._edges):
            graph.node(name=DECLINED)(_decline)
            graph.edge(DECLINED, END)
        return graph

    def _owner(self, call: Call) -> str | None:
        if call.tool in self._local:
            return call.tool
        server, separator, _ = call.tool.partition("__")
        return server if separator and server in self._remote else None

    def _if_owned(self, name: str, condition: Callable[[Call], bool]) -> Callable[[Call], bool]:
        return lambda call: self._owner(call) == name and condition(call)


def generated_graph(name: str, state: type[S]) -> Graph[S, Any]:
    """An empty graph, marked as built by Perdure from a block's options."""
    # The block has its own limits, whose errors are clearer than that of max_steps.
    graph: Graph[S, Any] = Graph(name, state, max_steps=10**9)
    graph._generated = True
    return graph


def _no_such_tool(call: Call) -> None:
    call.error = f"There is no tool named '{call.tool}'. The call did not run."


def _decline(call: Call, ctx: Context[Any]) -> None:
    decision = ctx.decision
    if decision and decision.outcome == "expired":
        call.error = "Nobody approved this call in time, so it did not run."
        return
    call.error = "A reviewer rejected this call, so it did not run. Do not repeat it."
    if decision and decision.comment:
        call.error += f" They said: {decision.comment}"
