"""Has LangGraph run one node, or one node's routers, and tells what that wrote.

It compiles two copies of the graph: one with the nodes and no edges, and one with the routers and
idle nodes. A checkpointer of its own makes just one task due, and collects its writes. So a node
gets its config, its runtime, its retries and its `interrupt` from LangGraph itself.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import merge_configs
from langgraph.channels import BaseChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, empty_checkpoint
from langgraph.checkpoint.serde.types import RESUME, TASKS
from langgraph.errors import EmptyChannelError, ParentCommand
from langgraph.graph import START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.runtime import RunControl
from langgraph.types import CachePolicy, Command, Interrupt, Send

Compiled = CompiledStateGraph[Any, Any, Any, Any]

IDLE = "__idle__"
"""A node of both copies that returns what it is told to. The routers of START are its own."""
_TRIAL = "__perdure_trial"


@dataclass
class Trial:
    """What one task is given, and then what came of it."""

    node: str
    values: Mapping[str, Any]
    """Only those that the task asks for are looked up."""
    step: int = 1
    send: Send | None = None
    answers: Sequence[Any] = ()
    config: RunnableConfig = field(default_factory=RunnableConfig)
    context: Any = None
    emit: Callable[[Any], None] | None = None
    around: Callable[[], AbstractContextManager[None]] = nullcontext
    """Makes a context manager for each call of the node's own code."""
    adjust: Callable[[Any], Any] = lambda returned: returned

    returned: Any = None
    """What the node returned. An idle node returns what is here already."""
    handled: bool = False
    """It raised, and the writes are those of its error handler."""
    outward: Command[Any] | None = None
    control: RunControl = field(default_factory=RunControl)
    """By this it may have asked that no further superstep run."""

    _checkpoint: Any = field(default_factory=empty_checkpoint)
    _resumed_id: str | None = None
    _own_ids: list[str] = field(default_factory=list)
    _written: dict[str, Sequence[tuple[str, Any]]] = field(default_factory=dict)
    _ran_a_graph: bool = False

    @property
    def writes(self) -> Sequence[tuple[str, Any]]:
        """If LangGraph's cache had the writes, no code has run to note its task's id."""
        return self._written.get((self._own_ids or [*self._written] or [""])[-1], ())

    @property
    def nested(self) -> bool:
        """It ran a graph or a task of its own, whose progress LangGraph would have saved."""
        return self._ran_a_graph or bool(self._written.keys() - {*self._own_ids})

    @property
    def interrupt(self) -> Interrupt[Any] | None:
        lists = (value for _, value in self.writes if isinstance(value, tuple | list))
        return next((each[0] for each in lists if each and isinstance(each[0], Interrupt)), None)

    @property
    def answers_taken(self) -> int:
        return max((len(value) for name, value in self.writes if name == RESUME), default=0)


def _trial_of(config: Any) -> Trial:
    trial: Trial = config["configurable"][_TRIAL]
    return trial


class OneNode:
    def __init__(self, graph: Compiled, store: Any, *, routers: bool) -> None:
        builder = graph.builder
        copy: Any = StateGraph(
            builder.state_schema,
            builder.context_schema,
            input_schema=builder.input_schema,
            output_schema=builder.output_schema,
        )
        copy.add_node(IDLE, _Node(None))
        copy.add_edge(START, IDLE)
        for name, spec in builder.nodes.items():
            if not spec.is_error_handler:
                node = _Node(None if routers else spec.runnable)
                options = {} if routers else _policies(builder, spec)
                copy.add_node(
                    name, node, input_schema=spec.input_schema, metadata=spec.metadata, **options
                )
        for source, branches in builder.branches.items() if routers else ():
            for branch in branches.values() if source in copy.nodes or source == START else ():
                copy.add_conditional_edges(
                    IDLE if source == START else source, branch.path, branch.ends
                )
        self._graph: Compiled = copy.compile(
            _Saver(self), store=store, cache=graph.cache, interrupt_after="*", name=graph.name
        )
        for name in (*builder.channels, *builder.managed):
            self._graph.channels[name] = _Held()
        self._triggers = {name: self._graph.nodes[name].triggers[0] for name in copy.nodes}
        self._targets: dict[str, str] = {channel: name for name, channel in self._triggers.items()}
        # Otherwise LangGraph would build every field for its own output.
        self._graph.output_channels = self._graph.stream_channels = [self._triggers[IDLE]]
        self._prefix = self._triggers[IDLE].removesuffix(IDLE)

    def target(self, channel: str) -> str | None:
        """The node that a write to this channel makes due."""
        if not channel.startswith(self._prefix):
            return None
        return self._targets.get(channel, channel.removeprefix(self._prefix))

    def run(self, trial: Trial) -> Trial:
        with self._running(trial) as (config, options):
            if trial.answers:
                [task] = self._graph.get_state(config).tasks
                trial._resumed_id = task.id
            for part in self._graph.stream(None, config, **options):
                _show(trial, part)
        return trial

    async def run_async(self, trial: Trial) -> Trial:
        with self._running(trial) as (config, options):
            if trial.answers:
                [task] = (await self._graph.aget_state(config)).tasks
                trial._resumed_id = task.id
            async for part in self._graph.astream(None, config, **options):
                _show(trial, part)
        return trial

    @contextmanager
    def _running(self, trial: Trial) -> Iterator[tuple[RunnableConfig, dict[str, Any]]]:
        modes = ["custom", "messages"] if trial.emit else []
        options = {
            "stream_mode": modes,
            "subgraphs": bool(modes),
            "context": trial.context,
            "control": trial.control,
        }
        try:
            yield merge_configs(trial.config, {"configurable": {_TRIAL: trial}}), options
        except ParentCommand as command:
            trial.outward = command.args[0]
        else:
            assert trial._written, f"LangGraph has not run '{trial.node}'"

    def checkpoint(self, trial: Trial, config: RunnableConfig) -> CheckpointTuple:
        held: dict[str, Any] = {name: _Box(trial.values, name) for name in trial.values}
        held |= {TASKS: [trial.send]} if trial.send else {self._triggers[trial.node]: None}
        versions = {"channel_values": held, "channel_versions": dict.fromkeys(held, 1)}
        checkpoint: Any = {**trial._checkpoint, **versions, "versions_seen": {}}
        answers = [(trial._resumed_id, RESUME, [*trial.answers])] if trial._resumed_id else []
        own: RunnableConfig = {
            "configurable": {
                "thread_id": config["configurable"]["thread_id"],
                "checkpoint_ns": "",
                "checkpoint_id": checkpoint["id"],
            }
        }
        return CheckpointTuple(own, checkpoint, {"step": trial.step - 1}, None, answers)


def _policies(builder: Any, spec: Any) -> dict[str, Any]:
    handler = spec.error_handler_node and builder.nodes[spec.error_handler_node].runnable
    return {name: getattr(spec, name) for name in ("retry_policy", "timeout", "trace_policy")} | {
        "cache_policy": spec.cache_policy and _with_own_keys(spec.cache_policy, spec.runnable),
        "error_handler": handler and _Node(handler, handles_errors=True),
    }


def _with_own_keys(policy: CachePolicy[Any], node: Any) -> CachePolicy[Any]:
    """A native entry holds the node's routes too, so the two kinds must not meet."""
    code = vars(node).get("func") or vars(node).get("afunc") or type(node)
    prefix = f"perdure:{getattr(code, '__module__', '')}.{getattr(code, '__qualname__', '')}:"

    def key(input: Any) -> str | bytes:
        own: str | bytes = policy.key_func(input)
        return prefix + own if isinstance(own, str) else prefix.encode() + own

    return replace(policy, key_func=key)


def _show(trial: Trial, part: Any) -> None:
    if trial.emit is not None:
        _, mode, data = part
        if mode == "custom":
            trial.emit(data)
        elif isinstance(data[0], AIMessage) and data[0].text:
            trial.emit(str(data[0].text))


class _Node(Runnable[Any, Any]):
    def __init__(self, own: Any, *, handles_errors: bool = False) -> None:
        self._own, self._handles_errors = own, handles_errors
        # LangGraph's cache keeps a node's writes under these names, and clears them by the same.
        held = {} if isinstance(own, RunnableLambda) else getattr(own, "__dict__", {})
        for name in ("__module__", "__qualname__"):
            setattr(self, name, getattr(held.get("func"), name, None))

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._watched(config) as trial:
            if self._own is not None:
                trial.returned = trial.adjust(self._own.invoke(input, config, **kwargs))
        return trial.returned

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._watched(config) as trial:
            if self._own is not None:
                trial.returned = trial.adjust(await self._own.ainvoke(input, config, **kwargs))
        return trial.returned

    @contextmanager
    def _watched(self, config: Any) -> Iterator[Trial]:
        trial = _trial_of(config)
        trial._own_ids.append(config["metadata"]["langgraph_checkpoint_ns"].rpartition(":")[2])
        trial.handled = self._handles_errors
        with nullcontext() if self._handles_errors else trial.around():
            yield trial


@dataclass
class _Box:
    values: Mapping[str, Any]
    name: str


class _Held(BaseChannel[Any, Any, Any]):
    """Holds a value and ignores writes, so that no reducer runs a second time."""

    def __init__(self, box: _Box | None = None) -> None:
        super().__init__(Any)
        self._box = box

    @property
    def ValueType(self) -> Any:
        return Any

    @property
    def UpdateType(self) -> Any:
        return Any

    def from_checkpoint(self, checkpoint: Any) -> Self:
        return type(self)(checkpoint if isinstance(checkpoint, _Box) else None)

    def checkpoint(self) -> _Box | None:
        return self._box

    def get(self) -> Any:
        if self._box is None:
            raise EmptyChannelError
        return self._box.values[self._box.name]

    def is_available(self) -> bool:
        return self._box is not None

    def update(self, values: Sequence[Any]) -> bool:
        return False


class _Saver(BaseCheckpointSaver[int]):
    """Saves nothing. A graph that a node calls by hand inherits it, and so begins afresh."""

    def __init__(self, owner: OneNode) -> None:
        super().__init__()
        self._owner = owner

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if config["configurable"].get("checkpoint_ns"):
            _trial_of(config)._ran_a_graph = True
            return None
        return self._owner.checkpoint(_trial_of(config), config)

    def put(self, config: RunnableConfig, *_: Any, **__: Any) -> RunnableConfig:
        return config

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        if not config["configurable"].get("checkpoint_ns"):
            _trial_of(config)._written[task_id] = [*writes]

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def aput(self, config: RunnableConfig, *_: Any, **__: Any) -> RunnableConfig:
        return config

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self.put_writes(config, writes, task_id)
