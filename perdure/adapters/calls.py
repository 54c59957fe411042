"""Builds the graph that each call of another framework's tool runs through.

It has the shape of an agent's own: a node for each tool, behind `NAME.approval` if it needs one.
So migrations, rollbacks and the console treat both alike.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from perdure.adapters.options import OF_A_NODE, Declared, EffectOptions
from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import END, START
from perdure_protocol.records import Json, digest
from perdure_strategies.agents import calls
from perdure_strategies.agents.calls import DECLINED, Call
from perdure_strategies.agents.signature import Signature, loaded_as
from perdure_strategies.agents.toolbox import decline, generated_graph
from perdure_strategies.context import Context
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.nodes import Approval, Function
from perdure_strategies.state.model import StateModel

OTHER = "other_tool"
"""The node of any tool that is not known when the strategy is defined."""


class AdaptedCall(Call):
    """`result` is what the tool returned, as JSON. A call that a person resolved, or that
    `reconcile` found, has no more than that."""

    __perdure__ = "AdaptedCall"

    id: str = ""
    native: Json = None
    """The framework's own form of the outcome."""

    @classmethod
    def of(cls, tool: str, arguments: dict[str, Any], id: str) -> "AdaptedCall":
        return cls(tool=tool, arguments=arguments, asked=digest(arguments), id=id)


@dataclass
class AdaptedTool:
    name: str
    run: Function
    """Takes the call and `ctx`, whose `outer` is the state around. The call may name the tool as
    an earlier version did."""
    approval: Literal["never", "always", "per_call"] = "never"
    """For `per_call`, the call's `needs_approval` decides."""
    asks: bool = False
    """`run` may open a request."""
    parameters: list[str] | None = None
    """The names of its arguments, if they are known."""
    arguments: StateModel[Any] | None = None
    """Their types, by which `check` and an approver's edit are judged."""


def calls_graph(
    tools: Iterable[AdaptedTool],
    other: AdaptedTool,
    declared: Declared,
    *,
    other_acts: bool,
    tells_of_rejection: bool = True,
) -> Graph[AdaptedCall, Any]:
    """`other` gets every call of an unknown tool. It is an effect if there may be such tools.

    Unless `tells_of_rejection`, a no to a tool's own question ends the run.
    """
    graph: Graph[AdaptedCall, Any] = generated_graph("call", AdaptedCall)
    graph.edge(START, END, when=lambda call: call.is_over)
    for tool in sorted(tools, key=lambda tool: tool.name):  # Their order is no change of graph.
        effect = declared.of_tool(tool.name)
        if tool.name in (OTHER, DECLINED):
            declared.problems.append(f"a tool is named '{tool.name}', which is taken. Rename it")
        try:
            ways_in = _add(graph, tool.name, tool, effect, tells_of_rejection)
        except InvalidValue as problem:
            declared.problems.append(f"tool '{tool.name}': {problem}")
            continue
        for node, condition in ways_in:
            graph.edge(START, node, when=_if_named(tool.name, condition))
    *gated, (last, _) = _add(graph, OTHER, other, {} if other_acts else None, tells_of_rejection)
    for node, condition in gated:
        graph.edge(START, node, when=condition)
    graph.edge(START, last)
    if any(edge.target == DECLINED for edge in graph._edges):
        graph.node(name=DECLINED)(decline)
        graph.edge(DECLINED, END)
    return graph


def _if_named(name: str, condition: Callable[[Call], bool]) -> Callable[[Call], bool]:
    return lambda call: call.tool == name and condition(call)


def _add(
    graph: Graph[AdaptedCall, Any],
    name: str,
    tool: AdaptedTool,
    effect: EffectOptions | None,
    tells_of_rejection: bool,
) -> list[calls.WayIn]:
    if effect is None:
        graph.node(name=name, outer=True)(tool.run)
    else:
        options: dict[str, Any] = {k: v for k, v in effect.items() if k in OF_A_NODE}
        options |= dict(_hooks(effect, tool))
        graph.effect(name=name, outer=True, **options)(tool.run)
    node = graph._nodes[-1]
    node.arguments, node.asks = tool.arguments, tool.asks
    node.asks_about = "arguments" if tool.asks else None
    graph.edge(name, END)
    if tool.asks and tells_of_rejection:
        graph.edge(name, DECLINED, on="rejected")
    effect = effect or {}
    direct: calls.WayIn = (name, lambda call: True)
    if not (wanted := effect.get("approval")) and tool.approval == "never":
        if unused := [option for option in ("editable", "expires") if option in effect]:
            raise InvalidValue(f"{unused[0]} needs an approval")
        return [direct]
    if not isinstance(wanted, bool | str | None):
        raise InvalidValue("its approval must be True, or the question to ask")
    gate = graph.approval(
        f"{name}.approval",
        question=wanted if isinstance(wanted, str) else calls.question,
        subject="arguments",
        editable=effect.get("editable", tool.parameters or ()),
        expires=effect.get("expires"),
    )
    if isinstance(gate, Approval) and (model := tool.arguments):
        gate.on_edit = lambda before, edited: _validate(model, edited)
    graph.edge(gate, name)
    graph.edge(gate, DECLINED, on="rejected")
    graph.edge(gate, DECLINED, on="expired")
    if wanted or tool.approval == "always":
        return [(gate.name, lambda call: True)]
    return [(gate.name, lambda call: call.needs_approval), direct]


def _validate(model: StateModel[Any], call: Call) -> None:
    model.validate(call.arguments)


def _hooks(effect: EffectOptions, tool: AdaptedTool) -> Iterator[tuple[str, Function]]:
    """`undo` and `reconcile` take the call's arguments that they need, by name, and `ctx`."""
    for option, finish in (("undo", _ignore), ("reconcile", calls.finish_if_found)):
        if (hook := effect.get(option)) is None:
            continue
        if not callable(hook):
            raise InvalidValue(f"its {option} must be a function")
        signature = Signature(hook, AdaptedCall, any_names=True)
        known = {*(signature.others if tool.parameters is None else tool.parameters)}
        for problem in signature.problems(known | {"result"} if option == "undo" else known, None):
            raise InvalidValue(f"in its {option}, {problem}")
        yield option, _as_node(signature, finish, tool)


def _ignore(call: Call, returned: object) -> None:
    pass


def _as_node(
    signature: Signature, finish: Callable[[Call, Any], Any], tool: AdaptedTool
) -> Function:
    def start(call: Call, ctx: Context[Any]) -> Any:
        # The model may have left out an argument that has a default.
        values = dict(tool.arguments.validate(call.arguments)) if tool.arguments else {}
        for name, value in call.arguments.items():
            hint = signature.hints.get(name)
            values.setdefault(name, value if hint is None else loaded_as(hint, value))
        if "result" in signature.others and "result" not in values:
            values["result"] = signature.result(call.result)
        return signature.call(values, ctx, None)

    async def awaited(call: Call, returned: Any) -> Any:
        return finish(call, await returned)

    def node(call: Call, ctx: Context[Any]) -> Any:
        returned = start(call, ctx)
        return awaited(call, returned) if inspect.isawaitable(returned) else finish(call, returned)

    return node
