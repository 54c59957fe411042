"""Reruns a scenario with a crash or a deploy at each job in turn, and compares the outcomes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from perdure.testing.execution import Activity
from perdure.testing.harness import Harness
from perdure.testing.worker import Moment
from perdure_protocol import jobs
from perdure_strategies.graph.builder import Graph
from perdure_workflows.runs import sending

T = TypeVar("T")
Scenario = Callable[[Harness], Awaitable[T]]

_LISTED_FAULTS = 10


@dataclass
class Drill(Generic[T]):
    """What a drill that passed has shown."""

    outcome: T
    """What the scenario returns, disturbed or not."""
    passed: list[str] = field(default_factory=list)
    """The disturbances that changed nothing, such as "crash after pay"."""
    in_doubt: list[str] = field(default_factory=list)
    """The crashes after which the run stopped for a person to say whether an effect happened."""


async def crash_everywhere(scenario: Scenario[T]) -> Drill[T]:
    """Kills the worker before and after each job, and just before each effect or undo is called.

    The scenario gets a new harness each time, and must make its own fakes anew. It raises an
    AssertionError unless the scenario returns each time what it returns undisturbed.
    """
    seed = sending.new_id()
    async with _Disturbed(seed) as calm:
        drill = Drill(await scenario(calm))
    trials = {
        f"crash {moment} {name}": _crash(index, moment)
        for index, (name, acts) in enumerate(calm.jobs)
        for moment in _moments(acts=acts)
    }
    return await _compare(drill, scenario, seed, trials, "with no crash")


async def migrate_everywhere(scenario: Scenario[T], *, to: Graph[Any, Any]) -> Drill[T]:
    """Deploys `to` before each job of a scenario that starts its runs on an earlier version.

    It raises an AssertionError unless the scenario returns each time what it returns when its
    runs take every step on `to`.
    """
    seed = sending.new_id()
    async with _Disturbed(seed) as old:
        await scenario(old)
    if to.name not in old._workers:
        raise AssertionError(f"The scenario starts no run of '{to.name}', so nothing would move.")
    async with _Disturbed(seed, _deploy(0, to)) as new:
        drill = Drill(await scenario(new))
    trials = {
        f"deploy before {name}": _deploy(index, to)
        for index, (name, _) in enumerate(old.jobs)
        if index
    }
    return await _compare(drill, scenario, seed, trials, f"on version {to.version} throughout")


_Disturbance = Callable[["_Disturbed"], Moment | None]


class _Disturbed(Harness):
    def __init__(self, seed: str, disturb: _Disturbance = lambda _: None) -> None:
        super().__init__(seed=seed)
        self.jobs: list[tuple[str, bool]] = []
        """The name of each job so far, and whether it acts on the world."""
        self._disturb = disturb
        self._counts: dict[str, int] = {}

    def _fate(self, activity: Activity) -> Moment | None:
        moment = self._disturb(self) or super()._fate(activity)
        name = _name(activity.job)
        count = self._counts[name] = self._counts.get(name, 0) + 1
        self.jobs.append((name if count == 1 else f"{name} #{count}", activity.acts))
        return moment

    @property
    def _allows_riders(self) -> bool:
        return False  # A real run can stop before any entry or exit, so a drill tries each.

    @property
    def in_doubt(self) -> bool:
        runs = (execution.machine.run for execution in self._server.latest.values())
        return any(
            progress.blocked and progress.doubt for run in runs for progress in run.all_progress()
        )


def _name(job: jobs.Job) -> str:
    """The job's activity name, with the node's path so that the items of a map differ."""
    place = job.place
    return job.name.replace(place.node, place.path, 1) if place and place.path else job.name


def _moments(*, acts: bool) -> tuple[Moment, ...]:
    return ("before", "during", "after") if acts else ("before", "after")


def _crash(index: int, moment: Moment) -> _Disturbance:
    return lambda harness: moment if len(harness.jobs) == index else None


def _deploy(index: int, strategy: Graph[Any, Any]) -> _Disturbance:
    def disturb(harness: _Disturbed) -> None:
        if len(harness.jobs) == index:
            harness.deploy(strategy)

    return disturb


async def _compare(
    drill: Drill[T], scenario: Scenario[T], seed: str, trials: dict[str, _Disturbance], calm: str
) -> Drill[T]:
    if not trials:
        raise AssertionError(
            "The scenario runs no job that could be disturbed. A run moves only while it is "
            "waited for, as by `await run.result()`."
        )
    faults = []
    for name, disturbance in trials.items():
        harness = _Disturbed(seed, disturbance)
        try:
            async with harness:
                outcome = await scenario(harness)
            fault = None if outcome == drill.outcome else f"returned {outcome!r}"
        except Exception as error:
            fault = f"raised {type(error).__name__}: {error}"
        if fault is None:
            drill.passed.append(name)
        elif harness.in_doubt and name.startswith("crash"):
            drill.in_doubt.append(name)
        else:
            faults.append(f"\n  - {name}: it {fault}")
    if faults:
        raise AssertionError(
            f"The scenario returns {drill.outcome!r} {calm}, but not in {len(faults)} of "
            f"{len(trials)} trials:{''.join(faults[:_LISTED_FAULTS])}"
        )
    return drill
