"""What a replay compares for each kind of task.

Each step starts from its recorded state. Until the first difference, that is the very state to
which the new code would have come from the run's input.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from perdure_activities import approvals, blocks, calls, children, waits
from perdure_activities.migrating import first_state
from perdure_activities.peers import ChildView
from perdure_activities.work import Work
from perdure_protocol import jobs, limits, results
from perdure_protocol.decisions import moment
from perdure_protocol.manifest import START, join, parent
from perdure_protocol.position import CallEnd, ChildResult
from perdure_protocol.records import Json
from perdure_protocol.usage import Usage
from perdure_protocol.values import Handle
from perdure_protocol.waitlists import key_text
from perdure_strategies.graph import nodes
from perdure_strategies.migration.chain import Chain
from perdure_workflows.replay import plain_nodes
from perdure_workflows.replay.findings import Differs
from perdure_workflows.replay.step import Action, Step

_CALL_FIELDS = ("tool", "arguments", "needs_approval", "error")


async def check(step: Step) -> None:
    """Raises Differs or Unmovable."""
    task = step.job.task
    if not isinstance(task, jobs.Bind):
        await step.arrive()
    await _CHECKS[type(task)](step, task)


def _reruns(step: Step) -> bool:
    return not step.options.is_recorded(step.place.node)


async def _state(step: Step, action: Action) -> None:
    if _reruns(step):
        await step.compare_state(lambda: step.run(action))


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
    if step.job.result is None:
        step.judge.unknown.append("Its result came late, and where that led is not recorded.")
    elif isinstance(step.node, nodes.Activity):
        await _activity(step, step.node, None if task.resolved is not None else task.call_end)
    else:
        if task.child and getattr(step.job.result, "fate", None) == "done" and _reruns(step):
            await _child_input(step, task.child)
        await step.compare_route()


async def _activity(step: Step, node: nodes.Activity, end: CallEnd | None) -> None:
    async def arguments(work: Work[Any]) -> Json:
        return (await calls.prepared(work, node.input, work.state())).arguments

    async def output(work: Work[Any]) -> Json:
        assert end is not None
        return work.saved(calls.with_output(work, node, end))[0]

    if isinstance(result := step.job.result, results.Prepared) and _reruns(step):
        await step.compare("input", arguments, result.arguments)
    elif end is not None and end.error is None:
        await _state(step, output)
    await step.compare_route()


async def _child_input(step: Step, run_id: str) -> None:
    node, child = step.node, step.replay.recording.children.get(run_id)
    assert isinstance(node, nodes.Child)
    if child is None:
        step.judge.unknown.append(f"Its child, run {run_id}, can no longer be read.")
        return

    async def given(work: Work[Any]) -> Json:
        return children.first_state(node, work.state())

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
    elif child and child.final is not None:
        manifest = child.manifest
        found = ChildView(
            "completed", None, Usage(), False, manifest.versions, manifest, child.final
        )
    if isinstance(result, results.Stepped) and result.error is None and node.output:
        if found is not None:
            await _state(step, output)
        elif _reruns(step):
            step.judge.unknown.append(f"Its child, run {task.child.id}, can no longer be read.")
    await step.compare_route()


async def _ask(step: Step, task: jobs.Ask) -> None:
    """The wording of a question changes nothing that the run does, so it is not compared."""

    async def ask(work: Work[Any]) -> Json:
        return await approvals.ask(work, task)

    await step.judge.outcome(lambda: step.run(ask))


async def _decision(step: Step, task: jobs.ApplyDecision) -> None:
    decision, result, waited_ms = task.decision, step.job.result, step.job.waited_ms
    if not isinstance(result, results.Stepped | results.Ended):
        return
    rule = step.program.rule(step.place.node)
    if waited_ms is not None:
        _in_time(rule.expires_seconds, waited_ms, came=decision.outcome != "expired")
    if decision.approved and (objection := approvals.objection_to(rule, task)):
        raise Differs(f"The recorded approval would not count, since {objection}.")

    async def edit(work: Work[Any]) -> Json:
        return approvals.edited(work, task)[1]

    # An edit names the fields of its own version.
    if decision.approved and not step.translation.chain.converters(parent(step.place.node)):
        await _state(step, edit)
    await step.compare_route(None if decision.outcome == "approved" else decision.outcome)


def _in_time(limit_seconds: float | None, waited_ms: int, *, came: bool) -> None:
    limit_ms = None if limit_seconds is None else round(limit_seconds * 1000)
    if came and limit_ms is not None and limit_ms < waited_ms:
        raise Differs(f"It waited {waited_ms / 1000:g} s, and now expires after {limit_seconds:g}.")
    if not came and (limit_ms is None or limit_ms > waited_ms):
        raise Differs(f"It expired after {waited_ms / 1000:g} s, and would now go on waiting.")


async def _deliver(step: Step, task: jobs.Deliver) -> None:
    node, waited_ms = step.node, step.job.waited_ms
    assert isinstance(node, nodes.Receive)
    wait_was = step.translation.old.nodes[step.job.place.node].wait_seconds
    if task.message is None:
        if task.event is None and wait_was is not None:
            _in_time(node.wait, round(wait_was * 1000), came=False)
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
        _in_time(node.wait, waited_ms, came=True)
    await _state(step, deliver)
    await step.compare_route()


async def _key(step: Step, task: jobs.FindKey) -> None:
    async def key(work: Work[Any]) -> Json:
        return work.node.key and key_text(work.node.key(work.state()))

    if _reruns(step):
        await step.compare("key", key, getattr(step.job.result, "key", None))


async def _sleep(step: Step, task: jobs.StartSleep) -> None:
    async def end(work: Work[Any]) -> Json:
        sleeping = await waits.start_sleep(work, task)
        assert isinstance(sleeping, results.Sleeping)
        return _time(sleeping.until_ms)

    if _reruns(step):
        await step.compare("time", end, _time(getattr(step.job.result, "until_ms", 0)))


def _time(at_ms: int) -> str:
    return f"{moment(at_ms):%Y-%m-%d %H:%M:%S} UTC"


async def _wake(step: Step, task: jobs.EndSleep) -> None:
    await step.compare_route()


async def _interrupt(step: Step, task: jobs.Interrupt) -> None:
    await step.compare_route("interrupted", otherwise=step.translation.node(task.back or ""))


async def _open(step: Step, task: jobs.Open) -> None:
    node, result, block = step.node, step.job.result, step.job.place.node
    translation, entry = step.translation, join(step.place.node, START)
    opened = result if isinstance(result, results.Opened) else None
    if isinstance(result, results.ApprovalStale):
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
    # Format 1 recorded a tool's arguments from before their validators.
    if _reruns(step) and not (of_calls and step.job.format == 1):
        await step.judge.compare("input", lambda: step.run(items), expect)
    if opened is not None:
        states = await recorded(False) if opened.source else [await step.after()]
        for index, state in enumerate(states):
            await step.routes.compare(entry, state, opened.firsts[index % len(opened.firsts)])


async def _join(step: Step, task: jobs.Join) -> None:
    translation, block = step.translation, step.job.place.node

    async def converted(handle: Handle | None) -> Handle | None:
        return handle and Handle(value=await translation.state(block, handle))

    if task.error is None and task.source is not None and not _has_old_writes(step):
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

        await _state(step, merge)
    await step.compare_route()


def _has_old_writes(step: Step) -> bool:
    """What a tool wrote is a patch to the state of its own version."""
    converts = step.translation.chain.converters(parent(step.place.node))
    return bool(converts and getattr(step.node, "of_calls", False))


_CHECKS: dict[type, Callable[[Step, Any], Awaitable[None]]] = {
    jobs.Bind: _bind,
    jobs.RunNode: _node,
    jobs.RunEffect: _effect,
    jobs.LookAtChild: _look,
    jobs.Ask: _ask,
    jobs.ApplyDecision: _decision,
    jobs.Deliver: _deliver,
    jobs.FindKey: _key,
    jobs.StartSleep: _sleep,
    jobs.EndSleep: _wake,
    jobs.Interrupt: _interrupt,
    jobs.Open: _open,
    jobs.Join: _join,
}
