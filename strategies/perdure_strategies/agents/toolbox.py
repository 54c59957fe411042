"""Collects an agent's tools, and builds the graph that each tool call runs through."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import starmap
from typing import Any, TypeAlias

from pydantic import BaseModel

from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import END, READY_MADE_STEPS, START
from perdure_protocol.records import digest
from perdure_strategies.agents.calls import DECLINED, UNKNOWN, Call
from perdure_strategies.agents.handoffs import Handoff
from perdure_strategies.agents.local_tools import LocalTool
from perdure_strategies.agents.messages import Message, ToolCall, result_of
from perdure_strategies.agents.model_choice import check_plain
from perdure_strategies.agents.models import Schema
from perdure_strategies.agents.questions import Question, ask_user
from perdure_strategies.agents.remote_tools import RemoteTools
from perdure_strategies.agents.tools import MCPTools, Tool, ToolError
from perdure_strategies.context import Context, world_of
from perdure_strategies.graph.builder import Graph, S

Tools: TypeAlias = Sequence[Tool[..., Any] | MCPTools]
Offer: TypeAlias = Callable[[S], Iterable[str | Tool[..., Any] | MCPTools]]
Handoffs: TypeAlias = Mapping[Any, str]
"""From a node, its function or its name, to what the model is told that it is for."""


class Toolbox:
    def __init__(
        self,
        tools: Tools,
        state: type[BaseModel],
        deps: type | None,
        *,
        handoffs: Handoffs | None = None,
        offer: Offer[Any] | None = None,
    ) -> None:
        self.problems: list[str] = []
        self.local: dict[str, LocalTool] = {}
        self.handoffs: dict[str, Handoff] = {}
        self._remote: dict[str, RemoteTools] = {}
        self._offer = offer
        if offer is not None:
            check_plain(offer, "offer")
        if not isinstance(handoffs, Mapping | None):
            raise InvalidValue('handoffs= must be a dict, such as {"billing": "Invoices"}')
        for tool in [*tools, *starmap(Handoff.to, (handoffs or {}).items())]:
            name = getattr(tool, "name", None) or getattr(tool, "__name__", repr(tool))
            try:
                if name in (*self._names, UNKNOWN, DECLINED):
                    raise InvalidValue("that name is taken. Give it another name=")
                if isinstance(tool, MCPTools):
                    self._remote[name] = RemoteTools(tool)
                elif isinstance(tool, Handoff):
                    self.handoffs[name] = tool
                elif isinstance(tool, Tool):
                    kind = Question if tool is ask_user else LocalTool
                    self.local[name] = kind(tool, state, deps)
                else:
                    raise InvalidValue("mark it @tool if it is safe to repeat, or @tool.effect")
            except InvalidValue as problem:
                self.problems.append(f"tool '{name}': {problem}")

    def __bool__(self) -> bool:
        return bool(self._names)

    @property
    def _names(self) -> list[str]:
        return [*self.local, *self._remote, *self.handoffs]

    def on_offer(self, state: BaseModel) -> Collection[str]:
        """The names of the tools, handoffs and MCP servers that the model may use now."""
        if self._offer is None:
            return self._names
        chosen = self._offer(state)
        if isinstance(chosen, str) or not isinstance(chosen, Iterable):
            raise InvalidValue("its offer= must return a list of tools or of their names")
        names = {str(getattr(each, "name", each)) for each in chosen}
        _refuse_unknown({name for name in names if self._server_of(name) is None}, self._names)
        return names

    async def schemas(self, ctx: Context[Any], offered: Collection[str]) -> list[Schema]:
        schemas = [tool.schema for tool in self.local.values()]
        if self._remote and world_of(ctx).offline:
            offered = {name for name in offered if name in self.local or name in self.handoffs}
        for name, server in self._remote.items():
            if name in offered or name in map(self._server_of, offered):
                schemas += await server.schemas(ctx)
        schemas += [handoff.schema for handoff in self.handoffs.values()]
        _refuse_unknown({*offered} - {*self._remote}, [schema.name for schema in schemas])
        return [schema for schema in schemas if self._allows(offered, schema.name)]

    def open(self, wanted: ToolCall, state: BaseModel, offered: Collection[str]) -> Call:
        """Builds a call's first state. If the call cannot run, that state holds the error."""
        tool = self.local.get(wanted.name)
        arguments = tool.arguments.read(wanted) if tool else wanted.arguments
        call = Call(tool=wanted.name, arguments=arguments or {}, asked=digest(arguments or {}))
        with call.keeping_errors():
            if (self._owner(call) or call.tool in self.handoffs) and not self._allows(
                offered, call.tool
            ):
                raise ToolError(f"'{call.tool}' is not on offer now. The call did not run.")
            if call.tool in self.handoffs:
                call.ran = call.hands_off = True
            elif arguments is None:
                raise ToolError("The arguments are not a JSON object.")
            elif tool:
                tool.prepare(call, state)
        return call

    def put_off_stale(self, calls: Sequence[Call]) -> None:
        """Has the model repeat its calls from the first that would miss an earlier one's writes."""
        writer, stale = None, False
        for call in (call for call in calls if not call.is_over):
            tool = self.local.get(call.tool)
            stale |= bool(writer and tool and tool.reads_state)
            if stale:  # Later calls wait too, so that the order holds.
                call.error = f"Not run, since '{writer}' had to change the state first. Call again."
            elif tool and tool.writes:
                writer = call.tool

    def results(self, wanted: Sequence[ToolCall], finished: Sequence[Call]) -> list[Message]:
        """The messages that tell the model what became of its calls."""
        last = self.last_word(finished)
        messages = []
        for asked, call in zip(wanted, finished, strict=True):
            if not call.hands_off:
                text = call.report(tool_exists=self._owner(call) is not None)
            elif call.tool not in self.handoffs:
                text = f"Error: '{call.tool}' is no longer offered, so nothing was handed over."
            elif call is last:
                text = self.handoffs[call.tool].note
            elif last:  # An error would put the model off this tool for good.
                text = "Not needed: an earlier call of this reply has handed the conversation over."
            else:
                text = "Not handed over yet. Read the other results, and call again if you mean to."
            messages.append(message := result_of(asked, text))
            if call.images:
                message.content = [{"type": "text", "text": text}, *call.images]
        return messages

    def last_word(self, finished: Sequence[Call]) -> Call | None:
        """The call that ends the agent's work, if one does: a handoff, or else one with `ends`.

        The model wrote it before it knew how the others would go. So if any of those failed, was
        edited or asked the user, the model is asked again.
        """
        ways_out = [call for call in finished if call.hands_off]
        ways_out = ways_out or [call for call in finished if self._ends(call)]
        if not ways_out or (ways_out[0].hands_off and ways_out[0].tool not in self.handoffs):
            return None
        others = (call for call in finished if call is not ways_out[0])
        return None if any(map(self._is_news, others)) else ways_out[0]

    def _ends(self, call: Call) -> bool:
        has_result = call.ran or call.result is not None  # One resolved by hand may have none.
        return has_result and call.tool in self.local and self.local[call.tool].ends

    def _is_news(self, call: Call) -> bool:
        asked = isinstance(self.local.get(call.tool), Question)
        return asked or call.failed or call.error is not None or call.was_edited

    def graph(self) -> Graph[Call, Any]:
        graph: Graph[Call, Any] = generated_graph("call", Call)
        graph.edge(START, END, when=lambda call: call.is_over)
        owners: dict[str, LocalTool | RemoteTools] = {**self.local, **self._remote}
        for name in sorted(owners):  # Sorted, so that tool order does not affect the fingerprint.
            for node, condition in owners[name].add_to(graph):
                graph.edge(START, node, when=self._if_owned(name, condition))
        graph.node(name=UNKNOWN)(_no_such_tool)
        graph.chain(START, UNKNOWN, END)
        if any(edge.target == DECLINED for edge in graph._edges):
            graph.node(name=DECLINED)(decline)
            graph.edge(DECLINED, END)
        return graph

    def _owner(self, call: Call) -> str | None:
        return call.tool if call.tool in self.local else self._server_of(call.tool)

    def _server_of(self, tool: str) -> str | None:
        server, separator, _ = tool.partition("__")
        return server if separator and server in self._remote and tool not in self.local else None

    def _allows(self, offered: Collection[str], tool: str) -> bool:
        return tool in offered or self._server_of(tool) in offered

    def _if_owned(self, name: str, condition: Callable[[Call], bool]) -> Callable[[Call], bool]:
        return lambda call: self._owner(call) == name and condition(call)


def _refuse_unknown(offered: set[str], known: list[str]) -> None:
    if unknown := sorted(offered - {*known}):
        raise InvalidValue(
            f"its offer= names {', '.join(unknown)}, which the agent does not have. It has: "
            f"{', '.join(known)}"
        )


def generated_graph(name: str, state: type[S]) -> Graph[S, Any]:
    """An empty graph, marked as built by Perdure from a block's options."""
    # The block has its own limits, whose errors are clearer than that of max_steps.
    graph: Graph[S, Any] = Graph(name, state, max_steps=READY_MADE_STEPS)
    graph._generated = True
    return graph


def _no_such_tool(call: Call) -> None:
    call.error = f"There is no tool named '{call.tool}'. The call did not run."


def decline(call: Call, ctx: Context[Any]) -> None:
    decision = ctx.decision
    if decision and decision.outcome == "expired":
        call.error = "Nobody approved this call in time, so it did not run."
        return
    call.error = "A reviewer rejected this call, so it did not run. Do not repeat it."
    if decision and decision.comment:
        call.error += f" They said: {decision.comment}"
