"""Makes the functions of Perdure's nodes out of LangGraph's nodes, and out of the user's hooks."""

from dataclasses import replace
from typing import Any

from langgraph.types import Command
from pydantic import BaseModel

from perdure.adapters.langgraph.fields import ROOT
from perdure.adapters.langgraph.one_node import Trial
from perdure.adapters.langgraph.runner import Runner, node_name
from perdure.adapters.langgraph.state import GraphModel, GraphState
from perdure.adapters.langgraph.watcher import Watcher
from perdure.adapters.options import EffectOptions
from perdure_activities.fan_outs import effect_in
from perdure_activities.user_code import call
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, digest
from perdure_protocol.supersteps import GOTO, Task, plan_of, values_of
from perdure_strategies.context import Context
from perdure_strategies.graph.nodes import Function


class NodeFunctions:
    def __init__(self, runner: Runner, name: str) -> None:
        self._runner, self._name, self._own = runner, name, node_name(name)

    def _input(self, state: GraphState) -> Any:
        return self._runner.input_of(self._name, state._task(self._own), state._values, state._plan)

    def body(self, effect: EffectOptions | None, *, trusted: bool) -> Function:
        runner = self._runner

        async def run(state: GraphState, ctx: Context[Any]) -> None:
            task = state._task(self._own)
            watcher = Watcher(ctx, effect, runner.setting.declared, trusted=trusted)

            def trial() -> Trial:
                made = runner.trial(self._name, state._values, state._plan, ctx, watcher)
                send = runner.send(self._name, task, self._input(state)) if task.sent else None
                return replace(made, send=send, around=watcher.around)

            with watcher.gate:
                _, task.writes = await runner.run(trial, ctx, is_effect=effect is not None)

        return run

    def reconcile(self, hook: Function) -> Function:
        """The hook gets the node's input, and gives what the node would have returned."""

        async def run(state: GraphState, ctx: Context[Any]) -> bool:
            found = await call(hook, self._input(state), ctx=ctx)
            if found is None or found is False:
                return False
            writes = self._runner.returning(
                None if found is True else found, ctx.key, node=self._name
            )
            if self._own in self._runner.needs_goto and not writes.chose:
                raise InvalidValue(
                    "it chooses where the run goes, so its reconcile must return a Command too. "
                    f'Or resolve it with "{GOTO}" in --set'
                )
            state._task(self._own).writes = writes
            return True

        return run

    def undo(self, hook: Function) -> Function:
        """The hook gets the node's input, with what the node has written."""
        runner = self._runner

        async def run(state: GraphState, ctx: Context[Any]) -> None:
            plan, values = state._plan, state._values
            applied = plan.last is not None and not plan.branch
            if applied and not (plan.outward or (plan.last and plan.last.sent)):
                given = runner.input_of(self._name, Task(node=self._own), values, plan)
            elif (task := effect_in(plan)).sent or (task.writes and task.writes.outward):
                given = self._with_update(runner.input_of(self._name, task, values, plan), task)
            else:
                values = runner.apply(values, [*filter(None, [task.writes])], ends_step=False)
                given = runner.input_of(self._name, task, values, plan)
            await call(hook, given, ctx=ctx)

        return run

    def _with_update(self, sent: Any, task: Task) -> Any:
        written = task.writes.update if task.writes else ()
        update = {name: self._runner.fields[name].read(value) for name, value in written}
        if task.writes and task.writes.outward:  # Its update was for the graph around.
            outward = self._runner.fields.tags.read(task.writes.outward).update
            update = dict(outward) if isinstance(outward, dict | BaseModel) else {}
        if isinstance(sent, BaseModel):
            return sent.model_copy(update=update)
        return sent | update if isinstance(sent, dict) else sent

    def shown(self, state: Json) -> dict[str, Json]:
        """What an approval before the node shows: its input, with the last of any messages."""
        runner, tasks = self._runner, plan_of(state).tasks
        if len(tasks) == 1 and tasks[0].sent and tasks[0].node == self._own:
            return {"input": tasks[0].input}
        read = runner.builder.schemas[runner.builder.nodes[self._name].input_schema]
        return {
            name: value[-1:] if runner.fields[name].takes_messages else value
            for name, value in values_of(state).items()
            if name in read
        }

    # For a subgraph

    def entering(self, inner: GraphModel) -> Function:
        return lambda state: inner.lend(inner.first(self._input(state), state._plan.context))[0]

    def leaving(self, inner: Runner) -> Function:
        def output(state: GraphState, final: GraphState) -> None:
            returned: Any
            if final._plan.outward:
                returned = inner.fields.tags.read(final._plan.outward)
                assert isinstance(returned, Command)
            else:
                values = inner.fields.read(final._values)
                names = inner.builder.schemas[inner.builder.output_schema]
                returned = {name: values[name] for name in names if name in values}
                returned = returned.get(ROOT) if ROOT in names else returned
            # Only a message that has no id yet needs the key.
            key = digest(final._values, state._plan.step, state._task(self._own).input)
            state._task(self._own).writes = self._runner.returning(returned, key, node=self._name)

        return output
