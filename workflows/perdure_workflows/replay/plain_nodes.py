"""What a replay compares at a plain node: the state that it leaves, or the prompt that it sends."""

from collections.abc import Awaitable
from functools import partial
from typing import Any

from perdure_activities.work import Work
from perdure_protocol import results
from perdure_protocol.manifest import leaf
from perdure_protocol.prompts import Parts, RecordedPrompt, digests_of
from perdure_protocol.records import Json, digest
from perdure_protocol.values import Handle
from perdure_strategies.graph import nodes
from perdure_strategies.graph.questions import Asking
from perdure_workflows.replay.differences import mismatches
from perdure_workflows.replay.findings import Differs
from perdure_workflows.replay.rerun import AsksModel, is_built_in, is_tool, run_function
from perdure_workflows.replay.step import Step
from perdure_workflows.replay.views import Difference

MAY_ASK_A_MODEL = (
    "It may call a model by itself, so it was not run. To accept that, give --recorded-node."
)
_RECORD_PROMPTS = "With record_prompts=True, a replay shows how."


async def check(step: Step) -> None:
    job, program, options, node = step.job, step.program, step.options, step.node
    assert isinstance(node, nodes.Plain)
    also = job.result.also if isinstance(job.result, results.Stepped) else []
    names = [step.place.node, *map(step.counterpart, also)]
    recorded = [*filter(options.is_recorded, names)]
    if is_built_in(program, names[0]) and not recorded:
        await _built_in(step, node)
    elif recorded == names or (is_tool(program, names[0]) and not options.runs(program, names[0])):
        pass
    elif recorded:
        step.judge.unknown.append(
            f"The local nodes {', '.join(names)} share a step, so history has only their joint "
            "result. Take them all from it, or use --recorded-field."
        )
    elif job.place.node in step.replay.spenders or not all(options.runs(program, n) for n in names):
        step.judge.unknown.append(MAY_ASK_A_MODEL)
    else:
        await _with_questions(step, _row(step, names, also))
    if also:
        step.blamed = _path_of(step, names[-1])
    await step.compare_route(source=names[-1])


async def _with_questions(step: Step, comparing: Awaitable[None]) -> None:
    """Compares what a node asks from inside, since an answer holds only for that."""
    recorded = step.job.result.terms if isinstance(step.job.result, results.Asked) else None
    try:
        await comparing
    except Asking as asking:
        if recorded is None or recorded.binding != asking.terms.binding:
            raise Differs("It now asks a person something that it did not ask.") from None
    else:
        if recorded is not None:
            raise Differs("It asked a person, and now goes on without asking.")


async def _row(step: Step, names: list[str], also: list[str]) -> None:
    """Runs the nodes of one step. Of local nodes, only the last one's state is recorded."""
    states: list[Json] = []

    async def produce() -> Json:
        states[:] = [step.place.state.value]
        for index, name in enumerate(names):
            step.blamed = _path_of(step, name)
            place = step.place.model_copy(update={"state": Handle(value=states[-1])})
            if index:
                place.node, place.path, place.key = name, step.blamed, digest(place.key, index)
                passed = getattr(step.job.task, "passed", {}).get(also[index - 1], 0)
                place.visit, place.attempt = passed + names[:index].count(name) + 1, 1
                place.error = place.last_error = None
            states.append(await step.run(partial(_run_and_choose, step.judge.failure), place))
            if index < len(also):
                await step.routes.compare(name, states[-1], also[index])
        return states[-1]

    try:
        await step.compare_state(produce)
    except Differs as found:
        if found.differences and found.differences[0].what == "state":
            field = found.differences[0].field.partition(".")[0]
            steps = zip(names, states, states[1:], strict=False)
            writers = [name for name, old, new in steps if old.get(field) != new.get(field)]
            step.blamed = _path_of(step, (writers or names)[0])
            if also and len(writers) != 1:
                found.reason += (
                    f" That may be any of the local nodes {', '.join(writers or names)}."
                )
        raise


async def _run_and_choose(failure: object, work: Work[Any]) -> Json:
    """A step that failed may have done so in the condition of an edge."""
    value = await run_function(work)
    if failure is not None:
        work.program.choose(work.place.node, work.state(value))
    return value


def _path_of(step: Step, name: str) -> str:
    path = step.place.path or step.place.node
    return (
        path if name == step.place.node else path.removesuffix(leaf(step.place.node)) + leaf(name)
    )


async def _built_in(step: Step, node: nodes.Plain) -> None:
    """The node runs as far as its request. What the reply made of the state is from history."""
    recorded = step.job.prompt
    try:
        await step.compare_state(lambda: step.run(run_function))
    except AsksModel as asked:
        if step.job.format == 1:
            step.judge.unknown.append("A run of format 1 has no record of its prompts.")
        elif recorded is None:
            raise Differs("It now asks a model, where it did not.") from None
        elif recorded.differences(asked.parts):
            await _prompt_differs(step, recorded, asked.parts)
        await step.compare_outcome(node.writes or None)


async def _prompt_differs(step: Step, recorded: RecordedPrompt, parts: Parts) -> None:
    names = recorded.differences(parts)
    try:
        if step.judge.repeats:
            await step.run(run_function)
    except AsksModel as again:
        by_chance = RecordedPrompt(digests=digests_of(parts)).differences(again.parts)
        if not (names := [name for name in names if name not in by_chance]):
            step.judge.unknown.append(
                "Its prompt is another each time. Take the node from history, with --recorded-node."
            )
            return
    stored = step.replay.recording.prompts
    known = {
        name: stored.get(recorded.addresses.get(name, ""))
        for name in names
        if name not in recorded.digests or recorded.addresses.get(name) in stored
    }
    found = [*mismatches(known, {name: parts.get(name) for name in known})]
    shown = [each.public("prompt") for each in found[:20]]
    shown += [
        Difference(what="prompt", field=name, recorded=None, replayed=parts.get(name))
        for name in names
        if name not in known
    ]
    how = (
        f": {found[0].in_words('it')}."
        if found
        else f". {_RECORD_PROMPTS * (not recorded.addresses)}"
    )
    parts_said = " and ".join("model or settings" if name == "model" else name for name in names)
    raise Differs(f"The prompt differs in its {parts_said}{how}".rstrip(), shown)
