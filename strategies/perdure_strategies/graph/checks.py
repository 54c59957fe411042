"""Checks a strategy's definition. Each check yields problems, worded to say how to fix them."""

import inspect
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from perdure_protocol import limits
from perdure_protocol.decisions import person
from perdure_protocol.manifest import BLOCKS, END, START, EdgeSpec, Kind
from perdure_protocol.usage import Budget
from perdure_strategies.graph import nodes
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.message_types import classes_of
from perdure_strategies.graph.nodes import Function, Node
from perdure_strategies.graph.queues import Queue

_NAME = re.compile(rf"(?!\d+$)\w[\w.-]{{0,{limits.NAME_CHARS - 1}}}")
_NAME_RULE = (
    f"use up to {limits.NAME_CHARS} letters, digits, '_', '-' and '.', and not digits alone"
)
_OUTCOMES = {
    "rejected": ("approval",),
    "expired": ("approval", "receive"),
    "error": get_args(Kind),
    "interrupted": BLOCKS,
}
# These are called and never awaited, so an `async def` would silently do nothing.
_PLAIN_FUNCTIONS = {
    "question": ("state",),
    "duration": ("state",),
    "key": ("state",),
    "input": ("state",),
    "output": ("state", "final"),
    "over": ("state",),
    "into": ("state", "results"),
    "on_error": ("item", "error"),
}


def graph_problems(graph: Graph[Any, Any], *, nested: bool) -> Iterator[str]:
    yield from graph._problems
    if not _NAME.fullmatch(graph.name):
        yield f"'{graph.name}' is not a valid name for a strategy: {_NAME_RULE}"
    counts = {
        "version": graph.version,
        "max_steps": graph._max_steps,
        "checkpoint_every": graph._checkpoint_every,
    }
    for option, value in counts.items():
        if not isinstance(value, int) or value < 1:
            yield f"{option} of '{graph.name}' must be a whole number from 1"
    if not isinstance(graph._budget, Budget | None):
        yield f"the budget of '{graph.name}' must be a Budget, such as Budget(tokens=100_000)"
    if nested and (graph._budget or graph._undo_on_failure):
        yield f"'{graph.name}' is nested: set budget and undo_on_failure on the outermost strategy"
    if graph._exclusive is not None and not _is_plain(graph._exclusive, 1):
        yield f"exclusive= of '{graph.name}' must be a plain function of the state alone"
    elif graph._exclusive is not None and nested:
        yield f"'{graph.name}' is nested, so it cannot take turns. Run it with child()"
    if graph._labels is not None and not _is_plain(graph._labels, 1):
        yield f"labels= of '{graph.name}' must be a plain function of the state that gives a dict"
    if graph._lifespan and not inspect.isasyncgenfunction(graph._lifespan):
        yield f"the lifespan of '{graph.name}' must be an `async def` that yields once"
    for edge in graph._edges:
        if edge.when and not _is_plain(edge.when, 1):
            yield f"a when= of '{graph.name}' must be a plain function of the state alone"
        if edge.on not in (None, *_OUTCOMES):
            yield f'on="{edge.on}" is not an outcome. Use one of: {", ".join(_OUTCOMES)}'


def node_problems(node: Node, path: str, graph: Graph[Any, Any]) -> Iterator[str]:
    if node.name in (START, END) or not _NAME.fullmatch(node.name):
        yield f"'{path}' is not a valid name for a node: {_NAME_RULE}"
    yield from _function_problems(node, path)
    if problems := list(_number_problems(node, path)):
        yield from problems
        return  # The checks below assume valid numbers.
    yield from _queue_problems(node, path)
    if isinstance(node, nodes.Activity):
        yield from _activity_problems(node, path)
    match node:
        case nodes.Effect(idempotent=True) if node.reconcile:
            yield f"'{path}' is idempotent, so it is simply retried. Remove reconcile="
        case nodes.Child():
            yield from _child_problems(node, path)
        case nodes.Receive() if node.key is not None and not callable(node.key):
            yield f"the key of '{path}' must be a function of the state, as in key=lambda s: s.id"
        case nodes.Approval():
            yield from _approval_problems(node, path, graph.state)
        case nodes.Receive() if not all(map(is_model, classes_of(node.message))):
            yield f"the message type of '{path}' must be a pydantic BaseModel class, or a union"
        case nodes.Subgraph() | nodes.Map() if not isinstance(node.body, Graph):
            yield f"the body of '{path}' must be a Strategy"
        case nodes.Subgraph(input=None, body=Graph() as body) if (
            body.state is not graph.state or node.output
        ):
            yield f"'{path}' needs input=, or a body on {graph.state.__name__} and no output="
        case nodes.Map():
            if not 1 <= node.concurrency <= limits.CONCURRENCY:
                yield f"concurrency of '{path}' must be from 1 to {limits.CONCURRENCY}"
            if node.on_error not in ("block", "skip") and not callable(node.on_error):
                yield f'on_error of \'{path}\' must be "block", "skip" or a function'
        case nodes.Parallel() if not 1 <= len(node.branches) <= limits.CONCURRENCY:
            yield f"'{path}' must have from 1 to {limits.CONCURRENCY} branches"


def _number_problems(node: Node, path: str) -> Iterator[str]:
    for option in ("retries", "concurrency", "quorum"):
        if not isinstance(count := getattr(node, option, 0), int):
            yield f"{option} of '{path}' must be a whole number"
        elif count < 0:
            yield f"{option} of '{path}' cannot be negative"
    for option in nodes.DURATIONS:
        value, name = getattr(node, option, 0.0), "timeout" if option == "wait" else option
        unset = value is None and option in nodes.OPTIONAL_DURATIONS
        if unset or (option == "duration" and callable(value)):
            continue
        if not isinstance(value, float):
            yield f"{name} of '{path}' must be seconds or a timedelta"
        elif not 0 <= value <= limits.WAIT_SECONDS:
            yield f"{name} of '{path}' must be between zero and a hundred years"


def _function_problems(node: Node, path: str) -> Iterator[str]:
    for option in ("function", "undo", "reconcile", "notify", "recheck"):
        count = 2 if isinstance(node, nodes.Receive) else 1
        if (function := getattr(node, option, None)) is None:
            continue
        if not (accepts(function, count) or accepts(function, count + 1)):
            first = "request" if option == "notify" else "state, message" if count == 2 else "state"
            yield f"the {option} of '{path}' must take ({first}) or ({first}, ctx)"
        elif inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            yield f"the {option} of '{path}' yields, so its body would never run"
    for option, parameters in _PLAIN_FUNCTIONS.items():
        function = getattr(node, option, None)
        if option == "input" and isinstance(node, nodes.Activity):
            continue  # It may take `ctx`.
        if callable(function) and not _is_plain(function, len(parameters)):
            yield f"the {option} of '{path}' must be a plain `def` of ({', '.join(parameters)})"


def _queue_problems(node: Node, path: str) -> Iterator[str]:
    if (given := getattr(node, "queue", None)) is None:
        return
    queue = Queue.of(given)
    rate = 1 if queue.per_second is None else queue.per_second
    if not (isinstance(queue.name, str) and _NAME.fullmatch(queue.name)):
        yield f"the queue of '{path}' needs a valid name: {_NAME_RULE}"
    if not (isinstance(rate, int | float) and 0 < rate < math.inf):
        yield f"per_second of the queue of '{path}' must be a number above zero"
    if getattr(node, "local", False):
        yield f"'{path}' is local, so it runs with the node before it, and cannot have a queue"


def _child_problems(node: nodes.Child, path: str) -> Iterator[str]:
    named = isinstance(node.strategy, str) and _NAME.fullmatch(node.strategy)
    if not (named or isinstance(node.strategy, Graph)):
        yield f"the child of '{path}' must be a Strategy, or the name of one"
    if not callable(node.input) or not (node.output is None or callable(node.output)):
        yield f"input= and output= of '{path}' must be functions"
    if node.output is not None and not node.waits:
        yield f"'{path}' does not wait for its child, so its output= would never be called"


def _activity_problems(node: nodes.Activity, path: str) -> Iterator[str]:
    names = {"activity": node.activity, "task_queue": node.task_queue}
    inputs = {"input": node.input}
    if isinstance(node, nodes.EffectActivity):
        inputs["undo_input"] = node.undo_input
        if node.undo_activity is not None:
            names["undo"] = node.undo_activity
        elif node.undo_input is not None:
            yield f"undo_input= of '{path}' goes with an activity's name as undo="
        if not (isinstance(node.not_done, list) and all(isinstance(e, str) for e in node.not_done)):
            yield f"not_done= of '{path}' must list types of error by name, as in ['CardDeclined']"
    for what, name in names.items():
        if not (isinstance(name, str) and 0 < len(name) <= limits.ID_CHARS and name.isprintable()):
            yield f"the {what} of '{path}' must be a name of 1 to {limits.ID_CHARS} characters"
    for what, function in inputs.items():
        if function is not None and not (accepts(function, 1) or accepts(function, 2)):
            yield f"the {what} of '{path}' must take (state) or (state, ctx)"
    if not (node.output is None or callable(node.output)):
        yield f"the output of '{path}' must be a function of (state, result)"
    if not node.timeout:
        yield f"timeout of '{path}' must be above zero"
    if node.returns is not None and node.output is None:
        yield f"'{path}' has returns= but no output= to take the result"
    try:
        TypeAdapter(node.returns)
    except PydanticUserError:
        yield f"returns= of '{path}' must be a type that JSON can hold"


def _approval_problems(node: nodes.Approval, path: str, state: type[BaseModel]) -> Iterator[str]:
    fields = [node.subject] if node.subject else [*(node.show or []), *node.editable]
    for name in [*fields, *([node.into] if node.into else [])]:
        if not _has_field(state, name):
            yield f"'{path}' names '{name}', which is not a field of {state.__name__}"
    if node.into and node.answer is None:
        yield f"'{path}' has into= but no answer= to put there"
    if node.answer is not None:
        try:
            given = TypeAdapter(node.answer).json_schema().get("type")
            field = state.model_fields.get(node.into or "")
            declared: Any = field.annotation if field else Any
            wanted = TypeAdapter(declared).json_schema().get("type")
        except PydanticUserError:
            yield f"the answer of '{path}' must be a type that JSON can hold"
        else:
            if given and wanted and given != wanted and (given, wanted) != ("integer", "number"):
                yield f"no answer of '{path}' could go into '{node.into}', as their types differ"
    people = {person(name) for name in [*(node.approvers or []), *node.escalate_to]}
    if node.quorum < 1 or (node.approvers is not None and node.quorum > len(people)):
        yield f"the quorum of '{path}' must be from 1 to the number of its approvers"
    if node.quorum > 1 and node.answer is not None:
        yield f"'{path}' has a quorum, whose members could give different answers. Use editable="
    if node.escalate_to and (node.escalate_after is None or node.approvers is None):
        yield f"escalate_to of '{path}' needs escalate_after= and approvers="
    if node.expires is not None and (node.escalate_after or 0) >= node.expires:
        yield f"'{path}' expires before it opens or escalates"


def edge_problems(
    start: str, own: dict[str, Node], edges: dict[str, list[EdgeSpec]]
) -> Iterator[str]:
    """Checks one graph, given the edges out of its START and out of each of its nodes."""
    for source, specs in edges.items():
        fallbacks = Counter(edge.on for edge in specs if not edge.conditional)
        kind = own[source].kind if source in own else None
        for on in dict.fromkeys([None, *(edge.on for edge in specs)]):
            which = f'on="{on}" ' if on else ""
            if fallbacks[on] > 1:
                yield f"'{source}' has {fallbacks[on]} {which}edges with no when=. Keep one"
            elif on is None and not fallbacks[on]:
                yield f"'{source}' has no plain edge to fall back on. Add one, to END if need be"
            elif on in ("error", "interrupted") and kind in BLOCKS and not fallbacks[on]:
                yield f"'{source}' is a block, so one of its {on} edges must have no when="
            elif on == "rejected" and kind and own[source].asks:
                continue
            elif on and kind not in _OUTCOMES.get(on, ()):
                yield f"'{source}' has an {which}edge, but it never has that outcome"
        if _loops_unread(source, own, edges):
            yield (
                f"the interrupted edge of '{source}' leads back to it past no receive node, so the "
                "same message would interrupt it again. Lead it to one"
            )
    targets = {source: {edge.to for edge in specs} for source, specs in edges.items()}
    reached, finishing = {start}, {END}
    while more := {to for source in reached for to in targets.get(source, ())} - reached:
        reached |= more
    while more := {source for source, tos in targets.items() if tos & finishing} - finishing:
        finishing |= more
    for name in own:
        if name not in reached:
            yield f"'{name}' cannot be reached from START. Add an edge to it"
        if name not in finishing and targets[name]:
            yield f"'{name}' has no way to END. Add an edge that leads there"


def _loops_unread(source: str, own: dict[str, Node], edges: dict[str, list[EdgeSpec]]) -> bool:
    reached = [edge.to for edge in edges[source] if edge.on == "interrupted"]
    for name in reached:
        body = getattr(own.get(name), "body", None)
        may_listen = isinstance(body, Graph) and not body._generated
        if name in own and own[name].kind != "receive" and not may_listen:
            reached += [edge.to for edge in edges[name] if edge.to not in reached]
    return source in reached


def migration_problems(graph: Graph[Any, Any], names: set[str]) -> Iterator[str]:
    """`names` are those of all nodes in the graph, nested ones included, relative to it."""
    sources = Counter(migration.from_version for migration in graph._migrations)
    for migration in graph._migrations:
        label = f"the migration of '{graph.name}' from version {migration.from_version}"
        if sources[migration.from_version] > 1:
            yield f"{label} is declared twice"
        if not 1 <= migration.from_version < migration.to_version <= graph.version:
            yield f"{label} must lead to a later version, {graph.version} at most. Raise version="
        if migration.convert and not (
            accepts(migration.convert, 1) or accepts(migration.convert, 2)
        ):
            yield f"{label} must take (old) or (old, inner)"
        if inspect.iscoroutinefunction(migration.convert):
            yield f"{label} must be a plain function: `check` runs it too, so it does no I/O"
        for name in {*migration.catch_up} & {*migration.skip}:
            yield f"{label} lists '{name}' under both catch_up and skip"
        if migration.to_version == graph.version:  # Earlier migrations name nodes of older graphs.
            targets = [to for to in migration.nodes.values() if isinstance(to, str) and to != END]
            for name in [*targets, *migration.catch_up, *migration.skip, *migration.ask_again]:
                if name not in names:
                    yield f"{label} names '{name}', which is not a node of version {graph.version}"


def namesake_problems(graphs: Iterable[Graph[Any, Any]]) -> Iterator[str]:
    """Strategies of one name must share a version, since a run records versions by name."""
    versions: dict[str, object] = {}
    for graph in (graph for graph in graphs if not graph._generated):
        if versions.setdefault(graph.name, graph.version) != graph.version:
            yield f"two strategies named '{graph.name}' differ in version. Give one another name"


def accepts(function: Function, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # A builtin, which has no signature to read.
        return True
    return True


def _is_plain(function: Function, count: int) -> bool:
    return accepts(function, count) and not inspect.iscoroutinefunction(function)


def is_model(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, BaseModel)


def _has_field(model: Any, name: str) -> bool:
    for part in name.split("."):
        if not is_model(model):
            return True  # A dict or a union, whose fields are known only at run time.
        if part not in model.model_fields:
            return False
        model = model.model_fields[part].annotation
    return True
