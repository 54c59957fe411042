"""Plans a return to an earlier step, for a rollback, a fork or `cancel --undo`.

The client plans in order to preview and refuse early. A worker plans again once no job is in
flight, and only that plan is applied.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.jobs import RollbackOrder, Validate
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import START, Manifest, leaf
from perdure_protocol.position import Frame, Visit, all_visits, decisions_counted_on
from perdure_protocol.results import Moved, Planned
from perdure_protocol.run import Entry, Run
from perdure_workflows.history.timeline import Timeline
from perdure_workflows.machine import takeover

_EFFECTS_PER_TURN = 500
_LASTING = ("command", "undo", "rollback", "migration", "upgrade")


@dataclass
class RollbackSteps:
    manifest: Manifest
    """The graph that `root` belongs to, which may be older than the run's."""
    root: Frame | None = None
    undo: list[LedgerEntry] = field(default_factory=list)
    """Newest first."""
    keep: list[LedgerEntry] = field(default_factory=list)
    leave: list[LedgerEntry] = field(default_factory=list)
    undecided: list[LedgerEntry] = field(default_factory=list)
    """These need a --keep or a --repeat."""
    undone: list[LedgerEntry] = field(default_factory=list)
    """These lie on the way too, but were undone when the run ended."""
    unvalidated: Validate | None = None
    ended: bool = False
    """The run has ended, so an effect in doubt can no longer finish or be resolved."""

    def require_decided(self, why: str, *, landing: bool = False) -> None:
        """Raises for undecided effects. With `landing`, one in flight is assumed to succeed."""
        if len(self.undo) + len(self.keep) + len(self.leave) > limits.UNDOS:
            raise InvalidValue(f"That is past more than {limits.UNDOS} effects. Go back in stages.")
        settled = ("done", "intended") if landing else ("done",)
        unsettled = [effect for effect in self.undecided if effect.status not in settled]
        if unsettled:
            raise InvalidValue(self._unknown(unsettled[0]))
        if names := list(dict.fromkeys(effect.node for effect in self.undecided)):
            raise InvalidValue(
                f"That is back past {', '.join(names)}, and {why}. Say --keep {names[0]} to reuse "
                f"the recorded outcome, or --repeat {names[0]} to do it again."
                f"{_see_child(self.undecided[0])}"
            )

    def _unknown(self, effect: LedgerEntry) -> str:
        allow = f"allow it again with --repeat {effect.node}."
        by_hand = "Look it up, and undo the effect by hand if it stands. Then"
        if undo_in_doubt(effect):
            return (
                f"The outcome of the undo of '{effect.path}' is not known (key "
                f"{effect.undo_key}), so it is not run again. {by_hand} {allow}{_see_child(effect)}"
            )
        unknown = f"The outcome of effect '{effect.path}' is not known"
        if self.ended:
            return f"{unknown} (key {effect.key}), and the run has ended. {by_hand} {allow}"
        return f"{unknown}. Let it finish or `perdure resolve` it first, or {allow}"


def _see_child(effect: LedgerEntry) -> str:
    if effect.child is None:
        return ""
    return f" `perdure log {effect.child}` shows what its child has done, undone or has in doubt."


def undo_in_doubt(effect: LedgerEntry) -> bool:
    """Whether it is the undo whose outcome is unknown. Only an effect that was done has `after`."""
    return effect.status == "unknown" and effect.after is not None


def abandoned_steps(log: Sequence[Entry]) -> set[int]:
    """The steps that a rollback went back past."""
    spans = (
        range(e.since + 1, e.step) for e in log if e.kind == "rollback" and e.since is not None
    )
    return {step for span in spans for step in span}


def abandoned_entries(log: Sequence[Entry]) -> set[int]:
    """The log indexes of the entries on branches that rollbacks abandoned.

    Only later entries decide that, so `log` may lack its beginning.
    """
    found: set[int] = set()
    earliest = math.inf  # The earliest step to which a later rollback went.
    for index in reversed(range(len(log))):
        if (entry := log[index]).kind == "rollback" and entry.since is not None:
            earliest = min(earliest, entry.since)
        elif entry.step > earliest and entry.kind not in _LASTING:
            found.add(index)
    return found


async def find_step(timeline: Timeline, to: int | str) -> int:
    """A step by number, a named checkpoint, or the step just before a node's last visit."""
    run, run_id = timeline.latest.run, timeline.latest.machine.id
    if why := takeover.pending(run):
        raise InvalidValue(why)
    log = await timeline.log()
    abandoned = abandoned_steps(log)
    if isinstance(to, int) or to.isdecimal() or to == START:
        step = 0 if to == START else int(to)
        if step in abandoned:
            raise InvalidValue(f"Step {step} of run {run_id} lies on a branch that was abandoned.")
        await timeline.at(step)
        return step
    current = [s.visit.since for s in all_visits(run.root) if to in (s.path, s.visit.node)]
    names = {to}
    for entry in reversed(log):
        names |= {old for old, new in entry.renames.items() if new in names}
        if entry.kind == "step" and entry.step not in abandoned:
            if entry.checkpoint == to:
                return entry.step
            if current or entry.since is None:
                continue
            if names & {*entry.also}:
                raise InvalidValue(
                    f"The last visit of '{to}' was among the local nodes of step {entry.step} of "
                    f"run {run_id}. Name step {entry.since}, which is before them all."
                )
            if names & {entry.path, entry.node}:
                return entry.since
    if current:
        return max(current)
    known = (
        e.checkpoint or e.node or "" for e in log if e.kind == "step" and e.step not in abandoned
    )
    raise InvalidValue(
        f"Run {run_id} has not been to a step, node or checkpoint '{to}'. It has steps up to "
        f"{run.step}, and these names: {', '.join(list(dict.fromkeys(known))[:30]) or 'none'}."
    )


async def plan_rollback(
    timeline: Timeline, order: RollbackOrder, *, undoing: bool = True
) -> RollbackSteps:
    run = timeline.latest.run
    then = await timeline.at(await find_step(timeline, order.to))
    abandoned = abandoned_steps(await timeline.log())
    begun = {loc.visit.key for loc in all_visits(then.root)}
    flying = {progress.key for progress in run.all_progress() if progress.job is not None}
    assert then.root is not None
    if then.ending and then.ending.status != "completed" and not then.root.stack:
        raise InvalidValue(f"By step {order.to} the run had ended. Choose an earlier step.")
    inside = (s for s in all_visits(then.root) if s.visit.block and s.visit.block.source)
    if order.set and (loc := next(inside, None)):
        raise InvalidValue(
            f"Step {order.to} is inside '{loc.path}', which already has its input, so --set "
            f"would not reach it. Go back to before it, with --to {loc.path}."
        )
    plan = RollbackSteps(then.graph, without_decisions(then.root, keep_progress=False))
    plan.unvalidated = then.unvalidated
    plan.ended = run.ending is not None and not flying
    keepable = ("done", "intended") if undoing else ("done",)
    unused = {*order.keep, *order.repeat}
    if both := {*order.keep} & {*order.repeat}:
        raise InvalidValue(f"'{min(both)}' is under both --keep and --repeat. Choose one.")
    for number, effect in enumerate(reversed(await timeline.ledger(planning=True)), 1):
        if number % _EFFECTS_PER_TURN == 0:
            await timeline.let_others_run()
        past = effect.step > order.to or effect.step in abandoned or effect.key in begun
        undone = effect.status == "undone" or undo_in_doubt(effect)
        if undone and not past:
            raise InvalidValue(
                f"The undo of '{effect.path}' was run when the run ended, and step {order.to} "
                f"still counts on that effect. Go back to before it, with --to {effect.node}."
            )
        if effect.status == "undone" and effect.step not in abandoned:
            plan.undone.append(effect)
        stands = effect.status in ("done", "unknown") or effect.key in flying
        if effect.status != "kept" and not (past and stands):
            continue
        names = {effect.node, effect.path, leaf(effect.node)}
        unused -= names
        if effect.repeat or names & {*order.repeat}:
            plan.leave.append(effect)
        elif effect.status == "kept" or (names & {*order.keep} and effect.status in keepable):
            plan.keep.insert(0, effect)
        elif undoing and await _can_be_undone(timeline, effect):
            plan.undo.append(effect)
        else:
            plan.undecided.append(effect)
    for node in decisions_counted_on(then.graph, then.root):
        if not (names := {node, leaf(node)} & {*order.keep}):
            raise InvalidValue(
                f"Step {order.to} counts on the answer that was given at '{node}', and an effect "
                f"may follow. Go back to the question with --to {node}, or say --keep {node} to "
                "let that answer stand."
            )
        unused -= names
    if unused:
        raise InvalidValue(f"No effect '{min(unused)}' was done after step {order.to}.")
    return plan


async def planned(timeline: Timeline, order: RollbackOrder | None) -> Planned:
    """Builds a worker's plan. Raises InvalidValue if any effect on the way is undecided."""
    plan = await (plan_rollback(timeline, order) if order else _unwind(timeline))
    plan.require_decided("there is no undo for that")
    moved = Moved(manifest=plan.manifest, root=plan.root)
    return Planned(
        moved=moved, undo=plan.undo, keep=plan.keep, leave=plan.leave, unvalidated=plan.unvalidated
    )


async def _unwind(timeline: Timeline) -> RollbackSteps:
    """Plans to undo every effect that can be undone, for a run that is ending."""
    run = timeline.latest.run
    plan = RollbackSteps(run.graph)
    # The ledger keeps a doubt that `resolve --retry` has cleared, until the visit ends.
    cleared = {loc.visit.key for loc in all_visits(run.root) if loc.visit.yet_to_happen}
    for effect in reversed(await timeline.ledger(planning=True)):
        if effect.status == "unknown" and effect.key in cleared:
            continue
        if effect.status in ("done", "kept") and has_undo(run, effect):
            plan.undo.append(effect)
        elif effect.status in ("done", "kept", "unknown", "left") and not effect.inherited:
            plan.leave.append(effect)
    return plan


async def standing(timeline: Timeline) -> list[LedgerEntry]:
    """The run's own effects that have happened, or may have, and were not undone."""
    ledger = await timeline.ledger(planning=True)
    stands = ("intended", "done", "kept", "unknown", "left")
    return [effect for effect in ledger if effect.status in stands and not effect.inherited]


async def _can_be_undone(timeline: Timeline, effect: LedgerEntry) -> bool:
    """A child can be undone only if all that it has done so far can."""
    if effect.status in ("unknown", "left") or not has_undo(timeline.latest.run, effect):
        return False
    if effect.child is None:
        return True
    if (child := await timeline.of_run(effect.child)) is None:
        return effect.status == "intended"
    return all([await _can_be_undone(child, each) for each in await standing(child)])


def has_undo(run: Run, effect: LedgerEntry) -> bool:
    spec = run.graph.nodes.get(effect.node)
    return spec is not None and spec.undo and not (effect.inherited or effect.repeat)


def without_decisions(root: Frame, *, keep_progress: bool) -> Frame:
    """A copy in which every request is closed and every yes is void.

    With `keep_progress`, a visit keeps its key, its doubt, its message and its deadline.
    """
    root = root.model_copy(deep=True)
    found = list(all_visits(root))
    for frame in {id(f): f for f in (root, *(loc.frame for loc in found))}.values():
        frame.grants = [grant.void() for grant in frame.grants]
    for loc in found:
        old = loc.visit
        kept = {"node", "since", "detour", "abandons", "new_routes", "acted", "decided", "block"}
        if keep_progress:
            kept |= {"key", "intended", "doubt", "twin", "attempts", "wake_ms", "message"}
            kept |= {"child", "call_end"}
            kept |= {"answers"} if old.doubt else set()  # What was begun on them must be finished.
        elif old.block is not None:
            kept.add("key")
        fresh = Visit(**{name: getattr(old, name) for name in kept})
        loc.frame.stack = [fresh if visit is old else visit for visit in loc.frame.stack]
    return root
