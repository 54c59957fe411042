"""What a replay compares for each kind of task.

Each step starts from its recorded state. Until the first difference, that is the very state to
which the new code would have come from the run's input.
"""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from perdure_activities import blocks, calls, children, fan_outs, waits
from perdure_activities.migrating import first_state
from perdure_activities.peers import ChildView
from perdure_activities.work import Work
from perdure_protocol import jobs, limits, results
from perdure_protocol.decisions import time_text
from perdure_protocol.manifest import START, join, parent
from perdure_protocol.position import CallEnd, ChildResult
from perdure_protocol.records import Json
from perdure_protocol.usage import Usage
from perdure_protocol.values import Handle
from perdure_protocol.waitlists import key_text
from perdure_strategies.agents.agent import Agent
from perdure_strategies.agents.calls import Call
from perdure_strategies.graph import nodes
from perdure_strategies.migration.chain import Chain
from perdure_workflows.replay import decisions, plain_nodes
from perdure_workflows.replay.findings import Differs
from perdure_workflows.replay.step import Step

_CALL_FIELDS = ("tool", "arguments", "needs_approval", "error")
# The failures of a child's node that are not those of its `output=`.
_OF_THE_CHILD = re.compile(r"Child(Failed|Canceled|Rejected|NotFound)|OtherVersion")


async def check(step: Step) -> None:
    """Raises Differs or Unmovable."""
    task = step.job.task
    if not isinstance(task, jobs.Bind):
        await step.arrive()
    await _CHECKS[type(task)](step, task)


def _left(work: Work[Any], result: results.Result) -> Json:
    assert isinstance(result, results.Stepped)
    return work.states.loaded(result.state or work.place.state)


async def _bind(step: Step, task: jobs.Bind) -> None:
    bound = step.job.result
    assert isinstance(bound, results.Bound)
    first = await step.after()

    async def validate() -> Json:
        return await first_state(step.program, task, task.input.value, limits.MIGRATION_SECONDS)

    # A default that is another each time was part of the input.
    await step.judge.compare("state", validate, step.after, doubts_chance=False)
    await step.routes.compare(START, first, bound.next)


async def _node(step: Step, task: jobs.RunNode) -> None:
    if isinstance(step.node, nodes.Activity):
        await _activity(step, step.node, task.call_end)
    else:
        await plain_nodes.check(step)


async def _effect(step: Step, task: jobs.RunEffect) -> None:
    if not (task.doubt or task.call_end or task.kept):
        await decisions.check_grants(step, task.grants)
    if step.job.result is None:
        step.judge.unknown.append("Its result came late, and where that led is not recorded.")
    elif isinstance(step.node, nodes.Activity):
        await _activity(step, step.node, None if task.resolved is not None else task.call_end)
    else:
        started = getattr(step.job.result, "fate", None) == "done"
        if task.child and step.reruns and (started or step.judge.failure):
            await _child_input(step, task.child)
        elif parent(step.place.node) in step.program.supersteps:
            await _recorded_writes(step)
        elif step.reruns:
            await step.compare_outcome()
        await step.compare_route()


async def _recorded_writes(step: Step) -> None:
    """In supersteps, what an effect returned goes through the new reducers and routers."""

    async def advance(work: Work[Any]) -> Json:
        await work.advance(state := fan_outs.as_recorded(work, await step.after()))
        return work.saved(state)[0]

    if isinstance(step.job.result, results.Stepped):
        await step.compare_action(advance)


async def _activity(step: Step, node: nodes.Activity, end: CallEnd | None) -> None:
    async def arguments(work: Work[Any]) -> Json:
        return (await calls.prepared(work, node.input, work.state())).arguments

    async def output(work: Work[Any]) -> Json:
        assert end is not None
        return work.saved(calls.with_output(work, node, end))[0]

    if isinstance(result := step.job.result, results.Prepared) and step.reruns:
        await step.compare("input", arguments, result.arguments)
    elif end is not None and end.error is None:
        await step.compare_action(output)
    await step.compare_route()


async def _child_input(step: Step, run_id: str) -> None:
    node, child = step.node, step.replay.recording.children.get(run_id)
    assert isinstance(node, nodes.Child)

    async def given(work: Work[Any]) -> Json:
        return children.first_state(node, work.state())

    if step.judge.failure:
        await step.judge.outcome(lambda: step.run(given))
        return
    if child is None:
        step.judge.unknown.append(f"Its child, run {run_id}, can no longer be read.")
        return

    async def expect(afresh: bool) -> Json:
        if (program := children.program_of(node)) is None:
            return child.input
        return Chain(child.input_versions, program).convert("", child.input, {}).new

    await step.judge.compare("input", lambda: step.run(given), expect)


async def _look(step: Step, task: jobs.LookAtChild) -> None:
    node, result = step.node, step.job.result
    assert isinstance(node, nodes.Child)
    child, told = step.replay.recording.children.get(task.child.id), task.outcome

    async def output(work: Work[Any]) -> Json:
        assert node.output is not None and found is not None
        node.output(state := work.state(), await children.final_state(work, found))
        return work.saved(state)[0]

    found = None
    if told and told.final:
        found = ChildView("completed", None, Usage(), False, told.versions, final=told.final.value)
    elif child and child.manifest and child.final is not None:
        manifest = child.manifest
        found = ChildView(
            "completed", None, Usage(), False, manifest.versions, manifest, child.final
        )
    failure = step.judge.failure
    completed = (
        not _OF_THE_CHILD.fullmatch(failure.type)
        if failure
        else isinstance(result, results.Stepped)
    )
    if completed and node.output:
        if found is not None:
            await step.compare_action(output)
        elif step.reruns:
            step.judge.unknown.append(f"Its child, run {task.child.id}, can no longer be read.")
    await step.compare_route()


async def _deliver(step: Step, task: jobs.Deliver) -> None:
    node, waited_ms = step.node, step.job.waited_ms
    assert isinstance(node, nodes.Receive)
    wait_was = step.translation.old.nodes[step.job.place.node].wait_seconds
    if task.message is None and task.event is not None:
        step.judge.unknown.append("It did not take an event, and history has only those it took.")
        return
    if task.message is None:
        if wait_was is not None and not isinstance(step.job.result, results.NotYet):
            decisions.in_time(node.wait, round(wait_was * 1000), came=False)
        await step.compare_route("expired")
        return
    take = partial(step.program.take, step.place.node, task.message.value, task.type)

    async def deliver(work: Work[Any]) -> Json:
        await work.change(node.function, state := work.state(), take())
        return work.saved(state)[0]

    if isinstance(step.job.result, results.Refused | results.NotTaken):
        with suppress(Exception):  # A validator may raise anything at a message of another type.
            take()
            raise Differs("It now takes a message that it did not take.")
        return
    if waited_ms is not None and node.wait != wait_was:
        decisions.in_time(node.wait, waited_ms, came=True)
    if step.reruns and step.job.place.node in step.replay.spenders:
        step.judge.unknown.append(plain_nodes.MAY_ASK_A_MODEL)
    else:
        await step.compare_action(deliver)
    await step.compare_route()


async def _key(step: Step, task: jobs.FindKey) -> None:
    async def key(work: Work[Any]) -> Json:
        return work.node.key and key_text(work.node.key(work.state()))

    if step.reruns:
        await step.compare("key", key, getattr(step.job.result, "key", None))


async def _sleep(step: Step, task: jobs.StartSleep) -> None:
    async def end(work: Work[Any]) -> Json:
        sleeping = await waits.start_sleep(work, task)
        assert isinstance(sleeping, results.Sleeping)
        return time_text(sleeping.until_ms)

    if step.reruns:
        await step.compare("time", end, time_text(getattr(step.job.result, "until_ms", 0)))


async def _wake(step: Step, task: jobs.EndSleep) -> None:
    await step.compare_route()


async def _interrupt(step: Step, task: jobs.Interrupt) -> None:
    await step.compare_route("interrupted", otherwise=step.translation.node(task.back or ""))


async def _open(step: Step, task: jobs.Open) -> None:
    node, result, block = step.node, step.job.result, step.job.place.node
    translation, entry = step.translation, join(step.place.node, START)
    opened = result if isinstance(result, results.Opened) else None
    await decisions.check_grants(step, task.grants)
    if isinstance(result, results.ApprovalStale) or isinstance(node, nodes.FanOut):
        return
    if isinstance(node, nodes.Parallel):
        was = opened.firsts if opened else []
        now = [route.to for route in step.program.routes[entry]]
        if opened and {*map(translation.node, was)} != {*now}:
            raise Differs(f"Its branches were {', '.join(was)}, and are now {', '.join(now)}.")
        return
    of_calls = getattr(node, "of_calls", False)

    async def recorded(afresh: bool) -> list[Json]:
        if opened is None or opened.source is None:
            return []
        items = await translation.recorded(opened.source)
        return [await translation.converted(block, item, afresh=afresh) for item in items]

    def shown(items: list[Json]) -> Json:
        if of_calls:
            return [{name: call.get(name) for name in _CALL_FIELDS} for call in items]
        return items if isinstance(node, nodes.Map) else next(iter(items), None)

    async def items(work: Work[Any]) -> Json:
        made = await blocks.open_block(work, jobs.Open())
        assert isinstance(made, results.Opened)
        return shown(work.states.loaded(made.source) if made.source else [])

    async def expect(afresh: bool) -> Json:
        return shown(await recorded(afresh))

    if opened and opened.state:  # A recheck had refreshed it.
        step.place.state = Handle(value=await step.after())
    is_raw = of_calls and step.job.format == 1
    with step.judge.at_most_unknown("format 1 ran no validator on them" if is_raw else None):
        if step.reruns:
            await step.judge.compare("input", lambda: step.run(items), expect)
    if opened is not None:
        states = await recorded(False) if opened.source else [await step.after()]
        for index, state in enumerate(states):
            await step.routes.compare(entry, state, opened.firsts[index % len(opened.firsts)])


async def _join(step: Step, task: jobs.Join) -> None:
    translation, block = step.translation, step.job.place.node

    async def converted(handle: Handle | None) -> Handle | None:
        return handle and Handle(value=await translation.state(block, handle))

    if isinstance(step.node, nodes.FanOut):
        await _gather(step, task)
    elif task.error is None and task.source is not None:
        ends = [ChildResult(state=await converted(e.state), error=e.error) for e in task.results]
        if isinstance(step.node, nodes.Parallel):
            source = await converted(task.source)
            order = [translation.node(edge.to) for edge in translation.old.graphs[block].entry]
            routes = step.program.routes[join(step.place.node, START)]
            ends = [ends[order.index(e.to)] if e.to in order else ChildResult() for e in routes]
        else:
            firsts = await translation.recorded(task.source)
            source = Handle(value=[await translation.converted(block, each) for each in firsts])

        async def merge(work: Work[Any]) -> Json:
            return _left(
                work, await blocks.join_block(work, jobs.Join(source=source, results=ends))
            )

        is_old = getattr(step.node, "of_calls", False) and step.is_converted
        with step.judge.at_most_unknown(
            "tools wrote to an old version's state" if is_old else None
        ):
            _check_writes(step, ends)
            await step.compare_action(merge)
    await step.compare_route()


async def _gather(step: Step, task: jobs.Join) -> None:
    place, ends = step.job.place, []
    for state in filter(None, (result.state for result in task.results)):
        value = await step.translation.state(parent(place.node), state, base=place.state)
        ends.append(ChildResult(state=Handle(value=value)))

    async def gather(work: Work[Any]) -> Json:
        return _left(work, await fan_outs.gather(work, jobs.Join(results=ends)))

    await step.compare_action(gather)


def _check_writes(step: Step, ends: list[ChildResult]) -> None:
    agent = step.program.graphs[parent(step.place.node)]._conversation
    if not (isinstance(agent, Agent) and step.reruns):
        return
    for call in (Call.model_validate(end.state.value) for end in ends if end.state):
        tool = agent.toolbox.local.get(call.tool)
        for _, [field, *_], *_ in call.writes.patch:
            if tool and field not in tool.writes:
                raise Differs(f"Tool '{call.tool}' wrote '{field}', which its writes= now lacks.")


_CHECKS: dict[type, Callable[[Step, Any], Awaitable[None]]] = {
    jobs.Bind: _bind,
    jobs.RunNode: _node,
    jobs.RunEffect: _effect,
    jobs.LookAtChild: _look,
    jobs.Ask: decisions.ask,
    jobs.ApplyDecision: decisions.decide,
    jobs.Deliver: _deliver,
    jobs.FindKey: _key,
    jobs.StartSleep: _sleep,
    jobs.EndSleep: _wake,
    jobs.Interrupt: _interrupt,
    jobs.Open: _open,
    jobs.Join: _join,
}
