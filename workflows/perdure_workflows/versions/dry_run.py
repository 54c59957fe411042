"""Tries the real migration on a run's real state, without writing anything."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from perdure_activities import migrating
from perdure_activities.error_text import printable
from perdure_activities.user_code import in_thread
from perdure_protocol import limits
from perdure_protocol.errors import Fail, InvalidValue, Unavailable
from perdure_protocol.jobs import Bind
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.position import all_visits
from perdure_protocol.results import Moved
from perdure_protocol.run import Run
from perdure_protocol.supersteps import rebased
from perdure_protocol.values import Handle, refs_in
from perdure_store.states import StateCache, States
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Backward, Chain, Unmovable
from perdure_strategies.migration.held import effect_state
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.runs.reading import RunView
from perdure_workflows.versions.scanning import undoable_effects
from perdure_workflows.versions.views import CheckVerdict

T = TypeVar("T")

# After one migration hangs, each later one gets the timeout divided by this. After this many more
# hangs, none is tried. So hangs cost at most twice the timeout for each old version.
_HANGS = 10


@dataclass(frozen=True)
class DryRunResult:
    verdict: CheckVerdict
    cause: str | None = None
    """Worded the same for every run with this problem."""
    reason: str | None = None
    """The cause as the run's status would give it, if that says more."""
    renames: Mapping[str, str | None] = field(default_factory=dict)
    """How the migration would rename the nodes in the run's ledger."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class UndoProblem:
    """Why an effect that a run has done could not be undone, or its kept outcome be reused."""

    version: int
    """The version that wrote the state which cannot be converted."""
    node: str | None
    """None if the run's ledger cannot be read."""
    cause: str
    due: bool = False
    """A rollback or a cancel has already ordered that undo or reuse."""


class DryRun:
    """Dry-runs the runs of one strategy. `programs` are the versions that will be deployed."""

    def __init__(self, programs: Sequence[Program], timeout: float) -> None:
        if not 0 < timeout <= limits.WAIT_SECONDS:
            raise InvalidValue("The time for one run's migration must be above zero, and finite.")
        self._programs = {program.manifest.version: program for program in programs}
        self.newest, self._timeout = self._programs[max(self._programs)], timeout
        self._one_at_a_time = asyncio.Lock()
        self._hangs: Counter[object] = Counter()

    async def outcome(self, view: RunView, *, unpin: bool = False) -> DryRunResult:
        run, run_id = view.run, view.journal.run_id
        pinned = run.pinned and not unpin
        try:
            view.require_whole()
            if run.manifest is None:
                return await self._unbound(view, run.bind, pinned=pinned)
            program = self._pinned(run.graph.version) if pinned else self.newest
            if program.matches(run.graph):
                return await self._stay(view, program)
            if pinned:
                raise _not_served(run.graph.version)
            return await self._move(view)
        except Unmovable as error:
            return DryRunResult("blocked", printable(error), self._blocked(run_id, run, error))
        except Unavailable as error:
            return unreadable(error)

    async def _rejections(self, view: RunView, program: Program) -> list[str]:
        """Tries the states on today's validators and limits, which may change under one graph.

        Raises InvalidValue if one cannot be loaded. A validator's verdict is only a warning, since
        a worker does not apply it to a value that has not changed.
        """
        found, warnings = all_visits(None if view.run.ending else view.run.root), []
        for loc in {id(loc.state): loc for loc in found}.values():
            value, model = await view.timeline.value(loc.state), program.model_at(loc.visit.node)
            if error := await self._error_of(partial(model.verify, value)):
                raise InvalidValue(printable(f"its saved state no longer validates: {error}"))
            if model.has_validators and (
                error := await self._error_of(partial(model.recheck, value))
            ):
                warnings.append(printable(f"a validator would now reject its saved state: {error}"))
        return warnings

    async def _error_of(self, read: Callable[[], object]) -> BaseException | None:
        try:
            async with asyncio.timeout(self._timeout):
                await in_thread(read)
        except (Exception, Fail) as error:
            return error
        return None

    async def undo_problem(self, view: RunView, outcome: DryRunResult) -> UndoProblem | None:
        """The first failure to convert the states saved with effects, which migrations skip."""
        run = view.run
        if run.manifest is None or run.pinned or outcome.verdict == "blocked":
            return None
        due = {effect.key for effect in (*run.kept, *(undo.effect for undo in run.undos))}
        try:
            effects = await undoable_effects(view)
            for effect in sorted(effects, key=lambda each: each.key not in due):
                node = outcome.renames.get(effect.node, effect.node)
                try:
                    if node in self.newest.nodes:
                        await self._convert(view, effect, node)
                except Unmovable as error:
                    version = effect.versions.get("", run.graph.version)
                    return UndoProblem(version, node, printable(error), effect.key in due)
        except Unavailable as error:
            return UndoProblem(run.graph.version, None, printable(error))
        return None

    async def _convert(self, view: RunView, effect: LedgerEntry, node: str) -> None:
        chain, then = (
            Chain(effect.versions, self.newest),
            await view.timeline.manifest_at(effect.written_at),
        )
        renamed = effect.model_copy(update={"node": node})
        states = [effect.before, effect.after] if effect.status == "kept" else [effect.after]
        for state in filter(None, states):
            value = await view.timeline.value(state)
            if effect.base is not None:
                value = rebased(value, await view.timeline.value(effect.base))
            convert = partial(effect_state, chain, then, renamed, value)
            # Count these hangs separately, so that they change no run's verdict.
            source = "ledger", effect.versions.get("")
            await self._in_turn(source, partial(migrating.in_time, convert))

    def _blocked(self, run_id: str, run: Run, error: Unmovable) -> str:
        if run.manifest is None or run.pinned:
            return printable(f"Run {run_id} cannot go on: {error}.")
        return migrating.cannot_move(run_id, run.graph, self.newest, error)

    def _pinned(self, version: int) -> Program:
        if version not in self._programs:
            raise _not_served(version)
        return self._programs[version]

    async def _move(self, view: RunView) -> DryRunResult:
        run = view.run
        same_number = run.graph.version == self.newest.manifest.version
        named = same_number and any(map(self.newest.is_named, run.past_graphs))
        if named or await view.timeline.has_left(self.newest.matches):
            raise Backward(
                "it has left this graph for a later one of the same number. Deploy it again as "
                f"version {run.graph.version + 1}"
            )
        return _result("migrates", await self._try(view, self.newest))

    async def _stay(self, view: RunView, program: Program) -> DryRunResult:
        """Checks a run whose graph stays the same, while its options may not."""
        run, moved = view.run, Moved(manifest=view.run.graph)
        try:
            rejections = await self._rejections(view, program)
        except InvalidValue as cause:
            reason = f"Run {view.journal.run_id} cannot go on: {cause}. Convert it in a migration."
            return DryRunResult("blocked", str(cause), reason)
        if program.retypes(run.graph):
            moved = await self._try(view, program)
        moved.warnings += rejections
        moved.notes += ["pinned to its version"] if run.pinned else []
        moved.notes += [
            f"has a new rule for its request at {path}" for path in outdated_requests(run, program)
        ]
        return _result("current", moved)

    async def _try(self, view: RunView, program: Program) -> Moved:
        run = view.run
        root, inbox = (None, []) if run.ending else (run.root, await view.timeline.inbox())
        states = States(view.journal.run_id, view.timeline.value, StateCache(), None)
        for ref in set(refs_in(root)):  # Load outside the lock, so other runs need not wait.
            await states.load(Handle(ref=ref))
        kept = [effect.node for effect in run.kept] if root else []
        move = partial(
            migrating.move, run.graph, program, root, owed=run.owed, kept=kept, inbox=inbox
        )
        return await self._in_turn(
            run.graph.identity, lambda timeout: move(states=states, timeout=timeout)
        )

    async def _unbound(self, view: RunView, bind: Bind | None, *, pinned: bool) -> DryRunResult:
        assert bind is not None  # An open run has either a manifest or a bind.
        written_for = (bind.versions or {}).get("")
        program = self._pinned(written_for) if pinned and written_for else self.newest
        given = await view.timeline.open(bind.input)
        try:
            await self._in_turn(
                written_for,
                lambda timeout: migrating.first_state(program, bind, given, timeout),
            )
        except InvalidValue as error:
            state = program.models[""].cls.__name__
            raise Unmovable(
                f"its input is not a valid {state}, so it would fail: {error}. Cancel it, or let "
                "a worker of its own version start it"
            ) from None
        if bind.versions in (None, program.manifest.versions):
            return DryRunResult("current", "not started yet")
        return DryRunResult("migrates", f"not started yet, with an input for version {written_for}")

    async def _in_turn(self, source: object, migration: Callable[[float], Awaitable[T]]) -> T:
        """Runs one migration at a time. They are pure Python, so concurrency would gain nothing."""
        async with self._one_at_a_time:
            hangs = self._hangs[source]
            if hangs > _HANGS:
                raise Unmovable(
                    f"its migration was not tried, as it hung on {hangs} other runs. Mend it"
                )
            try:
                return await migration(self._timeout / _HANGS if hangs else self._timeout)
            except migrating.Hung:
                self._hangs[source] += 1
                raise


def _result(verdict: CheckVerdict, moved: Moved) -> DryRunResult:
    return DryRunResult(
        verdict, "; ".join(moved.remarks) or None, None, moved.renames, moved.warnings
    )


def outdated_requests(run: Run, program: Program) -> list[str]:
    """The paths of the open requests whose approval has another rule in `program`."""
    found = [] if run.ending else open_requests(run)
    asked = [(s, r) for s, r in found if run.graph.nodes[s.visit.node].kind == "approval"]
    return [s.path for s, r in asked if not program.rule(s.visit.node).same_rule(r.terms)]


def _not_served(version: int) -> Unmovable:
    return Unmovable(
        f"it is pinned to version {version}, whose graph is not among those given. Serve and check "
        "that one too, or move the run with `perdure migrate --unpin`"
    )


def unreadable(error: Unavailable) -> DryRunResult:
    cause = "it cannot be read, so it was not checked. `perdure status` says why"
    return DryRunResult("blocked", cause, printable(f"It cannot be read: {error}"))
