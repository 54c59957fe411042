"""The routes that group, count and steer many runs at once, and those that replay runs."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import AwareDatetime, BaseModel, Field
from pydantic_core import to_json

from perdure.api.access import OPERATE, VIEW, Operator
from perdure.api.backend import Behind, TheRun
from perdure.api.commands import Body, Cancel, Labels, RunId, StrategyName
from perdure.api.errors import Answer
from perdure.api.reading import WithLabels, Word
from perdure.client import REPLAY_RUNS
from perdure_protocol import limits
from perdure_protocol.commands import Name
from perdure_protocol.errors import InvalidValue
from perdure_workflows.replay import prompts
from perdure_workflows.replay.views import ReplayReport
from perdure_workflows.runs.bulk import BulkReport
from perdure_workflows.runs.causes import CauseGroup
from perdure_workflows.runs.spending import UsageReport

router = APIRouter(prefix="/api", tags=["On call"])

RUNS_PER_REQUEST = 1_000
Count = Annotated[int, Field(ge=1, le=RUNS_PER_REQUEST, strict=True)]
Ids = Annotated[list[RunId], Field(min_length=1, max_length=RUNS_PER_REQUEST)]
Names = Annotated[list[Name], Field(max_length=limits.NODES)]


class Causes(BaseModel):
    causes: list[CauseGroup]


class Many(Body):
    all: Literal[True]
    """Required, so that an empty body selects no runs."""
    cause: Name | None = None
    strategy: StrategyName | None = None
    labels: Labels | None = None
    ids: list[RunId] | None = None
    """Only these, such as the runs of a dry run that someone has looked at."""
    dry_run: bool = False
    per_second: Annotated[float, Field(ge=0.1, le=1_000)] | None = None
    limit: Count = 100
    """So that a request ends in good time. To go on, send the answer's `remaining` as `ids`."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self if name != "all"}


class CancelMany(Many, Cancel):
    pass


class Replay(Body):
    strategy: StrategyName
    """One that the API was started with."""
    ids: Ids | None = None
    last: Count = REPLAY_RUNS
    node: Name | None = None
    at: Annotated[int, Field(ge=0, strict=True)] | None = None
    recorded_nodes: Names = []
    recorded_fields: Names = []
    added_nodes: Names = []


@router.get("/causes", dependencies=[VIEW])
async def list_causes(backend: Behind, labels: WithLabels, strategy: Word = None) -> Causes:
    """The blocked runs, grouped by strategy, node and kind of error."""
    return Causes(causes=await backend.client.causes(strategy=strategy, labels=labels))


@router.get("/usage", dependencies=[VIEW])
async def add_up_usage(
    backend: Behind,
    labels: WithLabels,
    by: Annotated[
        str, Query(max_length=100, description="Or version, day, label:NAME.")
    ] = "strategy",
    since: AwareDatetime | None = None,
    strategy: Word = None,
) -> UsageReport:
    """The tokens and the cost of the runs that started `since`."""
    return await backend.client.usage(by=by, since=since, strategy=strategy, labels=labels)


@router.post("/resume")
async def resume_many(caller: Operator, backend: Behind, body: Many) -> BulkReport:
    """Safe to repeat. A run with an effect in doubt is left as it is."""
    return await backend.client.resume_all(**body.arguments, by=caller.name)


@router.post("/pause")
async def pause_many(caller: Operator, backend: Behind, body: Many) -> BulkReport:
    return await backend.client.pause_all(**body.arguments, by=caller.name)


@router.post("/cancel")
async def cancel_many(caller: Operator, backend: Behind, body: CancelMany) -> BulkReport:
    return await backend.client.cancel_all(**body.arguments, by=caller.name)


@router.get("/runs/{id}/prompt", dependencies=[OPERATE], response_model=prompts.SentRequest)
async def get_prompt(
    backend: Behind,
    run: TheRun,
    at: Annotated[str | None, Query(max_length=1_000, description="A step or a node.")] = None,
) -> Answer:
    """The request that a model got. To rebuild it, the API needs its strategy's code."""
    return Answer(await prompts.prompt(await run._reader().view(), at, backend.programs))


@router.get("/runs/{id}/recording", dependencies=[OPERATE])
async def get_recording(run: TheRun) -> Response:
    """A document for `perdure replay --file` and `perdure.testing.replay`."""
    return Response(to_json(await run.recording()), media_type="application/json")


@router.post("/replay", dependencies=[OPERATE], response_model=ReplayReport)
async def replay(backend: Behind, body: Replay) -> Answer:
    """Runs the API's own copy of a strategy over recorded runs. Its plain nodes run in the API."""
    if isinstance(strategy := backend.strategy(body.strategy), str):
        raise InvalidValue(f"The API has no code of '{strategy}'. Start it with that TARGET.")
    arguments = {name: value for name, value in body if name != "strategy" and value is not None}
    return Answer(await backend.client.replay(strategy, **arguments))
