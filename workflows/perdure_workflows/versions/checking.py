"""Checks every open run against the graphs to be deployed, and groups them by verdict and cause."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from perdure_protocol.errors import InvalidValue, Unavailable
from perdure_protocol.manifest import Manifest
from perdure_protocol.run import Run
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Backward
from perdure_strategies.migration.forecast import still_to_come
from perdure_workflows.machine.status import positions
from perdure_workflows.runs.concurrently import for_each
from perdure_workflows.runs.connection import Connection
from perdure_workflows.versions import keys, offline_check
from perdure_workflows.versions.dry_run import DryRun, UndoProblem, unreadable
from perdure_workflows.versions.scanning import open_on_queue, view_if_open
from perdure_workflows.versions.views import CheckedRun, CheckReport, CheckVerdict, Finding, Group

_INDEX = re.compile(r"\.\d+(?=[.'])")
_VERDICTS = ("blocked", "migrates", "current")


@dataclass
class _OldGraph:
    """What the runs of one old graph share, so that it is worked out once."""

    manifest: Manifest
    findings: list[Finding]
    runs: Counter[int] = field(default_factory=Counter)
    """For each finding, how many runs it may affect."""


class _Check:
    def __init__(self, connection: Connection, programs: Sequence[Program], timeout: float) -> None:
        self._connection, self._dry_run = connection, DryRun(programs, timeout)
        self._newest = self._dry_run.newest
        self._undo_problems: dict[str, UndoProblem] = {}
        self._warned: Counter[tuple[int, str]] = Counter()
        self._turns: dict[int, Finding] = {}
        self._olds: dict[tuple[int, str], _OldGraph] = {}

    async def run(self, run_id: str) -> tuple[CheckedRun, str | None] | None:
        version, at = None, []
        try:
            view = await view_if_open(self._connection, run_id)
        except Unavailable as error:
            outcome = unreadable(error)
        else:
            if view is None:
                return None
            outcome, run = await self._dry_run.outcome(view), view.run
            version, at = run.manifest.version if run.manifest else None, positions(run)
            if run.manifest and not run.pinned and outcome.verdict != "current":
                self._look_ahead(run)
            if run.manifest and not run.pinned:
                for finding in keys.turns(run.manifest, self._newest.manifest):
                    known = self._turns.setdefault(finding.version, finding)
                    known.runs = (known.runs or 0) + 1
            self._warned.update((version or 0, warning) for warning in outcome.warnings)
            if undo_problem := await self._dry_run.undo_problem(view, outcome):
                self._undo_problems[run_id] = undo_problem
        checked = CheckedRun(
            id=run_id,
            strategy=self._newest.manifest.name,
            version=version,
            at=at,
            verdict=outcome.verdict,
            reason=outcome.reason or outcome.cause,
        )
        return checked, outcome.cause

    def _look_ahead(self, run: Run) -> None:
        """Counts findings ahead of the run, since an old worker may advance it before the move."""
        if (old := self._olds.get(run.graph.identity)) is None:
            try:
                found = [*offline_check.same_number(run.graph, self._newest)]
                found += offline_check.positions(run.graph, self._newest)
            except Backward:
                found = []
            old = self._olds[run.graph.identity] = _OldGraph(run.graph, found)
        if old.findings and not run.ending:
            ahead = still_to_come(old.manifest, run.root)
            concern = (i for i, f in enumerate(old.findings) if not f.at or ahead & {*f.at})
            old.runs.update(concern)

    def findings(self) -> list[Finding]:
        ahead = [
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
        name = self._newest.manifest.name
        warnings = [
            Finding(
                strategy=name,
                version=version,
                kind="state",
                level="warning",
                reason=f"{warning[:1].upper()}{warning[1:]}.",
                runs=runs,
            )
            for (version, warning), runs in sorted(self._warned.items())
        ]
        turns = (finding for _, finding in sorted(self._turns.items()))
        return [*ahead, *turns, *warnings, *_undo_findings(name, self._undo_problems)]


async def check(
    connection: Connection, programs: dict[str, list[Program]], timeout: float
) -> CheckReport:
    if not programs:
        raise InvalidValue("A check needs at least one strategy.")
    report = CheckReport(runs=[], groups=[], findings=[])
    for name, versions in programs.items():
        one = _Check(connection, versions, timeout)
        queue = await open_on_queue(connection, name)
        checked = await for_each(queue.runs, one.run)
        report.runs += (run for run, _ in checked)
        report.groups += _grouped(name, checked)
        report.findings += one.findings()
        report.findings += await keys.kept_events(connection, versions, timeout)
        report.findings += _unchecked(versions, queue.others)
    return report


def _unchecked(programs: Sequence[Program], others: Counter[str]) -> Iterator[Finding]:
    """Until a worker takes it, a run with a mistyped type looks like a user's own workflow."""
    newest = max((program.manifest for program in programs), key=lambda each: each.version)
    for kind, count in sorted(others.items()):
        yield Finding(
            strategy=newest.name,
            version=newest.version,
            kind="not_checked",
            level="note",
            reason=f"Workflows of type '{kind}' are open on its task queue, and were not checked. "
            f"Unless that type is one of your own, a worker starts each as a run of "
            f"'{newest.name}'.",
            runs=count,
        )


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


def _undo_findings(strategy: str, problems: dict[str, UndoProblem]) -> Iterator[Finding]:
    """One finding per effect. Each quotes one run, as a converter's error may vary by run."""
    ids: defaultdict[tuple[int, str | None, bool], list[str]] = defaultdict(list)
    for run_id, undo_problem in sorted(problems.items()):
        ids[undo_problem.version, undo_problem.node, undo_problem.due].append(run_id)
    for (version, node, due), [first, *others] in ids.items():
        runs = f"{first} and {len(others)} more" if others else first
        if node is None:
            fault = f"The undos of run {runs} were not checked, as their states cannot be read"
        else:
            fault = (
                f"An undo or reuse of '{node}' {'will' if due else 'would'} block run {runs}, as "
                "the state that it left cannot be converted"
            )
        yield Finding(
            strategy=strategy,
            version=version,
            kind="undo",
            level="blocks" if due else "warning",
            reason=f"{fault}: {problems[first].cause.rstrip('.')}.",
            runs=1 + len(others),
        )
