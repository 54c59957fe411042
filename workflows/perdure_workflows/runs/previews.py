"""Describes a planned rollback, with a token that tells later whether the preview still holds."""

import re
from itertools import chain
from typing import NamedTuple, Self

from perdure_protocol.errors import InvalidValue
from perdure_protocol.jobs import RollbackOrder
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.position import all_visits
from perdure_protocol.records import digest
from perdure_protocol.run import Run
from perdure_workflows.history.rollback_plan import RollbackSteps, undo_in_doubt
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.runs.descendants import effects_below
from perdure_workflows.runs.reading import RunView
from perdure_workflows.runs.unresolved import unresolved
from perdure_workflows.runs.views import Effect, InDoubt, RollbackPlan, StandingEffect

_TOKEN = re.compile(r"(\d{1,12})-(\d{1,12})-(\d{1,12})-([01])-(\w{10})-(\w{10})-(\w{6})")


class Seen(NamedTuple):
    """What a preview showed. The parts are kept apart, so that a refusal can say which changed."""

    step: int
    rollbacks: int
    intents: int
    ended: int
    order: str
    fates: str
    decisions: str

    @classmethod
    async def of(
        cls, view: RunView, order: RollbackOrder, plan: RollbackSteps, below: list[StandingEffect]
    ) -> Self:
        run, names = view.run, [sorted(set(each)) for each in (order.keep, order.repeat)]
        ledger = await view.timeline.ledger()
        fates = await view.timeline.compute(lambda: _fates(run, ledger, plan))
        if below:
            fates = digest(fates, [(each.key, each.status) for each in below])
        asked = digest(view.journal.run_id, run.uid, order.to, order.set, names)
        ended = int(run.ending is not None)
        digests = asked[:10], fates[:10], digest(await _decisions(view))[:6]
        return cls(run.step, run.epoch, run.intents, ended, *digests)

    @classmethod
    def read(cls, token: str) -> Self:
        if not (found := _TOKEN.fullmatch(token)):
            raise InvalidValue("That is not a preview's token. --dry-run prints one.")
        step, rollbacks, intents, ended, *digests = found.groups()
        return cls(int(step), int(rollbacks), int(intents), int(ended), *digests)

    @property
    def token(self) -> str:
        return "-".join(map(str, self))

    async def require_unmoved(self, view: RunView) -> None:
        """Raises if the run has moved. Call it before planning, which may fail for that reason."""
        run = view.run
        if run.epoch != self.rollbacks or run.rollback:
            raise _stale(view, "it is being rolled back" if run.rollback else "it was rolled back")
        decisions = await _decisions(view)
        newest = decisions[-1] if decisions else "one that was queued is gone"
        changes = {
            f"it has had a decision ({newest})": digest(decisions)[:6] != self.decisions,
            f"it moved from step {self.step} to {run.step}": run.step != self.step,
            "an effect began": run.intents != self.intents,
            f"it ended as {run.ending and run.ending.status}": run.ending and not self.ended,
        }
        if changed := [words for words, happened in changes.items() if happened]:
            raise _stale(view, ", and ".join(changed))

    async def require_same(self, view: RunView, order: RollbackOrder, plan: RollbackSteps) -> None:
        now = await self.of(view, order, plan, await _in_children(view, plan))
        if now.order != self.order:
            raise InvalidValue(
                "That preview was made with other arguments, or of another run. Give the same "
                "--to, --set, --keep and --repeat, or look at --dry-run again."
            )
        if now.fates != self.fates:
            raise _stale(view, "an effect or an undo was settled, tried again or changed")


def _fates(run: Run, ledger: list[LedgerEntry], plan: RollbackSteps) -> str:
    fates = (
        [(effect.key, effect.status) for effect in ledger],
        [[effect.key for effect in group] for group in _groups(plan).values()],
        [each.shown.attempt for each in unresolved(run)],
    )
    return digest(fates)


async def _decisions(view: RunView) -> list[str]:
    """The run's decisions in words, oldest first. With no worker up, one changes nothing else."""
    made = [(e.summary, e.by) for e in await view.timeline.log() if e.kind == "decision"]
    if view.run.format == 1:  # It does not log a queued decision.
        queued = ((r.id, ballot) for _, r in open_requests(view.run) for ballot in r.ballots)
        made += [(f"{ballot.kind} of {id} queued", ballot.decision.by) for id, ballot in queued]
    return [f"{what}, by {by}" if by else what for what, by in made]


def _stale(view: RunView, change: str) -> InvalidValue:
    return InvalidValue(
        f"Run {view.journal.run_id} has changed since that preview: {change}. Look at --dry-run "
        "again."
    )


async def describe(view: RunView, order: RollbackOrder, plan: RollbackSteps) -> RollbackPlan:
    below = await _in_children(view, plan)
    token = (await Seen.of(view, order, plan, below)).token
    return await view.timeline.compute(lambda: _described(view.run, order, plan, below, token))


def _described(
    run: Run, order: RollbackOrder, plan: RollbackSteps, below: list[StandingEffect], token: str
) -> RollbackPlan:
    groups, ahead = _groups(plan), _effects_ahead(run, plan)
    newest_first = sorted(chain(*groups.values(), plan.undone), key=lambda e: -e.step)
    redone = {e.key for e in (*plan.undo, *plan.leave, *plan.undone) if e.node in ahead}
    return RollbackPlan(
        to=order.to,
        **{name: [Effect.of(effect) for effect in group] for name, group in groups.items()},
        in_doubt=[doubt for effect in newest_first if (doubt := _doubt(run, effect))],
        again=[Effect.of(effect) for effect in newest_first if effect.key in redone],
        in_children=below,
        token=token,
    )


async def _in_children(view: RunView, plan: RollbackSteps) -> list[StandingEffect]:
    return await effects_below(view.timeline, chain(*_groups(plan).values()))


def _groups(plan: RollbackSteps) -> dict[str, list[LedgerEntry]]:
    return {
        "undo": plan.undo,
        "keep": plan.keep[::-1],
        "repeat": plan.leave,
        "undecided": plan.undecided,
    }


def _doubt(run: Run, effect: LedgerEntry) -> InDoubt | None:
    # The ledger says nothing of an undo that the run is still at.
    failed = any(u.effect.key == effect.key and (u.doubt or u.blocked) for u in run.undos[:1])
    if failed or undo_in_doubt(effect):
        return InDoubt(kind="undo", node=effect.path, key=effect.undo_key, effect_key=effect.key)
    if effect.status == "unknown":
        return InDoubt(kind="effect", node=effect.path, key=effect.key, effect_key=effect.key)
    return None


def _effects_ahead(run: Run, plan: RollbackSteps) -> set[str]:
    """The effect nodes that the run can come to from the step that it goes back to."""
    graph = run.graph
    if plan.manifest.fingerprint != graph.fingerprint:
        # Only a worker can tell where that step lies in today's graph, so rule nothing out.
        return {name for name, spec in graph.nodes.items() if spec.kind == "effect"}
    whole: set[str] = set()
    visits = [loc.visit for loc in all_visits(plan.root)]
    for node in {visit.node for visit in visits}:
        whole |= graph.after(node)
    # A block whose children have all begun adds nothing to their own visits.
    whole |= {v.node for v in visits if v.block is None or v.block.started < v.block.count}
    return {effect for node in whole for effect in graph.effects(node)}
