"""Runs the nodes and routers of one graph for the core, and stores what they write."""

import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import count
from types import SimpleNamespace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.errors import is_invalid_resume
from langgraph.graph import END, START
from langgraph.types import Command, Interrupt, Send, TimeoutPolicy
from pydantic_core import to_jsonable_python

from perdure.adapters.langgraph.fields import ROOT, Fields, Visible, as_messages
from perdure.adapters.langgraph.one_node import IDLE, Compiled, OneNode, Trial
from perdure.adapters.langgraph.reading_code import words_in
from perdure.adapters.langgraph.watcher import Watcher
from perdure.adapters.options import Declared
from perdure_activities.user_code import call
from perdure_protocol import manifest
from perdure_protocol.decisions import Terms
from perdure_protocol.errors import InvalidValue, PermanentError
from perdure_protocol.patches import overlay
from perdure_protocol.records import Json, digest
from perdure_protocol.supersteps import APPROVAL, GOTO, Plan, Task, Writes
from perdure_strategies.context import Context
from perdure_strategies.graph import questions
from perdure_strategies.graph.framework import Values
from perdure_strategies.state.values import with_sets_sorted

_QUESTION = "The run waits for your answer."
_ASKS_INSIDE = (
    "it calls interrupt() in or after a graph or a task that it runs by itself, which would run "
    "again. Add that graph as a node, or ask in a node of its own"
)
DRAINS = "calls request_drain(), which is not supported. Call interrupt(), or use `perdure pause`"
_NEVER_THE_SAME = (
    "it gives interrupt() another value each time that it runs, so no answer could hold for what "
    "the person saw. Work out the value in an earlier node"
)


def node_name(name: str) -> str:
    """The name that Perdure gives a node. LangGraph allows more."""
    name = re.sub(r"[^\w.-]", "_", str.__str__(name))
    taken = name in (manifest.START, manifest.END, manifest.FAN_OUT) or name.endswith(APPROVAL)
    return f"_{name}_" if taken or not re.match(r"(?!\d+$)\w", name) else name


@dataclass(frozen=True)
class Setting:
    """How a graph would be invoked."""

    config: RunnableConfig
    context: Any
    store: Any
    declared: Declared
    asynchronous: bool
    stream: bool
    max_steps: int
    is_nested: bool = False


class Runner:
    """It is the graph's `Framework`. Its own methods take LangGraph's names for nodes."""

    def __init__(self, graph: Compiled, setting: Setting) -> None:
        self.graph, self.builder, self.setting = graph, graph.builder, setting
        self.fields = Fields(graph.builder)
        self._theirs = {node_name(name): name for name in (START, *self.builder.nodes)}
        self.needs_goto: set[str] = set()
        """The nodes that may say where to go by a `Command`, under Perdure's names."""

    @cached_property
    def _nodes(self) -> OneNode:
        return OneNode(self.graph, self.setting.store, routers=False)

    @cached_property
    def _routers(self) -> OneNode:
        return OneNode(self.graph, self.setting.store, routers=True)

    # The core's side

    def apply(self, values: Values, writes: Sequence[Writes], *, ends_step: bool) -> Values:
        return self.fields.apply(values, writes, ends_step=ends_step)

    def accumulates(self, field: str) -> bool:
        return self.fields.accumulates(field)

    def own_name(self, node: str) -> str:
        return self._theirs.get(node, node)

    def takes(self, field: str) -> bool:
        return field in self.builder.schemas[self.builder.input_schema]

    def may_send_to(self, node: str) -> bool:
        name, builder = self.own_name(node), self.builder
        routers = (router for each in builder.branches.values() for router in each.values())
        code: list[Any] = [r.path for r in routers if r.ends is None or name in r.ends.values()]
        code += [spec.runnable for spec in builder.nodes.values() if name in (spec.ends or [name])]
        return any("Send" in words_in(each) for each in code)

    def has_routers(self, node: str) -> bool:
        return bool(self.builder.branches.get(self._theirs.get(node, "")))

    async def route(self, values: Values, plan: Plan, task: Task, ctx: Context[Any]) -> list[Task]:
        assert task.writes is not None
        node = IDLE if (name := self._theirs[task.node]) == START else name
        watcher = Watcher(ctx, None, self.setting.declared)
        trial = self.trial(node, values, plan, ctx, watcher)
        trial.send, trial.returned = Send(node, None), self.fields.tags.read(task.writes.extra)
        if ROOT in self.fields:
            trial.returned = None
        with watcher.gate:
            await self._run(self._routers, trial, ctx)
        if trial.interrupt:
            raise PermanentError("its router calls interrupt(). Ask in a node")
        for name in _in_place(trial):
            raise PermanentError(f"its router changes field '{name}' in place. Do that in a node")
        return self._tasks(trial)

    def resolved(self, values: Values, node: str, changes: dict[str, Json]) -> Writes:
        changes = dict(changes)
        if (goto := changes.pop(GOTO, None)) is None and node in self.needs_goto:
            raise InvalidValue(
                f"'{node}' chooses where the run goes. Say where with \"{GOTO}\": a node, a list "
                f'of them, or "{END}"'
            )
        targets = [goto] if isinstance(goto, str) else goto or []
        if not (isinstance(targets, list) and {*map(str, targets)} <= {*self.builder.nodes, END}):
            raise InvalidValue(f'"{GOTO}" takes some of: {", ".join([*self.builder.nodes, END])}')
        changed, update = overlay(values, changes), {}
        for name in (name.partition(".")[0] for name in changes):
            if name not in self.fields or (self.accumulates(name) and name not in changes):
                raise InvalidValue(f"'{name[:100]}' is no field, or takes only a whole update")
            update[name] = self.fields[name].read(changed[name])
        command: Any = Command(update=update.get(ROOT, update or None), goto=targets)
        try:
            self.apply(
                values, [writes := self.returning(command, uuid.uuid4().hex)], ends_step=True
            )
        except InvalidValue:
            raise
        except Exception as error:
            raise InvalidValue(f"its reducer raised {error!r}") from error
        return writes

    # Running a node

    def trial(
        self, node: str, values: Values, plan: Plan, ctx: Context[Any], watcher: Watcher
    ) -> Trial:
        setting, own = self.setting, self.fields.tags.read(plan.context)
        thread: RunnableConfig = {"configurable": {"thread_id": ctx.run_id}}
        return Trial(
            node,
            self.visible(values, plan, resumes=bool(ctx._answers)),
            step=plan.step,
            config=merge_configs(thread, setting.config, {"callbacks": [watcher]}),
            context=next((each for each in (own, setting.context) if each is not None), ctx.deps),
            emit=(lambda data: ctx.emit(_plain(data))) if setting.stream else None,
        )

    def visible(self, values: Values, plan: Plan, *, resumes: bool = False) -> Visible:
        """LangGraph allows its steps anew after each interrupt."""
        resumed = plan.step if resumes else plan.resumed
        steps = SimpleNamespace(
            step=plan.step, stop=self.setting.max_steps + resumed + bool(resumed)
        )
        managed = {name: kind.get(steps) for name, kind in self.builder.managed.items()}  # type: ignore[arg-type]
        return self.fields.read(values, managed)

    def input_of(self, node: str, task: Task, values: Values, plan: Plan) -> Any:
        """What LangGraph would call the node with."""
        if task.sent:
            return self.fields.tags.read(task.input)
        visible, proc = self.visible(values, plan), self.graph.nodes[node]
        if isinstance(proc.channels, str):
            return visible.get(proc.channels)
        given = {name: visible[name] for name in proc.channels if name in visible}
        return proc.mapper(given) if proc.mapper else given

    def send(self, node: str, task: Task, given: Any) -> Send:
        return Send(node, given, timeout=task.options and TimeoutPolicy(**task.options))

    async def run(
        self, make: Callable[[], Trial], ctx: Context[Any], *, is_effect: bool, **about: Json
    ) -> tuple[Trial, Writes]:
        """Runs trials from `make` until one ends with no question. Call it in the gate.

        Each request shows `about` too.
        """
        trial = await self._answered(make, ctx, about)
        if not is_effect:
            questions.require_heeded(ctx)
        writes = self._writes(trial, ctx.key)
        writes.resumed, writes.replaced = bool(trial.answers), _in_place(trial)
        return trial, writes

    def returning(self, returned: Any, key: str, *, node: str = IDLE) -> Writes:
        """The writes of a node that has returned this."""
        config: RunnableConfig = {"configurable": {"thread_id": key}}
        trial = Trial(IDLE, {}, send=Send(IDLE, None), config=config, returned=returned)
        return self._writes(replace(self._nodes.run(trial), node=node), key)

    async def _answered(
        self, make: Callable[[], Trial], ctx: Context[Any], about: dict[str, Json]
    ) -> Trial:
        """LangGraph would give an answer to whatever is asked now. So the node is first run up to
        each question, to see that it is the one that was answered."""
        answers: list[Any] = []
        terms = None
        while True:
            try:
                trial = await self._run(self._nodes, replace(make(), answers=answers), ctx)
            except Exception as error:
                if terms is None or not is_invalid_resume(error):
                    raise
                raise questions.ask_again(ctx, terms) from error
            if (asked := trial.interrupt) is None:
                return trial
            if trial.nested or trial.answers_taken < len(answers):
                raise PermanentError(_ASKS_INSIDE)
            try:
                answers = [*answers, questions.ask(ctx, terms := _terms(asked, about)).answer]
            except questions.Asking as asking:
                if not asking.again:
                    raise
                trial = await self._run(self._nodes, replace(make(), answers=answers), ctx)
                if trial.interrupt is None:
                    return trial
                if _terms(trial.interrupt, about).binding == asking.terms.binding:
                    raise
                raise PermanentError(_NEVER_THE_SAME) from None

    async def _run(self, graph: OneNode, trial: Trial, ctx: Context[Any]) -> Trial:
        if self.setting.asynchronous:
            await graph.run_async(trial)
        else:
            await call(graph.run, trial, ctx=ctx)
        if trial.control.drain_requested:
            raise PermanentError(f"it {DRAINS}")
        return trial

    def _writes(self, trial: Trial, key: str) -> Writes:
        if trial.outward is not None:
            if not self.setting.is_nested:
                raise PermanentError("it returned a Command for a parent, and its graph has none")
            return Writes(outward=self.fields.tags.write(replace(trial.outward, graph=None)))
        ids, writes = _ids(key), Writes(goto=self._tasks(trial), follows_edges=not trial.handled)
        for name, value in (write for write in trial.writes if write[0] in self.fields):
            field = self.fields[name]
            value = as_messages(value, ids) if field.takes_messages else value
            writes.update.append((name, field.write(value)))
        returned = trial.returned if isinstance(trial.returned, list | tuple) else [trial.returned]
        writes.chose = any(isinstance(each, Command) for each in returned)
        if isinstance(trial.returned, dict) and self.has_routers(node_name(trial.node)):
            seen = self.builder.schemas[self.builder.nodes[trial.node].input_schema]
            extra = {name: each for name, each in trial.returned.items() if name not in seen}
            writes.extra = {} if ROOT in self.fields else self._stored("its result", extra)
        return writes

    def _tasks(self, trial: Trial) -> list[Task]:
        found = []
        for channel, value in trial.writes:
            if isinstance(value, Send) and channel not in self.fields:
                sent = self._stored(f"what it sends to '{value.node}'", value.arg)
                found.append(Task(node=node_name(value.node), sent=True, input=sent))
                found[-1].options = value.timeout and asdict(value.timeout)
            elif (target := self._nodes.target(channel)) is not None:
                found.append(Task(node=node_name(target)))
        return found

    def _stored(self, what: str, value: Any) -> Json:
        try:
            return self.fields.tags.write(value)
        except InvalidValue as error:
            raise InvalidValue(f"{what} {error}") from None


def _in_place(trial: Trial) -> Values:
    assert isinstance(trial.values, Visible)
    return trial.values.changed_in_place()


def _ids(key: str) -> Iterator[str]:
    """For messages. They follow from the visit, so that a replay gives the same."""
    return (str(uuid.uuid5(uuid.NAMESPACE_OID, digest(key, number))) for number in count())


def _plain(value: Any) -> Json:
    return with_sets_sorted(to_jsonable_python(value, fallback=repr, bytes_mode="base64"), value)


def _terms(asked: Interrupt[Any], about: dict[str, Json]) -> Terms:
    value = _plain(asked.value)
    question = value.get("question") if isinstance(value, dict) else value
    return Terms(
        question=question if isinstance(question, str) else _QUESTION,
        shown={"value": value, **about},
        answer_schema=asked.response_schema or {},
    )
