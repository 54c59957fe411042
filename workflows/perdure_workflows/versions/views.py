"""The reports of `check`, `migrate` and `versions`. The CLI's `--json` prints them unchanged."""

from typing import Literal

from perdure_protocol.records import View

CheckVerdict = Literal["current", "migrates", "blocked"]
FindingKind = Literal["position", "state", "undo", "same_number", "not_checked"]
FindingLevel = Literal["blocks", "warning", "note"]
Outcome = Literal["moved", "current", "pending", "blocked", "pinned", "left"]


class CheckedRun(View):
    id: str
    strategy: str
    version: int | None
    """None if no worker has taken the run yet."""
    at: list[str]
    verdict: CheckVerdict
    reason: str | None


class Group(View):
    strategy: str
    version: int | None
    verdict: CheckVerdict
    cause: str | None
    runs: list[str]


class Finding(View):
    """A problem or note about an old version as a whole, not about one run."""

    strategy: str
    version: int
    kind: FindingKind
    level: FindingLevel
    at: list[str] = []
    """The old positions that it concerns."""
    reason: str
    runs: int | None = None
    """How many open runs it may affect."""


class CheckReport(View):
    runs: list[CheckedRun]
    groups: list[Group]
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        """Whether nothing is blocked. Warnings do not count."""
        blocked = any(run.verdict == "blocked" for run in self.runs)
        return not blocked and all(finding.level != "blocks" for finding in self.findings)


class MigratedRun(View):
    """What `migrate` made of one run.

    moved     it is now on the graph
    current   it was already
    pending   it has been told to move, and does once a worker with the graph takes it
    blocked   it cannot move
    pinned    it stays, since it is pinned
    left      it was not told to move, since an earlier batch did not
    """

    id: str
    version: int | None
    """The version that the run was on."""
    outcome: Outcome
    reason: str | None = None


class MigrateReport(View):
    strategy: str
    version: int
    runs: list[MigratedRun]

    @property
    def ok(self) -> bool:
        return all(run.outcome not in ("blocked", "left") for run in self.runs)


class VersionCount(View):
    version: int | None
    fingerprint: str | None
    current: bool
    runs: int = 0
    pinned: int = 0
    blocked: int = 0


class MigrationUse(View):
    strategy: str
    """The strategy that declares the migration, which may be a nested one."""
    from_version: int
    to_version: int
    runs: int = 0
    """The open runs that have yet to go through it."""
    undos: int = 0
    """How many other open runs need this migration to convert the state for an undo."""
    schedules: list[str] = []
    """The schedules whose input it converts for each run."""
    deletable: bool = True


class VersionsReport(View):
    strategy: str
    version: int
    versions: list[VersionCount]
    migrations: list[MigrationUse]
