"""Shows the request that a model got: from the store, or rebuilt from the code and the state."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Literal

from perdure_activities.error_text import described
from perdure_protocol import jobs, results
from perdure_protocol.errors import Fail, InvalidValue
from perdure_protocol.manifest import is_within
from perdure_protocol.position import node_at
from perdure_protocol.prompts import Part, Parts
from perdure_protocol.recording import RecordedJob, Recording
from perdure_protocol.records import Json, View
from perdure_protocol.values import StoredValue
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Unmovable
from perdure_workflows.replay.recordings import recording_of
from perdure_workflows.replay.rerun import (
    AsksModel,
    Dependencies,
    ReadsMemory,
    Rerun,
    is_built_in,
    run_function,
)
from perdure_workflows.replay.translation import Translations
from perdure_workflows.runs.reading import RunView

_STEPS_SHOWN = 20


class SentRequest(View):
    """A request to a model, before it is put in the form of that model's API."""

    id: str
    step: int
    node: str
    source: Literal["recorded", "rebuilt"]
    matches: bool | None
    """Whether this is what the model got. None for a run of format 1, which has no digests."""
    differs: list[Part] = []
    """The parts that were rebuilt otherwise."""
    model: str
    settings: dict[str, Json] = {}
    instructions: str | None = None
    messages: list[Json] = []
    tools: list[Json] = []
    output: Json = None
    """The JSON schema of a typed answer."""
    lacks_mcp_tools: bool = False
    """The model was also offered the tools of an MCP server, which are not rebuilt."""


async def prompt(
    view: RunView, at: int | str | None, programs: Mapping[str, Program]
) -> SentRequest:
    recording = await recording_of(view)
    job, program = _find(recording, at), programs.get(recording.strategy)
    if job.prompt and job.prompt.addresses:
        stored = job.prompt.addresses.items()
        parts = {name: await view.timeline.open(StoredValue(address=at)) for name, at in stored}
        return _shown(recording, job, parts, "recorded")
    if program is None:
        raise InvalidValue(
            f"Run {recording.id} has only a digest of that request. To rebuild it, give the code "
            f"of '{recording.strategy}' as TARGET. With record_prompts=True, none is needed."
        )
    return _shown(recording, job, await _rebuilt(recording, job, program), "rebuilt")


def _find(recording: Recording, at: int | str | None) -> RecordedJob:
    """A step's own request comes before that of a failed attempt after the step."""
    asked = [
        job
        for job in recording.jobs
        if job.prompt
        or (job.format == 1 and job.asked_a_model and isinstance(job.task, jobs.RunNode))
    ]
    if not asked:
        raise InvalidValue(f"Run {recording.id} has recorded no request to a model.")
    if at is None:
        return asked[-1]
    if isinstance(at, int) or at.isdecimal():
        found = [job for job in asked if job.step == int(at)]
        found.sort(key=lambda job: isinstance(job.result, results.Stepped))
    else:
        found = [e for e in asked if is_within(e.path, at) or is_within(node_at(e.path), at)]
    if found:
        return found[-1]
    steps = [*dict.fromkeys(f"{job.step} ({job.path})" for job in asked)][-_STEPS_SHOWN:]
    raise InvalidValue(
        f"Run {recording.id} asked no model at {at}. Its latest requests are at the steps "
        f"{', '.join(steps)}."
    )


async def _rebuilt(recording: Recording, job: RecordedJob, program: Program) -> Parts:
    opening = f"The request at '{job.path}' cannot be rebuilt"
    try:
        translation = Translations(recording, program).of(job)
        name = translation.node(job.place.node)
        if name is None or not (
            program.manifest.nodes[name].metered and is_built_in(program, name)
        ):
            why = "TARGET has no such node that asks a model through Perdure"
        else:
            rerun = Rerun(recording, program, Dependencies(AsyncExitStack()))
            await rerun.run(job, await rerun.place(job, translation, name), run_function)
            why = "in TARGET, it makes none"
    except AsksModel as asked:
        return asked.parts
    except ReadsMemory:
        why = "it holds facts from memory. Only record_prompts=True keeps those"
    except Unmovable as error:
        why = str(error)
    except (Exception, Fail) as error:
        why = f"TARGET raised {described(error)}"
    raise InvalidValue(f"{opening}: {why.rstrip('.')}.")


def _shown(
    recording: Recording, job: RecordedJob, parts: Parts, source: Literal["recorded", "rebuilt"]
) -> SentRequest:
    differs = job.prompt.differences(parts) if job.prompt else []
    return SentRequest(
        id=recording.id,
        step=job.step,
        node=job.path,
        source=source,
        matches=None if job.prompt is None else not differs,
        differs=differs,
        model=parts["model"]["name"],
        settings=parts["model"].get("settings", {}),
        instructions=parts.get("instructions"),
        messages=parts.get("messages", []),
        tools=[*parts.get("tools", []), *parts.get("mcp_tools", [])],
        output=parts.get("output"),
        lacks_mcp_tools=bool(
            job.prompt and "mcp_tools" in job.prompt.digests.keys() - parts.keys()
        ),
    )
