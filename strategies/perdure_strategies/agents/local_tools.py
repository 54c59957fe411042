"""Builds the nodes of a Python tool: one named after it, behind an approval if it needs one."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pydantic import BaseModel

from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import END
from perdure_protocol.records import digest
from perdure_strategies.agents.calls import DECLINED, Call, WayIn, finish_if_found, question
from perdure_strategies.agents.models import Schema
from perdure_strategies.agents.parameters import Arguments
from perdure_strategies.agents.schema_arguments import SchemaArguments
from perdure_strategies.agents.signature import Signature
from perdure_strategies.agents.tools import EffectOptions, P, R_co, Tool
from perdure_strategies.agents.writes import Writes
from perdure_strategies.context import Context
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.nodes import Approval


class StrategyTool(Tool[P, R_co]):
    """A strategy as a tool. The function makes its first state, and `output` reads its last."""

    def __init__(
        self,
        function: Callable[P, R_co],
        options: EffectOptions,
        strategy: Graph[Any, Any],
        output: Callable[[Any], object],
    ) -> None:
        super().__init__(function, options, effect=False)
        self.strategy = strategy
        self.output = output


class LocalTool:
    """A tool bound to one agent, which knows the state's class and so the state parameter."""

    def __init__(self, tool: Tool[..., Any], state: type[BaseModel], deps: type | None) -> None:
        self.tool, self.name, self.options = tool, tool.name, tool.options
        given = self.options.get("parameters")
        self.signature = Signature(tool.function, state, any_names=given is not None)
        self.arguments: Arguments | SchemaArguments = (
            Arguments(self.signature) if given is None else SchemaArguments(self.signature, given)
        )
        self.ends = bool(self.options.get("ends"))
        writes = self.options.get("writes", ())
        self.writes = [writes] if isinstance(writes, str) else list(writes)
        description = self.options.get("description", self.arguments.description)
        self.schema = Schema(self.name, self.arguments.schema, description)
        self.hooks = {
            option: Signature(hook, state, any_names=given is not None)
            for option in ("approval", "undo", "reconcile")
            if callable(hook := self.options.get(option))
        }
        self.reads_state = any(each.state for each in (self.signature, *self.hooks.values()))
        if problems := list(self._problems(state, deps)):
            raise InvalidValue("; ".join(problems))

    def prepare(self, call: Call, state: BaseModel) -> None:
        """Raises ToolError for bad arguments, so that nobody is asked to approve them."""
        values = self.arguments.settle(call, shown=bool(self.options.get("approval")))
        call.asked = digest(call.arguments)
        if isinstance(self.tool, StrategyTool):
            self.tool(**values)  # Fail now: errors on entering the block cannot reach the model.
        if test := self.hooks.get("approval"):
            call.needs_approval = bool(test.call(values, None, state))

    def add_to(self, graph: Graph[Call, Any]) -> list[WayIn]:
        """Adds the tool's nodes. Returns its entry nodes, each with its condition."""
        self._add_body(graph)
        graph._nodes[-1].arguments = self.arguments.model
        graph.edge(self.name, END)
        ways_in: list[WayIn] = [(self.name, lambda call: True)]
        if not (approval := self.options.get("approval")):
            return ways_in
        gate = graph.approval(
            f"{self.name}.approval",
            question=approval if isinstance(approval, str) else question,
            subject="arguments",
            editable=self.options.get("editable", self.arguments.names),
            expires=self.options.get("expires"),
            recheck=self.arguments.are_as_shown,
        )
        assert isinstance(gate, Approval)
        gate.on_edit = self.arguments.amend
        graph.edge(gate, self.name)
        graph.edge(gate, DECLINED, on="rejected")
        graph.edge(gate, DECLINED, on="expired")
        if callable(approval):
            return [(gate.name, lambda call: call.needs_approval), *ways_in]
        return [(gate.name, lambda call: True)]

    def _add_body(self, graph: Graph[Call, Any]) -> None:
        if isinstance(tool := self.tool, StrategyTool):
            graph.subgraph(
                self.name,
                tool.strategy,
                input=lambda call: tool(**self.arguments.values(call)),
                output=lambda call, final: call.finish(tool.output(final)),
            )
            return
        passed_on = {"retries", "timeout", "backoff", "idempotent", "settle", "queue"}
        options: dict[str, Any] = {k: v for k, v in self.options.items() if k in passed_on}
        readers = (self.signature, self.hooks.get("reconcile"))
        options["outer"] = any(reader and reader.state for reader in readers)
        body = self._as_node(self.signature, Call.finish)
        if not self.tool.is_effect:
            graph.node(name=self.name, **options)(body)
            return
        if undo := self.hooks.get("undo"):
            options["undo"] = self._as_node(undo, lambda call, returned: None)
        if reconcile := self.hooks.get("reconcile"):
            options["reconcile"] = self._as_node(reconcile, finish_if_found)
        graph.effect(name=self.name, **options)(body)

    def _as_node(
        self, signature: Signature, finish: Callable[[Call, Any], Any]
    ) -> Callable[[Call, Context[Any]], Any]:
        """Wraps a function as a node, keeping it sync or async so that it runs like any node."""

        def start(call: Call, ctx: Context[Any]) -> tuple[Any, Callable[[Any], Any]]:
            """Calls the function. Returns what it returned, and what is to take its result."""
            values = self.arguments.values(call)
            if "result" in signature.others and "result" not in values:
                values["result"] = signature.result(call.result)
            writes = Writes(self.name, self.writes, ctx) if signature.state else None

            def end(result: Any) -> Any:
                outcome = finish(call, result)
                if writes and call.ran:
                    call.keep(writes.change())
                return outcome

            return signature.call(values, ctx, ctx.outer), end

        def errors(call: Call) -> AbstractContextManager[None]:
            if signature is not self.signature:
                return nullcontext()  # An error in an undo or a reconcile is not for the model.
            return call.keeping_errors(effect=self.tool.is_effect)

        def node(call: Call, ctx: Context[Any]) -> Any:
            with errors(call):
                returned, end = start(call, ctx)
                # A sync decorator may wrap an async function.
                if inspect.isawaitable(returned):
                    return awaited(call, returned, end)
                return end(returned)

        async def awaited(call: Call, returned: Awaitable[Any], end: Callable[[Any], Any]) -> Any:
            with errors(call):
                return end(await returned)

        async def async_node(call: Call, ctx: Context[Any]) -> Any:
            with errors(call):
                returned, end = start(call, ctx)
                return end(await returned)

        return async_node if signature.is_async else node

    def _problems(self, state: type[BaseModel], deps: type | None) -> Iterator[str]:
        names = set(self.arguments.names)
        yield from self.signature.problems(names, deps)
        given = self.arguments.always_given
        for option, hook in self.hooks.items():
            known = given | {"result"} if option == "undo" else given
            yield from (f"in its {option}, {problem}" for problem in hook.problems(known, deps))
        if (test := self.hooks.get("approval")) and (test.is_async or test.context):
            yield "its approval must be a plain function of the arguments and the state"
        if (undo := self.hooks.get("undo")) and undo.state:
            yield "its undo cannot take the state, which has moved on by then. Use `result`"
        if self.writes and not self.signature.state:
            yield f"writes= needs a parameter for the state, such as `state: {state.__name__}`"
        if unknown := sorted(set(self.writes) - state.model_fields.keys()):
            yield f"writes= names {', '.join(unknown)}, which is not a field of {state.__name__}"
        if unknown := sorted(set(self.options.get("editable", ())) - names):
            yield f"editable= names {', '.join(unknown)}, which it does not take"
        if not self.options.get("approval"):
            gating = (option for option in ("editable", "expires") if self.options.get(option))
            yield from (f"{option}= needs approval=" for option in gating)
        if isinstance(self.tool, StrategyTool) and (
            self.signature.is_async or self.signature.context or self.signature.state
        ):
            yield "it must be a plain function of the model's arguments alone"
