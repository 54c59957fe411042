"""Builds the graph that each call of another framework's tool runs through.

It has the shape of an agent's own: a node for each tool, behind `NAME.approval` if it needs one.
So migrations, rollbacks and the console treat both alike.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field

from perdure.adapters.options import OF_A_NODE, Declared, EffectOptions
from perdure_protocol.errors import InvalidValue, NotDone, PermanentError
from perdure_protocol.manifest import END, START
from perdure_protocol.records import Json, digest
from perdure_strategies.agents import calls, defaults
from perdure_strategies.agents.calls import DECLINED, Call
from perdure_strategies.agents.defaults import Filled
from perdure_strategies.agents.signature import Signature, loaded_as
from perdure_strategies.agents.toolbox import decline, generated_graph
from perdure_strategies.agents.writes import Writes
from perdure_strategies.context import Context
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.nodes import Approval, Function
from perdure_strategies.state.model import StateModel

OTHER = "other_tool"
"""The node of any tool that is not known when the strategy is defined."""
NOT_RUN = "This call did not run, since its tool is no longer offered."


class AdaptedCall(Call):
    """`result` is what the tool returned, as JSON. A call that a person resolved, or that
    `reconcile` found, has no more than that."""

    __perdure__ = "AdaptedCall"
    is_adapted: ClassVar[bool] = True

    id: str = ""
    native: Json = None
    """The framework's own form of the outcome."""
    filled: Filled | None = Field(default=None, exclude_if=lambda filled: filled is None)
    """None until `fill` has read the arguments by the tool's types."""

    @classmethod
    def of(cls, tool: str, arguments: dict[str, Any], id: str) -> "AdaptedCall":
        return cls(tool=tool, arguments=arguments, asked=digest(arguments), id=id)

    def fill(self, model: StateModel[Any] | None) -> "AdaptedCall":
        """Adds the tool's defaults to the arguments. Call it in the step that makes the call."""
        if model is not None:
            was_edited = self.was_edited
            self.arguments, self.filled = defaults.fill(model, self.arguments, self.filled)
            self.asked = self.asked if was_edited else digest(self.arguments)
        return self

    def for_tool(
        self, model: StateModel[Any] | None, effect: EffectOptions | None
    ) -> dict[str, Any] | None:
        """The arguments to give the framework. None if the call must not run: `error` says why."""
        if model is None:
            return self.arguments
        try:
            given = defaults.for_tool(model, self.arguments, self.filled)
            for name in defaults.lost(model, given, self.filled):
                raise InvalidValue(f"it no longer takes '{name}'")
        except InvalidValue as error:
            self.error = f"This call did not run, since its tool has changed: {error}."
            return None
        for option in ("undo", "reconcile"):
            if callable(hook := (effect or {}).get(option)):
                _refuse_unsteady(model, given, option, Signature(hook, AdaptedCall, any_names=True))
        return given

    @property
    def why_not_run(self) -> str | None:
        """Of a call that has ended. One with no outcome has lost its node to a migration."""
        return self.error if self.is_over else NOT_RUN

    def report(self, tool_exists: bool = True) -> str:
        return super().report(tool_exists) if self.is_over else f"Error: {NOT_RUN}"

    def mark_resolved(self) -> None:
        self.ran = True

    def gist(self, stored: Json) -> Json:
        drawn = self.filled.drawn if self.filled else ()
        return [self.tool, defaults.without(self.arguments, drawn)]

    def lacking(self, model: StateModel[Any]) -> list[str]:
        if self.filled is None:
            return []
        given = defaults.for_tool(model, self.arguments, self.filled)
        refilled, _ = defaults.fill(model, self.arguments, self.filled)
        unfillable = defaults.gained(model, refilled, given)
        return [n for n in defaults.gained(model, self.arguments, given) if n not in unfillable]

    def take_over(self, kept: Call) -> None:
        """Its undo must get the arguments with which the effect was done."""
        assert isinstance(kept, AdaptedCall)
        self.arguments, self.asked, self.filled = kept.arguments, kept.asked, kept.filled


def _refuse_unsteady(
    model: StateModel[Any], given: dict[str, Any], option: str, hook: Signature
) -> None:
    for name in filter(hook.takes, defaults.unsteady(model, given)):
        raise PermanentError(
            f"'{name}' gets another value each time that it is validated, so its {option} would "
            "not get the tool's. Make that value with a plain default_factory, or from "
            "perdure.current().key, and ask the model again with a rollback"
        )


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
    writes: str | None = None
    """The field of the state around in which its reconcile's changes are kept."""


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
        recheck=partial(_fill_again, tool.arguments) if tool.arguments else None,
    )
    if isinstance(gate, Approval) and (model := tool.arguments):
        gate.on_edit = lambda before, edited: _take_edit(model, edited)
    graph.edge(gate, name)
    graph.edge(gate, DECLINED, on="rejected")
    graph.edge(gate, DECLINED, on="expired")
    if wanted or tool.approval == "always":
        return [(gate.name, lambda call: True)]
    return [(gate.name, lambda call: call.needs_approval), direct]


def _take_edit(model: StateModel[Any], call: AdaptedCall) -> None:
    model.validate(defaults.for_tool(model, call.arguments, call.filled))
    _fill_again(model, call)


def _fill_again(model: StateModel[Any], call: AdaptedCall) -> bool:
    """If a deploy has added an argument with a default, the approver is then asked again."""
    with suppress(InvalidValue):  # The tool's own node tells the model.
        call.fill(model if call.filled else None)
    return True


def _hooks(effect: EffectOptions, tool: AdaptedTool) -> Iterator[tuple[str, Function]]:
    """`undo` and `reconcile` take the call's arguments that they need, by name, and `ctx`."""
    for option, finish in (("undo", _ignore), ("reconcile", _finish_if_found)):
        if (hook := effect.get(option)) is None:
            continue
        if not callable(hook):
            raise InvalidValue(f"its {option} must be a function")
        signature = Signature(hook, AdaptedCall, any_names=True)
        known = {*(signature.others if tool.parameters is None else tool.parameters)}
        for problem in signature.problems(known | {"result"} if option == "undo" else known, None):
            raise InvalidValue(f"in its {option}, {problem}")
        yield option, _as_node(option, signature, finish, tool)


def _ignore(call: Call, returned: object) -> None:
    pass


def _finish_if_found(call: Call, found: object) -> bool:
    if found is False:
        raise InvalidValue(
            "its reconcile returned False, which may be what the tool returned. Return None if the "
            "call did not happen"
        )
    return calls.finish_if_found(call, found)


def _as_node(
    option: str, signature: Signature, finish: Callable[[Call, Any], Any], tool: AdaptedTool
) -> Function:
    def values_of(call: AdaptedCall) -> dict[str, Any]:
        values = {}
        if model := tool.arguments:
            given = defaults.for_tool(model, call.arguments, call.filled)
            _refuse_unsteady(model, given, option, signature)
            values = defaults.by_name(model.validate(given))
        for name, value in call.arguments.items():
            hint = signature.hints.get(name)
            if name not in values:
                values[name] = value if hint is None else loaded_as(hint, value)
        if "result" in signature.others and "result" not in values:
            values["result"] = signature.result(call.result)
        return values

    def node(call: AdaptedCall, ctx: Context[Any]) -> Any:
        try:
            values = values_of(call)
        except (InvalidValue, PermanentError) as error:
            if option == "undo":  # It has not begun, and so is not in doubt.
                raise NotDone(str(error)) from error
            raise
        keeps = option == "reconcile" and tool.writes
        writes = Writes(tool.name, [keeps], ctx) if keeps else None

        def end(returned: Any) -> Any:
            found = finish(call, returned)
            if found and writes:
                call.keep(writes.change())
            return found

        async def awaited(returned: Any) -> Any:
            return end(await returned)

        returned = signature.call(values, ctx, None)
        return awaited(returned) if inspect.isawaitable(returned) else end(returned)

    return node
