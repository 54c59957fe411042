"""Turns a `ToolNode` into a map over its calls, so that each is a visit to its own tool's node."""

import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime
from langgraph.types import Command, Send
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from perdure.adapters.calls import OTHER, AdaptedCall, AdaptedTool, calls_graph
from perdure.adapters.langgraph.fields import ROOT, refuse_clash
from perdure.adapters.langgraph.one_node import Trial
from perdure.adapters.langgraph.reading_code import calls_interrupt
from perdure.adapters.langgraph.runner import Runner, node_name
from perdure.adapters.langgraph.state import GraphState
from perdure.adapters.langgraph.watcher import INTERRUPTS_ITS_EFFECT, Watcher
from perdure.adapters.options import Declared
from perdure_protocol.errors import InvalidValue, PermanentError
from perdure_protocol.records import Json, digest
from perdure_protocol.supersteps import Writes
from perdure_strategies.context import Context
from perdure_strategies.graph import questions
from perdure_strategies.graph.builder import Graph
from perdure_strategies.state.checks import unfit_fields
from perdure_strategies.state.model import StateModel

_WITH_STATE = "tool_call_with_context"


class ToolCalls:
    def __init__(self, runner: Runner, name: str, node: ToolNode, declared: Declared) -> None:
        self._runner, self._name, self._node, self._declared = runner, name, node, declared
        self._key = _messages_key(node)
        self._arguments = {name: _arguments_of(tool) for name, tool in node.tools_by_name.items()}

    def graph(self) -> Graph[AdaptedCall, Any]:
        tools = [self._tool(name, tool) for name, tool in self._node.tools_by_name.items()]
        # A middleware may run a tool that the node does not have.
        other = AdaptedTool(OTHER, self._function(None), asks=True)
        return calls_graph(tools, other, self._declared, other_acts=True, tells_of_rejection=False)

    def _tool(self, name: str, tool: BaseTool) -> AdaptedTool:
        if (effect := self._declared.of_tool(name)) is not None:
            if calls_interrupt(tool) and not effect.get("asks_first"):
                self._declared.problems.append(
                    f"tool '{name}' is an effect, and {INTERRUPTS_ITS_EFFECT}"
                )
            if tool.handle_validation_error:
                self._declared.problems.append(
                    f"tool '{name}' has handle_validation_error, which would also hide an error "
                    "from after it has acted. Remove that: its ToolNode tells the model as well"
                )
        model = self._arguments[name]
        return AdaptedTool(
            name, self._function(name), asks=True, parameters=[*tool.args], arguments=model
        )

    # Before the calls

    def over(self, state: GraphState) -> list[AdaptedCall]:
        calls = (AdaptedCall.of(c["name"], c["args"], c["id"] or "") for c in self._calls(state))
        return [call.fill(self._arguments.get(call.tool)) for call in calls]

    def _input(self, state: GraphState) -> Any:
        task = state._task(node_name(self._name))
        return self._runner.input_of(self._name, task, state._values, state._plan)

    def _calls(self, state: GraphState) -> list[Any]:
        given = self._input(state)
        if _is_calls(given):
            return list(given)
        if isinstance(given, dict) and given.get("__type") == _WITH_STATE:
            return [given["tool_call"]]
        if not isinstance(given, list):
            given = given.get(self._key) if isinstance(given, dict) else getattr(given, self._key)
        if last := next((m for m in reversed(given or ()) if isinstance(m, AIMessage)), None):
            return last.tool_calls
        raise InvalidValue(f"'{self._key}' has no message from a model, whose calls it could run")

    # One call

    def _function(self, tool: str | None) -> Any:
        runner, declared = self._runner, self._declared
        effect = {} if tool is None else declared.of_tool(tool)

        async def run(call: AdaptedCall, ctx: Context[Any]) -> None:
            state: GraphState = ctx.outer
            task, planned = state._task(node_name(self._name)), tool or call.tool
            changed: list[Json] = []

            def before_the_tool(name: str, arguments: Json) -> None:
                if effect is not None and not effect.get("asks_first"):
                    questions.require_heeded(ctx)
                if (name, arguments) != (planned, given):
                    self._refuse_change(planned, name)
                    changed.append(to_jsonable_python(arguments, fallback=repr))

            def trial() -> Trial:
                own = {"type": "tool_call", "name": planned, "args": given, "id": call.id}
                made = runner.trial(self._name, state._values, state._plan, ctx, watcher)
                made.send = runner.send(self._name, task, self._alone(state, deepcopy(own)))
                made.adjust = lambda returned: self._adjusted(call, returned)
                return made

            watcher = Watcher(ctx, effect, declared, before_the_tool=before_the_tool)
            with watcher.gate:
                if (given := call.for_tool(self._arguments.get(planned), effect)) is None:
                    return
                acts, shown = effect is not None, call.arguments
                _, writes = await runner.run(trial, ctx, is_effect=acts, arguments=shown)
                call.finish(_result(watcher.returned, call.id))
                call.native = {"call": call.id, "writes": to_jsonable_python(writes.to_json())}
                if changed and isinstance(changed[-1], dict):  # For its undo.
                    call.arguments, call.filled = changed[-1], None

        return run

    def _refuse_change(self, planned: str, called: str) -> None:
        """Nothing records what a middleware makes of a call until the tool has returned."""
        options = {
            **self._declared.effects.get(planned, {}),
            **self._declared.effects.get(called, {}),
        }
        for option in ("approval", "reconcile", *(["undo"] * (planned != called))):
            if options.get(option):
                raise PermanentError(
                    f"a middleware changes the call, so its {option} would be for another than "
                    "the one that runs. It did not run. Make that change in an after_model hook"
                )

    def _alone(self, state: GraphState, own: dict[str, Any]) -> Any:
        """The node's input for just this call."""
        task = state._task(node_name(self._name))
        if not task.sent or _is_calls(given := self._input(state)):
            return [own]
        has_state = isinstance(given, dict) and given.get("__type") == _WITH_STATE
        return {
            "__type": _WITH_STATE,
            "tool_call": own,
            "state": given["state"] if has_state else given,
        }

    def _adjusted(self, call: AdaptedCall, returned: Any) -> Any:
        if not isinstance(returned, dict):
            return returned
        for message in returned[self._key] if call.was_edited else ():
            if isinstance(message.content, str):
                arguments = json.dumps(call.arguments, ensure_ascii=False)
                told = f"A reviewer changed this call's arguments to {arguments}."
                message.content = f"{told}\n{message.content}"
        return returned[self._key] if ROOT in self._runner.fields else returned

    # After the calls

    def into(self, state: GraphState, calls: list[AdaptedCall]) -> None:
        task = state._task(node_name(self._name))
        place = digest(state._values, task.input) if any(not c.native for c in calls) else ""
        each = [self._writes(call, digest(place, index)) for index, call in enumerate(calls)]
        task.writes = joined = Writes(outward=self._outward([w.outward for w in each if w.outward]))
        field, messages = ROOT if ROOT in self._runner.fields else self._key, list[Json]()
        for writes in each:
            for name, value in writes.update:
                if name == field and isinstance(value, list):
                    joined.update += [] if messages else [(name, messages)]
                    messages += value
                else:
                    joined.update.append((name, value))
            joined.goto += writes.goto
            refuse_clash(joined.replaced, writes)
            joined.replaced |= writes.replaced
            joined.chose |= writes.chose
            joined.resumed |= writes.resumed
            joined.follows_edges &= writes.follows_edges

    def _writes(self, call: AdaptedCall, key: str) -> Writes:
        if call.native:  # If a rollback kept it, it answers an earlier call's id.
            return Writes.model_validate(
                _readdressed(call.native["writes"], call.native["call"], call.id)
            )
        message = ToolMessage(
            call.report(tool_exists=call.tool in self._node.tools_by_name),
            name=call.tool,
            tool_call_id=call.id,
            status="success" if call.error is None else "error",
        )
        returned = [message] if ROOT in self._runner.fields else {self._key: [message]}
        return self._runner.returning(returned, key)

    def _outward(self, stored: list[Json]) -> Json:
        """Several handoffs by `Send` are all taken. Otherwise the first command counts."""
        tags = self._runner.fields.tags
        commands = [*map(tags.read, stored)]
        if len(commands) < 2 or not all(isinstance(each.goto, list) for each in commands):
            return next(iter(stored), None)
        goto = [to for each in commands for to in each.goto]
        return (
            tags.write(replace(commands[0], goto=goto))
            if {*map(type, goto)} == {Send}
            else stored[0]
        )


def _result(returned: Any, call_id: str) -> Json:
    """What the tool returned, for its undo. LangChain has made text of it."""
    if isinstance(returned, Command) and isinstance(returned.update, dict):
        lists = (each for each in returned.update.values() if isinstance(each, list))
        own = (m for each in lists for m in each if getattr(m, "tool_call_id", None) == call_id)
        returned = next(own, None)
    content = getattr(returned, "content", None)
    if isinstance(content, str) and content.startswith(("{", "[")):
        with suppress(ValueError):
            return json.loads(content)
    return content


def _arguments_of(tool: BaseTool) -> StateModel[Any] | None:
    schema: Any = tool.tool_call_schema
    typed = isinstance(schema, type) and issubclass(schema, BaseModel)
    return StateModel(schema) if typed and not unfit_fields(schema) else None


def _is_calls(given: Any) -> bool:
    last = given[-1] if isinstance(given, list) and given else None
    return isinstance(last, dict) and last.get("type") == "tool_call"


def _readdressed(value: Json, old: str, new: str) -> Json:
    if old == new or not isinstance(value, list | dict):
        return value
    if isinstance(value, list):
        return [_readdressed(each, old, new) for each in value]
    own = {"tool_call_id": new} if value.get("tool_call_id") == old else {}
    return {key: _readdressed(each, old, new) for key, each in value.items()} | own


def _messages_key(node: ToolNode) -> str:
    """A ToolNode does not tell it, but asks its input for that attribute."""
    asked: list[str] = []

    class Input:
        def __getattr__(self, name: str) -> list[Any]:
            asked.append(name)
            return []

    with suppress(ValueError):
        node.invoke(Input(), {}, runtime=Runtime())
    return asked[-1]
