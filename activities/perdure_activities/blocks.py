"""The tasks that enter and leave a subgraph, a map, a parallel block or a fan-out."""

from itertools import islice
from typing import Any

from perdure_activities import fan_outs
from perdure_activities.approvals import stale_approval
from perdure_activities.work import Work
from perdure_protocol import jobs, limits, patches
from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import END, START, join, leaf, parent
from perdure_protocol.position import INTERRUPTED, ChildResult
from perdure_protocol.records import Json, digest
from perdure_protocol.results import Faulted, Opened, Result
from perdure_protocol.values import Handle
from perdure_strategies.agents.calls import Call
from perdure_strategies.graph import nodes
from perdure_strategies.state.merging import joined

Block = nodes.Subgraph | nodes.Map | nodes.Parallel | nodes.FanOut


async def open_block(work: Work[Block], task: jobs.Open) -> Result:
    node, name, program = work.node, work.place.node, work.program
    if isinstance(node, nodes.FanOut):
        return fan_outs.open_branches(work)
    entry = join(name, START)
    shares_state = isinstance(node, nodes.Subgraph) and node.input is None
    if shares_state and not task.grants and (first := _only_way(work, entry)):
        return Opened(firsts=[first])
    state = work.state()
    if stale := await stale_approval(work, task.grants, state):
        return stale
    # The items of a map read the state around them, so a branch must hold its values for them.
    whole = work.place.base is not None and isinstance(node, nodes.Map)
    refreshed = work.changed(work.saved(state)[0], whole=whole) if task.grants or whole else None
    if isinstance(node, nodes.Parallel):
        branches = [route.to for route in program.routes[entry]]
        return Opened(source=work.place.state, count=len(branches), firsts=branches)
    if isinstance(node, nodes.Map):
        items = list(islice(node.over(state), limits.MAP_ITEMS + 1))
    elif node.input is not None:
        items = [node.input(state)]
    else:
        return Opened(firsts=[program.choose(entry, state) or END])
    if len(items) > limits.MAP_ITEMS:
        raise InvalidValue(f"a map takes at most {limits.MAP_ITEMS} items. Loop over batches")
    model = program.models[name]
    for item in items:
        if not isinstance(item, model.cls):
            raise InvalidValue(
                f"its body takes a {model.cls.__name__}, not a {type(item).__name__}"
            )
    saved = [model.save(item) for item in items]
    firsts = [program.choose(entry, item) or END for _, item in saved]
    lean = work.place.lean or len(items) > limits.INLINE_ITEMS
    acts = isinstance(node, nodes.Map) and program.manifest.acts(name)
    return Opened(
        state=refreshed,
        marks=[_mark(value, item) for value, item in saved] if acts else [],
        source=work.states.save([value for value, _ in saved], None, lean=lean),
        count=len(items),
        firsts=firsts if len(set(firsts)) > 1 else firsts[:1],
    )


def _mark(value: Json, item: object) -> str:
    gist = item.gist(value) if isinstance(item, Call) else value
    return digest(gist)[: limits.ITEM_MARK_CHARS]


async def join_block(work: Work[Block], task: jobs.Join) -> Result:
    node = work.node
    if task.error is not None:
        return work.stepped(work.state(), on="error", error=task.error) or Faulted(error=task.error)
    if isinstance(node, nodes.FanOut):
        return await fan_outs.gather(work, task)
    if task.source is None:
        following = _only_way(work, work.place.node)
        return work.result(work.before, following) if following else work.finished(work.state())
    if isinstance(node, nodes.Parallel):
        return work.finished(work.state(_merged(work, task.source, task.results)))
    results = [_result(work, task.source.item(i), each) for i, each in enumerate(task.results)]
    state = work.state(_with_writes(work, results) if _of_calls(work) else None)
    if isinstance(node, nodes.Map) and node.into is not None:
        node.into(state, [result for result in results if result is not None])
    elif isinstance(node, nodes.Subgraph) and node.output is not None:
        node.output(state, results[0])
    return await work.concluded(state)


async def interrupt(work: Work[Block], task: jobs.Interrupt) -> Result:
    state = work.state()
    at = task.at
    while at != work.place.node:  # A planner and the agent inside it each close their own turn.
        if agent := work.program.graphs[parent(at)]._conversation:
            shown = await work.world.cut_output(task.key) if task.key and agent.stream else ""
            agent.break_off(state, leaf(at), shown)
        at = parent(at)
    value, state = work.saved(state)
    following = work.program.choose(work.place.node, state, "interrupted") or task.back
    assert following is not None  # A block's last `interrupted` edge has no condition.
    return work.result(value, following, interrupted=True)


def _only_way(work: Work[Block], source: str) -> str | None:
    """Where the run goes from `source`, if no condition needs the state to tell."""
    routes = [route for route in work.program.routes[source] if route.on is None]
    return routes[0].to if len(routes) == 1 and routes[0].when is None else None


def _result(work: Work[Block], item: Handle, result: ChildResult) -> Any:
    model, load = work.program.models[work.place.node], work.states.loaded
    if result.state is not None:
        return model.load(load(result.state))
    if _of_calls(work):
        (call := model.load(load(item))).drop(never_ran=result.error == INTERRUPTED)
        return call
    substitute = getattr(work.node, "on_error", None)
    return substitute(model.load(load(item)), result.error) if callable(substitute) else None


def _of_calls(work: Work[Block]) -> bool:
    return isinstance(work.node, nodes.Map) and work.node.of_calls


def _with_writes(work: Work[Block], calls: list[Call]) -> Any:
    """The state with what an agent's tool calls wrote to it. None if they wrote nothing."""
    written = {f"{work.ctx.node}[{i}]/{c.tool}": c.writes for i, c in enumerate(calls) if c.wrote}
    if not written:
        return None
    again = f"`perdure rollback {work.attempt.run_id} --to {parent(work.ctx.node)}/model`"
    try:
        copies = {name: each.made_to(work.before, work.model) for name, each in written.items()}
    except patches.Conflict as conflict:
        raise InvalidValue(
            f"a call changed '{conflict.place}', and that has had another value since. Say how to "
            f"join the two, with Merge on that field, and redeploy. Or use {again}, with --set of "
            "the value that the call saw"
        ) from None
    except InvalidValue as error:
        raise InvalidValue(f"{error}. Ask the model again with {again}") from None
    try:
        merged = joined(work.model, work.before, copies)
    except patches.Conflict as conflict:
        raise InvalidValue(
            f"the calls '{conflict.first}' and '{conflict.second}' both changed "
            f"'{conflict.place}', in different ways. Say how to join them, with Merge on that "
            f"field, and redeploy. Or ask the model again with {again}"
        ) from None
    return work.model.store(work.model.recheck(merged, work.before))


def _merged(work: Work[Block], base: Handle, results: list[ChildResult]) -> Any:
    name, load = work.place.node, work.states.loaded
    # A catch-up or a --set may have changed the outer state while the branches ran.
    branches = {work.ctx.node: work.before}
    for route, result in zip(work.program.routes[join(name, START)], results, strict=True):
        branches[leaf(route.to)] = load(result.state or base)
    try:
        merged = joined(work.model, load(base), branches)
    except InvalidValue as error:
        again = f"perdure rollback {work.attempt.run_id} --to {work.ctx.node}"
        raise InvalidValue(f"{error} Then run the branches again with `{again}`") from None
    return work.model.store(work.model.recheck(merged, work.before))
