"""Lists what stands in a run's descendants, which a rollback or a cancel of it reaches too."""

from collections.abc import Iterable

from perdure_protocol.ledger import LedgerEntry
from perdure_workflows.history.rollback_plan import has_undo, standing
from perdure_workflows.history.timeline import Timeline
from perdure_workflows.runs.concurrently import for_each
from perdure_workflows.runs.views import Effect, StandingEffect


async def effects_in(timeline: Timeline) -> list[StandingEffect]:
    """Those of the run itself, and then those of its descendants."""
    effects, run, run_id = await standing(timeline), timeline.latest.run, timeline.latest.machine.id
    own = [
        StandingEffect(**dict(Effect.of(e)), run=run_id, has_undo=has_undo(run, e)) for e in effects
    ]
    return own + await effects_below(timeline, effects)


async def effects_below(timeline: Timeline, effects: Iterable[LedgerEntry]) -> list[StandingEffect]:
    async def of_child(run_id: str) -> list[StandingEffect] | None:
        child = await timeline.of_run(run_id)
        return await effects_in(child) if child else None

    children = dict.fromkeys(each.child for each in effects if each.child and not each.inherited)
    return [effect for found in await for_each(children, of_child) for effect in found]
