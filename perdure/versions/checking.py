"""The deploy gate: each open run's real state, through the real migration, with nothing written."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from perdure.client.reading import Look
from perdure.versions import findings
from perdure.versions.scanning import for_each, graph_of, look_at, open_ids
from perdure.versions.views import CheckedRun, CheckReport, CheckVerdict, Finding, Group
from perdure_activities import chores
from perdure_activities.states import StateCache, States
from perdure_activities.work import printable
from perdure_strategies import limits
from perdure_strategies.errors import InvalidValue, Unavailable
from perdure_strategies.jobs import Bind
from perdure_strategies.manifest import Manifest
from perdure_strategies.migration.chain import Backward, Unmovable
from perdure_strategies.migration.forecast import still_to_come
from perdure_strategies.program import Program
from perdure_strategies.values import Handle, refs_in
from perdure_workflows.machine.run import Run
from perdure_workflows.machine.standing import positions

if TYPE_CHECKING:
    from perdure.client.client import Client

T = TypeVar("T")

# After one run's migration has hung, each later one gets this share of the time, and after this
# many more have hung none is tried. So hangs cost twice the timeout at most, for each old version.
_HANGS = 10
_INDEX = re.compile(r"\.\d+(?=[.'])")
_VERDICTS = ("blocked", "migrates", "current")


@dataclass(frozen=True)
class Judgment:
    verdict: CheckVerdict
    cause: str | None = None
    """The same for all the runs that it befalls."""
    reason: str | None = None
    """The cause as the run's status would give it, if that says more."""


@dataclass
class _OldGraph:
    """What the runs of one old graph share, so that it is worked out once."""

    manifest: Manifest
    findings: list[Finding]
    runs: Counter[int] = field(default_factory=Counter)
    """For each finding, how many runs it may come to concern."""


class Checker:
    """Judges the runs of one strategy. `programs` are its versions that will be deployed."""

    def __init__(self, programs: Sequence[Program], timeout: float) -> None:
        if not 0 < timeout <= limits.WAIT_SECONDS:
            raise InvalidValue("The time for one run's migration must be above zero, and finite.")
        self._programs = {program.manifest.version: program for program in programs}
        self._newest, self._timeout = self._programs[max(self._programs)], timeout
        self._one_at_a_time = asyncio.Lock()
        self._hangs: Counter[object] = Counter()

    async def judge(self, look: Look, *, unpin: bool = False) -> Judgment:
        run, run_id = look.run, look.journal.run_id
        pinned = run.pinned and not unpin
        try:
            if run.manifest is None:
                return await self._unbound(look, run.bind, pinned=pinned)
            program = self._pinned(run.graph.version) if pinned else self._newest
            if graph_of(run.graph) == graph_of(program.manifest):
                return Judgment("current", "pinned to its version" if pinned else None)
            if pinned:
                raise _not_served(run.graph.version)
            return await self._move(look)
        except Unmovable as error:
            return Judgment("blocked", printable(error), self._blocked(run_id, run, error))
        except Unavailable as error:
            return unreadable(error)

    def _blocked(self, run_id: str, run: Run, error: Unmovable) -> str:
        if run.manifest is None or run.pinned:
            return printable(f"Run {run_id} cannot go on: {error}.")
        return chores.cannot_move(run_id, run.graph, self._newest, error)

    def _pinned(self, version: int) -> Program:
        if version not in self._programs:
            raise _not_served(version)
        return self._programs[version]

    async def _move(self, look: Look) -> Judgment:
        run = look.run
        if graph_of(self._newest.manifest) in ((run.graph.version, left) for left in run.left):
            raise Backward(
                "it has left this graph for a later one of the same number. Deploy it again as "
                f"version {run.graph.version + 1}"
            )
        root = None if run.ending else run.root
        states = States(look.journal.run_id, look.chronicle.value, StateCache(), None)
        for ref in set(refs_in(root)):  # Before its turn, so that reading keeps no other waiting.
            await states.load(Handle(ref=ref))
        moved = await self._in_turn(
            graph_of(run.graph),
            lambda timeout: chores.move(
                run.graph, self._newest, root, owed=run.owed, states=states, timeout=timeout
            ),
        )
        return Judgment("migrates", "; ".join(moved.notes) or None)

    async def _unbound(self, look: Look, bind: Bind | None, *, pinned: bool) -> Judgment:
        assert bind is not None  # A run with neither that nor a manifest has closed.
        written_for = (bind.versions or {}).get("")
        program = self._pinned(written_for) if pinned and written_for else self._newest
        given = await look.chronicle.open(bind.input)
        try:
            await self._in_turn(
                written_for,
                lambda timeout: chores.first_state(program, given, bind.versions, timeout),
            )
        except InvalidValue as error:
            state = program.models[""].cls.__name__
            raise Unmovable(
                f"its input is not a valid {state}, so it would fail: {error}. Cancel it, or let "
                "a worker of its own version start it"
            ) from None
        if bind.versions in (None, program.manifest.versions):
            return Judgment("current", "not started yet")
        return Judgment("migrates", f"not started yet, with an input for version {written_for}")

    async def _in_turn(self, source: object, migration: Callable[[float], Awaitable[T]]) -> T:
        """Migrations are pure Python, so nothing is gained by running several at once."""
        async with self._one_at_a_time:
            hangs = self._hangs[source]
            if hangs > _HANGS:
                raise Unmovable(
                    f"its migration was not tried, as it hung on {hangs} other runs. Mend it"
                )
            try:
                return await migration(self._timeout / _HANGS if hangs else self._timeout)
            except chores.Hung:
                self._hangs[source] += 1
                raise


def _not_served(version: int) -> Unmovable:
    return Unmovable(
        f"it is pinned to version {version}, whose graph is not among those given. Serve and check "
        "that one too, or move the run with `perdure migrate --unpin`"
    )


def unreadable(error: Unavailable) -> Judgment:
    cause = "it cannot be read, so it was not checked. See PERDURE_KEYS and PERDURE_STORE"
    return Judgment("blocked", cause, printable(f"It cannot be read: {error}"))


class _Check:
    """One pass over the open runs of one strategy."""

    def __init__(self, client: "Client", programs: Sequence[Program], timeout: float) -> None:
        self._client, self._checker = client, Checker(programs, timeout)
        self._newest = max(programs, key=lambda program: program.manifest.version)
        self._olds: dict[tuple[int, str], _OldGraph] = {}

    async def run(self, run_id: str) -> tuple[CheckedRun, str | None] | None:
        version, at = None, []
        try:
            look = await look_at(self._client, run_id)
        except Unavailable as error:
            judgment = unreadable(error)
        else:
            if look is None:
                return None
            judgment, run = await self._checker.judge(look), look.run
            version, at = run.manifest.version if run.manifest else None, positions(run)
            if run.manifest and not run.pinned and judgment.verdict != "current":
                self._look_ahead(run)
        checked = CheckedRun(
            id=run_id,
            strategy=self._newest.manifest.name,
            version=version,
            at=at,
            verdict=judgment.verdict,
            reason=judgment.reason or judgment.cause,
        )
        return checked, judgment.cause

    def _look_ahead(self, run: Run) -> None:
        """An old worker may take the run further before a new one gets it."""
        if (old := self._olds.get(graph_of(run.graph))) is None:
            try:
                found = [*findings.same_number(run.graph, self._newest)]
                found += findings.positions(run.graph, self._newest)
            except Backward:
                found = []
            old = self._olds[graph_of(run.graph)] = _OldGraph(run.graph, found)
        if old.findings and not run.ending:
            ahead = still_to_come(old.manifest, run.root)
            concern = (i for i, f in enumerate(old.findings) if not f.at or ahead & {*f.at})
            old.runs.update(concern)

    def findings(self) -> list[Finding]:
        return [
            finding.model_copy(
                update={
                    "runs": old.runs[index],
                    "level": "warning" if finding.level == "blocks" else finding.level,
                }
            )
            for _, old in sorted(self._olds.items())
            for index, finding in enumerate(old.findings)
            if old.runs[index]
        ]


async def check(
    client: "Client", programs: dict[str, list[Program]], timeout: float
) -> CheckReport:
    if not programs:
        raise InvalidValue("A check needs at least one strategy.")
    report = CheckReport(runs=[], groups=[], findings=[])
    for name, versions in programs.items():
        one = _Check(client, versions, timeout)
        checked = await for_each(await open_ids(client, name), one.run)
        report.runs += (run for run, _ in checked)
        report.groups += _grouped(name, checked)
        report.findings += one.findings()
    return report


def _grouped(strategy: str, checked: list[tuple[CheckedRun, str | None]]) -> list[Group]:
    ids: defaultdict[tuple[CheckVerdict, int | None, str | None], list[str]] = defaultdict(list)
    for run, cause in checked:
        # A fault in one item of a list is the same fault whichever item it is.
        ids[run.verdict, run.version, cause and _INDEX.sub("[]", cause)].append(run.id)
    groups = [
        Group(strategy=strategy, version=version, verdict=verdict, cause=cause, runs=runs)
        for (verdict, version, cause), runs in ids.items()
    ]
    return sorted(groups, key=lambda g: (_VERDICTS.index(g.verdict), g.version or 0, -len(g.runs)))
